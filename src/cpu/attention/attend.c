/* Causal flash attention over the paged KV cache, for prefill and decode alike.
 *
 * A task takes up to PIECE_TOKENS tokens of one span and one KV head. Its rows are the query heads
 * of the GQA group for each token, so the group reads each key once. It walks the cache a block at
 * a time: S = Q K' and O += P V on the GEMM's microkernel, with an online softmax between them. So
 * only one block's scores ever exist, and they stay in the first-level cache. A block of an
 * FP8 cache is first widened to floats.
 *
 * Batch invariance: a query takes from a block only the positions that it sees. Its bits do not
 * depend on the task's other queries, and a NaN elsewhere in the block cannot reach it. */
#include <math.h>

#include "../matmul/gemm.h"
#include "kv_cache.h"

typedef struct {
    const Device *device;
    const DeviceStep *step;
    const Attention *attention;
    float *output;
} Attending;

/* A task's state. Its row token * group + i is the group's i-th query head for that token. */
typedef struct {
    const CpuKernels *kernels;
    const Attention *attention;
    const StepSpan *piece;
    int64_t group, head_size, padded_size;
    float score_cap;
    float *queries; /* packed for the microkernel */
    float *scores;  /* [rows, PACK_STRIDE] */
    float *outputs; /* [rows, padded_size], not yet divided by the softmax's sum */
    OnlineSoftmax *softmaxes;
    CachedHead block, next_block; /* the next is for prefetching; the last block is its own next */
    float *widened;               /* one head's part of a block, if the cache is FP8 */
} Tile;

/* Places in a block. */
typedef struct {
    int32_t first, end;
} Range;

static Tile take_tile(Arena *arena, const AttentionShape *shape) {
    Tile tile = {.group = shape->query_heads / shape->kv_heads,
                 .head_size = shape->head_size,
                 .padded_size = round_up(shape->head_size, PANEL_WIDTH),
                 .score_cap = shape->score_cap};
    int64_t rows = PIECE_TOKENS * tile.group;
    tile.queries = ARENA_ARRAY(arena, float, cpu_packed_count(rows, tile.head_size));
    tile.scores = ARENA_ARRAY(arena, float, (rows * PACK_STRIDE));
    tile.outputs = ARENA_ARRAY(arena, float, (rows * tile.padded_size));
    tile.softmaxes = ARENA_ARRAY(arena, OnlineSoftmax, rows);
    if (shape->has_fp8_cache) {
        tile.widened = ARENA_ARRAY(arena, float, (tile.head_size * 2 * BLOCK_TOKENS));
    }
    return tile;
}

int64_t cpu_attend_bytes(const AttentionShape *shape) {
    Arena counter = {0};
    (void)take_tile(&counter, shape);
    return counter.used;
}

static int32_t first_position_seen(const Tile *tile, int32_t token) {
    int32_t window = tile->attention->shape.window;
    return window > 0 ? MAX(tile->piece->first_position + token - window + 1, 0) : 0;
}

/* Empty where `end` is not above `first`. */
static Range range_seen(const Tile *tile, int32_t token, int32_t block) {
    int32_t first = first_position_seen(tile, token) - block * BLOCK_TOKENS;
    int32_t end = tile->piece->first_position + token + 1 - block * BLOCK_TOKENS;
    return (Range){MAX(first, 0), MIN(end, BLOCK_TOKENS)};
}

/* S = Q K', for whole panels that cover the range. */
static void score_keys(const Tile *tile, Range range) {
    int64_t rows = tile->piece->token_count * tile->group;
    for (int64_t place = range.first - range.first % PANEL_WIDTH; place < range.end;
         place += PANEL_WIDTH) {
        for (int64_t k = 0; k < tile->head_size; k += PACK_DEPTH) {
            tile->kernels->microkernel(
                &(PanelGemm){.input = tile->queries + cpu_packed_count(rows, k),
                             .rows = rows,
                             .depth = MIN(PACK_DEPTH, tile->head_size - k),
                             .weights = tile->block.keys + k * BLOCK_TOKENS + place,
                             .type = TYPE_FLOAT32,
                             .weight_stride = BLOCK_TOKENS,
                             .output = tile->scores + place,
                             .output_stride = PACK_STRIDE,
                             .accumulate = k > 0,
                             .upcoming = tile->block.values + place * tile->head_size});
        }
    }
}

/* The online softmax and O += P V, for tokens that all see the same range. */
static void accumulate_values(const Tile *tile, int32_t first_token, int32_t tokens, Range range) {
    int64_t first_row = first_token * tile->group;
    int64_t rows = tokens * tile->group;
    for (int64_t row = first_row; row < first_row + rows; row++) {
        float *scores = tile->scores + row * PACK_STRIDE;
        float scale = tile->attention->shape.score_scale;
        if (tile->score_cap > 0) {
            tile->kernels->soft_cap(scores, range.end, scale, tile->score_cap);
            scale = 1;
        }
        tile->kernels->online_softmax(&tile->softmaxes[row], scores, range.first, range.end, scale,
                                      tile->outputs + row * tile->padded_size, tile->padded_size);
    }
    for (int64_t column = 0; column < tile->head_size; column += PANEL_WIDTH) {
        tile->kernels->microkernel(
            &(PanelGemm){.input = tile->scores + first_row * PACK_STRIDE + range.first,
                         .rows = rows,
                         .depth = range.end - range.first,
                         .weights = tile->block.values + range.first * tile->head_size + column,
                         .type = TYPE_FLOAT32,
                         .weight_stride = tile->head_size,
                         .output = tile->outputs + first_row * tile->padded_size + column,
                         .output_stride = tile->padded_size,
                         .accumulate = true,
                         .upcoming = tile->next_block.keys + column * BLOCK_TOKENS});
    }
}

static CachedHead widen_block(const Tile *tile, Fp8Head cached) {
    int64_t size = tile->head_size;
    CachedHead wide = {tile->widened, tile->widened + size * BLOCK_TOKENS};
    numbers_to_float(wide.values, cached.values, TYPE_FLOAT8, (size_t)size * BLOCK_TOKENS);
    numbers_to_float(wide.keys, cached.keys, TYPE_FLOAT8, (size_t)size * BLOCK_TOKENS);
    for (int64_t place = 0; place < BLOCK_TOKENS; place++) {
        float scale = bfloat16_to_float(cached.value_scales[place]);
        for (int64_t i = 0; i < size; i++) {
            wide.values[place * size + i] *= scale;
        }
    }
    for (int64_t i = 0; i < size; i++) {
        for (int64_t place = 0; place < BLOCK_TOKENS; place++) {
            wide.keys[i * BLOCK_TOKENS + place] *= bfloat16_to_float(cached.key_scales[place]);
        }
    }
    return wide;
}

static void attend_block(const Tile *tile, int32_t block) {
    int32_t tokens = tile->piece->token_count;
    Range earliest = range_seen(tile, 0, block);
    Range latest = range_seen(tile, tokens - 1, block);
    score_keys(tile, (Range){earliest.first, latest.end});
    if (earliest.first == latest.first && earliest.end == latest.end) {
        accumulate_values(tile, 0, tokens, earliest);
        return;
    }
    for (int32_t token = 0; token < tokens; token++) {
        Range range = range_seen(tile, token, block);
        if (range.first < range.end) {
            accumulate_values(tile, token, 1, range);
        }
    }
}

/* `queries` is the group's first head of the first token; `stride` leads to the next token's. */
static void start_tile(const Tile *tile, const float *queries, int64_t stride) {
    int64_t rows = tile->piece->token_count * tile->group;
    for (int64_t row = 0; row < rows; row++) {
        const float *query =
            queries + row / tile->group * stride + row % tile->group * tile->head_size;
        cpu_pack_row(tile->queries, rows, row, query, tile->head_size);
        tile->softmaxes[row] = (OnlineSoftmax){.maximum = -INFINITY};
    }
    memset(tile->outputs, 0, (size_t)(rows * tile->padded_size) * sizeof *tile->outputs);
}

/* A sink is the first score of each of its head's rows. `sinks` starts at the group's. */
static void start_with_sinks(const Tile *tile, const float *sinks) {
    for (int64_t row = 0; row < tile->piece->token_count * tile->group; row++) {
        tile->softmaxes[row] = (OnlineSoftmax){.maximum = sinks[row % tile->group], .sums = {1}};
    }
}

static void finish_tile(const Tile *tile, float *outputs, int64_t stride) {
    for (int64_t row = 0; row < tile->piece->token_count * tile->group; row++) {
        float sum = 0;
        for (int lane = 0; lane < SUM_LANES; lane++) {
            sum += tile->softmaxes[row].sums[lane];
        }
        float *output = outputs + row / tile->group * stride + row % tile->group * tile->head_size;
        for (int64_t i = 0; i < tile->head_size; i++) {
            output[i] = tile->outputs[row * tile->padded_size + i] / sum;
        }
    }
}

/* Both have the piece's first token at the tile's first column. */
static void gate_outputs(const Tile *tile, const float *gates, float *outputs) {
    const AttentionShape *shape = &tile->attention->shape;
    for (int64_t token = 0; token < tile->piece->token_count; token++) {
        const float *gate = gates + token * attention_qkv_width(shape);
        float *output = outputs + token * attention_output_width(shape);
        for (int64_t i = 0; i < tile->group * tile->head_size; i++) {
            output[i] /= 1 + expf(-gate[i]);
        }
    }
}

static void attend_tile(void *context, int64_t task, int thread) {
    const Attending *attending = context;
    const Device *device = attending->device;
    const Attention *attention = attending->attention;
    const AttentionShape *shape = &attention->shape;
    /* Head by head, so that the next task finds the same keys in the processor's cache. */
    int64_t head = task / attending->step->piece_count;
    const StepSpan *piece = &attending->step->pieces[task % attending->step->piece_count];
    Arena arena = {device->thread_memory + thread * device->thread_bytes, device->thread_bytes, 0};
    REQUIRE(arena.memory);
    Tile tile = take_tile(&arena, shape);
    tile.kernels = device->kernels;
    tile.attention = attention;
    tile.piece = piece;

    int64_t column = head * tile.group * tile.head_size;
    int64_t stride = attention_qkv_width(shape);
    start_tile(&tile, (const float *)attention->qkv + piece->first_token * stride + column, stride);
    if (attention->sinks) {
        start_with_sinks(&tile, attention->sinks + head * tile.group);
    }
    int32_t last_block = (piece->first_position + piece->token_count - 1) / BLOCK_TOKENS;
    for (int32_t block = first_position_seen(&tile, 0) / BLOCK_TOKENS; block <= last_block;
         block++) {
        int64_t offset = cached_head_offset(device, attention, piece, block, head);
        if (tile.widened) {
            tile.block = tile.next_block = widen_block(&tile, fp8_head(attention, offset));
        } else {
            tile.block = cached_head(attention, offset);
            offset = cached_head_offset(device, attention, piece, MIN(block + 1, last_block), head);
            tile.next_block = cached_head(attention, offset);
        }
        attend_block(&tile, block);
    }
    stride = attention_output_width(shape);
    float *outputs = attending->output + piece->first_token * stride + column;
    finish_tile(&tile, outputs, stride);
    if (shape->has_output_gate) {
        /* The gates end a token's row. */
        int64_t row_end = (piece->first_token + 1) * attention_qkv_width(shape);
        gate_outputs(&tile, (const float *)attention->qkv + row_end - stride + column, outputs);
    }
}

void cpu_attend(Device *device, const DeviceStep *step, const Attention *attention, void *output) {
    Attending attending = {device, step, attention, output};
    thread_pool_run(device->pool, (int64_t)step->piece_count * attention->shape.kv_heads,
                    attend_tile, &attending);
}
