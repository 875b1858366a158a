/* A layer's paged KV cache is [block][KV head][keys, values][BLOCK_TOKENS][head size], so what
 * attention reads of one head in one block is a single run of memory. So it is in FP8, whose order
 * within that run is in fp8_cache.cuh.
 *
 * A head that is wider than MAX_HEAD_SLICE lies there as two heads of half its size, its slices. A
 * `kv_slice` counts those, and is otherwise the KV head. */
#ifndef LLMBATCH_CUDA_ATTENTION_KV_CACHE_CUH
#define LLMBATCH_CUDA_ATTENTION_KV_CACHE_CUH

#include "../common/kernel.cuh"

namespace gpu {

enum CachePart { CACHED_KEYS, CACHED_VALUES };

/* Where a kernel finds a layer's heads: in qkv, and through its block table in the KV cache. */
template <class T, int HEAD_SIZE> struct Heads {
    static constexpr int SLICE = HEAD_SIZE < MAX_HEAD_SLICE ? HEAD_SIZE : MAX_HEAD_SLICE;
    static constexpr int SLICES = HEAD_SIZE / SLICE;
    static constexpr int VALUES_OFFSET = BLOCK_TOKENS * SLICE; /* from a key to its value */

    T *qkv, *cache;
    const float *sinks;
    int query_heads, kv_heads;
    int token_heads;            /* in a row of qkv, with any output gates */
    const int32_t *block_table; /* this layer's column of the step's tables */
    int table_stride;
    int block_stride; /* in values of the cache */

    Heads(const Device *device, const DeviceStep &step, const Attention *attention)
        : qkv(static_cast<T *>(attention->qkv)), cache(static_cast<T *>(attention->kv_cache)),
          sinks(attention->sinks), query_heads(attention->shape.query_heads),
          kv_heads(attention->shape.kv_heads),
          token_heads(int(attention_qkv_width(&attention->shape) / HEAD_SIZE)),
          block_table(step.blocks + attention->block_table),
          table_stride(device->blueprint.limits.block_tables),
          block_stride(int(attention_block_stride(attention))) {
        REQUIRE(attention->shape.head_size == HEAD_SIZE && attention->block_table < table_stride);
    }

    DEVICE_INLINE int32_t block(int table_row) const {
        return block_table[table_row * table_stride];
    }

    /* In qkv. `index` counts the query heads, then the key heads, then the value heads. */
    DEVICE_INLINE T *head(int64_t token, int index) const {
        return qkv + (token * token_heads + index) * HEAD_SIZE;
    }

    DEVICE_INLINE T *keys(int64_t block, int kv_slice) const {
        return cache + block * block_stride + kv_slice * 2 * VALUES_OFFSET;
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
        case 512:
            use(Heads<T, 512>(device, step, attention));
            break;
        default:
            fail(device, "internal error: no kernel takes attention heads of %d",
                 attention->shape.head_size);
        }
    });
}

} // namespace gpu

#endif
