#include "time_estimate.h"

#include <math.h>

#include "llmbatch/model/cost.h"

/* Measured on one GPU: prefill attention's rate over that of the GEMMs. */
static const double attention_efficiency = 0.8;
/* Measured on Hopper: the rate of FP8 layers over that of 16-bit ones. Ampere only widens the
 * weights, and none of its cards sustains the second figure. */
static const double hopper_fp8_speedup = 1.7;
static const double least_hopper_flops = 350e12;
/* Assumed: what an all-reduce costs however small it is, and the share of a full step's arithmetic
 * that runs while one half of the step is being summed. */
static const double all_reduce_latency = 20e-6;
static const double overlapping_share = 0.4;

static double fp8_speedup(const Machine *machine) {
    return machine->flops >= least_hopper_flops ? hopper_fp8_speedup : 1;
}

static double all_reduce_seconds(const ModelConfig *config, const MemoryPlan *plan,
                                 const Machine *machine, double tokens, double steps) {
    double shards = plan->blueprint.shards;
    double token_bytes = 2 * (shards - 1) / shards * config->hidden_size * 2;
    return shards == 1
               ? 0
               : model_all_reduce_count(config) *
                     (steps * all_reduce_latency + tokens * token_bytes / machine->link_speed);
}

/* Of a step's GEMMs. It reads all the weights however few its tokens, but for experts
 * that none of them chose. Each shard also copies a token to its experts, and adds up theirs. */
static double step_seconds(const ModelConfig *config, const MemoryPlan *plan,
                           const Machine *machine, double tokens, double targets) {
    StepCost cost = model_step_cost(config, tokens, fp8_speedup(machine));
    double flops = cost.flops + targets * model_flops(config).target;
    double weight_bytes = (double)plan->weight_bytes * cost.weights_read;
    return fmax(flops / (machine->flops * plan->blueprint.shards),
                weight_bytes / machine->memory_speed) +
           cost.copied_bytes / machine->memory_speed;
}

TimeEstimate time_estimate(const ModelConfig *config, const MemoryPlan *plan, int64_t rows_at_once,
                           const Census *census, const Machine *machine) {
    double given = (double)census->given_tokens;
    double generated = (double)census->generated_tokens;

    double step_tokens = plan->blueprint.limits.max_tokens;
    double step_targets = ((double)census->targets - generated) / fmax(given, 1) * step_tokens;
    double prefill =
        given / step_tokens * step_seconds(config, plan, machine, step_tokens, step_targets) +
        census->given_pairs * model_flops(config).pair /
            (attention_efficiency * machine->flops * plan->blueprint.shards);
    double prefill_links = all_reduce_seconds(config, plan, machine, given, given / step_tokens);

    /* A decode step also reads each row's whole cache. */
    double batch = fmax(fmin((double)rows_at_once, (double)census->rows / machine->replicas), 1);
    double steps = generated / batch;
    double gemms = steps * step_seconds(config, plan, machine, batch, batch);
    double cache_reads = census->generated_pairs * (double)plan->state.block_bytes / BLOCK_TOKENS /
                         machine->memory_speed;

    /* Hopper's FP8 GEMMs hold every multiprocessor until they end, so NCCL has none. */
    bool overlaps = !config->has_fp8_weights || fp8_speedup(machine) == 1;
    double links = fmax(prefill_links - (overlaps ? overlapping_share * prefill : 0), 0) +
                   all_reduce_seconds(config, plan, machine, generated, steps);
    return (TimeEstimate){.seconds = (prefill + gemms + cache_reads + links) / machine->replicas,
                          .link_seconds = links / machine->replicas,
                          .fp8_speedup = fp8_speedup(machine)};
}
