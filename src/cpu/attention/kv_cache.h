/* A layer's paged KV cache is [block][KV head][values, keys], with the keys transposed. */
#ifndef LLMBATCH_CPU_ATTENTION_KV_CACHE_H
#define LLMBATCH_CPU_ATTENTION_KV_CACHE_H

#include "../runtime/device.h"

/* One head's part of a block. Both arrays can be a PanelGemm's weights as they lie. The keys
 * come second, so that a panel which reaches past the last value stays inside the block. */
typedef struct {
    float *values; /* [BLOCK_TOKENS, head_size] */
    float *keys;   /* [head_size, BLOCK_TOKENS] */
} CachedHead;

/* `block` counts from the start of the span's row. */
static inline CachedHead cached_head(const Device *device, const Attention *attention,
                                     const StepSpan *span, int32_t block, int64_t head) {
    int64_t row = span->first_block + block;
    int64_t tables = device->blueprint.limits.block_tables;
    int64_t place = device->work.step.host->blocks[row * tables + attention->block_table];
    int64_t size = (int64_t)BLOCK_TOKENS * attention->shape.head_size;
    float *values = (float *)attention->kv_cache +
                    place * attention_block_values(&attention->shape) + head * 2 * size;
    return (CachedHead){values, values + size};
}

#endif
