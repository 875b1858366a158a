/* What both kernels of expanded prefill read and write. An item of their work is one LatentTile of
 * one head. Its rows past the tile's end are computed, and not stored.
 *
 * Batch invariance: keys come in runs that are cut at fixed positions of the row. */
#ifndef LLMBATCH_CUDA_LATENT_PREFILL_CUH
#define LLMBATCH_CUDA_LATENT_PREFILL_CUH

#include "latent.cuh"

namespace gpu {

struct PrefillItem {
    LatentTile tile;
    int head; /* counted from the work's first */

    DEVICE_INLINE int last_position() const {
        return tile.first_position + tile.token_count - 1;
    }

    /* The causal mask, for the keys from `start` on. Only a run at the diagonal needs it. */
    template <class T, int SIZE, int KEYS>
    DEVICE_INLINE void mask(WarpAttention<T, SIZE, 1, KEYS> &warp, int warp_row, int start) const {
        if (start + KEYS - 1 > tile.first_position) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                warp.mask(r, 0, tile.first_position + warp_row + warp.row(r) - start);
            }
        }
    }
};

template <class Type, int KEY, int VALUE> struct PrefillJob {
    using T = Type;
    static constexpr int KEY_SIZE = KEY; /* without the rotary part */
    static constexpr int VALUE_SIZE = VALUE;
    static constexpr int QUERY_SIZE = KEY + LATENT_ROTARY_SIZE;
    /* So few heads run at a time that L2 holds their keys and values. */
    static constexpr int BAND_HEADS = 4;

    PrefillWork work;
    const T *queries;
    T *output;
    int heads;
    ScoreScale scale;

    PrefillJob(const LatentAttention *layer, const PrefillWork &work, void *output)
        : work(work), queries(static_cast<const T *>(layer->queries)),
          output(static_cast<T *>(output)), heads(layer->shape.heads),
          scale(latent_score_scale(layer->shape)) {
        REQUIRE(layer->shape.key_size == KEY && layer->shape.value_size == VALUE);
    }

    __host__ __device__ int item_count() const {
        return work.tile_count * work.head_count;
    }

    DEVICE_INLINE PrefillItem item(int index) const {
        const int first_head = index / (BAND_HEADS * work.tile_count) * BAND_HEADS;
        const int band = min(BAND_HEADS, work.head_count - first_head);
        const int within = index - first_head * work.tile_count;
        return {work.tiles[within / band], first_head + within % band};
    }

    /* The context's row for the start of a position's block. A block past the item's end would be
     * masked whole, so the last stands in for it. */
    DEVICE_INLINE int context_row(const PrefillItem &item, int position) const {
        const int block = min(position, item.last_position()) / BLOCK_TOKENS;
        return work.places[item.tile.first_place + block] * BLOCK_TOKENS;
    }

    /* The epilogue: divides by the softmax's sum and stores. */
    template <int KEYS>
    DEVICE_INLINE void store(const PrefillItem &item, const WarpAttention<T, VALUE, 1, KEYS> &warp,
                             int warp_row) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = warp_row + warp.row(r);
            const int64_t head =
                int64_t(item.tile.first_token + row) * heads + work.first_head + item.head;
            store_fragment_row(warp.output[0], r, 1 / warp.total_row_sum(r), output + head * VALUE,
                               row < item.tile.token_count);
        }
    }
};

/* Calls `use` with the PrefillJob, whose type tells the activation type and the heads' sizes. */
template <class Use>
void with_prefill_job(Device *device, const LatentAttention *layer, const PrefillWork &work,
                      void *output, Use use) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        if (layer->shape.key_size == DEEPSEEK_KEY_SIZE) {
            use(PrefillJob<T, DEEPSEEK_KEY_SIZE, DEEPSEEK_VALUE_SIZE>(layer, work, output));
        } else {
            use(PrefillJob<T, GLM_KEY_SIZE, GLM_VALUE_SIZE>(layer, work, output));
        }
    });
}

} // namespace gpu

#endif
