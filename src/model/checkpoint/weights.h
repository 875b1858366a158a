/* A shard's weights on their way onto a device. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_WEIGHTS_H
#define LLMBATCH_MODEL_CHECKPOINT_WEIGHTS_H

#include "llmbatch/model/model.h"
#include "read_ahead.h"
#include "tensors.h"

/* Notes the bytes that loading the sublayer's weights will touch. */
void weights_want(const ModelSetup *setup, const Sublayer *sublayer, ReadAhead *ahead);

/* Failures stick to the device. */
Weight weight_load(const ModelSetup *setup, const Sublayer *sublayer, int weight);

/* Copies floats to new device memory. */
const float *weight_upload(const ModelSetup *setup, const float *values, int64_t count);

#endif
