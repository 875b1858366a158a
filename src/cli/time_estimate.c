#include "time_estimate.h"

#include <math.h>

#include "llmbatch/model/model.h"

/* Measured on one GPU: prefill attention's rate over that of the matrix products. */
static const double attention_efficiency = 0.8;
/* Assumed: what an all-reduce costs however small it is, and the share of a full step's arithmetic
 * that runs while one half of the step is being summed. */
static const double all_reduce_latency = 20e-6;
static const double overlapping_share = 0.4;

static double all_reduce_seconds(const ModelConfig *config, const MemoryPlan *plan,
                                 const Machine *machine, double tokens, double steps) {
    double shards = plan->geometry.shards;
    double token_bytes = 2 * (shards - 1) / shards * config->hidden_size * 2;
    return shards == 1
               ? 0
               : (2.0 * config->layer_count + 1) *
                     (steps * all_reduce_latency + tokens * token_bytes / machine->link_speed);
}

TimeEstimate time_estimate(const ModelConfig *config, const MemoryPlan *plan, int64_t rows_at_once,
                           const Census *census, const Machine *machine) {
    ModelFlops flops = model_flops(config);
    double rate = machine->flops * plan->geometry.shards;
    double given = (double)census->given_tokens;
    double generated = (double)census->generated_tokens;

    double prefill = (given * flops.token + ((double)census->targets - generated) * flops.target +
                      census->given_pairs * flops.pair / attention_efficiency) /
                     rate;
    double prefill_links =
        all_reduce_seconds(config, plan, machine, given, given / plan->geometry.max_tokens);

    /* A decode step reads all the weights however few its rows, but for experts that none of them
     * chose, and each row's whole cache. */
    double batch = fmax(fmin((double)rows_at_once, (double)census->rows / machine->replicas), 1);
    double steps = generated / batch;
    double step_bytes = (double)plan->weight_bytes * model_share_read(config, batch);
    double products = fmax(generated * (flops.token + flops.target) / rate,
                           steps * step_bytes / machine->memory_speed);
    double cache_reads =
        census->generated_pairs * (double)plan->block_bytes / BLOCK_TOKENS / machine->memory_speed;

    double links = fmax(prefill_links - overlapping_share * prefill, 0) +
                   all_reduce_seconds(config, plan, machine, generated, steps);
    return (TimeEstimate){.seconds = (prefill + products + cache_reads + links) / machine->replicas,
                          .link_seconds = links / machine->replicas};
}
