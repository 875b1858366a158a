/* The arrays that pass between a forward pass's operations, with a row for each token. */
#ifndef LLMBATCH_MODEL_ACTIVATIONS_H
#define LLMBATCH_MODEL_ACTIVATIONS_H

#include "llmbatch/model/shard.h"

/* With widths that are multiples of 8, as a GPU's are, each array of the scratch is then as well
 * aligned as an allocation. */
enum { SCRATCH_COLUMN_ALIGNMENT = 32 };

/* Sublayers run one after another, so one scratch serves them all. */
typedef struct {
    int64_t residual_bytes, normed_bytes, scratch_bytes;
    int64_t scratch_column_bytes;
} ActivationSizes;

ActivationSizes activation_sizes(const ModelConfig *config, Shard shard, NumberType type,
                                 int32_t tokens);

#endif
