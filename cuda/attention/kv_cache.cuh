/* A layer's paged KV cache is [block][KV head][keys, values][BLOCK_TOKENS][head size], so what
 * attention reads of one head in one block is a single run of memory. So it is in FP8, whose order
 * within that run is in fp8_cache.cuh. */
#ifndef LLMBATCH_CUDA_ATTENTION_KV_CACHE_CUH
#define LLMBATCH_CUDA_ATTENTION_KV_CACHE_CUH

#include "../common/kernel.cuh"

namespace gpu {

enum CachePart { CACHED_KEYS, CACHED_VALUES };

/* Where a kernel finds a layer's heads: in qkv, and through its block table in the KV cache. */
template <class T, int HEAD_SIZE> struct Heads {
    static constexpr int VALUES_OFFSET = BLOCK_TOKENS * HEAD_SIZE; /* from a key to its value */

    T *qkv, *cache;
    int query_heads, kv_heads;
    int token_heads;            /* in a row of qkv, with any output gates */
    const int32_t *block_table; /* this layer's column of the step's tables */
    int table_stride;

    Heads(const Device *device, const DeviceStep &step, const Attention *attention)
        : qkv(static_cast<T *>(attention->qkv)), cache(static_cast<T *>(attention->kv_cache)),
          query_heads(attention->shape.query_heads), kv_heads(attention->shape.kv_heads),
          token_heads(int(attention_qkv_width(&attention->shape) / HEAD_SIZE)),
          block_table(step.blocks + attention->block_table),
          table_stride(device->blueprint.limits.block_tables) {
        REQUIRE(attention->shape.head_size == HEAD_SIZE && attention->block_table < table_stride);
    }

    DEVICE_INLINE int32_t block(int table_row) const {
        return block_table[table_row * table_stride];
    }

    /* In qkv. `index` counts the query heads, then the key heads, then the value heads. */
    DEVICE_INLINE T *head(int64_t token, int index) const {
        return qkv + (token * token_heads + index) * HEAD_SIZE;
    }

    DEVICE_INLINE T *keys(int64_t block, int kv_head) const {
        return cache + (block * kv_heads + kv_head) * 2 * VALUES_OFFSET;
    }
};

/* Calls `use` with the layer's Heads, whose type tells the activation type and the head size. */
template <class Use>
void with_heads(Device *device, const DeviceStep &step, const Attention *attention, Use use) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        switch (attention->shape.head_size) {
        case 64:
            use(Heads<T, 64>(device, step, attention));
            break;
        case 128:
            use(Heads<T, 128>(device, step, attention));
            break;
        case 256:
            use(Heads<T, 256>(device, step, attention));
            break;
        default:
            fail(device, "internal error: no kernel takes attention heads of %d",
                 attention->shape.head_size);
        }
    });
}

} // namespace gpu

#endif
