#include "llmbatch/replica/sharding.h"

#include <inttypes.h>
#include <math.h>

#include "llmbatch/base/log.h"

/* An estimate of what a context, cuBLASLt and NCCL take of a GPU before the plan's first byte. */
static const int64_t gpu_overhead_bytes = 1 * GIB;

/* For what no plan can count: graphs, and the driver's rounding of each allocation. */
static const int64_t least_reserve_bytes = 1 * GIB;

/* More shards must save more than this, since the links' time is the least sure part of an
 * estimate, and connecting them takes seconds. */
static const double worthwhile_share = 0.05;
static const double worthwhile_seconds = 10;

int64_t sharding_budget(const PlanRequest *request, const WorkerPlace *worker, int64_t free_bytes) {
    double reserve = (1 - request->memory_utilization) * (double)worker->device->memory_bytes;
    return MAX(free_bytes - MAX((int64_t)reserve, least_reserve_bytes), 0) / worker->device_sharers;
}

int64_t sharding_expected_budget(const PlanRequest *request, const Layout *layout) {
    int64_t least = INT64_MAX;
    for (size_t i = 0; i < layout->workers.count; i++) {
        const WorkerPlace *worker = &layout->workers.items[i];
        int64_t overhead = layout->rules.on_gpu ? gpu_overhead_bytes * worker->device_sharers : 0;
        least =
            MIN(least, sharding_budget(request, worker, worker->device->memory_bytes - overhead));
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
    MemoryPlan plan = memory_plan_tightest(request, shards, budget);
    int64_t least_bytes = (plan.state.table_count + 1) * plan.state.block_bytes;
    if (request->max_cache_bytes > 0 && request->max_cache_bytes < least_bytes) {
        return FAIL(error, "--kv-cache-memory-bytes must be at least %" PRId64 " for this model",
                    least_bytes);
    }
    Error unused;
    int32_t needed = 1;
    for (; model_can_be_split(request->config, needed, &unused); needed *= 2) {
        MemoryPlan larger = memory_plan_tightest(request, needed, budget);
        if (needed > shards && memory_plan_is_roomy(&larger)) {
            break;
        }
    }
    Error cure = {.message = "no number of them is enough"};
    if (model_can_be_split(request->config, needed, &unused)) {
        error_set(&cure, "it needs %d%s", needed,
                  request->on_gpu ? " such GPUs in one replica" : " workers with that much each");
    }
    return FAIL(error,
                "the model does not fit on %d %s%s: each would hold %s of weights and %s to work "
                "in, and may take %s (see --gpu-memory-utilization); %s",
                shards, request->on_gpu ? "GPU" : "CPU worker", plural(shards),
                readable_bytes(plan.weight_bytes).text, readable_bytes(plan.working_bytes).text,
                readable_bytes(budget).text, cure.message);
}

/* INFINITY for a size that will not do. One below `roomy` does only if no row can be too long for
 * it, since a sample may have missed the longest. */
static double seconds_at(const JobOutline *job, int32_t shards, int32_t roomy, int64_t budget) {
    if (merit(job->request, job->layout, shards, budget) == 0) {
        return INFINITY;
    }
    MemoryPlan plan = memory_plan_tightest(job->request, shards, budget);
    int64_t room = state_longest_row(&plan.state, plan.cache_blocks);
    if (shards < roomy && room < job->request->max_length - 1) {
        return INFINITY;
    }
    return time_estimate(job, &plan).seconds;
}

static int32_t fastest_size(const JobOutline *job, int32_t roomy, int64_t budget) {
    int32_t workers = (int32_t)job->layout->workers.count;
    double least = INFINITY;
    for (int32_t size = 1; size <= workers; size++) {
        least = fmin(least, seconds_at(job, size, roomy, budget));
    }
    double enough = least * (1 + worthwhile_share) + worthwhile_seconds;
    int32_t size = 1;
    while (seconds_at(job, size, roomy, budget) > enough) {
        size++;
    }
    return size;
}

bool sharding_choose(const JobOutline *job, int32_t preferred, int32_t *shards, Error *error) {
    const PlanRequest *request = job->request;
    const Layout *layout = job->layout;
    int64_t budget = sharding_expected_budget(request, layout);
    if (request->shards > 0) {
        *shards = request->shards;
        return can_form_replicas(request, layout, *shards, error) &&
               (merit(request, layout, *shards, budget) > 0 ||
                refuse_size(request, *shards, budget, error));
    }
    if (preferred > 0 && merit(request, layout, preferred, budget) > 0) {
        *shards = preferred;
        return true;
    }
    int best = 0;
    int32_t workers = (int32_t)layout->workers.count;
    for (int32_t size = 1; size <= workers; size++) {
        int next = merit(request, layout, size, budget);
        /* Where none is roomy, the largest has the most cache. */
        if (next > best || (next == 1 && best == 1)) {
            best = next;
            *shards = size;
        }
    }
    if (best > 0 && request->on_gpu && job->workload && job->workload->count > 0) {
        *shards = fastest_size(job, *shards, budget);
    }
    Error unused;
    while (best == 0 && !can_form_replicas(request, layout, workers, &unused)) {
        workers--;
    }
    return best > 0 || refuse_size(request, workers, budget, error);
}
