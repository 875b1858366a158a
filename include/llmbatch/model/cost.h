/* The work of a forward pass, from the config alone, for estimates of time. */
#ifndef LLMBATCH_MODEL_COST_H
#define LLMBATCH_MODEL_COST_H

#include "llmbatch/model/config.h"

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

#endif
