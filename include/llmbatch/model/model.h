/* One worker's shard of a model on its device, and the one forward pass. */
#ifndef LLMBATCH_MODEL_MODEL_H
#define LLMBATCH_MODEL_MODEL_H

#include "llmbatch/model/checkpoint.h"
#include "llmbatch/model/shard.h"

typedef struct Model Model;

/* Everything is borrowed; the config and the device must outlive the model. */
typedef struct {
    const Backend *backend;
    Device *device;
    const ModelConfig *config;
    const Checkpoint *checkpoint; /* NULL: seeded random weights */
    ModelShard shard;
    Geometry geometry;
    NumberType activation_type;
    int32_t cache_blocks;
} ModelSetup;

/* Checks that the checkpoint holds just the tensors that the config calls for, in their shapes.
 * The config learns their spelling and which are FP8. As in Transformers, a stored output head is
 * used even where the config ties it. */
MUST_CHECK bool model_match_checkpoint(ModelConfig *config, const Checkpoint *checkpoint,
                                       Error *error);

/* A shard's device memory, by kind. */
int64_t model_weight_bytes(const ModelConfig *config, const ModelShard *shard, NumberType type);
int64_t model_activation_bytes(const Geometry *geometry, NumberType type);
int64_t model_block_bytes(const ModelConfig *config, const ModelShard *shard, NumberType type);

/* The arithmetic over all shards: of a token's layers, of each token that it attends to, and of a
 * target's output head. */
typedef struct {
    double token, pair, target;
} ModelFlops;

ModelFlops model_flops(const ModelConfig *config);

/* ModelFlops' `token` with this many experts in each mixture, as the 16-bit arithmetic that would
 * take as long. */
double model_token_flops(const ModelConfig *config, double experts, double fp8_speedup);

/* If all experts are as likely: how many of a mixture's a step of `tokens` uses, and the share of
 * the layers' weights that it reads. */
double model_busy_experts(const ModelConfig *config, double tokens);
double model_share_read(const ModelConfig *config, double tokens);

/* Collective. Takes all of the worker's device memory and reads its slice of the weights. */
Model *model_load(const ModelSetup *setup, Error *error);

/* The device memory stays the device's. Accepts NULL. */
void model_free(Model *model);

/* A ForwardPass; its context is the Model. */
void model_forward(void *context, const DeviceStep *step);

#endif
