/* The stored draws, by inverse-CDF sampling, and the log normalisers at other temperatures. Both
 * come from sums of the fixed-point token weights that step.h defines. A task takes one target.
 *
 * The shards exchange their totals, so each knows which of the draws' points fall in its part of
 * the CDF. It keeps a total for each run of LOGIT_RUN logits, and reads again only the runs that
 * hold a point. */
#include "llmbatch/base/random.h"
#include "select.h"

/* In whole vectors: cpu_measure_statistics() has padded the row with -inf. */
static int32_t run_length(const Device *device, int32_t run) {
    return (int32_t)round_up(MIN(LOGIT_RUN, device->id_count - run * LOGIT_RUN), SUM_LANES);
}

/* Also leaves each run's total in `run_totals`. */
static uint64_t weigh_all(const Chunk *chunk, int64_t row, float temperature) {
    const Device *device = chunk->device;
    uint64_t *run_totals = chunk->memory->run_totals + row * chunk->memory->run_count;
    uint64_t total = 0;
    for (int32_t run = 0; run * LOGIT_RUN < device->id_count; run++) {
        run_totals[run] = device->kernels->total_weight(
            chunk_logits(chunk, row) + (int64_t)run * LOGIT_RUN, run_length(device, run),
            chunk->memory->verdicts[row].mass.maximum, temperature);
        total += run_totals[run];
    }
    return total;
}

static void total_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    const Blueprint *blueprint = &chunk->device->blueprint;
    const Temperatures *temperatures = &blueprint->report.temperatures;
    uint64_t *totals = weight_totals(chunk, row);
    memset(totals, 0, (size_t)weight_total_count(blueprint) * sizeof *totals);
    if (chunk->memory->verdicts[row].token == NO_TOKEN) {
        return;
    }
    for (int32_t i = 0; i < temperatures->count; i++) {
        totals[i] = weigh_all(chunk, row, (float)temperatures->values[i]);
    }
    if (blueprint->report.draw_count > 0) {
        totals[temperatures->count + group_index(chunk->device->group)] = weigh_all(chunk, row, 1);
    }
}

static int compare_points(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static void draw_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    const Device *device = chunk->device;
    const int32_t count = device->blueprint.report.draw_count;
    Ranked *drawn = chunk->memory->stored_draws + row * count;
    memset(drawn, 0, (size_t)count * sizeof *drawn);

    const uint64_t *shard_totals =
        weight_totals(chunk, row) + device->blueprint.report.temperatures.count;
    uint64_t total = 0;
    uint64_t before = 0; /* the weight of all lower ids */
    for (int32_t shard = 0; shard < device->blueprint.shards; shard++) {
        before = shard == group_index(device->group) ? total : before;
        total += shard_totals[shard];
    }
    uint64_t points[MAX_DRAW_COUNT];
    int32_t next = 0; /* once the points are sorted, the first that is no earlier shard's */
    for (int32_t i = 0; i < count; i++) {
        points[i] = random_below(chunk->targets[row].key, (uint64_t)i, total);
        next += points[i] < before ? 1 : 0;
    }
    qsort(points, (size_t)count, sizeof *points, compare_points);

    const uint64_t *run_totals = chunk->memory->run_totals + row * chunk->memory->run_count;
    for (int32_t run = 0; total > 0 && next < count && run * LOGIT_RUN < device->id_count; run++) {
        uint64_t end = before + run_totals[run];
        if (points[next] < end) {
            const float *logits = chunk_logits(chunk, row) + (int64_t)run * LOGIT_RUN;
            float powers[LOGIT_RUN];
            memcpy(powers, logits, (size_t)run_length(device, run) * sizeof(float));
            device->kernels->exponentiate(powers, run_length(device, run),
                                          chunk->memory->verdicts[row].mass.maximum, 1);
            for (int32_t i = 0; next < count && points[next] < end; i++) {
                before += (uint64_t)(int64_t)(powers[i] * BEST_TOKEN_WEIGHT);
                for (; next < count && points[next] < before; next++) {
                    drawn[next] = ranked(logits[i], device->first_id + run * LOGIT_RUN + i);
                }
            }
        }
        before = end;
    }
}

void cpu_weigh(Chunk *chunk) {
    const Device *device = chunk->device;
    const Blueprint *blueprint = &device->blueprint;
    thread_pool_run(device->pool, chunk->count, total_row, chunk);
    group_sum_integers(device->group, chunk->memory->weight_totals,
                       (size_t)(chunk->count * weight_total_count(blueprint)));
    if (blueprint->report.draw_count > 0) {
        thread_pool_run(device->pool, chunk->count, draw_row, chunk);
        /* Each draw is one shard's, and the others hold a zero for it. */
        group_sum_integers(device->group, chunk->memory->stored_draws,
                           (size_t)(chunk->count * blueprint->report.draw_count));
    }
}
