/* What the kernels of latent attention share. A layer's cache is [block][BLOCK_TOKENS][ENTRY_SIZE],
 * and an entry is a token's latent and then its rotary key. */
#ifndef LLMBATCH_CUDA_LATENT_LATENT_CUH
#define LLMBATCH_CUDA_LATENT_LATENT_CUH

#include "../attention/warp_attention.cuh"
#include "latent.h"

namespace gpu {

constexpr int ENTRY_SIZE = LATENT_SIZE + LATENT_ROTARY_SIZE;
static_assert(ENTRY_SIZE % LATENT_ENTRY_ALIGNMENT == 0);

template <class T> struct LatentCache {
    T *entries;
    const int32_t *block_table; /* this layer's column of the step's tables */
    int table_stride;

    LatentCache(const Device *device, const DeviceStep &step, const LatentAttention *layer)
        : entries(static_cast<T *>(layer->cache)), block_table(step.blocks + layer->block_table),
          table_stride(device->blueprint.limits.block_tables) {
        REQUIRE(latent_entry_values(&layer->shape) == ENTRY_SIZE &&
                layer->block_table < table_stride);
    }

    DEVICE_INLINE int32_t block_number(int table_row) const {
        return block_table[table_row * table_stride];
    }

    DEVICE_INLINE T *block(int table_row) const {
        return entries + int64_t(block_number(table_row)) * BLOCK_TOKENS * ENTRY_SIZE;
    }
};

inline ScoreScale latent_score_scale(const LatentShape &shape) {
    AttentionShape without_cap = {};
    without_cap.score_scale = shape.score_scale;
    return ScoreScale(without_cap);
}

/* THREADS threads copy ROWS rows that lie `stride` apart to SharedRows<WIDTH>. Those from `valid`
 * on become zeros. */
template <int WIDTH, int ROWS, int THREADS, class T>
DEVICE_INLINE void copy_rows_async(uint32_t to, const T *from, int64_t stride, int valid,
                                   uint32_t thread) {
    using Rows = SharedRows<WIDTH>;
    static_assert(ROWS * Rows::CHUNKS % THREADS == 0);
#pragma unroll
    for (int first = 0; first < ROWS * Rows::CHUNKS; first += THREADS) {
        const int row = (first + thread) / Rows::CHUNKS;
        const int chunk = (first + thread) % Rows::CHUNKS;
        copy_chunk_async(to + Rows::offset(row, chunk), from + row * stride + chunk * VECTOR_VALUES,
                         row < valid);
    }
}

/* Among four neighbouring lanes: word j of lane i becomes word i of lane j. */
DEVICE_INLINE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool is_upper = threadIdx.x & bit;
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (!(low & bit)) {
                const uint32_t sent = is_upper ? words[low] : words[low + bit];
                const uint32_t received = __shfl_xor_sync(ALL_LANES, sent, bit);
                words[low] = is_upper ? received : words[low];
                words[low + bit] = is_upper ? words[low + bit] : received;
            }
        }
    }
}

/* By a whole warp. Stores this lane's r-th row of 16, as mma.cuh draws them, times `factor`, if it
 * `exists`. The lanes of a row first trade values, so that each writes 16 bytes. */
template <class T, int CHUNKS>
DEVICE_INLINE void store_fragment_row(const float (&sums)[CHUNKS][4], int r, float factor, T *row,
                                      bool exists) {
#pragma unroll
    for (int first = 0; first < CHUNKS; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float(&four)[4] = sums[first + i];
            words[i] = pack_pair<T>(four[2 * r] * factor, four[2 * r + 1] * factor);
        }
        transpose_in_quad(words);
        if (exists) {
            reinterpret_cast<uint4 *>(row)[first + threadIdx.x % 4] = {words[0], words[1], words[2],
                                                                       words[3]};
        }
    }
}

} // namespace gpu

#endif
