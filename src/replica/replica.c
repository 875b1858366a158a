#include "llmbatch/replica/replica.h"

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/model/model.h"
#include "llmbatch/replica/sharding.h"
#include "meeting.h"
#include "swap_space.h"

struct Replica {
    Worker *worker;
    ReplicaOptions options;
    MemoryPlan plan;
    Engine engine;
};

static Shard own_shard(const Worker *worker) {
    return (Shard){group_index(worker->shards), group_size(worker->shards)};
}

static Stage own_stage(const Worker *worker, const ModelConfig *config) {
    Stage *stages = model_cut_into_stages(config, group_size(worker->stages));
    Stage own = stages[group_index(worker->stages)];
    free(stages);
    return own;
}

/* Collective, over the replica. */
static bool plan_memory(const Worker *worker, const PlanRequest *request, MemoryPlan *plan,
                        Error *error) {
    const Backend *backend = worker->options->backend;
    int64_t free_bytes = backend->free_bytes(worker->device);
    int64_t budget = sharding_budget(request, worker->place, free_bytes);
    /* The rows at once may depend on a worker's memory, and all must have as many. */
    PlanRequest agreed = *request;
    agreed.size = worker->options->size;
    Stage stage = own_stage(worker, request->config);
    int32_t own_rows =
        memory_plan(&agreed, stage, own_shard(worker), budget).blueprint.limits.slots;
    agreed.max_rows = (int32_t)group_minimum(worker->replica, own_rows);
    *plan = memory_plan(&agreed, stage, own_shard(worker), budget);
    if (!backend->supports(&plan->blueprint, error)) {
        return false;
    }
    return memory_plan_fits(plan) ||
           FAIL(error,
                "%s of weights and %s to work in leave no room for a cache: %s of the device's %s "
                "are free. End what else uses it, or raise --gpu-memory-utilization or "
                "--tensor-parallel-size",
                readable_bytes(plan->weight_bytes).text, readable_bytes(plan->working_bytes).text,
                readable_bytes(free_bytes).text,
                readable_bytes(worker->place->device->memory_bytes).text);
}

Replica *replica_create(Worker *worker, const ReplicaOptions *options, Error *error) {
    pulse_activity("planning its memory");
    MemoryPlan plan;
    int32_t swap_blocks = 0;
    if (!plan_memory(worker, &options->request, &plan, error) ||
        !swap_space_plan(worker, options, &plan, &swap_blocks, error)) {
        return NULL;
    }
    /* Nobody takes memory before all have measured, or reads weights for a job that is refused. */
    worker_meet_all(worker);
    plan.cache_blocks = (int32_t)group_minimum(worker->replica, plan.cache_blocks);
    swap_blocks = (int32_t)group_minimum(worker->replica, swap_blocks);

    Replica *replica = NEW(Replica);
    *replica = (Replica){.worker = worker, .options = *options, .plan = plan};
    replica->engine = (Engine){.backend = worker->options->backend,
                               .device = worker->device,
                               .shards = worker->shards,
                               .stages = worker->stages,
                               .pass = model_forward,
                               .swap = model_swap,
                               .receive = model_receive,
                               .send = model_send,
                               .blueprint = &replica->plan.blueprint,
                               .options = {.limits = plan.blueprint.limits,
                                           .state = plan.state,
                                           .query_count = options->request.report.query_count,
                                           .cache_blocks = plan.cache_blocks,
                                           .swap_blocks = swap_blocks,
                                           .refill = options->refill,
                                           .share_prefixes = options->share_prefixes,
                                           .stages = plan.size.stages}};
    return replica;
}

void replica_free(Replica *replica) {
    model_free(replica->engine.model);
    free(replica);
}

bool replica_is_leader(const Replica *replica) {
    return group_index(replica->worker->replica) == 0;
}

const MemoryPlan *replica_plan(const Replica *replica) {
    return &replica->plan;
}

const SchedulerOptions *replica_scheduling(const Replica *replica) {
    return &replica->engine.options;
}

int64_t replica_longest_row(const Replica *replica) {
    return scheduler_longest_row(&replica->engine.options);
}

bool replica_load(Replica *replica, Error *error) {
    pulse_activity("loading weights");
    Worker *worker = replica->worker;
    const Adapter *adapter = replica->options.adapter;
    ModelSetup setup = {.backend = worker->options->backend,
                        .device = worker->device,
                        .config = replica->options.request.config,
                        .checkpoint = replica->options.checkpoint,
                        .adapter = adapter,
                        .pool = thread_pool_create(worker->threads),
                        .stage = own_stage(worker, replica->options.request.config),
                        .shard = own_shard(worker),
                        .blueprint = &replica->plan.blueprint,
                        .activation_type = replica->options.request.activation_type,
                        .cache_blocks = replica->plan.cache_blocks,
                        .swap_blocks = replica->engine.options.swap_blocks};
    replica->engine.model = model_load(&setup, error);
    thread_pool_free(setup.pool);
    if (!replica->engine.model) {
        return false;
    }
    /* Taking memory or loading a kernel can wait on the whole process, so neither may meet a
     * collective. */
    worker_meet_neighbours(worker);
    return true;
}

bool replica_lead(Replica *replica, const EngineClient *client, Error *error) {
    pulse_activity("running a step");
    return engine_lead(&replica->engine, client, error);
}

bool replica_follow(Replica *replica, Error *error) {
    pulse_activity("running a step");
    return engine_follow(&replica->engine, error);
}
