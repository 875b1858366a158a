/* Top-k and top-p by radix select, with no sort of the vocabulary.
 *
 * Both ask for the greatest threshold with a certain weight at or above it; a token weighs 1 for
 * top-k, and its probability in fixed point for top-p. The threshold's 32 bits come 11 at a time.
 * For each digit, a block fills its target's histogram in shared memory, the shards add theirs, and
 * a warp finds the bin where the weight is reached. Sums of integers are the same in any order. */
#include <cfloat>

#include "../collectives/communicator.h"
#include "select.cuh"

namespace gpu {

struct Digit {
    int32_t filter;
    int known_bits;

    DEVICE_INLINE int shift() const {
        return max(32 - known_bits - HISTOGRAM_BITS, 0);
    }
};

static __global__ void __launch_bounds__(PASS_THREADS) begin_searches(Chunk chunk) {
    float maximum = -INFINITY;
    if (target_filters(&chunk.targets[blockIdx.x])) {
        pass_over_logits(chunk, [&](float logit, int, int) { maximum = fmaxf(maximum, logit); });
    }
    maximum = block_reduce<PASS_THREADS>(maximum, Maximum());
    if (threadIdx.x == 0) {
        chunk.maxima[blockIdx.x] = maximum;
        chunk.searches[blockIdx.x] = {};
    }
}

static __global__ void __launch_bounds__(PASS_THREADS) fill_histogram(Chunk chunk, Digit digit) {
    /* In halves, because shared memory has no 64-bit atomic addition of its own. */
    __shared__ uint32_t lows[HISTOGRAM_BINS], highs[HISTOGRAM_BINS];
    const StepTarget target = chunk.targets[blockIdx.x];
    if (!(target_filters(&target) & digit.filter)) {
        return;
    }
    for (int bin = threadIdx.x; bin < HISTOGRAM_BINS; bin += PASS_THREADS) {
        lows[bin] = highs[bin] = 0;
    }
    __syncthreads();

    const FilterSearch search = chunk.searches[blockIdx.x];
    const uint32_t least = max(search.prefix, search.floor);
    const uint32_t greatest = search.prefix | UINT32_MAX >> digit.known_bits;
    const float maximum = chunk.maxima[blockIdx.x];
    const float scale = fminf(LOG2_E / target.sampling.temperature, FLT_MAX);
    pass_over_logits(chunk, [&](float logit, int, int) {
        uint32_t order = ordered(logit);
        if (order < least || order > greatest) {
            return;
        }
        uint32_t bin = (order - search.prefix) >> digit.shift();
        if (digit.filter == FILTER_TOP_K) {
            atomicAdd(&lows[bin], 1);
            return;
        }
        uint64_t weight =
            __float2ull_rz(power_of_two((logit - maximum) * scale) * BEST_TOKEN_WEIGHT);
        if (weight) {
            /* This addition's carry out of the low half goes to the high half with the rest. */
            uint32_t low_before = atomicAdd(&lows[bin], uint32_t(weight));
            auto high = uint32_t((weight + low_before) >> 32);
            if (high) {
                atomicAdd(&highs[bin], high);
            }
        }
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < HISTOGRAM_BINS; bin += PASS_THREADS) {
        chunk.histograms[blockIdx.x * HISTOGRAM_BINS + bin] =
            uint64_t(highs[bin]) << 32 | lows[bin];
    }
}

/* One warp. Lane 0 has the highest bins. */
static __global__ void read_digit(Chunk chunk, Digit digit) {
    constexpr int LANE_BINS = HISTOGRAM_BINS / WARP;
    const StepTarget target = chunk.targets[blockIdx.x];
    if (!(target_filters(&target) & digit.filter)) {
        return;
    }
    FilterSearch search = chunk.searches[blockIdx.x];
    const uint64_t *histogram = chunk.histograms + blockIdx.x * HISTOGRAM_BINS;
    uint32_t bin = HISTOGRAM_BINS - 1 - threadIdx.x * LANE_BINS;
    uint64_t own = 0;
    for (int i = 0; i < LANE_BINS; i++) {
        own += histogram[bin - i];
    }
    uint64_t through_own = inclusive_scan(own);
    uint64_t total = __shfl_sync(ALL_LANES, through_own, WARP - 1);
    if (digit.known_bits == 0) {
        search.wanted = digit.filter == FILTER_TOP_K
                            ? MIN(uint64_t(target.sampling.top_k), total)
                            : uint64_t(fmax(ceil(double(total) * target.sampling.top_p), 1.0));
    }
    /* Only the lane in whose bins the weight is reached goes on. */
    if (through_own - own >= search.wanted || through_own < search.wanted) {
        return;
    }
    for (search.wanted -= through_own - own; histogram[bin] < search.wanted; bin--) {
        search.wanted -= histogram[bin];
    }
    search.prefix |= bin << digit.shift();
    /* After the last digit the prefix is the threshold, and the next filter's floor. */
    chunk.searches[blockIdx.x] = digit.shift() ? search : FilterSearch{0, 0, search.prefix};
}

void find_filter_floors(Device *device, const Chunk &chunk, int32_t filters) {
    launch(device, begin_searches, {chunk.count, PASS_THREADS}, chunk);
    all_maximum(device, chunk.maxima, chunk.count);
    for (int32_t filter : {FILTER_TOP_K, FILTER_TOP_P}) {
        for (int known_bits = 0; (filters & filter) && known_bits < 32;
             known_bits += HISTOGRAM_BITS) {
            Digit digit = {filter, known_bits};
            launch(device, fill_histogram, {chunk.count, PASS_THREADS}, chunk, digit);
            all_sum_integers(device, chunk.histograms, int64_t(chunk.count) * HISTOGRAM_BINS);
            launch(device, read_digit, {chunk.count, WARP}, chunk, digit);
        }
    }
}

} // namespace gpu
