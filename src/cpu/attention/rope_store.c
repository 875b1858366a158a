/* The qkv bias, QK norm, RoPE and the write to the paged KV cache, fused so that a token's row
 * stays in the first-level cache throughout. A task takes up to PIECE_TOKENS tokens of one span.
 * Each sine and cosine is computed once for all of a token's heads. */
#include "../common/rows.h"
#include "kv_cache.h"

typedef struct {
    const Device *device;
    const DeviceStep *step;
    const Attention *attention;
} Storing;

static void norm_heads(float *heads, int64_t count, int64_t size, const float *weight,
                       float epsilon) {
    for (int64_t head = 0; weight && head < count; head++) {
        row_norm(heads + head * size, heads + head * size, weight, size, epsilon);
    }
}

static void rotate_heads(float *heads, int64_t count, int64_t size, const Attention *attention,
                         int32_t position) {
    int64_t half = attention->shape.rotary_size / 2;
    for (int64_t i = 0; i < half; i++) {
        float angle = (float)position * attention->rope_frequencies[i];
        float cosine = cosf(angle) * attention->rope_scale;
        float sine = sinf(angle) * attention->rope_scale;
        for (float *pair = heads + i; pair < heads + count * size; pair += size) {
            float first = pair[0];
            float second = pair[half];
            pair[0] = first * cosine - second * sine;
            pair[half] = second * cosine + first * sine;
        }
    }
}

/* Rounds a key or a value to bytes that lie `stride` apart. Returns its scale. */
static uint16_t narrow_head(uint8_t *to, int64_t stride, const float *head, int64_t size) {
    float greatest = 0;
    for (int64_t i = 0; i < size; i++) {
        if (!fp8_cache_fits(head[i])) {
            return bfloat16_from_float(NAN);
        }
        greatest = fmaxf(greatest, fabsf(head[i]));
    }
    float scale = fp8_cache_scale(greatest);
    for (int64_t i = 0; i < size; i++) {
        float scaled = head[i] / scale;
        numbers_from_float(to + i * stride, TYPE_FLOAT8, &scaled, 1);
    }
    return bfloat16_from_float(scale);
}

static void store_head(const Attention *attention, int64_t offset, int64_t place, const float *key,
                       const float *value) {
    int64_t size = attention->shape.head_size;
    if (attention->shape.has_fp8_cache) {
        Fp8Head cached = fp8_head(attention, offset);
        cached.value_scales[place] = narrow_head(cached.values + place * size, 1, value, size);
        cached.key_scales[place] = narrow_head(cached.keys + place, BLOCK_TOKENS, key, size);
        return;
    }
    CachedHead cached = cached_head(attention, offset);
    memcpy(cached.values + place * size, value, (size_t)size * sizeof *value);
    for (int64_t i = 0; i < size; i++) {
        cached.keys[i * BLOCK_TOKENS + place] = key[i];
    }
}

static void store_token(const Storing *storing, const StepSpan *piece, int32_t token) {
    const Attention *attention = storing->attention;
    const AttentionShape *shape = &attention->shape;
    int64_t size = shape->head_size;
    int32_t position = piece->first_position + token;
    float *queries =
        (float *)attention->qkv + (piece->first_token + token) * attention_qkv_width(shape);
    float *keys = queries + shape->query_heads * size;
    const float *values = keys + shape->kv_heads * size;

    row_add(queries, attention->bias, attention_qkv_width(shape));
    norm_heads(queries, shape->query_heads, size, attention->query_norm, attention->epsilon);
    norm_heads(keys, shape->kv_heads, size, attention->key_norm, attention->epsilon);
    rotate_heads(queries, shape->query_heads + shape->kv_heads, size, attention, position);

    for (int64_t head = 0; head < shape->kv_heads; head++) {
        int64_t offset =
            cached_head_offset(storing->device, attention, piece, position / BLOCK_TOKENS, head);
        store_head(attention, offset, position % BLOCK_TOKENS, keys + head * size,
                   values + head * size);
    }
}

static void store_piece(void *context, int64_t task, int thread) {
    (void)thread;
    const Storing *storing = context;
    const StepSpan *piece = &storing->step->pieces[task];
    for (int32_t token = 0; token < piece->token_count; token++) {
        store_token(storing, piece, token);
    }
}

void cpu_rope_store(Device *device, const DeviceStep *step, const Attention *attention) {
    REQUIRE(attention->block_table < device->blueprint.limits.block_tables);
    Storing storing = {device, step, attention};
    thread_pool_run(device->pool, step->piece_count, store_piece, &storing);
}
