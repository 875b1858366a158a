/* The output head, and everything from its logits to a step's results, for SELECT_CHUNK targets at
 * a time, so that the [tokens, vocabulary] logits never exist whole. The head is sharded by
 * vocabulary, and in each part a task takes one target.
 *
 *     GEMM            the targets' rows times this shard's head
 *     statistics.c    the soft cap, and each shard's top logits and softmax sums
 *     steering.c      the edits to the logits, if a target is steered, undone after its draw
 *     filter.c        the thresholds of top-k, top-p and min-p, if a target samples
 *     sample.c        its token
 *     draws.c         the stored draws and the normalisers, if the job wants them
 *     queries.c       the logits at given ids, likewise
 *     here            the merge of the shards' statistics, and the results */
#include "select.h"

#include <math.h>

#include "../matmul/gemm.h"

_Static_assert((int)SELECT_CHUNK <= (int)CHUNK_ROWS, "a chunk's targets are packed at once");

SelectMemory *cpu_select_memory(Arena *arena, const Blueprint *blueprint) {
    int64_t rows = MIN(SELECT_CHUNK, blueprint->limits.max_targets);
    int64_t all_rows = rows * blueprint->shards;
    SelectMemory *kept = ARENA_ARRAY(arena, SelectMemory, 1);
    /* An odd number of cache lines, so that a GEMM's rows fall in different sets. */
    SelectMemory memory = {.logit_stride = round_up(blueprint->head.vocab_stride, 32) + 16,
                           .best_count = MAX(blueprint->report.top_count, 1)};
    memory.statistics_bytes =
        (int64_t)(sizeof(ShardStatistics) + (size_t)memory.best_count * sizeof(Ranked));
    memory.logits = ARENA_ARRAY(arena, float, (rows * memory.logit_stride));
    memory.all_logits = memory.logits;
    if (blueprint->report.top_count == 0 && blueprint->shards > 1) {
        memory.all_logits = ARENA_ARRAY(arena, float, (all_rows * memory.logit_stride));
    }
    memory.own_statistics = arena_take(arena, rows, (size_t)memory.statistics_bytes);
    memory.all_statistics = arena_take(arena, all_rows, (size_t)memory.statistics_bytes);
    memory.own_draws = ARENA_ARRAY(arena, Draw, rows);
    memory.draws = ARENA_ARRAY(arena, Draw, all_rows);
    memory.verdicts = ARENA_ARRAY(arena, Verdict, rows);
    memory.histograms = ARENA_ARRAY(arena, uint64_t, rows * HISTOGRAM_BINS);
    memory.cursors = ARENA_ARRAY(arena, int32_t, all_rows);
    memory.weight_totals = ARENA_ARRAY(arena, uint64_t, rows * weight_total_count(blueprint));
    memory.run_count = divide_up(blueprint->head.vocab_stride, LOGIT_RUN);
    memory.run_totals = ARENA_ARRAY(arena, uint64_t, rows * memory.run_count);
    memory.stored_draws = ARENA_ARRAY(arena, Ranked, rows * blueprint->report.draw_count);
    memory.unedited = ARENA_ARRAY(arena, float, blueprint->limits.max_edits);
    memory.unedited_last = ARENA_ARRAY(arena, float, rows);
    memory.query_bits = ARENA_ARRAY(arena, uint64_t, rows * blueprint->report.query_count);
    if (kept) {
        *kept = memory;
    }
    return kept;
}

static const ShardStatistics *statistics_of(const Chunk *chunk, int64_t shard, int64_t row) {
    const SelectMemory *memory = chunk->memory;
    return (const void *)(memory->all_statistics +
                          (shard * chunk->count + row) * memory->statistics_bytes);
}

/* The log-sum-exp merge. */
static LogitMass join_masses(LogitMass a, LogitMass b) {
    if (a.sum == 0 || b.sum == 0) {
        return a.sum == 0 ? b : a;
    }
    LogitMass high = a.maximum >= b.maximum ? a : b;
    LogitMass low = a.maximum >= b.maximum ? b : a;
    double gap = (double)low.maximum - high.maximum;
    double rescale = exp(gap);
    high.sum += low.sum * rescale;
    high.moment += (low.moment + gap * low.sum) * rescale;
    return high;
}

/* The token is the given one or the best; a draw may yet replace it. */
static Verdict reach_verdict(const Chunk *chunk, int64_t row) {
    const Blueprint *blueprint = &chunk->device->blueprint;
    const StepTarget *target = &chunk->targets[row];
    Verdict verdict = {0};
    Ranked best = NO_RANKED;
    for (int64_t shard = 0; shard < blueprint->shards; shard++) {
        const ShardStatistics *statistics = statistics_of(chunk, shard, row);
        if (!statistics->finite) {
            return (Verdict){.token = NO_TOKEN};
        }
        verdict.mass = join_masses(verdict.mass, statistics->whole);
        best = MAX(best, statistics->best[0]);
    }
    verdict.ceiling = verdict.mass.maximum;
    if (target->token == NO_TOKEN) {
        verdict.token = ranked_id(best);
        verdict.logit = ranked_score(best);
        verdict.sampled = target->sampling.temperature > 0;
    } else {
        verdict.token = target->token;
        verdict.logit =
            statistics_of(chunk, target->token / blueprint->head.vocab_stride, row)->given_logit;
    }
    return verdict;
}

/* The two are kept apart, or a large maximum would round away a logprob near 0. */
typedef struct {
    double maximum, log_sum;
} Normaliser;

static float logprob_of(double logit, Normaliser normaliser) {
    return (float)(logit - normaliser.maximum - normaliser.log_sum);
}

/* The next best token of all shards, or NO_RANKED. `cursors` count those taken from each. */
static Ranked take_best(const Chunk *chunk, int64_t row, int32_t *cursors) {
    Ranked best = NO_RANKED;
    int64_t owner = 0;
    for (int64_t shard = 0; shard < chunk->device->blueprint.shards; shard++) {
        const Ranked *list = statistics_of(chunk, shard, row)->best;
        if (cursors[shard] < chunk->memory->best_count && list[cursors[shard]] > best) {
            best = list[cursors[shard]];
            owner = shard;
        }
    }
    if (best != NO_RANKED) {
        cursors[owner]++;
    }
    return best;
}

/* Returns the tail's logprob. The tail is each shard's rest, and those of its best that missed the
 * top of the whole. */
static float report_top(const Chunk *chunk, int64_t row, Normaliser normaliser, int32_t *ids,
                        float *logprobs) {
    const Blueprint *blueprint = &chunk->device->blueprint;
    int32_t *cursors = chunk->memory->cursors + row * blueprint->shards;
    memset(cursors, 0, (size_t)blueprint->shards * sizeof *cursors);
    for (int32_t i = 0; i < blueprint->report.top_count; i++) {
        Ranked token = take_best(chunk, row, cursors);
        ids[i] = ranked_id(token);
        logprobs[i] = logprob_of(ranked_score(token), normaliser);
    }
    LogitMass tail = {0};
    for (Ranked token = take_best(chunk, row, cursors); token != NO_RANKED;
         token = take_best(chunk, row, cursors)) {
        tail = join_masses(tail, (LogitMass){.maximum = ranked_score(token), .sum = 1});
    }
    for (int64_t shard = 0; shard < blueprint->shards; shard++) {
        tail = join_masses(tail, statistics_of(chunk, shard, row)->rest);
    }
    return tail.sum > 0 ? logprob_of(tail.maximum + log(tail.sum), normaliser) : -INFINITY;
}

static void report_all(const Chunk *chunk, int64_t row, Normaliser normaliser, float *logprobs) {
    const Blueprint *blueprint = &chunk->device->blueprint;
    for (int64_t shard = 0; shard < blueprint->shards; shard++) {
        const float *logits =
            chunk->memory->all_logits + (shard * chunk->count + row) * chunk->memory->logit_stride;
        int64_t first_id = shard * blueprint->head.vocab_stride;
        int64_t count = MIN(blueprint->head.vocab_stride, blueprint->head.vocab_size - first_id);
        for (int64_t i = 0; i < count; i++) {
            logprobs[first_id + i] = logprob_of(logits[i], normaliser);
        }
    }
}

static void report_weighed(const Chunk *chunk, int64_t row, Normaliser normaliser,
                           const ResultArrays *results) {
    const Blueprint *blueprint = &chunk->device->blueprint;
    int64_t target = chunk->first_target + row;
    int64_t draws = blueprint->report.draw_count;
    for (int64_t i = 0; i < draws; i++) {
        Ranked token = chunk->memory->stored_draws[row * draws + i];
        results->draw_ids[target * draws + i] = ranked_id(token);
        results->draw_logprobs[target * draws + i] = logprob_of(ranked_score(token), normaliser);
    }
    const Temperatures *temperatures = &blueprint->report.temperatures;
    for (int64_t i = 0; i < temperatures->count; i++) {
        double total = (double)weight_totals(chunk, row)[i] / BEST_TOKEN_WEIGHT;
        results->log_normalizers[target * temperatures->count + i] =
            (float)(log(total) - normaliser.log_sum / temperatures->values[i]);
    }
}

static void report_queries(const Chunk *chunk, int64_t row, Normaliser normaliser,
                           const ResultArrays *results) {
    int64_t width = chunk->device->blueprint.report.query_count;
    int64_t first = (chunk->first_target + row) * width;
    for (int64_t i = 0; i < width; i++) {
        float logit = float_from_bits((uint32_t)chunk->memory->query_bits[row * width + i]);
        results->query_logprobs[first + i] = chunk->step->query_ids[first + i] == NO_TOKEN
                                                 ? -INFINITY
                                                 : logprob_of(logit, normaliser);
    }
}

static void report_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Chunk *chunk = context;
    const Device *device = chunk->device;
    const ResultArrays *results = &device->work.results[device->steps_submitted % STEPS_IN_FLIGHT];
    const Verdict *verdict = &chunk->memory->verdicts[row];
    int64_t target = chunk->first_target + row;
    TargetSummary *summary = &results->summaries[target];
    *summary = (TargetSummary){.token = verdict->token};
    if (verdict->token == NO_TOKEN) {
        return;
    }
    Normaliser normaliser = {verdict->mass.maximum, log(verdict->mass.sum)};
    summary->logprob = logprob_of(verdict->logit, normaliser);
    summary->entropy = (float)(normaliser.log_sum - verdict->mass.moment / verdict->mass.sum);
    report_weighed(chunk, row, normaliser, results);
    report_queries(chunk, row, normaliser, results);
    int64_t top_count = device->blueprint.report.top_count;
    if (top_count > 0) {
        summary->tail_logprob =
            report_top(chunk, row, normaliser, results->top_ids + target * top_count,
                       results->logprobs + target * top_count);
    } else {
        report_all(chunk, row, normaliser,
                   results->logprobs + target * device->blueprint.head.vocab_size);
    }
}

/* Collective. Settles the tokens that are not given, and not simply the best. */
static void draw_tokens(Chunk *chunk) {
    bool any_sampled = false;
    bool any_steered = false;
    for (int64_t row = 0; row < chunk->count; row++) {
        any_sampled |= chunk->memory->verdicts[row].sampled;
        any_steered |= chunk->targets[row].steering != NO_STEERING;
    }
    if (any_steered) {
        cpu_edit_logits(chunk);
    }
    if (any_sampled) {
        cpu_filter(chunk);
        cpu_sample(chunk);
    }
    if (any_steered) {
        cpu_restore_logits(chunk);
    }
}

static void select_chunk(Chunk *chunk) {
    const Device *device = chunk->device;
    const SelectMemory *memory = chunk->memory;
    cpu_measure_statistics(chunk);
    group_all_gather(device->group, memory->own_statistics, memory->all_statistics,
                     (size_t)(chunk->count * memory->statistics_bytes));
    for (int64_t row = 0; row < chunk->count; row++) {
        memory->verdicts[row] = reach_verdict(chunk, row);
    }
    draw_tokens(chunk);
    if (device->blueprint.report.query_count > 0) {
        cpu_gather_queries(chunk);
    }
    if (device->blueprint.report.draw_count > 0 ||
        device->blueprint.report.temperatures.count > 0) {
        cpu_weigh(chunk);
    }
    for (int64_t row = 0; row < chunk->count; row++) {
        if (chunk->targets[row].token == NO_TOKEN) {
            device->work.slots[chunk->targets[row].slot] = MAX(memory->verdicts[row].token, 0);
        }
    }
    if (memory->all_logits != memory->logits) {
        group_all_gather(device->group, memory->logits, memory->all_logits,
                         (size_t)(chunk->count * memory->logit_stride) * sizeof(float));
    }
    if (group_index(device->group) == 0) {
        thread_pool_run(device->pool, chunk->count, report_row, chunk);
    }
}

void cpu_select(Device *device, const DeviceStep *step, const void *normed, const Matrix *head) {
    const SelectMemory *memory = device->work.select;
    REQUIRE(head->use == USE_HEAD);
    REQUIRE(head->rows >= device->id_count && head->rows <= memory->logit_stride);
    for (int64_t first = 0; first < step->host->target_count; first += SELECT_CHUNK) {
        Chunk chunk = {.device = device,
                       .memory = memory,
                       .step = step->host,
                       .targets = step->host->targets + first,
                       .first_target = first,
                       .count = MIN(SELECT_CHUNK, step->host->target_count - first)};
        for (int64_t row = 0; row < chunk.count; row++) {
            const float *source = (const float *)normed + chunk.targets[row].source * head->columns;
            cpu_pack_row(device->work.packed, chunk.count, row, source, head->columns);
        }
        cpu_gemm_packed(device, chunk.count, head, memory->logits, memory->logit_stride);
        select_chunk(&chunk);
    }
}
