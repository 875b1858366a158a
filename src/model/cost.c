#include "llmbatch/model/cost.h"

#include <math.h>

#include "tensors.h"

/* The weights of all layers' matrices, with this many experts in each mixture. One in FP8 counts
 * as `fp8_worth`. */
static double layer_weights(const ModelConfig *config, double experts, double fp8_worth) {
    const double head = config->head_size;
    const double mlps[2][ROLE_COUNT] = {
        {[GATE_UP] = 2.0 * config->mlp_size, [DOWN] = config->mlp_size},
        {[ROUTER] = config->arithmetic.expert_count,
         [EXPERT_GATE_UP] = 2 * experts * config->expert_size,
         [EXPERT_DOWN] = experts * config->expert_size},
    };
    const double attention[ROLE_COUNT] = {
        [QKV] = (config->query_heads + 2 * config->kv_heads) * head,
        [OUTPUT] = config->query_heads * head,
    };
    double sum = 0;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        for (WeightRole role = FIRST_LAYER_ROLE; role < ROLE_COUNT; role++) {
            sum += (attention[role] + mlps[config->layers[layer].has_experts][role]) *
                   (role_is_fp8(config, role, layer) ? fp8_worth : 1);
        }
    }
    return sum * config->hidden_size;
}

ModelFlops model_flops(const ModelConfig *config) {
    return (ModelFlops){.token = model_token_flops(config, config->arithmetic.experts_per_token, 1),
                        .pair = 4.0 * config->query_heads * config->head_size * config->layer_count,
                        .target = 2.0 * config->hidden_size * config->vocab_size};
}

double model_token_flops(const ModelConfig *config, double experts, double fp8_speedup) {
    return 2 * layer_weights(config, experts, 1 / fp8_speedup);
}

double model_busy_experts(const ModelConfig *config, double tokens) {
    double experts = config->arithmetic.expert_count;
    return experts * (1 - pow(1 - config->arithmetic.experts_per_token / fmax(experts, 1), tokens));
}

double model_share_read(const ModelConfig *config, double tokens) {
    return layer_weights(config, model_busy_experts(config, tokens), 1) /
           layer_weights(config, config->arithmetic.expert_count, 1);
}
