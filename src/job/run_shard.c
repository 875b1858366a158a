#include "flow/flow.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/sizing.h"
#include "llmbatch/model/model.h"
#include "run.h"

static bool check_plan(const Run *run, const Worker *worker, const MemoryPlan *plan,
                       int64_t free_bytes, Error *error) {
    if (!run->site.backend->supports(&plan->geometry, error)) {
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

/* Collective over all workers. */
static MemoryPlan plan_memory(const Run *run, Worker *worker, const PlanRequest *request) {
    pulse_activity("planning its memory");
    int64_t free_bytes = run->site.backend->free_bytes(worker->device);
    MemoryPlan plan = memory_plan(request, group_index(worker->group), run->claim.shards,
                                  sizing_budget(run->options, worker->place, free_bytes));
    Error error;
    if (!check_plan(run, worker, &plan, free_bytes, &error)) {
        supervisor_fail(EXIT_REFUSED, worker->name, &error);
    }
    /* Nobody takes memory before all have measured, or reads weights for a job that is refused. */
    crew_meet(worker);
    plan.cache_blocks = (int32_t)group_minimum(worker->group, plan.cache_blocks);
    if (worker->index == 0) {
        Buffer text = {0};
        sizing_describe(&plan, &text);
        log_info("memory of each worker: %s", text.data);
        buffer_free(&text);
    }
    return plan;
}

static Model *load_shard(const Run *run, Worker *worker, const MemoryPlan *plan,
                         NumberType activation_type) {
    pulse_activity("loading weights");
    ModelSetup setup = {.backend = run->site.backend,
                        .device = worker->device,
                        .config = run->teacher->config,
                        .checkpoint = run->teacher->checkpoint,
                        .shard = plan->shard,
                        .geometry = plan->geometry,
                        .activation_type = activation_type,
                        .cache_blocks = plan->cache_blocks};
    Error error;
    Model *model = model_load(&setup, &error);
    if (!model) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    /* Taking memory can wait on the whole process, so none of it may meet a collective. */
    crew_meet_neighbours(worker);
    return model;
}

static Flow describe_flow(Run *run, const Worker *worker) {
    const Claim *claim = &run->claim;
    return (Flow){
        .options = run->options,
        .teacher = run->teacher,
        .manifest = claim->manifest,
        .leader = worker,
        .on_gpu = run->site.layout.rules.on_gpu,
        .is_resumed = claim->is_resumed,
        .rules = teacher_rules(run->teacher, run->options, claim_date(claim->manifest)),
        .origin = {.device = worker->place->device->name, .tensor_parallel_size = claim->shards},
        .tally = &run->tally,
    };
}

void run_shard(void *context, Worker *worker) {
    Run *run = context;
    const Options *options = run->options;
    PlanRequest request = sizing_request(run->teacher, options, run->site.layout.rules.on_gpu);
    MemoryPlan plan = plan_memory(run, worker, &request);
    bool leads = group_index(worker->group) == 0;
    Flow flow = describe_flow(run, worker);
    if (leads) {
        flow_start(&flow, plan.geometry.max_tokens);
    }
    Model *model = load_shard(run, worker, &plan, request.activation_type);
    Engine engine = {.backend = run->site.backend,
                     .device = worker->device,
                     .group = worker->group,
                     .pass = model_forward,
                     .model = model,
                     .options = {.geometry = plan.geometry,
                                 .cache_blocks = plan.cache_blocks,
                                 .refill = options->refill,
                                 .share_prefixes = !options->no_prefix_sharing}};
    pulse_activity("running a step");
    Error error;
    if (world_rank() == 0) {
        progress_start(&run->progress, run->claim.missing_records,
                       (int64_t)run->claim.missing.count);
    }
    if (leads) {
        flow_feed(&flow, &engine);
        flow_finish(&flow);
    } else if (!engine_follow(&engine, &error)) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    model_free(model);
}
