#include "latent_scratch.h"

#include "packed_step.h"

/* About what select() takes of the same memory. */
#define EXPANDED_BUDGET (640 * MIB)

LatentDecodeScratch take_latent_decode_scratch(Arena *arena, const Blueprint *blueprint,
                                               const LatentShape *shape) {
    const StepLimits *limits = &blueprint->limits;
    int64_t rows = (int64_t)MIN(limits->max_spans, limits->max_tokens) * shape->heads;
    int64_t most = blueprint_split_count(blueprint, limits->max_length);
    int64_t splits = most > 1 ? MIN(most * limits->max_spans, step_split_capacity(limits)) : 0;
    LatentDecodeScratch scratch;
    scratch.absorbed = arena_take(arena, rows * LATENT_SIZE, ACTIVATION_BYTES);
    scratch.mixtures = arena_take(arena, rows * LATENT_SIZE, ACTIVATION_BYTES);
    scratch.partial_sums = ARENA_ARRAY(arena, float, (splits * shape->heads * LATENT_SIZE));
    scratch.partial_states = ARENA_ARRAY(arena, SoftmaxState, (splits * shape->heads));
    return scratch;
}

ContextScratch take_context_scratch(Arena *arena, const Blueprint *blueprint,
                                    const LatentShape *shape) {
    int64_t blocks = context_capacity(&blueprint->limits);
    int64_t block_bytes = ACTIVATION_BYTES * BLOCK_TOKENS * (shape->key_size + shape->value_size);
    ContextScratch scratch;
    scratch.head_blocks = MAX(MIN(blocks * shape->heads, EXPANDED_BUDGET / block_bytes), blocks);
    scratch.latents = arena_take(arena, blocks * BLOCK_TOKENS * LATENT_SIZE, ACTIVATION_BYTES);
    scratch.rotary_keys =
        arena_take(arena, blocks * BLOCK_TOKENS * LATENT_ROTARY_SIZE, ACTIVATION_BYTES);
    scratch.expanded = ARENA_ARRAY(arena, char, (scratch.head_blocks * block_bytes));
    return scratch;
}

int64_t latent_scratch_bytes(const Blueprint *blueprint, const LatentShape *shape) {
    Arena decode = {0};
    Arena prefill = {0};
    (void)take_latent_decode_scratch(&decode, blueprint, shape);
    (void)take_context_scratch(&prefill, blueprint, shape);
    return MAX(decode.used, prefill.used);
}
