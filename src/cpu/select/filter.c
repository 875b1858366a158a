/* Top-k, top-p and min-p, each as the least logit that it keeps, with no sort of the vocabulary.
 *
 * The first two are a radix select. They ask for the greatest threshold with a certain weight at or
 * above it; a token weighs 1 for top-k, and its probability in fixed point for top-p. The
 * threshold's bits come 11 at a time from histograms, which a task fills for one target. These hold
 * integers, so their sum over the shards is exact. */
#include <float.h>
#include <math.h>

#include "select.h"

typedef enum { TOP_K, TOP_P } Filter;

typedef struct {
    const Chunk *chunk;
    Filter filter;
    int known_bits;
    int64_t rows[SELECT_CHUNK]; /* those that have this filter, in the order of the histograms */
} Search;

static int digit_shift(const Search *search) {
    return MAX(32 - search->known_bits - DIGIT_BITS, 0);
}

static void fill_histogram(void *context, int64_t task, int thread) {
    (void)thread;
    const Search *search = context;
    const Chunk *chunk = search->chunk;
    const Device *device = chunk->device;
    int64_t row = search->rows[task];
    const Verdict *verdict = &chunk->memory->verdicts[row];
    const float *logits = chunk_logits(chunk, row);
    uint64_t *histogram = chunk->memory->histograms + task * HISTOGRAM_BINS;
    memset(histogram, 0, HISTOGRAM_BINS * sizeof *histogram);

    float floor = order_value(MAX(verdict->prefix, order_of(verdict->floor)));
    uint32_t unknown = UINT32_MAX >> search->known_bits;
    float ceiling = order_value(MIN(verdict->prefix | unknown, order_of(verdict->ceiling)));
    int shift = digit_shift(search);
    float weights[LOGIT_RUN] = {0};
    for (int32_t first = 0; first < device->id_count; first += LOGIT_RUN) {
        int32_t places[LOGIT_RUN];
        int32_t found = device->kernels->find_between(
            logits + first, MIN(LOGIT_RUN, device->id_count - first), floor, ceiling, places);
        if (search->filter == TOP_P) {
            for (int32_t i = 0; i < found; i++) {
                weights[i] = logits[first + places[i]];
            }
            device->kernels->exponentiate(weights, found, verdict->ceiling,
                                          chunk->targets[row].sampling.temperature);
        }
        for (int32_t i = 0; i < found; i++) {
            uint32_t above_prefix = order_of(logits[first + places[i]]) - verdict->prefix;
            if (above_prefix <= unknown) { /* a ceiling of -0 lets +0 through */
                histogram[above_prefix >> shift] +=
                    search->filter == TOP_P ? (uint64_t)(int64_t)(weights[i] * BEST_TOKEN_WEIGHT)
                                            : 1;
            }
        }
    }
}

/* From the first histogram, which holds all the weight that earlier filters left. */
static uint64_t weight_wanted(Filter filter, const Sampling *sampling, const uint64_t *histogram) {
    if (filter == TOP_K) {
        return (uint64_t)sampling->top_k;
    }
    uint64_t total = 0;
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++) {
        total += histogram[bin];
    }
    return (uint64_t)fmax(ceil((double)total * sampling->top_p), 1);
}

static void read_digit(const Search *search, int64_t task) {
    const Chunk *chunk = search->chunk;
    int64_t row = search->rows[task];
    Verdict *verdict = &chunk->memory->verdicts[row];
    const uint64_t *histogram = chunk->memory->histograms + task * HISTOGRAM_BINS;
    if (search->known_bits == 0) {
        verdict->wanted = weight_wanted(search->filter, &chunk->targets[row].sampling, histogram);
    }
    uint32_t digit = HISTOGRAM_BINS - 1;
    for (; digit > 0 && histogram[digit] < verdict->wanted; digit--) {
        verdict->wanted -= histogram[digit];
    }
    verdict->prefix |= digit << digit_shift(search);
}

static void apply(const Chunk *chunk, Filter filter) {
    const Device *device = chunk->device;
    Verdict *verdicts = chunk->memory->verdicts;
    Search search = {.chunk = chunk, .filter = filter};
    int64_t count = 0;
    for (int64_t row = 0; row < chunk->count; row++) {
        const Sampling *sampling = &chunk->targets[row].sampling;
        bool is_on = filter == TOP_P ? sampling->top_p < 1
                                     : sampling->top_k > 0 &&
                                           sampling->top_k < device->blueprint.head.vocab_size;
        if (is_on && verdicts[row].sampled) {
            verdicts[row].prefix = 0;
            search.rows[count++] = row;
        }
    }
    for (; count > 0 && search.known_bits < 32; search.known_bits += DIGIT_BITS) {
        thread_pool_run(device->pool, count, fill_histogram, &search);
        group_sum_integers(device->group, chunk->memory->histograms,
                           (size_t)count * HISTOGRAM_BINS);
        for (int64_t task = 0; task < count; task++) {
            read_digit(&search, task);
        }
    }
    /* Bans may leave fewer than top_k tokens, and then the search ends below the floor. */
    for (int64_t task = 0; task < count; task++) {
        Verdict *verdict = &verdicts[search.rows[task]];
        verdict->floor = order_value(MAX(verdict->prefix, order_of(verdict->floor)));
    }
}

/* The k-th best of all is at least this shard's k-th best, which spares the search the rest.
 * The statistics know no edits. */
static float first_floor(const Chunk *chunk, int64_t row) {
    int32_t top_k = chunk->targets[row].sampling.top_k;
    bool is_known = chunk->memory->verdicts[row].sampled && top_k > 0 &&
                    chunk->targets[row].steering == NO_STEERING &&
                    top_k <= MIN(chunk->memory->best_count, chunk->device->id_count);
    return is_known ? ranked_score(own_statistics(chunk, row)->best[top_k - 1]) : -FLT_MAX;
}

void cpu_filter(const Chunk *chunk) {
    Verdict *verdicts = chunk->memory->verdicts;
    for (int64_t row = 0; row < chunk->count; row++) {
        verdicts[row].floor = first_floor(chunk, row);
    }
    apply(chunk, TOP_K);
    apply(chunk, TOP_P);
    for (int64_t row = 0; row < chunk->count; row++) {
        const Sampling *sampling = &chunk->targets[row].sampling;
        if (verdicts[row].sampled && sampling->min_p > 0) {
            float floor = verdicts[row].ceiling + sampling->temperature * logf(sampling->min_p);
            verdicts[row].floor = fmaxf(verdicts[row].floor, floor);
        }
    }
}
