/* Causal flash attention for prefill over the paged KV cache, on any card, as in FlashAttention-2.
 *
 * A block of four warps takes one PrefillTile of one KV head: 128 query rows, or 64 with heads of
 * 256. The warps divide the rows, and walk the row's cache blocks together, 64 keys at a time. Keys
 * and values have one buffer each: cp.async brings the values while the keys are scored, and the
 * next keys while the values are summed.
 *
 * Fusing both GEMMs with the softmax keeps the [queries, keys] scores out of memory. */
#include "attend.h"
#include "fp8_cache.cuh"
#include "prefill_tile.cuh"

namespace gpu {

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;

template <int HEAD_SIZE> constexpr int QUERY_ROWS = HEAD_SIZE <= 128 ? 128 : 64;

/* A block's keys or values on their way to shared memory. fetch() starts the copies, and after
 * await() and a barrier they can be read. Rows from `valid` on become zeros. */
template <class T, int HEAD_SIZE> struct PlainLoader {
    const T *cached;

    DEVICE_INLINE PlainLoader(const Heads<T, HEAD_SIZE> &heads, int32_t block, int kv_head)
        : cached(heads.keys(block, kv_head)) {
    }

    DEVICE_INLINE void fetch(uint32_t to, CachePart part, int valid) {
        SharedRows<HEAD_SIZE>::template copy_async<BLOCK_TOKENS, THREADS>(
            to, cached + part * Heads<T, HEAD_SIZE>::VALUES_OFFSET, valid, threadIdx.x);
        commit_copies();
    }

    DEVICE_INLINE void await(uint32_t) {
        await_copies<0>();
    }
};

/* A thread takes half of one token's bytes. Each chunk lands where its even bytes belong, and the
 * same thread widens it there, so this needs no other buffer and no other barrier. */
template <class T, int HEAD_SIZE> struct Fp8Loader {
    using Rows = SharedRows<HEAD_SIZE>;
    using Block = Fp8Block<HEAD_SIZE>;
    static constexpr int OWN_CHUNKS = Block::CHUNKS * BLOCK_TOKENS / THREADS;

    Block cached;
    uint32_t multiplier = 0;

    DEVICE_INLINE Fp8Loader(const Heads<T, HEAD_SIZE> &heads, int32_t block, int kv_head)
        : cached(heads, block, kv_head) {
    }

    static DEVICE_INLINE int token() {
        return threadIdx.x % BLOCK_TOKENS;
    }
    static DEVICE_INLINE int chunk(int i) {
        return threadIdx.x / BLOCK_TOKENS * OWN_CHUNKS + i;
    }

    DEVICE_INLINE void fetch(uint32_t to, CachePart part, int valid) {
#pragma unroll
        for (int i = 0; i < OWN_CHUNKS; i++) {
            copy_chunk_async(to + Rows::offset(token(), chunk(i)),
                             cached.chunk(part, token(), chunk(i)), token() < valid);
        }
        commit_copies();
        multiplier = token() < valid ? *cached.multiplier(part, token()) : 0;
    }

    DEVICE_INLINE void await(uint32_t buffer) {
        await_copies<0>();
#pragma unroll
        for (int i = 0; i < OWN_CHUNKS; i++) {
            uint32_t even = buffer + Rows::offset(token(), chunk(i));
            uint4 bytes;
            asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w)
                         : "r"(even));
            widen_chunk<T>(bytes, multiplier, even,
                           buffer + Rows::offset(token(), chunk(i) + Block::CHUNKS));
        }
    }
};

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

    const TileRows tile(heads, list, blockIdx.x, ROWS);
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
    REQUIRE(QUERY_ROWS<HEAD_SIZE> == prefill_tile_rows(HEAD_SIZE));
    int shared_bytes =
        (QUERY_ROWS<HEAD_SIZE> + 2 * BLOCK_TOKENS) * SharedRows<HEAD_SIZE>::ROW_BYTES;
    TileList list(device, step, attention->shape);
    launch(device,
           attention->shape.has_fp8_cache ? flash_prefill<T, HEAD_SIZE, Fp8Loader<T, HEAD_SIZE>>
                                          : flash_prefill<T, HEAD_SIZE, PlainLoader<T, HEAD_SIZE>>,
           {int64_t(list.count) * heads.kv_heads, THREADS, shared_bytes}, heads, list,
           ScoreScale(attention->shape), attention->shape.window, static_cast<T *>(output));
}

void attend_prefill(Device *device, const DeviceStep &step, const Attention *attention,
                    void *output) {
    with_heads(device, step, attention,
               [&](auto heads) { run(device, step, attention, heads, output); });
}

} // namespace gpu
