/* A shard's weights on their way onto a device. */
#ifndef LLMBATCH_MODEL_WEIGHTS_H
#define LLMBATCH_MODEL_WEIGHTS_H

#include "llmbatch/model/model.h"
#include "tensors.h"

/* One of the two, or neither where the model lacks the role. */
typedef struct {
    const Matrix *matrix;
    const float *vector;
} Weight;

/* `layer` is 0 for a role outside the layers. Failures stick to the device. */
Weight weight_load(const ModelSetup *setup, WeightRole role, int32_t layer);

/* Copies floats to new device memory. */
const float *weight_upload(const ModelSetup *setup, const float *values, int64_t count);

#endif
