/* One warp's share of attention, on tensor cores: 16 * ROW_TILES queries against KEYS keys at a
 * time, with a running softmax. Prefill and decode differ only in what they give to which warp.
 *
 * A query's arithmetic never involves another query's, and keys that are all masked change
 * nothing, so its bits depend only on the positions at which the keys are cut. */
#ifndef LLMBATCH_CUDA_ATTENTION_TILE_CUH
#define LLMBATCH_CUDA_ATTENTION_TILE_CUH

#include "cache.cuh"
#include "warp_product.cuh"

namespace gpu {

/* Finite, so that a query that has seen no key yet needs no special case. */
constexpr float NO_SCORE = -1e30F;

/* What turns a product of a query and a key into an exponent of 2. */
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
    float top[LANE_ROWS];       /* the greatest scaled score so far */
    float mass[LANE_ROWS] = {}; /* of this lane's columns */
    float fade[LANE_ROWS];      /* what the last rise of `top` leaves of earlier weights */
    uint32_t lane = threadIdx.x % WARP;

    DEVICE_INLINE WarpAttention() {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            top[r] = NO_SCORE;
        }
    }

    /* Which of the warp's queries is this lane's r-th, and its first column of each eight. */
    DEVICE_INLINE int row(int r) const {
        return r * 8 + lane / 4;
    }
    DEVICE_INLINE int column() const {
        return lane % 4 * 2;
    }

    DEVICE_INLINE void score(uint32_t queries, uint32_t keys, ScoreScale scale) {
        for_each_score([](float &score) { score = 0; });
        warp_multiply_add<T, HEAD_SIZE>(scores, queries, keys);
        if (scale.before_cap != 0) {
            cap(scale);
        }
    }

    /* Leaves the tanh, within 2^-22; the instruction for it has only 11 bits. */
    DEVICE_INLINE void cap(ScoreScale scale) {
        for_each_score([&](float &score) {
            score = fmaf(score, 0, 1) - __fdividef(2, 1 + power_of_two(score * scale.before_cap));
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
                scores[r / 2][i / 2][r % 2 * 2 + i % 2] = -INFINITY;
            }
        }
    }

    /* Turns the scores into weights. */
    DEVICE_INLINE void soften(ScoreScale score_scale) {
        const float scale = score_scale.after_cap;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            auto score = [&](int i) -> float & {
                return scores[r / 2][i / 2][r % 2 * 2 + i % 2];
            };
            float best = score(0);
#pragma unroll
            for (int i = 1; i < KEYS / 4; i++) {
                best = fmaxf(best, score(i));
            }
            best = fmaxf(top[r], lanes_reduce(best, Maximum(), 4) * scale);
            fade[r] = power_of_two(top[r] - best);
            top[r] = best;
            mass[r] *= fade[r];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++) {
                score(i) = power_of_two(fmaf(score(i), scale, -best));
                mass[r] += score(i);
            }
        }
    }

    DEVICE_INLINE void fade_output() {
#pragma unroll
        for (int i = 0; i < LANE_ROWS * HEAD_SIZE / 4; i++) {
            int r = i / (HEAD_SIZE / 4);
            output[r / 2][i / 2 % (HEAD_SIZE / 8)][r % 2 * 2 + i % 2] *= fade[r];
        }
    }

    /* The weights of 16 queries for 16 keys, as the left operand of a product. */
    DEVICE_INLINE void pack_weights(uint32_t (&weights)[4], int tile, int group) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float(&four)[4] = scores[tile][2 * group + i / 2];
            weights[i] = pack_pair<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
        }
    }

    DEVICE_INLINE void gather(uint32_t values) {
        uint32_t value_offset = Rows::offset(lane % 16, lane / 16);
        fade_output();
#pragma unroll
        for (int group = 0; group < KEYS / 16; group++) {
            uint32_t weights[ROW_TILES][4];
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++) {
                pack_weights(weights[tile], tile, group);
            }
#pragma unroll
            for (int across = 0; across < HEAD_SIZE / 16; across++) {
                uint32_t value[4];
                load_fragments_transposed(value, values + Rows::moved(value_offset, group, across));
#pragma unroll
                for (int tile = 0; tile < ROW_TILES; tile++) {
                    multiply_add<T>(output[tile][2 * across], weights[tile], value[0], value[1]);
                    multiply_add<T>(output[tile][2 * across + 1], weights[tile], value[2],
                                    value[3]);
                }
            }
        }
    }

    DEVICE_INLINE float total_mass(int r) const {
        return lanes_reduce(mass[r], Sum(), 4);
    }

    /* Of this lane's r-th query, the sums in columns 8 * chunk + column() and the next. */
    DEVICE_INLINE float2 pair(int r, int chunk) const {
        return {output[r / 2][chunk][r % 2 * 2], output[r / 2][chunk][r % 2 * 2 + 1]};
    }
};

DEVICE_INLINE int first_visible(int position, int window) {
    return window ? max(position - window + 1, 0) : 0;
}

} // namespace gpu

#endif
