/* One warp's part of flash attention: 16 * ROW_TILES queries against KEYS keys at a time, with an
 * online softmax. For each run of keys:
 *
 *     score()              S = Q K' on tensor cores, and the soft cap
 *     mask()               -inf outside the causal window
 *     softmax()            the new row maxima; P = 2^(scale * S - maximum), in place of S
 *     accumulate_values()  O = rescale * O + P V on tensor cores
 *
 * S, P and O stay in registers, as the accumulator fragments that mma.cuh draws, so the score
 * matrix never reaches memory. Prefill and decode differ only in what they give to which warp.
 *
 * Batch invariance: a query's arithmetic never involves another query's, and keys that are all
 * masked change nothing, so its bits depend only on the positions at which the keys are cut. */
#ifndef LLMBATCH_CUDA_ATTENTION_WARP_ATTENTION_CUH
#define LLMBATCH_CUDA_ATTENTION_WARP_ATTENTION_CUH

#include "../common/mma.cuh"
#include "kv_cache.cuh"

namespace gpu {

/* Finite, so that a query that has seen no key yet needs no special case. */
constexpr float NO_SCORE = -1e30F;

/* From the dot product of a query and a key to an exponent of 2. With a soft cap c, the exponent is
 * after_cap * tanh(y), where 2^(before_cap * dot) = e^(2 y); without one it is after_cap * dot. */
struct ScoreScale {
    float before_cap; /* 0 without a cap */
    float after_cap;

    explicit ScoreScale(const AttentionShape &shape) {
        float cap = shape.score_cap;
        before_cap = cap != 0 ? 2 * LOG2_E * shape.score_scale / cap : 0;
        after_cap = (cap != 0 ? cap : shape.score_scale) * LOG2_E;
    }
};

template <class T, int HEAD_SIZE, int ROW_TILES, int KEYS> struct WarpAttention {
    using Rows = SharedRows<HEAD_SIZE>;
    static constexpr int LANE_ROWS = 2 * ROW_TILES;

    float output[ROW_TILES][HEAD_SIZE / 8][4] = {};
    float scores[ROW_TILES][KEYS / 8][4];
    float row_max[LANE_ROWS];      /* the greatest scaled score so far */
    float row_sum[LANE_ROWS] = {}; /* of P, over this lane's columns */
    float rescale[LANE_ROWS];      /* what the last rise of row_max multiplies earlier sums by */
    uint32_t lane = threadIdx.x % WARP;

    DEVICE_INLINE WarpAttention() {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            row_max[r] = NO_SCORE;
        }
    }

    /* A lane has LANE_ROWS of the warp's queries, and two neighbouring columns in every eight. */
    DEVICE_INLINE int row(int r) const {
        return r * 8 + lane / 4;
    }
    DEVICE_INLINE int column() const {
        return lane % 4 * 2;
    }

    /* Of this lane's r-th query, the i-th of its values in `tiles`, which is `scores` or `output`.
     * It lies in column i / 2 * 8 + column() + i % 2. */
    template <class Tiles> static DEVICE_INLINE auto &element(Tiles &tiles, int r, int i) {
        return tiles[r / 2][i / 2][r % 2 * 2 + i % 2];
    }

    DEVICE_INLINE void score(uint32_t queries, uint32_t keys, ScoreScale scale) {
        for_each_score([](float &score) { score = 0; });
        warp_gemm<T, HEAD_SIZE>(scores, queries, keys);
        if (scale.before_cap != 0) {
            cap(scale);
        }
    }

    /* Leaves tanh(y) = 1 - 2 / (1 + e^(2 y)), within 2^-22; tanh.approx has only 11 bits. */
    DEVICE_INLINE void cap(ScoreScale scale) {
        for_each_score([&](float &score) {
            float one_or_nan = fmaf(score, 0, 1); /* so that an overflow stays visible */
            score = one_or_nan - __fdividef(2, 1 + power_of_two(score * scale.before_cap));
        });
    }

    template <class Use> DEVICE_INLINE void for_each_score(Use use) {
#pragma unroll
        for (int i = 0; i < ROW_TILES * KEYS / 2; i++) {
            use(scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4]);
        }
    }

    /* Leaves this lane's r-th query the keys from `first` to `last`, counted within the tile. */
    DEVICE_INLINE void mask(int r, int first, int last) {
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++) {
            int key = i / 2 * 8 + i % 2;
            if (key < first - column() || key > last - column()) {
                element(scores, r, i) = -INFINITY;
            }
        }
    }

    /* One step of the online softmax. The scores become P, not yet divided by the row's sum. */
    DEVICE_INLINE void softmax(ScoreScale score_scale) {
        const float scale = score_scale.after_cap;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            auto score = [&](int i) -> float & {
                return element(scores, r, i);
            };
            float best = score(0);
#pragma unroll
            for (int i = 1; i < KEYS / 4; i++) {
                best = fmaxf(best, score(i));
            }
            best = fmaxf(row_max[r], lanes_reduce(best, Maximum(), 4) * scale);
            rescale[r] = power_of_two(row_max[r] - best);
            row_max[r] = best;
            row_sum[r] *= rescale[r];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                score(i) = power_of_two(fmaf(score(i), scale, -best));
                row_sum[r] += score(i);
            }
        }
    }

    DEVICE_INLINE void rescale_output() {
#pragma unroll
        for (int i = 0; i < LANE_ROWS * HEAD_SIZE / 4; i++) {
            int r = i / (HEAD_SIZE / 4);
            element(output, r, i % (HEAD_SIZE / 4)) *= rescale[r];
        }
    }

    /* P for 16 queries and 16 keys, as the left operand of an MMA. Two neighbouring accumulator
     * fragments already are one such operand, so no value changes lanes. */
    DEVICE_INLINE void pack_probabilities(uint32_t (&probabilities)[4], int tile, int group) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float(&four)[4] = scores[tile][2 * group + i / 2];
            probabilities[i] = pack_pair<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
        }
    }

    DEVICE_INLINE void accumulate_values(uint32_t values) {
        uint32_t value_offset = Rows::offset(lane % 16, lane / 16);
        rescale_output();
#pragma unroll
        for (int group = 0; group < KEYS / 16; group++) {
            uint32_t probabilities[ROW_TILES][4];
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++) {
                pack_probabilities(probabilities[tile], tile, group);
            }
#pragma unroll
            for (int across = 0; across < HEAD_SIZE / 16; across++) {
                uint32_t value[4];
                load_fragments_transposed(value, values + Rows::moved(value_offset, group, across));
#pragma unroll
                for (int tile = 0; tile < ROW_TILES; tile++) {
                    mma<T>(output[tile][2 * across], probabilities[tile], value[0], value[1]);
                    mma<T>(output[tile][2 * across + 1], probabilities[tile], value[2], value[3]);
                }
            }
        }
    }

    /* Over the four lanes that hold the row. */
    DEVICE_INLINE float total_row_sum(int r) const {
        return lanes_reduce(row_sum[r], Sum(), 4);
    }

    /* Of this lane's r-th query, the sums in columns 8 * chunk + column() and the next. */
    DEVICE_INLINE float2 pair(int r, int chunk) const {
        return {element(output, r, 2 * chunk), element(output, r, 2 * chunk + 1)};
    }
};

/* What ends every row: one over its softmax's sum. The head's sink, unless `sinks` is null, joins
 * that sum as a score that has no value. One so great that this overflows rightly gives 0. */
DEVICE_INLINE float softmax_factor(float row_max, float row_sum, const float *sinks, int head) {
    if (sinks) {
        row_sum += power_of_two(fmaf(__ldg(sinks + head), LOG2_E, -row_max));
    }
    return 1 / row_sum;
}

DEVICE_INLINE int first_visible(int position, int window) {
    return window ? max(position - window + 1, 0) : 0;
}

} // namespace gpu

#endif
