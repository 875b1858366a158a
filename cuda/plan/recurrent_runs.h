/* The work of a step's recurrent layers, cut into thread blocks. Plain C. */
#ifndef LLMBATCH_CUDA_PLAN_RECURRENT_RUNS_H
#define LLMBATCH_CUDA_PLAN_RECURRENT_RUNS_H

#include "llmbatch/backend/blueprint.h"

/* As a source, a state of zeros; as a destination, one that nobody keeps. */
enum { EMPTY_STATE = -1 };

/* Consecutive tokens of one row, which take one state to another, or to the same. */
typedef struct {
    int32_t first_token, token_count;
    int32_t source, destination; /* the first block of each */
    int32_t chunk;               /* in a list of chunks: which of the run's */
} RecurrentRun;

/* Of the prefill spans in each wave, and of their chunks of BLOCK_TOKENS. */
typedef struct {
    int32_t is_needed; /* without recurrent layers, a step has no runs */
    int32_t spans[MAX_WAVES], chunks[MAX_WAVES];
} RecurrentCounts;

RecurrentCounts recurrent_counts(const Blueprint *blueprint, const Step *step);

/* Counts with as many runs as any step has, decode tokens included. */
RecurrentCounts recurrent_most_counts(const Blueprint *blueprint);

int64_t recurrent_run_count(const RecurrentCounts *counts, int32_t decode_tokens);

/* First comes a run for each of `decode_tokens`, padding included: that of a row's first has all of
 * the row's, and the others are empty. Then, wave by wave, come the spans, longest first, and their
 * chunks. */
void recurrent_pack(const Step *step, int32_t decode_tokens, RecurrentRun *runs);

#endif
