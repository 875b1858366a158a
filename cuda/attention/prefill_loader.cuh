/* How the portable prefill kernels bring KEYS tokens' keys or values to shared memory, each with a
 * run of LOADER_THREADS threads. fetch() starts the copies, and after await() and a barrier they
 * can be read. Rows from `valid` on become zeros. */
#ifndef LLMBATCH_CUDA_ATTENTION_PREFILL_LOADER_CUH
#define LLMBATCH_CUDA_ATTENTION_PREFILL_LOADER_CUH

#include "fp8_cache.cuh"

namespace gpu {

constexpr int LOADER_THREADS = 4 * WARP;

template <class T, int SLICE, int KEYS = BLOCK_TOKENS> struct PlainLoader {
    const T *cached;

    /* From place `first` of the block. */
    template <class LayerHeads>
    DEVICE_INLINE PlainLoader(const LayerHeads &heads, int32_t block, int kv_slice, int first = 0)
        : cached(heads.keys(block, kv_slice) + first * SLICE) {
    }

    DEVICE_INLINE void fetch(uint32_t to, CachePart part, int valid) {
        SharedRows<SLICE>::template copy_async<KEYS, LOADER_THREADS>(
            to, cached + part * BLOCK_TOKENS * SLICE, valid, threadIdx.x % LOADER_THREADS);
        commit_copies();
    }

    DEVICE_INLINE void await(uint32_t) {
        await_copies<0>();
    }
};

/* A thread takes a part of one token's bytes. Each chunk lands where its even bytes belong, and the
 * same thread widens it there, so this needs no other buffer and no other barrier. */
template <class T, int SLICE, int KEYS = BLOCK_TOKENS> struct Fp8Loader {
    using Rows = SharedRows<SLICE>;
    using Block = Fp8Block<SLICE>;
    static constexpr int OWN_CHUNKS = Block::CHUNKS * KEYS / LOADER_THREADS;

    Block cached;
    int first;
    uint32_t multiplier = 0;

    template <class LayerHeads>
    DEVICE_INLINE Fp8Loader(const LayerHeads &heads, int32_t block, int kv_slice, int first = 0)
        : cached(heads, block, kv_slice), first(first) {
    }

    static DEVICE_INLINE int token() {
        return threadIdx.x % KEYS;
    }
    static DEVICE_INLINE int chunk(int i) {
        return threadIdx.x % LOADER_THREADS / KEYS * OWN_CHUNKS + i;
    }

    DEVICE_INLINE void fetch(uint32_t to, CachePart part, int valid) {
#pragma unroll
        for (int i = 0; i < OWN_CHUNKS; i++) {
            copy_chunk_async(to + Rows::offset(token(), chunk(i)),
                             cached.chunk(part, first + token(), chunk(i)), token() < valid);
        }
        commit_copies();
        multiplier = token() < valid ? *cached.multiplier(part, first + token()) : 0;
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

} // namespace gpu

#endif
