/* The stored draws, by inverse-CDF sampling, and the log normalisers at other temperatures. Both
 * come from sums of token weights. A block takes a target.
 *
 * The shards exchange their totals, so each knows which of the draws' points fall in its part of
 * the CDF. It searches the totals of its runs of 128 logits for each such point, and a warp then
 * reads that run alone. So no prefix sum over the vocabulary is ever stored. */
#include "token_weights.cuh"

#include "../collectives/communicator.h"

extern "C" {
#include "llmbatch/base/random.h"
}

namespace gpu {

constexpr int WARPS = PASS_THREADS / WARP;
constexpr int REPORT_THREADS = 128;
constexpr int32_t NO_RUN = -1;
static_assert(MAX_TEMPERATURES <= REPORT_THREADS);
static_assert((MAX_DRAW_COUNT & (MAX_DRAW_COUNT - 1)) == 0, "the sort pads to a power of two");

static __global__ void __launch_bounds__(PASS_THREADS, 2)
    weigh(Chunk chunk, const __grid_constant__ TokenWeights token_weights) {
    const Distribution whole = combine_statistics(chunk);
    if (!whole.is_finite) {
        return;
    }
    Weigher weigher;
    pass_over_logits(
        chunk, [&](float logit, int, int place) { weigher.visit(logit - whole.maximum, place); },
        [&] { weigher.end_batch(token_weights); });
    weigher.finish(token_weights, chunk.shard);
}

void weigh_logits(Device *device, const Chunk &chunk, const TokenWeights &token_weights) {
    launch(device, weigh, {chunk.count, PASS_THREADS}, chunk, token_weights);
    all_sum_integers(device, token_weights.all_totals,
                     int64_t(chunk.count) * token_weights.total_count);
}

/* A prefix sum over a shard's runs, in PASS_THREADS stretches of them, so that it fits in shared
 * memory for any vocabulary. */
struct Stretches {
    uint64_t starts[PASS_THREADS]; /* the shard's weight before each */
    uint64_t of_warp[WARPS];

    static DEVICE_INLINE int length(const TokenWeights &token_weights) {
        return (token_weights.run_count + PASS_THREADS - 1) / PASS_THREADS;
    }

    DEVICE_INLINE void fill(const TokenWeights &token_weights) {
        const int first = threadIdx.x * length(token_weights);
        uint64_t own = 0;
        for (int run = first; run < min(first + length(token_weights), token_weights.run_count);
             run++) {
            own += token_weights.run_totals()[run];
        }
        uint64_t through_own = inclusive_scan(own);
        if (threadIdx.x % WARP == WARP - 1) {
            of_warp[threadIdx.x / WARP] = through_own;
        }
        __syncthreads();
        for (int warp = 0; warp < int(threadIdx.x / WARP); warp++) {
            through_own += of_warp[warp];
        }
        starts[threadIdx.x] = through_own - own;
        __syncthreads();
    }

    /* `point` is under the shard's total, and becomes relative to the start of its run. */
    DEVICE_INLINE int32_t find_run(const TokenWeights &token_weights, uint64_t &point) const {
        int stretch = 0;
        for (int stride = PASS_THREADS / 2; stride > 0; stride /= 2) {
            stretch += starts[stretch + stride] <= point ? stride : 0;
        }
        point -= starts[stretch];
        int32_t run = stretch * length(token_weights);
        for (; point >= token_weights.run_totals()[run]; run++) {
            point -= token_weights.run_totals()[run];
        }
        return run;
    }
};

/* One warp. It computes the same weights as the Weigher, so exactly one token holds the point. */
static DEVICE_INLINE void find_token(const Chunk &chunk, float maximum, int32_t run, uint64_t point,
                                     uint64_t *draw) {
    const int first = run * RUN_LOGITS + threadIdx.x % WARP * 4;
    Floats<4> logits = {};
    if (first < chunk.vocab.count) {
        logits = Floats<4>::load(chunk.row() + first);
    }
    WeightSum own;
    uint64_t ends[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        own.add(first + i < chunk.vocab.count ? exponential(logits[i] - maximum) : 0);
        ends[i] = own.value();
    }
    const uint64_t before = inclusive_scan(own.value()) - own.value();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (point >= before + (i ? ends[i - 1] : 0) && point < before + ends[i]) {
            *draw = make_key(logits[i], chunk.vocab.first + first + i);
        }
    }
}

/* Leaves 0 for a draw that is another shard's. */
static __global__ void __launch_bounds__(PASS_THREADS)
    draw(Chunk chunk, TokenWeights token_weights) {
    __shared__ uint64_t points[MAX_DRAW_COUNT];
    __shared__ int32_t runs[MAX_DRAW_COUNT];
    __shared__ Stretches stretches;
    const Distribution whole = combine_statistics(chunk);
    if (!whole.is_finite) {
        return;
    }
    const uint64_t *shard_totals = token_weights.totals() + token_weights.temperature_count;
    uint64_t total = 0;
    uint64_t before = 0;
    for (int shard = 0; shard < chunk.shards; shard++) {
        before = shard == chunk.shard ? total : before;
        total += shard_totals[shard];
    }
    const int count = token_weights.draw_count;
    for (int i = threadIdx.x; i < count; i += PASS_THREADS) {
        points[i] = random_below(chunk.targets[blockIdx.x].key, i, total);
    }
    sort_descending(points, count);
    stretches.fill(token_weights);
    for (int i = threadIdx.x; i < count; i += PASS_THREADS) {
        uint64_t point = points[i] - before; /* wraps, and so is too large, for an earlier shard */
        runs[i] =
            point < shard_totals[chunk.shard] ? stretches.find_run(token_weights, point) : NO_RUN;
        points[i] = point;
    }
    __syncthreads();
    for (int i = threadIdx.x / WARP; i < count; i += WARPS) {
        uint64_t *key = token_weights.draws() + (count - 1 - i);
        if (runs[i] != NO_RUN) {
            find_token(chunk, whole.maximum, runs[i], points[i], key);
        } else if (threadIdx.x % WARP == 0) {
            *key = 0;
        }
    }
}

struct WeighedResults {
    char *const *results;
    int64_t ids_offset, logprobs_offset, normalizers_offset;
    Temperatures temperatures;
};

static __global__ void __launch_bounds__(REPORT_THREADS)
    write_results(Chunk chunk, TokenWeights token_weights, WeighedResults to) {
    const Distribution whole = combine_statistics(chunk);
    if (!whole.is_finite) {
        return;
    }
    const int64_t number = chunk.first + blockIdx.x;
    char *results = *to.results;
    auto *ids = reinterpret_cast<int32_t *>(results + to.ids_offset);
    auto *logprobs = reinterpret_cast<float *>(results + to.logprobs_offset);
    auto *normalizers = reinterpret_cast<float *>(results + to.normalizers_offset);
    for (int i = threadIdx.x; i < token_weights.draw_count; i += REPORT_THREADS) {
        uint64_t key = token_weights.draws()[i];
        ids[number * token_weights.draw_count + i] = key_id(key);
        logprobs[number * token_weights.draw_count + i] = whole.logprob(key_value(key));
    }
    if (int i = threadIdx.x; i < token_weights.temperature_count) {
        double mass = double(token_weights.totals()[i]) / BEST_TOKEN_WEIGHT;
        normalizers[number * token_weights.temperature_count + i] =
            float(log(mass) - whole.log_mass / to.temperatures.values[i]);
    }
}

void report_weighed(Device *device, const DeviceStep &step, const Chunk &chunk,
                    const TokenWeights &token_weights) {
    if (token_weights.draw_count) {
        launch(device, draw, {chunk.count, PASS_THREADS}, chunk, token_weights);
        all_sum_integers(device, token_weights.all_draws,
                         int64_t(chunk.count) * token_weights.draw_count);
    }
    if (chunk.shard == 0) {
        const ResultOffsets &at = device->work.result_offsets;
        WeighedResults to = {step.results, at.draw_ids, at.draw_logprobs, at.log_normalizers,
                             device->blueprint.report.temperatures};
        launch(device, write_results, {chunk.count, REPORT_THREADS}, chunk, token_weights, to);
    }
}

} // namespace gpu
