/* The work of a forward pass over all shards, from the config alone, for estimates of time. */
#ifndef LLMBATCH_MODEL_COST_H
#define LLMBATCH_MODEL_COST_H

#include "llmbatch/model/config.h"

/* Of a token's layers, of each token that it attends to, and of a target's output head. */
typedef struct {
    double token, pair, target;
    double pair_values; /* that a pair reads of the KV cache */
} ModelFlops;

ModelFlops model_flops(const ModelConfig *config);

/* Of a token that is a target, in the sublayer of that index; attention to others aside. */
double model_sublayer_flops(const ModelConfig *config, size_t index);

/* Of attention, for one row's tokens from position `from` up to `to`. A layer with a window looks
 * only that far back. */
typedef struct {
    double flops;
    double tokens_read;    /* of the KV cache, if each token is decoded; a mean over the layers */
    double absorbed_flops; /* of latent attention, if each token is decoded */
} AttentionCost;

AttentionCost model_attention_cost(const ModelConfig *config, double from, double to);

/* The layers' GEMMs in one step, if all experts are as likely. */
typedef struct {
    double flops;        /* as the 16-bit arithmetic that would take as long */
    double weights_read; /* the fraction of them: a small step leaves experts unused */
    double copied_bytes; /* by each shard, to and from the experts */
} StepCost;

StepCost model_step_cost(const ModelConfig *config, int32_t shards, double tokens,
                         double fp8_speedup);

/* How often a step sums the residual's addend over the shards. */
int32_t model_all_reduce_count(const ModelConfig *config);

#endif
