/* What each of a replica's tensor shards holds of a stage, and the memory that it takes.
 * Pure arithmetic. */
#ifndef LLMBATCH_MODEL_SHARD_H
#define LLMBATCH_MODEL_SHARD_H

#include "llmbatch/model/stage.h"
#include "llmbatch/model/state.h"

typedef struct {
    int32_t index, count;
} Shard;

/* Fails if one of `count` shards would be left without a head, an MLP column or a token. The
 * functions below need a count that passes. */
MUST_CHECK bool model_can_be_split(const ModelConfig *config, int32_t count, Error *error);

Blueprint model_blueprint(const ModelConfig *config, Stage stage, Shard shard, const Report *report,
                          const StepLimits *limits);

/* `type` is that of the weights that are not FP8, of the activations, or of the state. */
int64_t model_weight_bytes(const ModelConfig *config, Stage stage, Shard shard, NumberType type);
int64_t model_activation_bytes(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                               int32_t tokens);
StatePlan model_state_plan(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                           int32_t max_length);

#endif
