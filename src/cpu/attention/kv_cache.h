/* A layer's paged KV cache is [block][KV head][values, keys], with the keys transposed. In FP8 the
 * values' scales and the keys' come before them. */
#ifndef LLMBATCH_CPU_ATTENTION_KV_CACHE_H
#define LLMBATCH_CPU_ATTENTION_KV_CACHE_H

#include "../runtime/device.h"

/* One head's part of a block. Both arrays can be a PanelGemm's weights as they lie. The keys
 * come second, so that a panel which reaches past the last value stays inside the block. */
typedef struct {
    float *values; /* [BLOCK_TOKENS, head_size] */
    float *keys;   /* [head_size, BLOCK_TOKENS] */
} CachedHead;

typedef struct {
    uint16_t *value_scales, *key_scales; /* [BLOCK_TOKENS], bfloat16; NaN if a number did not fit */
    uint8_t *values, *keys;
} Fp8Head;

/* In values of the cache's type. `block` counts from the start of the span's row. */
static inline int64_t cached_head_offset(const Device *device, const Attention *attention,
                                         const StepSpan *span, int32_t block, int64_t head) {
    int64_t row = span->first_block + block;
    int64_t tables = device->blueprint.limits.block_tables;
    int64_t place = device->work.step.host->blocks[row * tables + attention->block_table];
    int64_t block_values = attention_block_values(&attention->shape);
    return place * attention_block_stride(attention) +
           head * (block_values / attention->shape.kv_heads);
}

static inline CachedHead cached_head(const Attention *attention, int64_t offset) {
    float *values = (float *)attention->kv_cache + offset;
    return (CachedHead){values, values + (int64_t)BLOCK_TOKENS * attention->shape.head_size};
}

static inline Fp8Head fp8_head(const Attention *attention, int64_t offset) {
    uint16_t *scales = (uint16_t *)attention->kv_cache + offset / FP8_CACHE_SCALE_BYTES;
    uint8_t *values = (uint8_t *)(scales + BLOCK_TOKENS + BLOCK_TOKENS);
    return (Fp8Head){scales, scales + BLOCK_TOKENS, values,
                     values + (int64_t)BLOCK_TOKENS * attention->shape.head_size};
}

#endif
