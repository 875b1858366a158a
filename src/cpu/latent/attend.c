/* Causal flash attention of absorbed queries over the cached entries.
 *
 * A task takes up to PIECE_TOKENS tokens of one span and up to TASK_HEADS heads, and walks the
 * cache a block at a time with an online softmax. The values are the entries as they lie, and the
 * keys are the same entries transposed.
 *
 * Batch invariance: a query takes from a block only the positions that it sees. */
#include "latent.h"

enum { TASK_HEADS = 16, MAX_ROWS = PIECE_TOKENS * TASK_HEADS };

/* A task's state. Its row token * heads + i is its i-th head for that token. */
typedef struct {
    const CpuKernels *kernels;
    const LatentShape *shape;
    const StepSpan *piece;
    int64_t heads, rows;
    int64_t key_size, padded_size; /* of an entry, and of a latent in whole panels */
    float *queries;                /* packed for the microkernel */
    float *keys;                   /* [key_size, BLOCK_TOKENS] */
    float *scores;                 /* [rows, PACK_STRIDE] */
    float *mixtures;               /* [rows, padded_size], not yet divided by the softmax's sum */
    OnlineSoftmax *softmaxes;
} Tile;

static Tile take_tile(Arena *arena, const LatentShape *shape) {
    Tile tile = {.shape = shape,
                 .key_size = shape->latent_size + shape->rotary_size,
                 .padded_size = round_up(shape->latent_size, PANEL_WIDTH)};
    tile.queries = ARENA_ARRAY(arena, float, cpu_packed_count(MAX_ROWS, tile.key_size));
    tile.keys = ARENA_ARRAY(arena, float, (tile.key_size * BLOCK_TOKENS));
    tile.scores = ARENA_ARRAY(arena, float, ((int64_t)MAX_ROWS * PACK_STRIDE));
    tile.mixtures = ARENA_ARRAY(arena, float, (MAX_ROWS * tile.padded_size));
    tile.softmaxes = ARENA_ARRAY(arena, OnlineSoftmax, MAX_ROWS);
    return tile;
}

int64_t cpu_latent_thread_bytes(const LatentShape *shape) {
    Arena counter = {0};
    (void)take_tile(&counter, shape);
    return MAX(counter.used, cpu_latent_absorb_bytes(shape));
}

int64_t cpu_latent_bytes(const Blueprint *blueprint, const LatentShape *shape) {
    return (int64_t)sizeof(float) * blueprint->limits.max_tokens * shape->heads *
           latent_entry_values(shape);
}

/* The places of a block that a token sees; none unless it is positive. */
static int32_t places_seen(const Tile *tile, int32_t token, int32_t block) {
    return MIN(tile->piece->first_position + token + 1 - block * BLOCK_TOKENS, BLOCK_TOKENS);
}

/* S = Q K', for whole panels that cover the places. */
static void score_keys(const Tile *tile, const float *entries, int32_t places) {
    int64_t stride = latent_entry_values(tile->shape);
    for (int64_t first = 0; first < places; first += PANEL_WIDTH) {
        for (int64_t i = 0; i < tile->key_size; i++) {
            for (int64_t place = first; place < first + PANEL_WIDTH; place++) {
                tile->keys[i * BLOCK_TOKENS + place] = entries[place * stride + i];
            }
        }
        for (int64_t k = 0; k < tile->key_size; k += PACK_DEPTH) {
            tile->kernels->microkernel(
                &(PanelGemm){.input = tile->queries + cpu_packed_count(tile->rows, k),
                             .rows = tile->rows,
                             .depth = MIN(PACK_DEPTH, tile->key_size - k),
                             .weights = tile->keys + k * BLOCK_TOKENS + first,
                             .type = TYPE_FLOAT32,
                             .weight_stride = BLOCK_TOKENS,
                             .output = tile->scores + first,
                             .output_stride = PACK_STRIDE,
                             .accumulate = k > 0,
                             .upcoming = entries});
        }
    }
}

/* The online softmax and O += P V, for rows that all see the same places. */
static void mix_latents(const Tile *tile, const float *entries, int32_t places, int64_t first_row,
                        int64_t rows) {
    for (int64_t row = first_row; row < first_row + rows; row++) {
        tile->kernels->online_softmax(&tile->softmaxes[row], tile->scores + row * PACK_STRIDE, 0,
                                      places, tile->shape->score_scale,
                                      tile->mixtures + row * tile->padded_size, tile->padded_size);
    }
    for (int64_t column = 0; column < tile->padded_size; column += PANEL_WIDTH) {
        tile->kernels->microkernel(
            &(PanelGemm){.input = tile->scores + first_row * PACK_STRIDE,
                         .rows = rows,
                         .depth = places,
                         .weights = entries + column,
                         .type = TYPE_FLOAT32,
                         .weight_stride = latent_entry_values(tile->shape),
                         .output = tile->mixtures + first_row * tile->padded_size + column,
                         .output_stride = tile->padded_size,
                         .accumulate = true,
                         .upcoming = entries});
    }
}

static void attend_block(const Tile *tile, const float *entries, int32_t block) {
    int32_t tokens = tile->piece->token_count;
    int32_t most = places_seen(tile, tokens - 1, block);
    score_keys(tile, entries, most);
    if (places_seen(tile, 0, block) == most) {
        mix_latents(tile, entries, most, 0, tile->rows);
        return;
    }
    for (int32_t token = 0; token < tokens; token++) {
        int32_t places = places_seen(tile, token, block);
        if (places > 0) {
            mix_latents(tile, entries, places, token * tile->heads, tile->heads);
        }
    }
}

static void finish_row(const Tile *tile, int64_t row, float *mixture) {
    float sum = 0;
    for (int lane = 0; lane < SUM_LANES; lane++) {
        sum += tile->softmaxes[row].sums[lane];
    }
    for (int64_t i = 0; i < tile->shape->latent_size; i++) {
        mixture[i] = tile->mixtures[row * tile->padded_size + i] / sum;
    }
}

static float *absorbed_row(const LatentPass *pass, const Tile *tile, int64_t first_head,
                           int64_t row) {
    return absorbed_head(pass, tile->piece->first_token + row / tile->heads,
                         first_head + row % tile->heads);
}

static void attend_tile(void *context, int64_t task, int thread) {
    const LatentPass *pass = context;
    const LatentShape *shape = &pass->layer->shape;
    int64_t groups = divide_up(shape->heads, TASK_HEADS);
    int64_t first_head = task % groups * TASK_HEADS;
    const StepSpan *piece = &pass->step->pieces[task / groups];
    Arena arena = thread_arena(pass->device, thread);
    Tile tile = take_tile(&arena, shape);
    tile.kernels = pass->device->kernels;
    tile.piece = piece;
    tile.heads = MIN(TASK_HEADS, shape->heads - first_head);
    tile.rows = piece->token_count * tile.heads;

    for (int64_t row = 0; row < tile.rows; row++) {
        cpu_pack_row(tile.queries, tile.rows, row, absorbed_row(pass, &tile, first_head, row),
                     tile.key_size);
        tile.softmaxes[row] = (OnlineSoftmax){.maximum = -INFINITY};
    }
    memset(tile.mixtures, 0, (size_t)(tile.rows * tile.padded_size) * sizeof *tile.mixtures);
    int32_t last_block = (piece->first_position + piece->token_count - 1) / BLOCK_TOKENS;
    for (int32_t block = 0; block <= last_block; block++) {
        attend_block(&tile, cached_entries(pass->device, pass->layer, piece, block), block);
    }
    for (int64_t row = 0; row < tile.rows; row++) {
        finish_row(&tile, row, absorbed_row(pass, &tile, first_head, row));
    }
}

static void rotate_queries(void *context, int64_t task, int thread) {
    (void)thread;
    const LatentPass *pass = context;
    const LatentShape *shape = &pass->layer->shape;
    const StepSpan *piece = &pass->step->pieces[task];
    for (int32_t i = 0; i < piece->token_count; i++) {
        float *queries =
            (float *)pass->layer->queries + (piece->first_token + i) * latent_query_width(shape);
        cpu_latent_rotate(pass->layer, piece->first_position + i, queries + shape->key_size,
                          shape->heads, shape->key_size + shape->rotary_size);
    }
}

void cpu_latent_attend(Device *device, const DeviceStep *step, const LatentAttention *layer,
                       void *output) {
    REQUIRE(layer->up->use == USE_LATENT_UP && layer->up->type != TYPE_FLOAT8);
    Arena scratch = device->work.scratch;
    LatentPass pass = {.device = device, .step = step, .layer = layer, .output = output};
    pass.absorbed = arena_take(&scratch, cpu_latent_bytes(&device->blueprint, &layer->shape), 1);
    int64_t heads = layer->shape.heads;
    thread_pool_run(device->pool, step->piece_count, rotate_queries, &pass);
    thread_pool_run(device->pool, heads, cpu_latent_absorb, &pass);
    thread_pool_run(device->pool, step->piece_count * divide_up(heads, TASK_HEADS), attend_tile,
                    &pass);
    thread_pool_run(device->pool, heads, cpu_latent_project, &pass);
}
