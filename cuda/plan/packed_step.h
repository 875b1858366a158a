/* A Step as one run of bytes, which one copy takes to the GPU, with attention's work already cut
 * into thread blocks. Plain C. */
#ifndef LLMBATCH_CUDA_PLAN_PACKED_STEP_H
#define LLMBATCH_CUDA_PLAN_PACKED_STEP_H

#include "latent_tiles.h"
#include "recurrent_runs.h"

enum { FILTER_TOP_K = 1, FILTER_TOP_P = 2, FILTER_MIN_P = 4 };

/* Split-KV: a decoding row's keys are cut into splits that run side by side. Its own length alone
 * decides how many, so the other rows cannot change its bits. */
enum { SPLIT_BLOCKS = 8, MAX_SPLITS = 16 };

typedef struct {
    int32_t token; /* an id or a slot_reference() */
    int32_t position;
    int32_t block_row; /* the row of the block tables with the blocks that take its key and value */
} TokenPlace;

/* Prefill attention takes a span's (token, query head of one GQA group) pairs as rows of a matrix,
 * so that the group reads its keys once. A tile is prefill_tile_rows() of them. With heads of 128,
 * two thread blocks take half each, and on Hopper share their loads of the keys. */
typedef struct {
    int32_t first_token, token_count, first_position, first_block; /* of the whole span */
    int32_t first_row;
} PrefillTile;

PORTABLE int32_t prefill_tile_rows(int32_t head_size) {
    if (head_size == 128) {
        return 256;
    }
    return head_size <= MAX_HEAD_SLICE ? 128 : 64;
}

/* Attention shapes that cut spans alike share a list of tiles. It has the index in the Blueprint of
 * the first of them. */
int32_t prefill_tile_list(const Blueprint *blueprint, const AttentionShape *shape);

/* A token's splits are consecutive. Padding has a count of 0. */
typedef struct {
    int32_t token, position, first_block;
    int16_t index, count;
    int32_t shared_tokens; /* the row's first, in blocks that a neighbour reads too */
} DecodeSplit;

PORTABLE int32_t decode_split_count(int64_t length) {
    return (int32_t)MIN(divide_up(length, (int64_t)SPLIT_BLOCKS * BLOCK_TOKENS),
                        (int64_t)MAX_SPLITS);
}

/* The same, where latent attention may join some. */
int32_t blueprint_split_count(const Blueprint *blueprint, int64_t length);

/* All that a step's launches depend on, so steps of equal shape can replay one CUDA graph. The
 * counts include padding. */
typedef struct {
    int32_t tokens, decode_tokens, targets, splits;
    int32_t tiles[MAX_SHAPES]; /* in each prefill_tile_list() */
    int32_t filters;           /* those that any target uses */
    int32_t is_steered;        /* whether any target is */
    int32_t query_count;       /* of each target */
    RecurrentCounts recurrent;
    LatentCounts latent;
} StepShape;

/* At offset 0. */
typedef struct {
    void *results;
    int64_t edits_offset;
} PackedHead;

/* Byte offsets. The block tables and then the edits come last, since their lengths are no part of
 * the shape. */
typedef struct {
    int64_t targets, steerings, query_ids, places, tiles[MAX_SHAPES], splits, runs, latent, blocks;
} StepOffsets;

PORTABLE int32_t target_filters(const StepTarget *target) {
    const Sampling *sampling = &target->sampling;
    if (target->token != NO_TOKEN || sampling->temperature == 0) {
        return 0;
    }
    return (sampling->top_k > 0 ? FILTER_TOP_K : 0) | (sampling->top_p < 1 ? FILTER_TOP_P : 0) |
           (sampling->min_p > 0 ? FILTER_MIN_P : 0);
}

StepShape step_shape(const Blueprint *blueprint, const Step *step);

/* Rounds a shape up to one of a few, within the limits. False, with the shape left as it was, for a
 * step that is not worth a graph. */
bool step_shape_pad(const StepLimits *limits, StepShape *shape);

StepOffsets step_offsets(const StepShape *shape);

/* The most that step_pack() writes, and the most splits that are not padding. */
int64_t step_packed_capacity(const Blueprint *blueprint);
int64_t step_split_capacity(const StepLimits *limits);

/* Returns the bytes written. A padding token is id 0 at position 0, and its block is NO_BLOCK. */
int64_t step_pack(const Blueprint *blueprint, const Step *step, const StepShape *shape,
                  void *results, void *packed);

#endif
