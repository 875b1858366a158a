#include "latent_tiles.h"

#include <stdlib.h>
#include <string.h>

enum { HEADS_PER_SPLIT = 32, MOST_JOINED_SPLITS = 4 };

static const LatentShape *find_latent_shape(const Blueprint *blueprint) {
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        if (blueprint->shapes[i].kind == SUBLAYER_LATENT_ATTENTION) {
            return &blueprint->shapes[i].latent;
        }
    }
    return NULL;
}

int32_t latent_joined_splits(const Blueprint *blueprint) {
    const LatentShape *shape = find_latent_shape(blueprint);
    return shape ? (int32_t)MIN(divide_up(shape->heads, HEADS_PER_SPLIT), MOST_JOINED_SPLITS) : 1;
}

static int32_t end_of(const StepSpan *span) {
    return span->first_position + span->token_count;
}

static int32_t blocks_of(const StepSpan *span) {
    return (int32_t)divide_up(end_of(span), BLOCK_TOKENS);
}

LatentCounts latent_counts(const Blueprint *blueprint, const Step *step) {
    LatentCounts counts = {0};
    if (!find_latent_shape(blueprint)) {
        return counts;
    }
    for (int32_t i = step->decode_count; i < step->span_count; i++) {
        counts.spans++;
        counts.tiles += (int32_t)divide_up(step->spans[i].token_count, LATENT_TILE_TOKENS);
        counts.blocks += blocks_of(&step->spans[i]);
    }
    return counts;
}

LatentCounts latent_most_counts(const Blueprint *blueprint) {
    const StepLimits *limits = &blueprint->limits;
    LatentCounts most = {.spans = limits->max_spans,
                         .tiles = limits->max_spans + limits->max_tokens / LATENT_TILE_TOKENS,
                         .blocks = limits->max_blocks};
    return find_latent_shape(blueprint) ? most : (LatentCounts){0};
}

int64_t latent_lists_bytes(const LatentCounts *counts) {
    size_t bytes = ((size_t)counts->spans + 1) * sizeof(ContextPass) +
                   (size_t)counts->tiles * sizeof(LatentTile) +
                   (size_t)counts->blocks * (sizeof(ContextSource) + sizeof(int32_t));
    return counts->spans > 0 ? (int64_t)bytes : 0;
}

LatentLists latent_lists(const LatentCounts *counts, void *memory) {
    LatentLists lists = {.passes = memory};
    lists.tiles = (LatentTile *)(lists.passes + counts->spans + 1);
    lists.sources = (ContextSource *)(lists.tiles + counts->tiles);
    lists.places = (int32_t *)(lists.sources + counts->blocks);
    return lists;
}

/* A full step of new rows fits, with their last blocks half empty, and so does the longest row. */
int32_t context_capacity(const StepLimits *limits) {
    int64_t tokens = MAX(limits->max_length, 2 * (int64_t)limits->max_tokens);
    return (int32_t)divide_up(tokens, BLOCK_TOKENS);
}

/* The blocks that a span starts with, and of which the one before it sees all. */
static int32_t common_blocks(const StepLimits *limits, const Step *step, const StepSpan *span) {
    const StepSpan *earlier = span - 1;
    int64_t tables = limits->block_tables;
    int32_t most = MIN(end_of(earlier) / BLOCK_TOKENS, blocks_of(span));
    int32_t count = 0;
    while (count < most && memcmp(step->blocks + (earlier->first_block + count) * tables,
                                  step->blocks + (span->first_block + count) * tables,
                                  (size_t)tables * sizeof *step->blocks) == 0) {
        count++;
    }
    return count;
}

static void add_tiles(const StepSpan *span, int32_t first_place, ContextPass *pass,
                      LatentTile *tiles) {
    for (int32_t done = 0; done < span->token_count; done += LATENT_TILE_TOKENS) {
        tiles[pass->first_tile + pass->tile_count++] = (LatentTile){
            span->first_token + done, MIN(span->token_count - done, LATENT_TILE_TOKENS),
            span->first_position + done, first_place};
    }
}

static int compare_latest_first(const void *a, const void *b) {
    return ((const LatentTile *)b)->first_position - ((const LatentTile *)a)->first_position;
}

/* Returns the next, which is empty. */
static ContextPass *end_pass(ContextPass *pass, LatentTile *tiles) {
    qsort(tiles + pass->first_tile, (size_t)pass->tile_count, sizeof *tiles, compare_latest_first);
    pass[1] = (ContextPass){.first_tile = pass->first_tile + pass->tile_count,
                            .first_source = pass->first_source + pass->source_count};
    return pass + 1;
}

void latent_pack(const StepLimits *limits, const Step *step, LatentLists lists) {
    ContextPass *pass = lists.passes;
    *pass = (ContextPass){0};
    int32_t *places = lists.places;
    for (int32_t i = step->decode_count; i < step->span_count; i++) {
        const StepSpan *span = &step->spans[i];
        int32_t common = i > step->decode_count ? common_blocks(limits, step, span) : 0;
        if (pass->source_count + blocks_of(span) - common > context_capacity(limits)) {
            pass = end_pass(pass, lists.tiles);
            common = 0;
        }
        for (int32_t block = 0; block < common; block++) {
            places[block] = places[block - blocks_of(span - 1)];
        }
        for (int32_t block = common; block < blocks_of(span); block++) {
            places[block] = pass->source_count++;
            lists.sources[pass->first_source + places[block]] = (ContextSource){
                span->first_block + block, MIN(end_of(span) - block * BLOCK_TOKENS, BLOCK_TOKENS)};
        }
        add_tiles(span, (int32_t)(places - lists.places), pass, lists.tiles);
        places += blocks_of(span);
    }
    (void)end_pass(pass, lists.tiles);
}
