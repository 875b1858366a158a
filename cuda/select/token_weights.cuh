/* Token weights: the fixed-point probabilities that step.h defines, and their sums over a row of
 * logits. Sums of integers are exact, so they are the same for any order and any sharding. */
#ifndef LLMBATCH_CUDA_SELECT_TOKEN_WEIGHTS_CUH
#define LLMBATCH_CUDA_SELECT_TOKEN_WEIGHTS_CUH

#include "select.cuh"

namespace gpu {

/* Which sums a job wants, and where they go. A kernel that indexes `scales` takes this as
 * __grid_constant__, or every thread would copy it. */
struct TokenWeights {
    int32_t temperature_count, draw_count;
    int32_t total_count, run_count; /* of a target */
    float scales[MAX_TEMPERATURES]; /* LOG2_E / temperature */
    /* LOG2_E. As a constant, it would let the compiler keep the softmax's powers for reuse here,
     * and spill registers. */
    float draw_scale;
    uint64_t *all_totals, *all_run_totals, *all_draws;

    DEVICE_INLINE uint64_t *totals() const {
        return all_totals + int64_t(blockIdx.x) * total_count;
    }

    DEVICE_INLINE uint64_t *run_totals() const {
        return all_run_totals + int64_t(blockIdx.x) * run_count;
    }

    /* As keys, ascending by id. */
    DEVICE_INLINE uint64_t *draws() const {
        return all_draws + int64_t(blockIdx.x) * draw_count;
    }
};

/* A sum of up to 2,048 token weights, as two digits of 20 bits. A conversion to an integer would
 * cost as much as the exponential, and on the same unit. Instead, adding a power of two with
 * rounding toward zero leaves a digit in the low bits of the float's mantissa. */
struct WeightSum {
    static_assert(BEST_TOKEN_WEIGHT == 0x1p40F);
    uint32_t high = 0, low = 0;

    /* `fraction` is from 0 to 1, of the best token's weight. */
    DEVICE_INLINE void add(float fraction) {
        constexpr float HIGH_BASE = 0x1p3F;  /* its last place is 2^-20 */
        constexpr float LOW_BASE = 0x1p-17F; /* and this one's 2^-40 */
        float upper = __fadd_rz(fraction, HIGH_BASE);
        /* What the high digit left of the fraction, plus LOW_BASE. */
        float lower = __fadd_rz(fraction, (HIGH_BASE + LOW_BASE) - upper);
        high += __float_as_uint(upper) - __float_as_uint(HIGH_BASE);
        low += __float_as_uint(lower) - __float_as_uint(LOW_BASE);
    }

    DEVICE_INLINE uint64_t value() const {
        return (uint64_t(high) << 20) + low;
    }

    DEVICE_INLINE uint64_t over_warp() const {
        return WeightSum{__reduce_add_sync(ALL_LANES, high), __reduce_add_sync(ALL_LANES, low)}
            .value();
    }
};

/* Called from within a pass_over_logits(). Leaves this shard's totals and those of its runs. */
struct Weigher {
    static constexpr int WARPS = PASS_THREADS / WARP;
    static constexpr int LOADS = PASS_BATCH / 4;
    static constexpr int DRAW_LANE = MAX_TEMPERATURES;
    static_assert(RUN_LOGITS == WARP * 4, "a run is what a warp takes in one load");
    static_assert(DRAW_LANE < WARP);

    float gaps[PASS_BATCH];
    int first_run = threadIdx.x / WARP;
    /* The warp's totals, one to a lane: lane i has temperature i's, and DRAW_LANE the draws'. */
    uint64_t total = 0;

    DEVICE_INLINE Weigher() {
        clear_batch();
    }

    /* The places past a row's end get no visit, and must weigh nothing. */
    DEVICE_INLINE void clear_batch() {
#pragma unroll
        for (int place = 0; place < PASS_BATCH; place++) {
            gaps[place] = -INFINITY;
        }
    }

    /* `gap` is the logit less the greatest of all shards. */
    DEVICE_INLINE void visit(float gap, int place) {
        gaps[place] = gap;
    }

    template <int COUNT> DEVICE_INLINE uint64_t warp_weight(int first_place, float scale) const {
        WeightSum sum;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            sum.add(power_of_two(gaps[first_place + i] * scale));
        }
        return sum.over_warp();
    }

    DEVICE_INLINE void end_batch(const TokenWeights &token_weights) {
        const int lane = threadIdx.x % WARP;
        if (token_weights.draw_count) {
#pragma unroll
            for (int load = 0; load < LOADS; load++) {
                uint64_t weight = warp_weight<4>(load * 4, token_weights.draw_scale);
                int run = first_run + load * WARPS;
                if (lane == DRAW_LANE && run < token_weights.run_count) {
                    token_weights.run_totals()[run] = weight;
                    total += weight;
                }
            }
            first_run += LOADS * WARPS;
        }
#pragma unroll 1
        for (int i = 0; i < token_weights.temperature_count; i++) {
            uint64_t weight = warp_weight<PASS_BATCH>(0, token_weights.scales[i]);
            total += lane == i ? weight : 0;
        }
        clear_batch();
    }

    /* The other shards' places get zeros, so that one sum over the shards completes all totals. */
    DEVICE_INLINE void finish(const TokenWeights &token_weights, int shard) const {
        __shared__ uint64_t of_thread[PASS_THREADS];
        of_thread[threadIdx.x] = total;
        __syncthreads();
        for (int i = threadIdx.x; i < token_weights.total_count; i += PASS_THREADS) {
            bool is_temperature = i < token_weights.temperature_count;
            uint64_t sum = 0;
            if (is_temperature || i == token_weights.temperature_count + shard) {
                for (int warp = 0; warp < WARPS; warp++) {
                    sum += of_thread[warp * WARP + (is_temperature ? i : DRAW_LANE)];
                }
            }
            token_weights.totals()[i] = sum;
        }
    }
};

/* measure_statistics() and weigh_logits() in one, for a lone shard, which has the row's maximum. */
void measure_and_weigh(Device *device, const Chunk &chunk, const TokenWeights &token_weights);
/* Collective. For several shards, once each has all shards' statistics. */
void weigh_logits(Device *device, const Chunk &chunk, const TokenWeights &token_weights);
/* Collective. From the totals, the stored draws and the normalisers in the results. */
void report_weighed(Device *device, const DeviceStep &step, const Chunk &chunk,
                    const TokenWeights &token_weights);

} // namespace gpu

#endif
