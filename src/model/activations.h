/* The arrays that pass between a forward pass's operations, with a row for each token. */
#ifndef LLMBATCH_MODEL_ACTIVATIONS_H
#define LLMBATCH_MODEL_ACTIVATIONS_H

#include "sublayers/sublayer.h"

/* Sublayers run one after another, so the same scratch arrays serve them all. */
typedef struct {
    int64_t residual_bytes, normed_bytes;
    int64_t scratch_bytes[MAX_SCRATCH_ARRAYS];
} ActivationSizes;

ActivationSizes activation_sizes(const ModelConfig *config, Stage stage, Shard shard,
                                 NumberType type, int32_t tokens);

#endif
