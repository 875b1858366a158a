/* One worker's shard of a stage on its device, and the one forward pass. */
#ifndef LLMBATCH_MODEL_MODEL_H
#define LLMBATCH_MODEL_MODEL_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/thread_pool.h"
#include "llmbatch/model/adapter.h"
#include "llmbatch/model/checkpoint.h"
#include "llmbatch/model/shard.h"

typedef struct Model Model;

/* Everything is borrowed; the config and the device must outlive the model. */
typedef struct {
    const Backend *backend;
    Device *device;
    const ModelConfig *config;
    const Checkpoint *checkpoint; /* NULL: seeded random weights */
    const Adapter *adapter;       /* or NULL */
    ThreadPool *pool;             /* that merges and transposes; may be NULL */
    Stage stage;
    Shard shard;
    const Blueprint *blueprint;
    NumberType activation_type;
    int32_t cache_blocks, swap_blocks;
} ModelSetup;

/* Checks that the checkpoint holds just the tensors that the config calls for, in their shapes.
 * The config learns their names and which are FP8. As in Transformers, a stored output head is
 * used even where the config ties it. */
MUST_CHECK bool model_match_checkpoint(ModelConfig *config, const Checkpoint *checkpoint,
                                       Error *error);

/* Collective. Takes all of the worker's device memory, reads its slice of the weights, and loads
 * its kernels. */
Model *model_load(const ModelSetup *setup, Error *error);

/* The device memory stays the device's. Accepts NULL. */
void model_free(Model *model);

/* Makes a step's moves between the KV cache and its swap space. Its context is the Model. */
void model_swap(void *context, const Step *step);

/* Before and after a step is submitted: the residual comes from any earlier stage, and goes to any
 * later one. Collective with that stage. Their context is the Model. */
void model_receive(void *context, const Step *step);
void model_send(void *context, const Step *step);

/* A ForwardPass; its context is the Model. */
void model_forward(void *context, const DeviceStep *step);

#endif
