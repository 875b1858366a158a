/* The qkv bias, QK norm, RoPE and the write to the paged KV cache, fused so that a token's row
 * stays in the first-level cache throughout. A task takes up to PIECE_TOKENS tokens of one span.
 * Each sine and cosine is computed once for all of a token's heads. */
#include "../common/rows.h"
#include "kv_cache.h"

typedef struct {
    const Device *device;
    const DeviceStep *step;
    const Attention *attention;
    float *squares; /* [tokens, 2]: the sums of q and of k, for a norm across heads */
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

typedef enum { KEY, VALUE } CachePart;

static void store_head(const Attention *attention, CachePart part, int64_t offset, int64_t place,
                       const float *head) {
    int64_t size = attention->shape.head_size;
    if (attention->shape.has_fp8_cache && part == VALUE) {
        Fp8Head cached = fp8_head(attention, offset);
        cached.value_scales[place] = narrow_head(cached.values + place * size, 1, head, size);
    } else if (attention->shape.has_fp8_cache) {
        Fp8Head cached = fp8_head(attention, offset);
        cached.key_scales[place] = narrow_head(cached.keys + place, BLOCK_TOKENS, head, size);
    } else if (part == VALUE) {
        memcpy(cached_head(attention, offset).values + place * size, head,
               (size_t)size * sizeof *head);
    } else {
        float *keys = cached_head(attention, offset).keys;
        for (int64_t i = 0; i < size; i++) {
            keys[i * BLOCK_TOKENS + place] = head[i];
        }
    }
}

/* It leaves `heads` as they are, since they may be both the values and the keys. */
static void store_heads(const Storing *storing, CachePart part, const StepSpan *piece,
                        int32_t position, const float *heads) {
    const Attention *attention = storing->attention;
    int64_t size = attention->shape.head_size;
    float normed[MAX_HEAD_SIZE];
    for (int64_t i = 0; i < attention->shape.kv_heads; i++) {
        const float *head = heads + i * size;
        if (part == VALUE && attention->shape.has_value_norm) {
            row_norm(normed, head, NULL, size, attention->epsilon);
            head = normed;
        }
        int64_t offset =
            cached_head_offset(storing->device, attention, piece, position / BLOCK_TOKENS, i);
        store_head(attention, part, offset, position % BLOCK_TOKENS, head);
    }
}

static float *token_queries(const Attention *attention, int64_t token) {
    return (float *)attention->qkv + token * attention_qkv_width(&attention->shape);
}

static void add_bias_and_sum_squares(void *context, int64_t token, int thread) {
    (void)thread;
    const Storing *storing = context;
    const AttentionShape *shape = &storing->attention->shape;
    float *queries = token_queries(storing->attention, token);
    int64_t query_values = attention_output_width(shape);
    int64_t counted_heads = shape->across_heads.has_copied_keys ? 0 : shape->kv_heads;
    row_add(queries, storing->attention->bias, attention_qkv_width(shape));
    storing->squares[2 * token] = (float)row_sum_of_squares(queries, query_values);
    storing->squares[2 * token + 1] =
        (float)row_sum_of_squares(queries + query_values, counted_heads * shape->head_size);
}

static void norm_queries_and_keys(const Storing *storing, int64_t token, float *queries,
                                  float *keys) {
    const Attention *attention = storing->attention;
    const AttentionShape *shape = &attention->shape;
    int64_t size = shape->head_size;
    if (!storing->squares) {
        norm_heads(queries, shape->query_heads, size, attention->query_norm, attention->epsilon);
        norm_heads(keys, shape->kv_heads, size, attention->key_norm, attention->epsilon);
        return;
    }
    const float *sums = storing->squares + 2 * token;
    float of_queries =
        inverse_rms(sums[0], shape->across_heads.query_heads * size, attention->epsilon);
    float of_keys = inverse_rms(sums[1], shape->across_heads.kv_heads * size, attention->epsilon);
    row_scale(queries, queries, of_queries, attention->query_norm, shape->query_heads * size);
    row_scale(keys, keys, of_keys, attention->key_norm, shape->kv_heads * size);
}

static void store_token(const Storing *storing, const StepSpan *piece, int32_t token) {
    const Attention *attention = storing->attention;
    const AttentionShape *shape = &attention->shape;
    int64_t size = shape->head_size;
    int32_t position = piece->first_position + token;
    float *queries = token_queries(attention, piece->first_token + token);
    float *keys = queries + shape->query_heads * size;
    const float *values = shape->values_are_keys ? keys : keys + shape->kv_heads * size;

    row_add(queries, storing->squares ? NULL : attention->bias, attention_qkv_width(shape));
    store_heads(storing, VALUE, piece, position, values);
    norm_queries_and_keys(storing, piece->first_token + token, queries, keys);
    rotate_heads(queries, shape->query_heads + shape->kv_heads, size, attention, position);
    store_heads(storing, KEY, piece, position, keys);
    if (shape->query_growth.rate != 0) {
        row_scale(queries, queries, query_growth_at(shape->query_growth, position), NULL,
                  attention_output_width(shape));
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
    Storing storing = {.device = device, .step = step, .attention = attention};
    if (attention->shape.across_heads.query_heads > 0) {
        int64_t tokens = step->host->token_count;
        Arena scratch = device->work.scratch;
        storing.squares = ARENA_ARRAY(&scratch, float, (2 * tokens));
        thread_pool_run(device->pool, tokens, add_bias_and_sum_squares, &storing);
        group_sum_floats(device->group, storing.squares, (size_t)(2 * tokens));
    }
    thread_pool_run(device->pool, step->piece_count, store_piece, &storing);
}
