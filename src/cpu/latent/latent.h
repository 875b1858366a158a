/* The parts of latent attention on the CPU. Every token takes the absorbed form: each head's query
 * is multiplied into the latents' space, all heads attend over the cached entries as one shared key
 * and value, and each head's mixture of latents is projected to its output. */
#ifndef LLMBATCH_CPU_LATENT_LATENT_H
#define LLMBATCH_CPU_LATENT_LATENT_H

#include "../matmul/gemm.h"

_Static_assert(LATENT_ENTRY_ALIGNMENT % PANEL_WIDTH == 0, "an entry is whole panels");

typedef struct {
    const Device *device;
    const DeviceStep *step;
    const LatentAttention *layer;
    /* [tokens, heads, latent_entry_values()]: the absorbed queries, and then the mixtures. */
    float *absorbed;
    float *output;
} LatentPass;

static inline float *absorbed_head(const LatentPass *pass, int64_t token, int64_t head) {
    const LatentShape *shape = &pass->layer->shape;
    return pass->absorbed + (token * shape->heads + head) * latent_entry_values(shape);
}

/* `block` counts from the start of the span's row. */
static inline float *cached_entries(const Device *device, const LatentAttention *layer,
                                    const StepSpan *span, int32_t block) {
    int64_t row = span->first_block + block;
    int64_t tables = device->blueprint.limits.block_tables;
    int64_t place = device->work.step.host->blocks[row * tables + layer->block_table];
    return (float *)layer->cache + place * BLOCK_TOKENS * latent_entry_values(&layer->shape);
}

static inline Arena thread_arena(const Device *device, int thread) {
    REQUIRE(device->thread_memory);
    return (Arena){device->thread_memory + thread * device->thread_bytes, device->thread_bytes, 0};
}

/* store.c. RoPE, in place, on `count` rotary parts that lie `stride` apart. */
void cpu_latent_rotate(const LatentAttention *layer, int32_t position, float *values, int64_t count,
                       int64_t stride);

/* absorb.c. Tasks of a LatentPass, one for each head, and the memory that a thread needs. */
void cpu_latent_absorb(void *pass, int64_t head, int thread);
void cpu_latent_project(void *pass, int64_t head, int thread);
int64_t cpu_latent_absorb_bytes(const LatentShape *shape);

#endif
