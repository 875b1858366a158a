/* The scales of FP8 weights: where a checkpoint keeps them, and the grid that a device gets. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_SCALES_H
#define LLMBATCH_MODEL_CHECKPOINT_SCALES_H

#include "llmbatch/model/model.h"
#include "tensors.h"

/* A tensor with a scale for each block of each plane of an FP8 tensor. */
typedef struct {
    const Tensor *tensor;
    int64_t block_rows, block_columns;
} StoredScales;

/* For a piece that is stored as FP8. Fails unless they are there, in a shape that fits. */
MUST_CHECK bool scales_find(const ModelConfig *config, const Checkpoint *checkpoint,
                            const Piece *piece, StoredScales *scales, Error *error);

/* Multiplies the shard's columns of one of its rows of the piece by their scales. */
void scales_apply(const StoredScales *scales, const Piece *piece, int64_t row, float *values);

/* For a weight that the device keeps as FP8; the caller frees `scales`. A piece that is not stored
 * so gets, for each row, the greatest magnitude in all shards' columns over FLOAT8_MAX. */
Fp8Scales scales_of_stack(const ModelSetup *setup, const Stack *stack);

/* Whether the tensor only tells how to round activations or the cache, which no device must do. */
bool scales_are_optional(const Tensor *tensor);

#endif
