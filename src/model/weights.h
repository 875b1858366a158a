/* The table of a checkpoint's tensors, and their way onto a device. */
#ifndef LLMBATCH_MODEL_WEIGHTS_H
#define LLMBATCH_MODEL_WEIGHTS_H

#include "llmbatch/model/model.h"

/* What the forward pass reads. Tensors of one role are stacked into one weight. */
typedef enum {
    EMBEDDING,
    HEAD,
    FINAL_NORM,
    /* One in each layer: */
    ATTENTION_NORM,
    QKV,
    QKV_BIAS,
    QUERY_NORM,
    KEY_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    MLP_NORM,
    GATE_UP,
    GATE_UP_BIAS,
    DOWN,
    DOWN_BIAS,
    ROLE_COUNT,
    FIRST_LAYER_ROLE = ATTENTION_NORM,
} WeightRole;

/* One of the two, or neither where the model lacks the role. */
typedef struct {
    const Matrix *matrix;
    const float *vector;
} Weight;

/* `layer` is ignored for a role outside the layers. Failures stick to the device. */
Weight weight_load(const ModelSetup *setup, WeightRole role, int32_t layer);

/* Copies floats to new device memory. */
const float *weight_upload(const ModelSetup *setup, const float *values, int64_t count);

#endif
