#include "llmbatch/job/sizing.h"

#include "llmbatch/base/log.h"

/* An estimate of what a context, cuBLASLt and NCCL take of a GPU before the plan's first byte. */
static const int64_t gpu_overhead_bytes = 1 * GIB;

/* For what no plan can count: graphs, and the driver's rounding of each allocation. */
static const int64_t least_reserve_bytes = 1 * GIB;

TargetFormat sizing_target_format(const Teacher *teacher, const Options *options) {
    return (TargetFormat){
        .vocab_size = teacher->vocab_size,
        .top_count = (int32_t)MIN(options->logprobs, teacher->vocab_size),
        .stored_type = options->store == STORE_FLOAT32 ? TYPE_FLOAT32 : TYPE_FLOAT16,
        .mass = options->mass,
        .draw_count = (int32_t)options->draws,
        .temperatures = options->kd_temperatures,
    };
}

PlanRequest sizing_request(const Teacher *teacher, const Options *options, bool on_gpu) {
    return (PlanRequest){
        .config = teacher->config,
        .on_gpu = on_gpu,
        .weight_type = on_gpu ? teacher->gpu_type : teacher->config->weight_type,
        .activation_type = on_gpu ? teacher->gpu_type : TYPE_FLOAT32,
        .top_count = sizing_target_format(teacher, options).top_count,
        .draw_count = (int32_t)options->draws,
        .temperatures = options->kd_temperatures,
        .max_length = teacher->max_length,
        .max_rows = (int32_t)options->max_num_seqs,
        .max_step_tokens = (int32_t)options->max_num_batched_tokens,
    };
}

int64_t sizing_budget(const Options *options, const WorkerPlace *worker, int64_t free_bytes) {
    double reserve = (1 - options->gpu_memory_utilization) * (double)worker->device->memory_bytes;
    return MAX(free_bytes - MAX((int64_t)reserve, least_reserve_bytes), 0) / worker->device_sharers;
}

int64_t sizing_expected_budget(const Options *options, const Layout *layout) {
    int64_t least = INT64_MAX;
    for (size_t i = 0; i < layout->workers.count; i++) {
        const WorkerPlace *worker = &layout->workers.items[i];
        int64_t overhead = layout->rules.on_gpu ? gpu_overhead_bytes * worker->device_sharers : 0;
        least = MIN(least, sizing_budget(options, worker, worker->device->memory_bytes - overhead));
    }
    return least;
}

static bool can_form_replicas(const PlanRequest *request, const Layout *layout, int32_t shards,
                              Error *error) {
    return model_can_be_split(request->config, shards, error) &&
           layout_check_replicas(layout, shards, error);
}

/* Higher is better, and 0 will not do. */
static int merit(const PlanRequest *request, const Layout *layout, int32_t shards, int64_t budget) {
    Error unused;
    if (!can_form_replicas(request, layout, shards, &unused)) {
        return 0;
    }
    MemoryPlan plan = memory_plan_tightest(request, shards, budget);
    if (!memory_plan_is_roomy(&plan)) {
        return memory_plan_fits(&plan);
    }
    return layout_keeps_replicas_in_nodes(layout, shards) ? 3 : 2;
}

static bool refuse_size(const PlanRequest *request, int32_t shards, int64_t budget, Error *error) {
    Error unused;
    int32_t needed = 1;
    for (; model_can_be_split(request->config, needed, &unused); needed *= 2) {
        MemoryPlan plan = memory_plan_tightest(request, needed, budget);
        if (needed > shards && memory_plan_is_roomy(&plan)) {
            break;
        }
    }
    Error cure = {.message = "no number of them is enough"};
    if (model_can_be_split(request->config, needed, &unused)) {
        error_set(&cure, "it needs %d%s", needed,
                  request->on_gpu ? " such GPUs in one replica" : " workers with that much each");
    }
    MemoryPlan plan = memory_plan_tightest(request, shards, budget);
    return FAIL(error,
                "the model does not fit on %d %s%s: each would hold %s of weights and %s to work "
                "in, and may take %s (see --gpu-memory-utilization); %s",
                shards, request->on_gpu ? "GPU" : "CPU worker", plural(shards),
                readable_bytes(plan.weight_bytes).text, readable_bytes(plan.working_bytes).text,
                readable_bytes(budget).text, cure.message);
}

bool sizing_choose_shards(const PlanRequest *request, const Options *options, const Layout *layout,
                          int32_t preferred, int32_t *shards, Error *error) {
    int64_t budget = sizing_expected_budget(options, layout);
    if (options->tensor_parallel_size > 0) {
        *shards = (int32_t)options->tensor_parallel_size;
        return can_form_replicas(request, layout, *shards, error) &&
               (merit(request, layout, *shards, budget) > 0 ||
                refuse_size(request, *shards, budget, error));
    }
    if (preferred > 0 && merit(request, layout, preferred, budget) > 0) {
        *shards = preferred;
        return true;
    }
    int best = 0;
    int32_t workers = (int32_t)MIN(layout->workers.count, (size_t)request->config->query_heads);
    for (int32_t size = 1; size <= workers; size++) {
        int next = merit(request, layout, size, budget);
        /* Where none is roomy, the largest has the most cache. */
        if (next > best || (next == 1 && best == 1)) {
            best = next;
            *shards = size;
        }
    }
    Error unused;
    while (best == 0 && !can_form_replicas(request, layout, workers, &unused)) {
        workers--;
    }
    return best > 0 || refuse_size(request, workers, budget, error);
}

void sizing_describe(const MemoryPlan *plan, Buffer *text) {
    buffer_printf(text,
                  "%s of weights, %s to work in, %s of cache for %s tokens; up to %s rows at once "
                  "and %s tokens a step",
                  readable_bytes(plan->weight_bytes).text, readable_bytes(plan->working_bytes).text,
                  readable_bytes(plan->cache_blocks * plan->block_bytes).text,
                  readable_count(memory_plan_cache_tokens(plan)).text,
                  readable_count(plan->geometry.slots).text,
                  readable_count(plan->geometry.max_tokens).text);
}
