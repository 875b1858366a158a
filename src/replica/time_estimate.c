/* A roofline: a step's GEMMs take the longer of their arithmetic and their read of the weights, and
 * attention and the all-reduces come on top. The number of decode steps follows from how many rows
 * the scheduler would run at once.
 *
 * With pipeline stages, a step leaves the replica each time that the busiest stage ends one. That
 * stage also receives the residual and sends it on. */
#include "llmbatch/replica/time_estimate.h"

#include <math.h>

#include "llmbatch/backend/delta_state.h"
#include "llmbatch/model/cost.h"

/* Measured on one GPU: prefill attention's rate over that of the GEMMs. */
static const double attention_efficiency = 0.8;
/* Measured on Hopper: the rate of FP8 layers over that of 16-bit ones. Other cards only widen the
 * weights. */
static const double hopper_fp8_speedup = 1.7;
/* Assumed: what an all-reduce costs however small it is. */
static const double link_latency = 20e-6;
static const double rdma_latency = 60e-6;
static const double socket_latency = 200e-6;
/* A slower network is taken to be reached through sockets. */
static const double least_rdma_speed = 4e9;
/* Measured with a stand-in for NCCL: the share of a full step's arithmetic that hides its sums. */
static const double overlapping_share = 0.15;
/* Assumed: how long drawn tokens take from the last stage, through the hosts, to the first. */
static const double round_trip_seconds = 1e-3;

typedef struct {
    double speed, latency;
} Link;

/* Within each run of that many workers. */
static Link link_within(const JobOutline *job, int32_t workers) {
    if (layout_keeps_in_nodes(job->layout, workers)) {
        return (Link){job->speeds.link, link_latency};
    }
    double speed = job->speeds.network;
    return (Link){speed, speed < least_rdma_speed ? socket_latency : rdma_latency};
}

static double fp8_speedup(const JobOutline *job) {
    bool is_hopper = gpu_is_hopper(job->speeds.flops);
    return is_hopper && !job->request->config->is_weight_only ? hopper_fp8_speedup : 1;
}

/* One replica of a job. */
typedef struct {
    const ModelConfig *config;
    const MemoryPlan *plan;
    double stages, busiest_share;
    double weight_bytes; /* of one shard, over all stages */
    double flops;        /* of all shards of a stage */
    double memory_speed, fp8_speedup;
    Link among_shards;
    Link to_neighbours[2]; /* of the stage that is worst off, the slower first */
    double peers;          /* the replicas that divide the workload, itself included */
} Machine;

static Machine machine_of(const JobOutline *job, const MemoryPlan *plan) {
    const ModelConfig *config = job->request->config;
    int32_t shards = plan->size.shards;
    double sharers = job->layout->workers.items[0].device_sharers;
    int64_t weight_bytes = model_weight_bytes(config, stage_of_whole_model(config),
                                              (Shard){0, shards}, job->request->weight_type);
    return (Machine){.config = config,
                     .plan = plan,
                     .stages = plan->size.stages,
                     .busiest_share = model_busiest_share(config, plan->size.stages),
                     .weight_bytes = (double)weight_bytes,
                     .flops = job->speeds.flops * shards / sharers,
                     .memory_speed = job->speeds.memory / sharers,
                     .among_shards = link_within(job, shards),
                     .to_neighbours = {link_within(job, replica_workers(plan->size)),
                                       link_within(job, plan->size.stages % 2 == 0
                                                            ? 2 * shards
                                                            : replica_workers(plan->size))},
                     .fp8_speedup = fp8_speedup(job),
                     .peers = (double)job->layout->workers.count / replica_workers(plan->size) *
                              job->shares};
}

static double all_reduce_seconds(const Machine *machine, double tokens) {
    double shards = machine->plan->blueprint.shards;
    double token_bytes = 2 * (shards - 1) / shards * machine->config->hidden_size * 2;
    return shards == 1 ? 0
                       : model_all_reduce_count(machine->config) *
                             (machine->among_shards.latency +
                              tokens * token_bytes / machine->among_shards.speed);
}

/* Of one stage in a step. Each shard takes its slice of the float32 residual. */
static double handover_seconds(const Machine *machine, double tokens) {
    double bytes = tokens * machine->config->hidden_size * 4 / machine->plan->size.shards;
    double seconds = 0;
    for (int32_t i = 0; i < MIN(machine->plan->size.stages - 1, 2); i++) {
        seconds += machine->to_neighbours[i].latency + bytes / machine->to_neighbours[i].speed;
    }
    return seconds;
}

/* Of a step's GEMMs. It reads all the weights however few its tokens, but for experts
 * that none of them chose. Each shard also copies a token to its experts, and adds up theirs. */
static double gemm_seconds(const Machine *machine, double tokens, double targets) {
    StepCost cost =
        model_step_cost(machine->config, machine->plan->size.shards, tokens, machine->fp8_speedup);
    double flops = cost.flops + targets * model_flops(machine->config).target;
    double weight_bytes = machine->weight_bytes * cost.weights_read;
    return fmax(flops / machine->flops, weight_bytes / machine->memory_speed) +
           cost.copied_bytes / machine->memory_speed;
}

static void add_prefill(const Machine *machine, const Workload *workload, TimeEstimate *time) {
    double given = 0;
    double scored = 0;
    double attention_flops = 0;
    for (size_t i = 0; i < workload->count; i++) {
        const RowGroup *group = &workload->items[i];
        double rows = group->rows / machine->peers;
        given += rows * group->given;
        scored += rows * group->scored;
        attention_flops += rows * model_attention_cost(machine->config, 0, group->given).flops;
    }
    double step_tokens = machine->plan->blueprint.limits.max_tokens;
    double steps = given / step_tokens;
    double arithmetic = steps * gemm_seconds(machine, step_tokens, scored / steps) +
                        attention_flops / (attention_efficiency * machine->flops);
    double hidden = overlapping_share * arithmetic;
    double links = machine->busiest_share *
                       fmax(steps * all_reduce_seconds(machine, step_tokens) - hidden, 0) +
                   steps * handover_seconds(machine, step_tokens);
    /* The stages stand idle while the first step passes through them. */
    double with_idle_stages = 1 + (machine->stages - 1) / fmax(steps, 1);
    time->seconds += (machine->busiest_share * arithmetic + links) * with_idle_stages;
    time->link_seconds += links;
}

/* Rounds in which each of `rows` gets a token. A round has a step for each stage. */
static void add_decode_steps(const Machine *machine, double rounds, double rows,
                             TimeEstimate *time) {
    double steps = rounds * machine->stages;
    double tokens = fmax(rows / machine->stages, 1);
    double links = steps * (machine->busiest_share * all_reduce_seconds(machine, tokens) +
                            handover_seconds(machine, tokens));
    time->seconds += steps * machine->busiest_share * gemm_seconds(machine, tokens, tokens) + links;
    time->link_seconds += links;
    time->seconds += machine->stages > 1 ? rounds * round_trip_seconds : 0;
}

/* Of one row, over its whole answer. Each token reads any recurrent state, and some write it.
 * With many heads on a card, latent attention takes longer to compute than to read. */
static double cache_read_seconds(const Machine *machine, const RowGroup *group) {
    const StatePlan *state = &machine->plan->state;
    double token_bytes = (double)state->block_bytes * state->table_count / BLOCK_TOKENS;
    double end = group->given + group->generated;
    AttentionCost cost = model_attention_cost(machine->config, group->given, end);
    double states_moved = group->generated * (1 + 1.0 / (DELTA_DEFERRED_UPDATES + 1));
    double bytes = cost.tokens_read * token_bytes + states_moved * (double)state->row_bytes;
    double flops = machine->busiest_share * cost.absorbed_flops;
    return fmax(bytes / machine->memory_speed, flops / (attention_efficiency * machine->flops));
}

/* The share of a batch that one row takes after so many steps: of its cache. */
static double cache_share(const Machine *machine, const RowGroup *group, double steps) {
    int64_t blocks = state_row_blocks(&machine->plan->state, llround(group->given + steps) - 1);
    return fmin((double)blocks / (machine->plan->cache_blocks - 1), 1);
}

/* Of a replica's rows, those whose answers have at least `length` tokens. */
typedef struct {
    double rows;
    double caches; /* that they fill at that length */
} Survivors;

static Survivors survivors(const Machine *machine, const Workload *workload, double length) {
    Survivors left = {0};
    for (size_t i = 0; i < workload->count; i++) {
        const RowGroup *group = &workload->items[i];
        if (group->generated >= length) {
            left.rows += group->rows / machine->peers;
            left.caches += group->rows / machine->peers * cache_share(machine, group, length);
        }
    }
    return left;
}

/* The shortest answer that is longer than `length`, or INFINITY. */
static double next_end(const Workload *workload, double length) {
    double end = INFINITY;
    for (size_t i = 0; i < workload->count; i++) {
        double generated = workload->items[i].generated;
        end = generated > length ? fmin(end, generated) : end;
    }
    return end;
}

/* A static batch takes rows until its peak would fill the cache, and runs until the last ends. */
static void add_static_batches(const Machine *machine, const Workload *workload,
                               TimeEstimate *time) {
    double batches = survivors(machine, workload, 1).rows / machine->plan->blueprint.limits.slots;
    for (size_t i = 0; i < workload->count; i++) {
        double end = fmax(workload->items[i].generated, 1);
        batches = fmax(batches, survivors(machine, workload, end).caches);
    }
    double start = 0;
    double end = next_end(workload, start);
    while (isfinite(end)) {
        double rows = fmax(survivors(machine, workload, end).rows, 1);
        double running = fmin(ceil(batches), rows);
        add_decode_steps(machine, running * (end - start), rows / running, time);
        start = end;
        end = next_end(workload, start);
    }
}

/* Rows of one length start and end in waves also with --refill, each wave as large as fits at its
 * end. But a short answer does not wait for a long one. */
static void add_continuous_batch(const Machine *machine, const Workload *workload,
                                 TimeEstimate *time) {
    double tokens = 0;
    double full_cache_steps = 0;
    double longest = 0;
    for (size_t i = 0; i < workload->count; i++) {
        const RowGroup *group = &workload->items[i];
        double generated = group->rows / machine->peers * group->generated;
        tokens += generated;
        full_cache_steps += generated * cache_share(machine, group, group->generated);
        longest = fmax(longest, group->generated);
    }
    double steps = fmax(full_cache_steps, tokens / machine->plan->blueprint.limits.slots);
    if (longest > 0) {
        steps = ceil(steps / longest) * longest;
        add_decode_steps(machine, steps, fmax(tokens / steps, 1), time);
    }
}

TimeEstimate time_estimate(const JobOutline *job, const MemoryPlan *plan) {
    Machine machine = machine_of(job, plan);
    const Workload *workload = job->workload;
    TimeEstimate time = {.fp8_speedup = machine.fp8_speedup};
    add_prefill(&machine, workload, &time);
    (job->refill ? add_continuous_batch : add_static_batches)(&machine, workload, &time);
    for (size_t i = 0; i < workload->count; i++) {
        const RowGroup *group = &workload->items[i];
        time.seconds += group->rows / machine.peers * cache_read_seconds(&machine, group);
    }
    return time;
}

double time_estimate_answers(const JobOutline *job, const MemoryPlan *plan, RowGroup group) {
    Machine machine = machine_of(job, plan);
    double batch =
        fmin(plan->blueprint.limits.slots, 1 / cache_share(&machine, &group, group.generated));
    TimeEstimate time = {0};
    add_decode_steps(&machine, group.generated / batch, batch, &time);
    return group.rows * (time.seconds + cache_read_seconds(&machine, &group));
}
