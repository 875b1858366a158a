/* GQA packing for prefill. A tile's rows are (token, query head) pairs of one KV head; with a group
 * of three they are t0h0, t0h1, t0h2, t1h0 and so on. So the group reads each key once, and a short
 * span still fills the tensor cores. Rows past the span's end repeat its last, unstored. */
#ifndef LLMBATCH_CUDA_ATTENTION_PREFILL_TILE_CUH
#define LLMBATCH_CUDA_ATTENTION_PREFILL_TILE_CUH

#include "warp_attention.cuh"

namespace gpu {

/* The step's tiles for one attention shape. */
struct TileList {
    const PrefillTile *tiles;
    int count;

    TileList(const Device *device, const DeviceStep &step, const AttentionShape &shape) {
        int32_t list = prefill_tile_list(&device->blueprint, &shape);
        tiles = step.tiles[list];
        count = step.shape.tiles[list];
    }
};

struct TileRows {
    const float *sinks;
    PrefillTile tile;
    uint32_t group;
    int kv_head, row_count, first_position, last_position;

    /* `item` is the tile's index times kv_heads, plus the KV head. These are its `part`-th run of
     * `rows`, which is empty if row_count is not positive. */
    template <class LayerHeads>
    DEVICE_INLINE TileRows(const LayerHeads &heads, const TileList &list, uint32_t item, int rows,
                           int part = 0)
        : sinks(heads.sinks), tile(list.tiles[item / heads.kv_heads]),
          group(heads.query_heads / heads.kv_heads), kv_head(item % heads.kv_heads) {
        tile.first_row += part * rows;
        row_count = min(rows, tile.token_count * int(group) - tile.first_row);
        first_position = tile.first_position + token_of(0);
        last_position = tile.first_position + token_of(rows);
    }

    /* Counted from the span's first token. */
    DEVICE_INLINE int token_of(int row) const {
        return int((tile.first_row + min(row, row_count - 1)) / group);
    }

    DEVICE_INLINE int head_of(int row) const {
        return int(kv_head * group + (tile.first_row + min(row, row_count - 1)) % group);
    }

    template <class LayerHeads> DEVICE_INLINE auto *query(const LayerHeads &heads, int row) const {
        return heads.head(tile.first_token + token_of(row), head_of(row));
    }

    /* The first position that any row sees, rounded down to a multiple of `keys`. */
    DEVICE_INLINE int first_key(int window, int keys) const {
        return first_visible(first_position, window) / keys * keys;
    }

    template <class LayerHeads>
    DEVICE_INLINE int32_t block_of(const LayerHeads &heads, int position) const {
        return heads.block(tile.first_block + min(position, last_position) / BLOCK_TOKENS);
    }

    /* The causal and window mask, for the keys from `start` on. Only a run at an edge needs it. */
    template <class T, int HEAD_SIZE, int ROW_TILES, int KEYS>
    DEVICE_INLINE void mask(WarpAttention<T, HEAD_SIZE, ROW_TILES, KEYS> &warp, int warp_row,
                            int start, int window) const {
        if (start + KEYS - 1 > first_position || start < first_visible(last_position, window)) {
#pragma unroll
            for (int r = 0; r < warp.LANE_ROWS; r++) {
                int position = tile.first_position + token_of(warp_row + warp.row(r));
                warp.mask(r, first_visible(position, window) - start, position - start);
            }
        }
    }

    /* What the output of this lane's r-th query is multiplied by. All lanes call it. */
    template <class Warp>
    DEVICE_INLINE float final_factor(const Warp &warp, int warp_row, int r) const {
        return softmax_factor(warp.row_max[r], warp.total_row_sum(r), sinks,
                              head_of(warp_row + warp.row(r)));
    }

    /* The epilogue: divides by the softmax's sum and stores. The fragments pass through the warp's
     * own `staging` in shared memory, so that the global stores are coalesced. */
    template <class T, int HEAD_SIZE, int ROW_TILES, int KEYS>
    DEVICE_INLINE void store(const WarpAttention<T, HEAD_SIZE, ROW_TILES, KEYS> &warp, int warp_row,
                             char *staging, int query_heads, T *output) const {
        using Rows = SharedRows<HEAD_SIZE>;
        __syncwarp();
#pragma unroll
        for (int r = 0; r < warp.LANE_ROWS; r++) {
            float factor = final_factor(warp, warp_row, r);
#pragma unroll
            for (int chunk = 0; chunk < Rows::CHUNKS; chunk++) {
                float2 pair = warp.pair(r, chunk);
                char *to = staging + Rows::offset(warp.row(r), chunk) + warp.column() * sizeof(T);
                *reinterpret_cast<uint32_t *>(to) = pack_pair<T>(pair.x * factor, pair.y * factor);
            }
        }
        __syncwarp();
        /* Finding a row's place takes a division, so lane l does it once for row l. */
        int own = warp_row + warp.lane;
        int own_head = (tile.first_token + token_of(own)) * query_heads + head_of(own);
        int chunk = warp.lane % Rows::CHUNKS;
#pragma unroll
        for (int first = 0; first < ROW_TILES * MMA_ROWS; first += WARP / Rows::CHUNKS) {
            int row = first + warp.lane / Rows::CHUNKS;
            int64_t head = __shfl_sync(ALL_LANES, own_head, row);
            uint4 values = *reinterpret_cast<const uint4 *>(staging + Rows::offset(row, chunk));
            if (warp_row + row < row_count) {
                reinterpret_cast<uint4 *>(output + head * HEAD_SIZE)[chunk] = values;
            }
        }
    }
};

} // namespace gpu

#endif
