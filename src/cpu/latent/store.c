/* The latents' norms, RoPE on the one key, and the write to the paged cache. */
#include "../common/rows.h"
#include "latent.h"

void cpu_latent_rotate(const LatentAttention *layer, int32_t position, float *values, int64_t count,
                       int64_t stride) {
    int64_t pairs = layer->shape.rotary_size / 2;
    int64_t apart = layer->shape.rotates_neighbours ? 1 : pairs;
    for (int64_t i = 0; i < pairs; i++) {
        float angle = (float)position * layer->rope_frequencies[i];
        float cosine = cosf(angle) * layer->rope_scale;
        float sine = sinf(angle) * layer->rope_scale;
        for (int64_t part = 0; part < count; part++) {
            float *pair = values + part * stride + (layer->shape.rotates_neighbours ? 2 * i : i);
            float first = pair[0];
            float second = pair[apart];
            pair[0] = first * cosine - second * sine;
            pair[apart] = second * cosine + first * sine;
        }
    }
}

static void store_token(const LatentPass *pass, const StepSpan *piece, int32_t index) {
    const LatentAttention *layer = pass->layer;
    const LatentShape *shape = &layer->shape;
    int64_t token = piece->first_token + index;
    int32_t position = piece->first_position + index;
    const float *from = (const float *)layer->compressed + token * latent_compressed_width(shape);
    if (shape->query_rank > 0) {
        row_norm((float *)layer->query_latents + token * shape->query_rank, from, layer->query_norm,
                 shape->query_rank, layer->epsilon);
    }
    from += shape->query_rank;
    float *entry = cached_entries(pass->device, layer, piece, position / BLOCK_TOKENS) +
                   position % BLOCK_TOKENS * latent_entry_values(shape);
    row_norm(entry, from, layer->latent_norm, shape->latent_size, layer->epsilon);
    float *key = entry + shape->latent_size;
    memcpy(key, from + shape->latent_size, (size_t)shape->rotary_size * sizeof *key);
    cpu_latent_rotate(layer, position, key, 1, 0);
}

static void store_piece(void *context, int64_t task, int thread) {
    (void)thread;
    const LatentPass *pass = context;
    const StepSpan *piece = &pass->step->pieces[task];
    for (int32_t index = 0; index < piece->token_count; index++) {
        store_token(pass, piece, index);
    }
}

void cpu_latent_store(Device *device, const DeviceStep *step, const LatentAttention *layer) {
    REQUIRE(layer->block_table < device->blueprint.limits.block_tables);
    LatentPass pass = {.device = device, .step = step, .layer = layer};
    thread_pool_run(device->pool, step->piece_count, store_piece, &pass);
}
