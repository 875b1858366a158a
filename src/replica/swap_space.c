#include "swap_space.h"

#include "llmbatch/base/host_memory.h"
#include "llmbatch/base/log.h"

/* Rebuilding a row takes time as the square of its length, and swapping it in proportion. Pinning
 * the swap space slows the start, so short answers do without. */
enum { LONG_ANSWER_TOKENS = 2048 };
/* Bounds the list of moves that a step may carry. */
enum { MOST_SWAP_BLOCKS = 1 << 20 };
static const int64_t most_planned_bytes = 16 * GIB;

static int64_t workers_on_host(const Worker *worker) {
    const Layout *layout = worker->options->layout;
    int64_t count = 0;
    for (size_t i = 0; i < layout->workers.count; i++) {
        count += strcmp(layout->workers.items[i].rank->host, worker->place->rank->host) == 0;
    }
    REQUIRE(count > 0); /* it is one of them */
    return count;
}

/* The CPU's cache is in the host's memory already. */
static bool swapping_pays(const ReplicaOptions *options, const MemoryPlan *plan) {
    const StepLimits *limits = &plan->blueprint.limits;
    int64_t most_blocks = limits->slots * state_row_blocks(&plan->state, limits->max_length);
    return options->request.on_gpu && options->longest_answer >= LONG_ANSWER_TOKENS &&
           plan->cache_blocks <= most_blocks;
}

bool swap_space_plan(const Worker *worker, const ReplicaOptions *options, const MemoryPlan *plan,
                     int32_t *blocks, Error *error) {
    *blocks = 0;
    int64_t bytes = options->swap_bytes;
    if (bytes == 0 || (bytes == PLANNED_SWAP && !swapping_pays(options, plan))) {
        return true;
    }
    int64_t available = 0;
    if (!host_memory_available("/", &available, error)) {
        return false;
    }
    available /= workers_on_host(worker);
    if (bytes == PLANNED_SWAP) {
        /* The job's queues need the host's memory too. */
        bytes = MIN(MIN(memory_plan_cache_bytes(plan), available / 4), most_planned_bytes);
    } else if (bytes > available) {
        return FAIL(error, "--swap-space asks for %s a worker, and the host has %s free for each",
                    readable_bytes(bytes).text, readable_bytes(available).text);
    }
    int64_t fitting = MIN(bytes / plan->state.block_bytes, MOST_SWAP_BLOCKS);
    *blocks = fitting > 1 ? (int32_t)fitting : 0;
    return true;
}
