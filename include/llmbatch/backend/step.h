/* One forward pass as flat arrays of integers, and what comes back from it. All in host memory. */
#ifndef LLMBATCH_BACKEND_STEP_H
#define LLMBATCH_BACKEND_STEP_H

#include "llmbatch/backend/steering.h"

enum {
    /* The KV cache is paged: position p of a row lies in its block p / BLOCK_TOKENS. */
    BLOCK_TOKENS = 64,
    /* This block belongs to no row. A back end may point padding at it. */
    NO_BLOCK = 0,
    MAX_WAVES = 8,
    /* The host prepares a step while the one before it runs. */
    STEPS_IN_FLIGHT = 2,
    MAX_TOP_COUNT = 1024,
    MAX_DRAW_COUNT = 1024,
    MAX_TEMPERATURES = 16,
    MAX_QUERY_COUNT = 1024,
    /* A step's steerings are numbered from 1. */
    NO_STEERING = 0,
    /* As StepTarget.token: draw one. As TargetSummary.token: a logit was NaN or infinite. */
    NO_TOKEN = -1,
};

/* The consecutive tokens that one row adds in a step. */
typedef struct {
    int32_t first_token; /* index into Step.tokens */
    int32_t token_count;
    int32_t first_position; /* the cache holds the positions before it */
    int32_t first_block;    /* the row of Step.blocks that has the blocks of position 0 */
    int32_t slot;           /* the row's, for as long as it runs */
    /* A recurrent state fills consecutive blocks. These are the first blocks of the state that the
     * span reads and of the one that it leaves, which may be the same. Prefill spans may run side
     * by side, unless one has a later wave than the other. */
    int32_t from_state, to_state, wave;
} StepSpan;

/* The filters apply in this order, after any steering. Each keeps the logits at or above a
 * threshold, so tokens whose logits tie stay or go together. Of those kept, the token drawn is the
 * one with the greatest logit / temperature + gumbel_noise(random_uniform(key, id)), ties by lower
 * id. */
typedef struct {
    float temperature; /* 0: the greatest logit, ties by lower id, and no filter */
    int32_t top_k;     /* 0: off */
    float top_p;       /* 1: off. Of what top_k left; the token that crosses it stays */
    float min_p;       /* 0: off. Relative to the best token, after temperature */
} Sampling;

/* The temperatures of --kd-temperatures. */
typedef struct {
    int32_t count;
    double values[MAX_TEMPERATURES];
} Temperatures;

/* What a step reports of each target, beside its TargetSummary. */
typedef struct {
    int32_t top_count; /* at most the vocabulary's size; 0 reports the whole vocabulary */
    int32_t draw_count;
    Temperatures temperatures; /* it reports the softmax's log normaliser at each */
    int32_t query_count;       /* ids that the step gives for each target, to have their logprobs */
} Report;

/* The most that a Step may hold. */
typedef struct {
    int32_t max_tokens, max_spans, max_blocks, max_targets; /* of its counts */
    int32_t max_length;                                     /* of a row */
    int32_t slots;
    int32_t block_tables; /* at least 1 */
    int32_t snapshots;    /* of recurrent state; their blocks follow the cache's */
    int32_t max_edits;    /* at least those of any one row */
} StepLimits;

/* A token's weight at a temperature is this times exp((logit - best logit) / temperature), rounded
 * down. Sums of integers have no order, and that of 2^23 such weights fits in 63 bits. */
#define BEST_TOKEN_WEIGHT 0x1p40F

/* A distribution that the step must report. */
typedef struct {
    uint64_t key;   /* of its draws */
    int32_t source; /* index into Step.tokens of the token that predicts this one */
    int32_t token;  /* the given token, or NO_TOKEN */
    int32_t slot;   /* where the device keeps a drawn token for the next step */
    Sampling sampling;
    int32_t steering; /* of a token to be drawn: its number in Step.steerings, or NO_STEERING */
} StepTarget;

/* A block of the KV cache, and its copy in the host's swap space. */
typedef struct {
    int32_t cache_block, swap_block;
} BlockMove;

/* As one of Step.tokens: the token last drawn into `slot`, which the host may not have seen yet.
 * It is negative, and the same function gives the slot back. */
PORTABLE int32_t slot_reference(int32_t slot) {
    return -1 - slot;
}

/* Spans tile the tokens in order. The first `decode_count` have one generated token each and take
 * the decode arithmetic; the others hold given tokens and take the prefill arithmetic, however
 * short they are. A span may read what any other span of the step writes at earlier positions, so
 * one row may have many decode spans in a step, beside a prefill span.
 *
 * Recurrent layers ask for more. A prefill span starts at a multiple of BLOCK_TOKENS, so that the
 * chunks of a row are always the same. A row's decode spans stand together, in order, and then it
 * has no prefill span. */
typedef struct {
    int32_t token_count, span_count, decode_count, block_count, target_count;
    int32_t *tokens; /* each an id or a slot_reference() */
    StepSpan *spans;
    /* The block tables, side by side: [block_count, StepLimits.block_tables]. Each span has its own
     * run of rows, from position 0 through its last token. In a table whose layers all have a
     * window, a block that none of the span's tokens can see may be NO_BLOCK. */
    int32_t *blocks;
    StepTarget *targets; /* ascending by source; a step may have none */
    /* Made before the forward pass: first those into the cache, and then those out of it. */
    BlockMove *moves;
    int32_t swap_in_count, swap_out_count;
    TargetSteering *steerings; /* at most one for each slot */
    LogitEdit *edits;
    int32_t steering_count, edit_count;
    int32_t *query_ids; /* [targets, Report.query_count]; NO_TOKEN asks for none */
} Step;

/* Natural logs at temperature 1 over the whole vocabulary, whatever the sampling. */
typedef struct {
    int32_t token; /* given or drawn; after NO_TOKEN the rest is unset and the slot holds id 0 */
    float logprob;
    float entropy;
    /* Of the mass outside the top entries, summed from those logits themselves so that it stays
     * accurate however small it is; -inf if there are none. Unset without top entries. */
    float tail_logprob;
} TargetSummary;

/* A row for each of the step's targets, in their order. */
typedef struct {
    const TargetSummary *summaries;
    const int32_t *top_ids; /* [targets, top_count], best logit first, ties by lower id */
    const float *logprobs;  /* [targets, top_count], or [targets, vocab_size] if top_count is 0 */
    /* [targets, draw_count], ids ascending. Draw j is the token at which the weights at temperature
     * 1, added up by id, first exceed random_below(key, j, their total). */
    const int32_t *draw_ids;
    const float *draw_logprobs;
    const float *log_normalizers; /* [targets, temperatures]: logsumexp(logprobs / temperature) */
    const float *query_logprobs;  /* [targets, query_count]; -inf for NO_TOKEN */
} StepResults;

#endif
