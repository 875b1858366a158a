/* The epilogue of the prefill kernels in which a warp has 16 queries and 256 columns. */
#ifndef LLMBATCH_CUDA_ATTENTION_PREFILL_WIDE_CUH
#define LLMBATCH_CUDA_ATTENTION_PREFILL_WIDE_CUH

#include "prefill_tile.cuh"

namespace gpu {

using StagedRows = SharedRows<MAX_HEAD_SLICE / 2>;
constexpr int STAGING_BYTES = MMA_ROWS * StagedRows::ROW_BYTES;

/* Divides by the softmax's sum and stores. Half of the columns at a time pass through the warp's
 * own `staging` in shared memory, so that the global stores are coalesced. `output` starts at the
 * slice's first column. */
template <class T, int HEAD_SIZE, int KEYS>
DEVICE_INLINE void store_slice(const WarpAttention<T, MAX_HEAD_SLICE, 1, KEYS> &warp,
                               const Heads<T, HEAD_SIZE> &heads, const TileRows &tile, int warp_row,
                               char *staging, T *output) {
    constexpr int CHUNKS = StagedRows::CHUNKS;
    const float factors[] = {tile.final_factor(warp, warp_row, 0),
                             tile.final_factor(warp, warp_row, 1)};
    const int own = warp_row + warp.lane; /* whose place this lane finds, for all */
    const int own_head =
        (tile.tile.first_token + tile.token_of(own)) * heads.query_heads + tile.head_of(own);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; i++) {
            const int r = i / CHUNKS;
            const float2 pair = warp.pair(r, half * CHUNKS + i % CHUNKS);
            char *to = staging + StagedRows::offset(warp.row(r), i % CHUNKS);
            *reinterpret_cast<uint32_t *>(to + warp.column() * sizeof(T)) =
                pack_pair<T>(pair.x * factors[r], pair.y * factors[r]);
        }
        __syncwarp();
        const int chunk = warp.lane % CHUNKS;
#pragma unroll
        for (int first = 0; first < MMA_ROWS; first += WARP / CHUNKS) {
            const int row = first + warp.lane / CHUNKS;
            const int64_t head = __shfl_sync(ALL_LANES, own_head, row);
            const uint4 values =
                *reinterpret_cast<const uint4 *>(staging + StagedRows::offset(row, chunk));
            if (warp_row + row < tile.row_count) {
                reinterpret_cast<uint4 *>(output + head * HEAD_SIZE)[half * CHUNKS + chunk] =
                    values;
            }
        }
    }
    __syncwarp();
}

} // namespace gpu

#endif
