/* The work of a step's latent attention, cut into thread blocks. Plain C.
 *
 * Prefill needs the keys and values of all that its spans see, expanded from the cache: their
 * context. A step may see any amount, so it is taken in passes of whole spans. */
#ifndef LLMBATCH_CUDA_PLAN_LATENT_TILES_H
#define LLMBATCH_CUDA_PLAN_LATENT_TILES_H

#include "llmbatch/backend/blueprint.h"

enum { LATENT_TILE_TOKENS = 128 };

/* Consecutive tokens of one prefill span. */
typedef struct {
    int32_t first_token, token_count, first_position;
    int32_t first_place; /* of its row's first block */
} LatentTile;

/* A block of the context is the first key_count entries of one of the cache, and then zeros. */
typedef struct {
    int32_t block_row, key_count;
} ContextSource;

typedef struct {
    int32_t first_tile, tile_count; /* those that see the most keys come first */
    int32_t first_source, source_count;
} ContextPass;

/* Of the prefill spans; all 0 in a model without latent attention. */
typedef struct {
    int32_t spans, tiles, blocks;
} LatentCounts;

typedef struct {
    ContextPass *passes; /* up to one without tiles */
    LatentTile *tiles;
    ContextSource *sources;
    int32_t *places; /* for each block of each span, its number in the context of the span's pass */
} LatentLists;

LatentCounts latent_counts(const Blueprint *blueprint, const Step *step);
LatentCounts latent_most_counts(const Blueprint *blueprint);
int64_t latent_lists_bytes(const LatentCounts *counts);
LatentLists latent_lists(const LatentCounts *counts, void *memory);

/* The most sources of one pass. Neighbouring spans share those of a common prefix. */
int32_t context_capacity(const StepLimits *limits);

void latent_pack(const StepLimits *limits, const Step *step, LatentLists lists);

/* How many of a decoding row's usual splits make one. With many heads, a split's partial results
 * would be as large as the entries that it reads. 1 in a model without latent attention. */
int32_t latent_joined_splits(const Blueprint *blueprint);

#endif
