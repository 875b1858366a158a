/* Causal flash attention for prefill over the paged KV cache, on any card, as in FlashAttention-2.
 *
 * A block of four warps takes 128 query rows of a PrefillTile of one KV head, or 64 with heads of
 * 256. The warps divide the rows, and walk the row's cache blocks together, 64 keys at a time. Keys
 * and values have one buffer each: cp.async brings the values while the keys are scored, and the
 * next keys while the values are summed.
 *
 * Fusing both GEMMs with the softmax keeps the [queries, keys] scores out of memory. */
#include "attend.h"
#include "prefill_loader.cuh"
#include "prefill_tile.cuh"

namespace gpu {

constexpr int THREADS = LOADER_THREADS;
constexpr int WARPS = THREADS / WARP;

template <int HEAD_SIZE> constexpr int QUERY_ROWS = HEAD_SIZE <= 128 ? 128 : 64;

template <class T, int HEAD_SIZE, class Loader>
static __global__ void __launch_bounds__(THREADS)
    flash_prefill(Heads<T, HEAD_SIZE> heads, TileList list, ScoreScale scale, int window,
                  T *output) {
    using Rows = SharedRows<HEAD_SIZE>;
    constexpr int ROWS = QUERY_ROWS<HEAD_SIZE>;
    constexpr int WARP_ROWS = ROWS / WARPS;
    extern __shared__ __align__(128) char shared[];
    const uint32_t queries = shared_address(shared);
    const uint32_t keys = queries + ROWS * Rows::ROW_BYTES;
    const uint32_t values = keys + BLOCK_TOKENS * Rows::ROW_BYTES;

    const int parts = prefill_tile_rows(HEAD_SIZE) / ROWS;
    const TileRows tile(heads, list, blockIdx.x / parts, ROWS, blockIdx.x % parts);
    if (tile.row_count <= 0) {
        return;
    }
    /* Prologue: gather the queries, and load the first keys. */
    const int chunk = threadIdx.x % Rows::CHUNKS;
#pragma unroll 4
    for (int row = threadIdx.x / Rows::CHUNKS; row < ROWS; row += THREADS / Rows::CHUNKS) {
        copy_chunk_async(queries + Rows::offset(row, chunk),
                         tile.query(heads, row) + chunk * VECTOR_VALUES, true);
    }
    int start = tile.first_key(window, BLOCK_TOKENS);
    Loader loader(heads, tile.block_of(heads, start), tile.kv_head);
    loader.fetch(keys, CACHED_KEYS, tile.last_position + 1 - start);

    const int warp_row = threadIdx.x / WARP * WARP_ROWS;
    WarpAttention<T, HEAD_SIZE, WARP_ROWS / MMA_ROWS, BLOCK_TOKENS> warp;
    for (; start <= tile.last_position; start += BLOCK_TOKENS) {
        int next = start + BLOCK_TOKENS;
        int32_t next_block = tile.block_of(heads, next);
        /* S = Q K', while V loads. */
        loader.await(keys);
        __syncthreads();
        loader.fetch(values, CACHED_VALUES, tile.last_position + 1 - start);
        warp.score(queries + warp_row * Rows::ROW_BYTES, keys, scale);
        /* Softmax and O += P V, while the next K loads. */
        loader.await(values);
        __syncthreads();
        if (next <= tile.last_position) {
            loader = Loader(heads, next_block, tile.kv_head);
            loader.fetch(keys, CACHED_KEYS, tile.last_position + 1 - next);
        }
        tile.mask(warp, warp_row, start, window);
        warp.softmax(scale);
        warp.accumulate_values(values);
    }
    /* Epilogue, through the warp's own queries, which no other warp reads. */
    tile.store(warp, warp_row, shared + warp_row * Rows::ROW_BYTES, heads.query_heads, output);
}

template <class T, int HEAD_SIZE>
static void run(Device *device, const DeviceStep &step, const Attention *attention,
                Heads<T, HEAD_SIZE> heads, void *output) {
    const int parts = prefill_tile_rows(HEAD_SIZE) / QUERY_ROWS<HEAD_SIZE>;
    int shared_bytes =
        (QUERY_ROWS<HEAD_SIZE> + 2 * BLOCK_TOKENS) * SharedRows<HEAD_SIZE>::ROW_BYTES;
    TileList list(device, step, attention->shape);
    launch(device,
           attention->shape.has_fp8_cache ? flash_prefill<T, HEAD_SIZE, Fp8Loader<T, HEAD_SIZE>>
                                          : flash_prefill<T, HEAD_SIZE, PlainLoader<T, HEAD_SIZE>>,
           {int64_t(list.count) * heads.kv_heads * parts, THREADS, shared_bytes}, heads, list,
           ScoreScale(attention->shape), attention->shape.window, static_cast<T *>(output));
}

void attend_prefill(Device *device, const DeviceStep &step, const Attention *attention,
                    void *output) {
    with_heads(device, step, attention, [&](auto heads) {
        if constexpr (decltype(heads)::SLICES == 1) {
            run(device, step, attention, heads, output);
        }
    });
}

} // namespace gpu
