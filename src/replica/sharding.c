#include "llmbatch/replica/sharding.h"

#include <inttypes.h>
#include <math.h>

#include "llmbatch/base/log.h"

/* An estimate of what a context, cuBLASLt and NCCL take of a GPU before the plan's first byte. */
static const int64_t gpu_overhead_bytes = 1 * GIB;

/* For what no plan can count: graphs, and the driver's rounding of each allocation. */
static const int64_t least_reserve_bytes = 1 * GIB;

/* A larger replica must save more than this, since the links' time is the least sure part of an
 * estimate, and connecting them takes seconds. */
static const double worthwhile_share = 0.05;
static const double worthwhile_seconds = 10;

enum { MOST_WORKERS_ADVISED = 256 };
/* A replica may have so many times the workers of the first that is roomy, or else this many.
 * Weighing every size up to a thousand GPUs would take minutes. */
enum { MOST_GROWTH = 4, WORKERS_ALWAYS_WEIGHED = 16 };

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

static bool can_form_replicas(const JobOutline *job, ReplicaSize size, Error *error) {
    const ModelConfig *config = job->request->config;
    int32_t most_stages = model_most_stages(config);
    if (size.stages > most_stages) {
        return FAIL(error, "the model's layers make at most %d pipeline stage%s, not %d",
                    most_stages, plural(most_stages), size.stages);
    }
    return model_can_be_split(config, size.shards, error) &&
           layout_check_replicas(job->layout, size, error);
}

typedef enum { TOO_SMALL, CRAMPED, ROOMY, ROOMY_IN_NODES } Merit;

typedef struct {
    ReplicaSize size;
    MemoryPlan plan;
    Merit merit;
} Candidate;

typedef ARRAY(Candidate) Candidates;

static Candidate weigh(const JobOutline *job, ReplicaSize size, int64_t budget) {
    Candidate one = {size, memory_plan_tightest(job->request, size, budget), TOO_SMALL};
    if (memory_plan_is_roomy(&one.plan)) {
        one.merit = layout_keeps_in_nodes(job->layout, size.shards) ? ROOMY_IN_NODES : ROOMY;
    } else if (memory_plan_fits(&one.plan)) {
        one.merit = CRAMPED;
    }
    return one;
}

/* The sizes that can be formed and agree with `wanted`: by their workers, and then their stages. */
static Candidates list_candidates(const JobOutline *job, ReplicaSize wanted, int64_t budget) {
    Candidates list = {0};
    int32_t most = (int32_t)job->layout->workers.count;
    for (int32_t workers = 1; workers <= most; workers++) {
        for (int32_t stages = 1; stages <= workers; stages++) {
            ReplicaSize size = {workers / stages, stages};
            Error unused;
            if (replica_workers(size) == workers &&
                (wanted.shards == 0 || wanted.shards == size.shards) &&
                (wanted.stages == 0 || wanted.stages == stages) &&
                can_form_replicas(job, size, &unused)) {
                Candidate one = weigh(job, size, budget);
                ARRAY_PUSH(&list, one);
                if (one.merit >= ROOMY) {
                    most = MIN(most, MAX(MOST_GROWTH * workers, WORKERS_ALWAYS_WEIGHED));
                }
            }
        }
    }
    return list;
}

/* The first of the best; where none is roomy, the one with the most cache. NULL if none fits. */
static const Candidate *smallest_good(const Candidates *list) {
    const Candidate *best = NULL;
    for (size_t i = 0; i < list->count; i++) {
        const Candidate *one = &list->items[i];
        Merit so_far = best ? best->merit : TOO_SMALL;
        if (one->merit > so_far || (one->merit == CRAMPED && so_far == CRAMPED &&
                                    one->plan.cache_blocks >= best->plan.cache_blocks)) {
            best = one;
        }
    }
    return best;
}

/* Shards alone if the heads allow, and else as few stages as they do. A size of 0 if neither. */
static ReplicaSize size_of_workers(const ModelConfig *config, int32_t workers) {
    Error unused;
    ReplicaSize size = {workers, 1};
    while (size.shards > 1 && !model_can_be_split(config, size.shards, &unused)) {
        size = (ReplicaSize){size.shards / 2, size.stages * 2};
    }
    return size.stages <= model_most_stages(config) ? size : (ReplicaSize){0};
}

/* The least power of two above `too_few` whose plan is good enough, or 0. */
static int32_t fewest_workers(const PlanRequest *request, int32_t too_few, int64_t budget,
                              bool (*is_enough)(const MemoryPlan *)) {
    for (int32_t workers = 1; workers <= MOST_WORKERS_ADVISED; workers *= 2) {
        ReplicaSize size = size_of_workers(request->config, workers);
        if (workers > too_few && size.shards > 0) {
            MemoryPlan plan = memory_plan_tightest(request, size, budget);
            if (is_enough(&plan)) {
                return workers;
            }
        }
    }
    return 0;
}

/* Each round finds a worker whose blocks are larger, if one is. */
static int64_t least_cache_bytes(const PlanRequest *request, ReplicaSize size, int64_t budget) {
    PlanRequest capped = *request;
    capped.max_cache_bytes = 0;
    for (int64_t least = 1; least > capped.max_cache_bytes;) {
        capped.max_cache_bytes = least;
        StatePlan state = memory_plan_tightest(&capped, size, budget).state;
        least = (state_row_blocks(&state, 1) + 1) * state.block_bytes;
    }
    return capped.max_cache_bytes;
}

static bool refuse_size(const PlanRequest *request, const Candidate *largest, int64_t budget,
                        Error *error) {
    const MemoryPlan plan = largest->plan;
    const int32_t workers = replica_workers(largest->size);
    int64_t least_bytes = least_cache_bytes(request, largest->size, budget);
    if (request->max_cache_bytes > 0 && request->max_cache_bytes < least_bytes) {
        return FAIL(error, "--kv-cache-memory-bytes must be at least %" PRId64 " for this model",
                    least_bytes);
    }
    PlanRequest unbound = *request;
    unbound.max_rows = 0;
    const MemoryPlan smaller = memory_plan_tightest(&unbound, largest->size, budget);
    if (memory_plan_fits(&smaller)) {
        return FAIL(error,
                    "--max-num-seqs %d is too many: a worker would need %s to work in, beside %s "
                    "of weights, and may take %s. Without it, %d rows run at once",
                    request->max_rows, readable_bytes(plan.working_bytes).text,
                    readable_bytes(plan.weight_bytes).text, readable_bytes(budget).text,
                    smaller.blueprint.limits.slots);
    }
    int32_t fitting = fewest_workers(request, workers, budget, memory_plan_fits);
    int32_t roomy = fewest_workers(request, workers, budget, memory_plan_is_roomy);
    Error cure = {.message = "no number of them is enough"};
    Error more = {.message = ""};
    if (roomy > fitting) {
        error_set(&more, ", and %d for a useful batch%s", roomy,
                  request->max_cache_bytes > 0 ? " within --kv-cache-memory-bytes" : "");
    }
    if (fitting > 0) {
        error_set(&cure, "it needs %d%s%s", fitting,
                  request->on_gpu ? " such GPUs in one replica" : " workers with that much each",
                  more.message);
    }
    return FAIL(error,
                "the model does not fit on %d %s%s: each would hold %s of weights and %s to work "
                "in, and may take %s (see --gpu-memory-utilization); %s",
                workers, request->on_gpu ? "GPU" : "CPU worker", plural(workers),
                readable_bytes(plan.weight_bytes).text, readable_bytes(plan.working_bytes).text,
                readable_bytes(budget).text, cure.message);
}

/* INFINITY for one that will not do. One that is smaller than `roomy` does only if no row can be
 * too long for it, since a sample may have missed the longest. */
static double seconds_of(const JobOutline *job, const Candidate *one, const Candidate *roomy) {
    if (one->merit == TOO_SMALL) {
        return INFINITY;
    }
    int64_t room = state_longest_row(&one->plan.state, one->plan.cache_blocks);
    bool is_smaller =
        one->plan.cache_blocks < roomy->plan.cache_blocks && one->merit < roomy->merit;
    if (is_smaller && room < job->request->max_length - 1) {
        return INFINITY;
    }
    /* Sums across nodes count twice: other jobs share the network, and its speed is a guess. */
    TimeEstimate time = time_estimate(job, &one->plan);
    bool keeps_in_nodes = layout_keeps_in_nodes(job->layout, one->size.shards);
    return time.seconds + (keeps_in_nodes ? 0 : time.link_seconds);
}

static const Candidate *fastest(const JobOutline *job, const Candidates *list,
                                const Candidate *roomy) {
    double *seconds = NEW_ARRAY(double, list->count);
    double least = INFINITY;
    for (size_t i = 0; i < list->count; i++) {
        seconds[i] = seconds_of(job, &list->items[i], roomy);
        least = fmin(least, seconds[i]);
    }
    size_t first = 0;
    while (seconds[first] > least * (1 + worthwhile_share) + worthwhile_seconds) {
        first++;
    }
    free(seconds);
    return &list->items[first];
}

static bool choose_as_wanted(const JobOutline *job, ReplicaSize wanted, ReplicaSize *size,
                             Error *error) {
    if (!can_form_replicas(job, (ReplicaSize){MAX(wanted.shards, 1), MAX(wanted.stages, 1)},
                           error)) {
        return false;
    }
    int64_t budget = sharding_expected_budget(job->request, job->layout);
    Candidates list = list_candidates(job, wanted, budget);
    REQUIRE(list.count > 0);
    const Candidate *chosen = smallest_good(&list);
    if (chosen && job->request->on_gpu && job->workload && job->workload->count > 0) {
        chosen = fastest(job, &list, chosen);
    }
    const Candidate *lightest = list.items;
    for (size_t i = 0; i < list.count; i++) {
        lightest = list.items[i].plan.weight_bytes < lightest->plan.weight_bytes ? &list.items[i]
                                                                                 : lightest;
    }
    if (chosen) {
        *size = chosen->size;
    }
    bool ok = chosen || refuse_size(job->request, lightest, budget, error);
    free(list.items);
    return ok;
}

bool sharding_choose(const JobOutline *job, int32_t preferred, ReplicaSize *size, Error *error) {
    ReplicaSize wanted = job->request->size;
    if (!job->request->on_gpu) {
        wanted.stages = MAX(wanted.stages, 1);
    }
    Error unused;
    return (wanted.shards == 0 && preferred > 0 &&
            choose_as_wanted(job, (ReplicaSize){preferred, wanted.stages}, size, &unused)) ||
           choose_as_wanted(job, wanted, size, error);
}

bool sharding_list(const JobOutline *job, ReplicaSizes *sizes, Error *error) {
    ReplicaSize unused;
    if (!choose_as_wanted(job, job->request->size, &unused, error)) {
        return false;
    }
    Candidates list = list_candidates(job, job->request->size,
                                      sharding_expected_budget(job->request, job->layout));
    for (size_t i = 0; i < list.count; i++) {
        if (list.items[i].merit != TOO_SMALL) {
            ARRAY_PUSH(sizes, list.items[i].size);
        }
    }
    free(list.items);
    return true;
}
