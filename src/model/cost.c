#include "llmbatch/model/cost.h"

#include <math.h>

#include "sublayers/sublayer.h"

/* An expert's rows fill whole tiles of 128, so on average this many are wasted. */
static const double idle_expert_rows = 64;

/* The values in a sublayer's matrices, with `experts` copies of those that each expert has. One in
 * FP8 counts as `fp8_worth`. */
static double matrix_values(const Sublayer *sublayer, const SublayerSlice *whole, double experts,
                            double fp8_worth) {
    double sum = 0;
    for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
        const WeightKind *kind = &sublayer->type->weights[weight];
        if (kind->form != WEIGHT_MATRIX) {
            continue;
        }
        double worth =
            (kind->is_per_expert ? experts : 1) * (sublayer->is_fp8[weight] ? fp8_worth : 1);
        for (int part = 0; part < MAX_WEIGHT_PARTS && sublayer->names[weight][part]; part++) {
            sum += worth * (double)whole->axes[kind->parts[part].rows].size *
                   (double)whole->axes[kind->parts[part].columns].size;
        }
    }
    return sum;
}

static SublayerCost own_cost(const ModelConfig *config, const Sublayer *sublayer, double tokens) {
    return sublayer->type->cost ? sublayer->type->cost(config, sublayer, tokens)
                                : (SublayerCost){0};
}

double model_sublayer_flops(const ModelConfig *config, size_t index) {
    const Sublayer *sublayer = &config->sublayers.items[index];
    if (sublayer->layer == NO_LAYER) {
        return index == 0 ? 0 : 2.0 * config->hidden_size * config->vocab_size;
    }
    SublayerSlice whole = sublayer_slice(config, sublayer, WHOLE_MODEL);
    return 2 * matrix_values(sublayer, &whole, own_cost(config, sublayer, 1).chosen_experts, 1);
}

ModelFlops model_flops(const ModelConfig *config) {
    size_t head = config->sublayers.count - 1;
    ModelFlops flops = {.target = model_sublayer_flops(config, head)};
    for (size_t i = 1; i < head; i++) {
        SublayerCost cost = own_cost(config, &config->sublayers.items[i], 1);
        flops.token += model_sublayer_flops(config, i);
        flops.pair += cost.pair_flops;
        flops.pair_values += cost.pair_values;
    }
    return flops;
}

/* Of a token and one that it attends to, in a row's first `length` tokens. */
static double pairs_within(StatePool pool, double length) {
    double reach = pool.kind == STATE_WINDOW ? fmin(pool.window, length) : length;
    return reach * (length - reach / 2);
}

AttentionCost model_attention_cost(const ModelConfig *config, double from, double to) {
    double flops = 0;
    double absorbed_flops = 0;
    double values_read = 0;
    double token_values = 0;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        const Sublayer *sublayer = &config->sublayers.items[i];
        StatePool pool = sublayer_slice(config, sublayer, WHOLE_MODEL).pool;
        SublayerCost cost = own_cost(config, sublayer, 1);
        double pairs = pairs_within(pool, to) - pairs_within(pool, from);
        flops += pairs * cost.pair_flops;
        absorbed_flops += pairs * cost.absorbed_flops;
        values_read += pairs * cost.pair_values;
        token_values += cost.pair_values;
    }
    return (AttentionCost){.flops = flops,
                           .tokens_read = values_read / fmax(token_values, 1),
                           .absorbed_flops = absorbed_flops};
}

/* Of a sublayer's experts, those that a shard has any of. */
static double held_share(const ModelConfig *config, const Sublayer *sublayer, int32_t shards) {
    Extent experts = sublayer_slice(config, sublayer, (Shard){0, shards}).experts;
    return experts.size > 0 ? (double)experts.count / (double)experts.size : 1;
}

StepCost model_step_cost(const ModelConfig *config, int32_t shards, double tokens,
                         double fp8_speedup) {
    StepCost step = {0};
    double read = 0;
    double all = 0;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        const Sublayer *sublayer = &config->sublayers.items[i];
        if (sublayer->layer != NO_LAYER) {
            SublayerSlice whole = sublayer_slice(config, sublayer, WHOLE_MODEL);
            SublayerCost cost = own_cost(config, sublayer, tokens);
            double experts = cost.chosen_experts + cost.busy_experts * idle_expert_rows / tokens;
            step.flops += 2 * tokens * matrix_values(sublayer, &whole, experts, 1 / fp8_speedup);
            step.copied_bytes += cost.copied_bytes * held_share(config, sublayer, shards);
            read += matrix_values(sublayer, &whole, cost.busy_experts, 1);
            all += matrix_values(sublayer, &whole, (double)whole.experts.size, 1);
        }
    }
    step.weights_read = read / all;
    return step;
}

int32_t model_all_reduce_count(const ModelConfig *config) {
    return (int32_t)config->sublayers.count - 1; /* the head adds nothing */
}
