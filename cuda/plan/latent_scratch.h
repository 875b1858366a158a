/* The arrays that latent attention needs while it runs, as in scratch.h. Decoding and prefill take
 * theirs one after the other, from the same memory. */
#ifndef LLMBATCH_CUDA_PLAN_LATENT_SCRATCH_H
#define LLMBATCH_CUDA_PLAN_LATENT_SCRATCH_H

#include "scratch.h"

/* The only sizes that it has kernels for. */
enum { LATENT_SIZE = 512, LATENT_ROTARY_SIZE = 64 };
enum { DEEPSEEK_KEY_SIZE = 128, DEEPSEEK_VALUE_SIZE = 128 };
enum { GLM_KEY_SIZE = 192, GLM_VALUE_SIZE = 256 };

/* Of an online softmax: the greatest exponent of 2, and the sum relative to it. */
typedef struct {
    float row_max, row_sum;
} SoftmaxState;

typedef struct {
    /* [decode tokens, heads, LATENT_SIZE] activations: the queries in the latents' space, and each
     * head's mean of the latents under its attention. */
    void *absorbed, *mixtures;
    float *partial_sums;          /* [splits, heads, LATENT_SIZE] */
    SoftmaxState *partial_states; /* [splits, heads] */
} LatentDecodeScratch;

LatentDecodeScratch take_latent_decode_scratch(Arena *arena, const Blueprint *blueprint,
                                               const LatentShape *shape);

/* Activations, with a row for each key of a ContextPass. */
typedef struct {
    void *latents;       /* [keys, LATENT_SIZE] */
    void *rotary_keys;   /* [keys, LATENT_ROTARY_SIZE] */
    void *expanded;      /* [keys, some heads, key_size + value_size] */
    int64_t head_blocks; /* the most of blocks times heads that `expanded` holds */
} ContextScratch;

ContextScratch take_context_scratch(Arena *arena, const Blueprint *blueprint,
                                    const LatentShape *shape);

int64_t latent_scratch_bytes(const Blueprint *blueprint, const LatentShape *shape);

#endif
