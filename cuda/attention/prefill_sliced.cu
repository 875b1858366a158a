/* Causal flash attention for prefill with heads of 512, on any card.
 *
 * A block takes 64 query rows of one KV head, with four warps for each slice of the head; see
 * sliced_scores.cuh. It walks the keys as prefill.cu does, but 32 at a time. The queries only pass
 * through those buffers and then stay in registers, so that 99 KB of shared memory suffice. */
#include "attend.h"
#include "prefill_loader.cuh"
#include "prefill_wide.cuh"
#include "sliced_scores.cuh"

namespace gpu {
namespace {

constexpr int SLICE = MAX_HEAD_SLICE;
constexpr int HEAD_SIZE = 2 * SLICE;
constexpr int SLICE_WARPS = LOADER_THREADS / WARP;
constexpr int THREADS = 2 * LOADER_THREADS;
constexpr int ROWS = SLICE_WARPS * MMA_ROWS;
constexpr int KEYS = ROWS / 2;

using SliceRows = SharedRows<SLICE>;

struct Shared {
    char buffers[2][ROWS * SliceRows::ROW_BYTES]; /* a slice's queries; then its keys and values */
    PartialScores<KEYS> scores[2][SLICE_WARPS];
};

template <class T> struct SliceAttention : WarpAttention<T, SLICE, 1, KEYS> {
    uint32_t queries[SLICE / 16][4];

    DEVICE_INLINE void load_queries(uint32_t from) {
        const uint32_t offset = SliceRows::offset(this->lane % 16, this->lane / 16);
#pragma unroll
        for (int depth = 0; depth < SLICE / 16; depth++) {
            load_fragments(queries[depth], from + SliceRows::moved(offset, 0, depth));
        }
    }

    DEVICE_INLINE void score_slice(uint32_t keys) {
        const uint32_t lane = this->lane;
        const uint32_t offset = SliceRows::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        this->for_each_score([](float &score) { score = 0; });
#pragma unroll
        for (int depth = 0; depth < SLICE / 16; depth++) {
#pragma unroll
            for (int group = 0; group < KEYS / 16; group++) {
                uint32_t key[4];
                load_fragments(key, keys + SliceRows::moved(offset, group, depth));
                mma<T>(this->scores[0][2 * group], queries[depth], key[0], key[1]);
                mma<T>(this->scores[0][2 * group + 1], queries[depth], key[2], key[3]);
            }
        }
    }
};

template <class T, class Loader>
__global__ void __launch_bounds__(THREADS, 1)
    flash_prefill_sliced(Heads<T, HEAD_SIZE> heads, TileList list, ScoreScale scale, int window,
                         T *output) {
    extern __shared__ __align__(128) char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int slice = threadIdx.x / LOADER_THREADS;
    const int slice_warp = threadIdx.x / WARP % SLICE_WARPS;
    const int warp_row = slice_warp * MMA_ROWS;
    const uint32_t keys = shared_address(shared.buffers[slice]);
    const uint32_t values = keys + KEYS * SliceRows::ROW_BYTES;
    const TileRows tile(heads, list, blockIdx.x, ROWS);
    SliceAttention<T> warp;

    /* Prologue: each warp gathers its own queries, a row at a time. */
    static_assert(SliceRows::CHUNKS == WARP);
#pragma unroll 4
    for (int row = warp_row; row < warp_row + MMA_ROWS; row++) {
        copy_chunk_async(keys + SliceRows::offset(row, warp.lane),
                         tile.query(heads, row) + slice * SLICE + warp.lane * VECTOR_VALUES, true);
    }
    commit_copies();
    await_copies<0>();
    __syncwarp();
    warp.load_queries(keys + warp_row * SliceRows::ROW_BYTES);
    __syncthreads();

    const int kv_slice = 2 * tile.kv_head + slice;
    int start = tile.first_key(window, KEYS);
    Loader loader(heads, tile.block_of(heads, start), kv_slice, start % BLOCK_TOKENS);
    loader.fetch(keys, CACHED_KEYS, tile.last_position + 1 - start);
    for (; start <= tile.last_position; start += KEYS) {
        const int next = start + KEYS;
        const int32_t next_block = tile.block_of(heads, next);
        /* This slice's part of S = Q K', while V loads. */
        loader.await(keys);
        __syncthreads();
        loader.fetch(values, CACHED_VALUES, tile.last_position + 1 - start);
        warp.score_slice(keys);
        shared.scores[slice][slice_warp].write(warp.scores[0]);
        /* Softmax and O += P V, while the next K loads. */
        loader.await(values);
        __syncthreads();
        if (next <= tile.last_position) {
            loader = Loader(heads, next_block, kv_slice, next % BLOCK_TOKENS);
            loader.fetch(keys, CACHED_KEYS, tile.last_position + 1 - next);
        }
        shared.scores[1 - slice][slice_warp].add_to(warp.scores[0]);
        tile.mask(warp, warp_row, start, window);
        warp.softmax(scale);
        warp.accumulate_values(values);
    }
    __syncthreads();
    store_slice(warp, heads, tile, warp_row, shared.buffers[slice] + slice_warp * STAGING_BYTES,
                output + slice * SLICE);
}

} // namespace

void attend_prefill_sliced(Device *device, const DeviceStep &step, const Attention *attention,
                           void *output) {
    REQUIRE(prefill_tile_rows(HEAD_SIZE) == ROWS);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        const Heads<T, HEAD_SIZE> heads(device, step, attention);
        const TileList list(device, step, attention->shape);
        launch(device,
               attention->shape.has_fp8_cache
                   ? flash_prefill_sliced<T, Fp8Loader<T, SLICE, KEYS>>
                   : flash_prefill_sliced<T, PlainLoader<T, SLICE, KEYS>>,
               {int64_t(list.count) * heads.kv_heads, THREADS, sizeof(Shared)}, heads, list,
               ScoreScale(attention->shape), attention->shape.window, static_cast<T *>(output));
    });
}

} // namespace gpu
