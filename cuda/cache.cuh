/* A layer's paged cache is [block][kv head][keys, values][BLOCK_TOKENS][head size], so what
 * attention reads of one head in one block is a single run of memory. */
#ifndef LLMBATCH_CUDA_CACHE_CUH
#define LLMBATCH_CUDA_CACHE_CUH

#include "kernel.cuh"

namespace gpu {

template <class T, int HEAD_SIZE> struct Heads {
    static constexpr int VALUES_OFFSET = BLOCK_TOKENS * HEAD_SIZE; /* from a key to its value */

    T *qkv, *cache;
    int query_heads, kv_heads;

    /* Queries, keys and values are numbered through. */
    DEVICE_INLINE T *head(int64_t token, int index) const {
        return qkv + (token * (query_heads + 2 * kv_heads) + index) * HEAD_SIZE;
    }

    DEVICE_INLINE T *keys(int64_t block, int kv_head) const {
        return cache + (block * kv_heads + kv_head) * 2 * VALUES_OFFSET;
    }
};

/* Calls `use` with the layer's Heads, whose type tells the activation type and the head size. */
template <class Use> void with_heads(const Device *device, const Attention *attention, Use use) {
    const Geometry &geometry = device->geometry;
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        auto *qkv = static_cast<T *>(attention->qkv);
        auto *cache = static_cast<T *>(attention->cache);
        if (geometry.head_size == 64) {
            use(Heads<T, 64>{qkv, cache, geometry.query_heads, geometry.kv_heads});
        } else if (geometry.head_size == 128) {
            use(Heads<T, 128>{qkv, cache, geometry.query_heads, geometry.kv_heads});
        } else {
            use(Heads<T, 256>{qkv, cache, geometry.query_heads, geometry.kv_heads});
        }
    });
}

} // namespace gpu

#endif
