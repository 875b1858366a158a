/* Attention for given tokens. A block takes one PrefillTile of one kv head and walks the row's
 * cache blocks; values arrive while keys are scored, and the next keys while values are summed. */
#include "attention_tile.cuh"

namespace gpu {

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

template <int HEAD_SIZE> constexpr int TILE_ROWS = HEAD_SIZE <= 128 ? 128 : 64;

template <class T, int HEAD_SIZE>
static __global__ void __launch_bounds__(THREADS)
    attend_tile(Heads<T, HEAD_SIZE> heads, DeviceStep step, float scale, int window, T *output) {
    using Rows = SharedRows<HEAD_SIZE>;
    constexpr int ROWS = TILE_ROWS<HEAD_SIZE>;
    constexpr int WARP_ROWS = ROWS / WARPS;
    extern __shared__ __align__(128) char shared[];
    const uint32_t queries = shared_address(shared);
    const uint32_t keys = queries + ROWS * Rows::ROW_BYTES;
    const uint32_t values = keys + BLOCK_TOKENS * Rows::ROW_BYTES;

    const PrefillTile tile = step.tiles[blockIdx.x / heads.kv_heads];
    const int kv_head = blockIdx.x % heads.kv_heads;
    const uint32_t group = heads.query_heads / heads.kv_heads;
    const int row_count = min(ROWS, tile.span.token_count * int(group) - tile.first_row);
    /* Rows past the span's end repeat its last, and are not stored. */
    auto token_of = [&](int row) {
        return int((tile.first_row + min(row, row_count - 1)) / group);
    };
    auto head_of = [&](int row) {
        return int(kv_head * group + (tile.first_row + row) % group);
    };
    const int first_position = tile.span.first_position + token_of(0);
    const int last_position = tile.span.first_position + token_of(ROWS - 1);
    const int32_t *blocks = step.blocks + tile.span.first_block;
    auto fetch = [&](uint32_t to, const T *from, int start) {
        Rows::template copy_async<BLOCK_TOKENS, THREADS>(to, from, last_position + 1 - start,
                                                         threadIdx.x);
        commit_copies();
    };

    const int warp_row = threadIdx.x / WARP * WARP_ROWS;
    const int lane_row = warp_row + threadIdx.x % WARP / Rows::CHUNKS;
    const int chunk = threadIdx.x % Rows::CHUNKS;
#pragma unroll 4
    for (int row = lane_row; row < warp_row + WARP_ROWS; row += WARP / Rows::CHUNKS) {
        const T *query = heads.head(tile.span.first_token + token_of(row), head_of(row));
        copy_chunk_async(queries + Rows::offset(row, chunk), query + chunk * VECTOR_VALUES, true);
    }
    int start = first_visible(first_position, window) / BLOCK_TOKENS * BLOCK_TOKENS;
    const T *cached = heads.keys(blocks[start / BLOCK_TOKENS], kv_head);
    fetch(keys, cached, start);

    WarpAttention<T, HEAD_SIZE, WARP_ROWS / MMA_ROWS, BLOCK_TOKENS> warp;
    for (; start <= last_position; start += BLOCK_TOKENS) {
        int next = start + BLOCK_TOKENS;
        int32_t next_block = blocks[min(next, last_position) / BLOCK_TOKENS];
        await_copies<0>();
        __syncthreads();
        fetch(values, cached + heads.VALUES_OFFSET, start);
        warp.score(queries + warp_row * Rows::ROW_BYTES, keys);
        await_copies<0>();
        __syncthreads();
        if (next <= last_position) {
            cached = heads.keys(next_block, kv_head);
            fetch(keys, cached, next);
        }
        if (next - 1 > first_position || start < first_visible(last_position, window)) {
#pragma unroll
            for (int r = 0; r < warp.LANE_ROWS; r++) {
                int position = tile.span.first_position + token_of(warp_row + warp.row(r));
                warp.mask(r, first_visible(position, window) - start, position - start);
            }
        }
        warp.soften(scale);
        warp.gather(values);
    }

    /* Through the warp's own queries' place, so that the stores are whole rows. */
#pragma unroll
    for (int r = 0; r < warp.LANE_ROWS; r++) {
        float factor = 1 / warp.total_mass(r);
#pragma unroll
        for (int across = 0; across < Rows::CHUNKS; across++) {
            float2 pair = warp.pair(r, across);
            char *to = shared + Rows::offset(warp_row + warp.row(r), across);
            *reinterpret_cast<uint32_t *>(to + warp.column() * sizeof(T)) =
                pack_pair<T>(pair.x * factor, pair.y * factor);
        }
    }
    __syncwarp();
#pragma unroll 4
    for (int row = lane_row; row < min(warp_row + WARP_ROWS, row_count);
         row += WARP / Rows::CHUNKS) {
        int64_t token = tile.span.first_token + token_of(row);
        T *to = output + (token * heads.query_heads + head_of(row)) * HEAD_SIZE;
        reinterpret_cast<uint4 *>(to)[chunk] =
            *reinterpret_cast<const uint4 *>(shared + Rows::offset(row, chunk));
    }
}

template <class T, int HEAD_SIZE>
static void run(Device *device, const DeviceStep *step, const Attention *attention,
                Heads<T, HEAD_SIZE> heads, void *output) {
    REQUIRE(TILE_ROWS<HEAD_SIZE> == prefill_tile_rows(HEAD_SIZE));
    int shared_bytes = (TILE_ROWS<HEAD_SIZE> + 2 * BLOCK_TOKENS) * SharedRows<HEAD_SIZE>::ROW_BYTES;
    launch(device, attend_tile<T, HEAD_SIZE>,
           {int64_t(step->shape.tiles) * heads.kv_heads, THREADS, shared_bytes}, heads, *step,
           attention->score_scale * LOG2_E, attention->window, static_cast<T *>(output));
}

void attend_prefill(Device *device, const DeviceStep *step, const Attention *attention,
                    void *output) {
    with_heads(device, attention, [&](auto heads) { run(device, step, attention, heads, output); });
}

} // namespace gpu
