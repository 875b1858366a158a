/* What both kernels of absorbed decoding read and write. An item of their work is one DecodeSplit
 * for a tile of heads, which are the rows of its MMAs.
 *
 * Batch invariance: the splits depend on the token's position alone, and merge in their order. */
#ifndef LLMBATCH_CUDA_LATENT_DECODE_CUH
#define LLMBATCH_CUDA_LATENT_DECODE_CUH

#include "latent.cuh"

namespace gpu {

/* A split's share of its row's blocks is never empty. */
struct DecodeItem {
    DecodeSplit split;
    int split_number, first_head;

    DEVICE_INLINE int first_key(int of_split) const {
        return of_split * (split.position / BLOCK_TOKENS + 1) / split.count * BLOCK_TOKENS;
    }
    DEVICE_INLINE int begin() const {
        return first_key(split.index);
    }
    DEVICE_INLINE int end() const {
        return min(first_key(split.index + 1), split.position + 1);
    }
};

template <class T> struct DecodeJob {
    LatentCache<T> cache;
    const DecodeSplit *splits;
    const T *first_rotary_query;
    int heads, query_size;
    ScoreScale scale;
    LatentDecodeScratch scratch;

    DecodeJob(const Device *device, const DeviceStep &step, const LatentAttention *layer,
              const LatentDecodeScratch &scratch)
        : cache(device, step, layer), splits(step.splits),
          first_rotary_query(static_cast<const T *>(layer->queries) + layer->shape.key_size),
          heads(layer->shape.heads), query_size(layer->shape.key_size + LATENT_ROTARY_SIZE),
          scale(latent_score_scale(layer->shape)), scratch(scratch) {
    }

    __host__ __device__ int head_tiles(int tile_heads) const {
        return (heads + tile_heads - 1) / tile_heads;
    }

    /* A split's tiles are neighbours, so that they meet its entries in L2. */
    DEVICE_INLINE DecodeItem item(uint32_t index, int tile_heads) const {
        const uint32_t tiles = head_tiles(tile_heads);
        return {splits[index / tiles], int(index / tiles), int(index % tiles) * tile_heads};
    }

    DEVICE_INLINE int64_t first_query(const DecodeItem &item) const {
        return int64_t(item.split.token) * heads + item.first_head;
    }
    DEVICE_INLINE const T *absorbed_queries(const DecodeItem &item) const {
        return static_cast<const T *>(scratch.absorbed) + first_query(item) * LATENT_SIZE;
    }
    DEVICE_INLINE const T *rotary_queries(const DecodeItem &item) const {
        return first_rotary_query + first_query(item) * query_size;
    }

    DEVICE_INLINE const T *entries(const DecodeItem &item, int position) const {
        return cache.block(item.split.first_block + position / BLOCK_TOKENS) +
               position % BLOCK_TOKENS * ENTRY_SIZE;
    }

    /* The epilogue, by a warp that has some columns of 16 of the item's heads. */
    template <int CHUNKS>
    DEVICE_INLINE void store(const DecodeItem &item, int warp_row, int first_column,
                             const float (&sums)[CHUNKS][4],
                             const SoftmaxState (&states)[2]) const {
        const uint32_t lane = threadIdx.x % WARP;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = warp_row + r * 8 + lane / 4;
            const bool exists = item.first_head + row < heads;
            if (item.split.count == 1) {
                T *to =
                    static_cast<T *>(scratch.mixtures) + (first_query(item) + row) * LATENT_SIZE;
                store_fragment_row(sums, r, 1 / states[r].row_sum, to + first_column, exists);
            } else if (exists) {
                const int64_t partial = int64_t(item.split_number) * heads + item.first_head + row;
                auto *to = reinterpret_cast<float2 *>(scratch.partial_sums + partial * LATENT_SIZE +
                                                      first_column);
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++) {
                    to[chunk * 4 + lane % 4] = {sums[chunk][2 * r], sums[chunk][2 * r + 1]};
                }
                if (first_column == 0 && lane % 4 == 0) {
                    scratch.partial_states[partial] = states[r];
                }
            }
        }
    }
};

} // namespace gpu

#endif
