/* A Step as one run of bytes, which one copy takes to the GPU. Plain C. */
#ifndef LLMBATCH_CUDA_PACKED_STEP_H
#define LLMBATCH_CUDA_PACKED_STEP_H

#include "layout.h"

enum { FILTER_TOP_K = 1, FILTER_TOP_P = 2, FILTER_MIN_P = 4 };

/* All that a step's launches depend on, so steps of equal shape can replay one graph. The counts
 * include padding. */
typedef struct {
    int32_t tokens, decode_tokens, targets, tiles, splits;
    int32_t filters; /* those that any target uses */
} StepShape;

/* Byte offsets. The address of the step's results stands at 0, and the blocks come last. */
typedef struct {
    int64_t targets, places, tiles, splits, blocks;
} StepOffsets;

PORTABLE int32_t target_filters(const StepTarget *target) {
    const Sampling *sampling = &target->sampling;
    if (target->token != NO_TOKEN || sampling->temperature == 0) {
        return 0;
    }
    return (sampling->top_k > 0 ? FILTER_TOP_K : 0) | (sampling->top_p < 1 ? FILTER_TOP_P : 0) |
           (sampling->min_p > 0 ? FILTER_MIN_P : 0);
}

StepShape step_shape(const Geometry *geometry, const Step *step);

/* Rounds a shape up to one of a few, within the Geometry's limits. False, with the shape left as it
 * was, for a step that is not worth a graph. */
bool step_shape_pad(const Geometry *geometry, StepShape *shape);

StepOffsets step_offsets(const StepShape *shape);

/* The most that step_pack() writes, and the most splits that are not padding. */
int64_t step_packed_capacity(const Geometry *geometry);
int64_t step_split_capacity(const Geometry *geometry);

/* Returns the bytes written. Padding tokens are the first of a row in block 0, and come from the
 * spare slot past the Geometry's. */
int64_t step_pack(const Geometry *geometry, const Step *step, const StepShape *shape, void *results,
                  void *packed);

#endif
