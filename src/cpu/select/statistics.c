/* A shard's logit statistics for a target: the softmax's sums, the top-k, and the sum of the rest.
 * A task takes one target. The top-k is a min-heap, and a vector comparison with its least keeps
 * nearly all logits from ever reaching it. */
#include <math.h>

#include "select.h"

/* Puts `token` in place of the least of a heap, which is its first. */
static void replace_least(Ranked *heap, int32_t count, Ranked token) {
    int32_t hole = 0;
    for (int32_t child = 1; child < count; child = 2 * hole + 1) {
        if (child + 1 < count && heap[child + 1] < heap[child]) {
            child++;
        }
        if (heap[child] >= token) {
            break;
        }
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = token;
}

static void find_best(const Device *device, const float *logits, Ranked *best, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        best[i] = NO_RANKED;
    }
    for (int32_t first = 0; first < device->id_count; first += LOGIT_RUN) {
        int32_t places[LOGIT_RUN];
        int32_t found = device->kernels->find_between(
            logits + first, MIN(LOGIT_RUN, device->id_count - first),
            best[0] == NO_RANKED ? -INFINITY : ranked_score(best[0]), INFINITY, places);
        for (int32_t i = 0; i < found; i++) {
            int32_t place = first + places[i];
            Ranked token = ranked(logits[place], device->first_id + place);
            if (token > best[0]) {
                replace_least(best, count, token);
            }
        }
    }
    /* Heapsort, to descending order. */
    for (int32_t left = count - 1; left > 0; left--) {
        Ranked least = best[0];
        replace_least(best, left, best[left]);
        best[left] = least;
    }
}

static void measure_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    ShardStatistics *statistics = own_statistics(chunk, row);
    const Device *device = chunk->device;
    float *logits = chunk_logits(chunk, row);
    float cap = device->blueprint.head.logit_cap;
    if (cap > 0) {
        device->kernels->soft_cap(logits, device->id_count, 1, cap);
    }
    statistics->finite = device->kernels->all_finite(logits, device->id_count);
    if (!statistics->finite) {
        return;
    }
    int64_t padded = round_up(device->id_count, SUM_LANES);
    for (int64_t i = device->id_count; i < padded; i++) {
        logits[i] = -INFINITY;
    }
    int32_t given = chunk->targets[row].token - device->first_id;
    statistics->given_logit = given >= 0 && given < device->id_count ? logits[given] : 0;
    statistics->whole = device->kernels->measure_mass(logits, padded);
    find_best(device, logits, statistics->best, chunk->memory->best_count);
    if (device->blueprint.report.top_count == 0) {
        return;
    }

    /* The rest is measured from its own maximum, so that it cannot underflow. */
    int32_t count = MIN(chunk->memory->best_count, device->id_count);
    for (int32_t i = 0; i < count; i++) {
        logits[ranked_id(statistics->best[i]) - device->first_id] = -INFINITY;
    }
    statistics->rest = device->kernels->measure_mass(logits, padded);
    for (int32_t i = 0; i < count; i++) {
        logits[ranked_id(statistics->best[i]) - device->first_id] =
            ranked_score(statistics->best[i]);
    }
}

void cpu_measure_statistics(Chunk *chunk) {
    thread_pool_run(chunk->device->pool, chunk->count, measure_row, chunk);
}
