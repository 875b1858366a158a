#include "packed_step.h"

#include <stdlib.h>

/* Past this, a step's launches cost nothing beside its products. */
enum { MAX_GRAPH_TOKENS = 2048 };

static int64_t tile_count(const Geometry *geometry, int64_t tokens) {
    return divide_up(tokens * (geometry->query_heads / geometry->kv_heads),
                     prefill_tile_rows(geometry->head_size));
}

StepShape step_shape(const Geometry *geometry, const Step *step) {
    StepShape shape = {.tokens = step->token_count,
                       .decode_tokens = step->decode_count,
                       .targets = step->target_count};
    for (int32_t i = 0; i < step->span_count; i++) {
        if (i < step->decode_count) {
            shape.splits += decode_split_count(step->spans[i].first_position + 1);
        } else {
            shape.tiles += (int32_t)tile_count(geometry, step->spans[i].token_count);
        }
    }
    for (int32_t i = 0; i < step->target_count; i++) {
        shape.filters |= target_filters(&step->targets[i]);
    }
    return shape;
}

bool step_shape_pad(const Geometry *geometry, StepShape *shape) {
    int32_t limit = MIN(MIN(geometry->max_tokens, geometry->max_spans),
                        MIN(geometry->max_targets, MAX_GRAPH_TOKENS));
    if (shape->decode_tokens != shape->tokens || shape->targets != shape->tokens ||
        shape->tokens > limit) {
        return false;
    }
    int32_t unit = 8;
    while (unit < 64 && unit * 8 < shape->tokens) {
        unit *= 2;
    }
    int32_t tokens = MIN((int32_t)round_up(shape->tokens, unit), limit);
    int32_t splits = tokens;
    while (splits < shape->splits + tokens - shape->tokens) {
        splits *= 2;
    }
    shape->tokens = shape->decode_tokens = shape->targets = tokens;
    shape->splits = splits;
    return true;
}

static int64_t after(int64_t offset, int64_t count, size_t size) {
    return round_up(offset + count * (int64_t)size, 16);
}

StepOffsets step_offsets(const StepShape *shape) {
    StepOffsets offsets;
    offsets.targets = after(0, 1, sizeof(void *));
    offsets.places = after(offsets.targets, shape->targets, sizeof(StepTarget));
    offsets.tiles = after(offsets.places, shape->tokens, sizeof(TokenPlace));
    offsets.splits = after(offsets.tiles, shape->tiles, sizeof(PrefillTile));
    offsets.blocks = after(offsets.splits, shape->splits, sizeof(DecodeSplit));
    return offsets;
}

int64_t step_packed_capacity(const Geometry *geometry) {
    StepShape most = {
        .tokens = geometry->max_tokens,
        .targets = geometry->max_targets,
        .tiles = (int32_t)tile_count(geometry, geometry->max_tokens) + geometry->max_spans,
        .splits = geometry->max_spans * MAX_SPLITS,
    };
    return after(step_offsets(&most).blocks, (int64_t)geometry->max_blocks + 1, sizeof(int32_t));
}

int64_t step_split_capacity(const Geometry *geometry) {
    return MIN((int64_t)geometry->max_spans * decode_split_count(geometry->max_length),
               (int64_t)geometry->max_spans + geometry->max_blocks / SPLIT_BLOCKS);
}

static void pack_places(const Geometry *geometry, const Step *step, const StepShape *shape,
                        TokenPlace *places) {
    for (const StepSpan *span = step->spans; span < step->spans + step->span_count; span++) {
        for (int32_t i = 0; i < span->token_count; i++) {
            int32_t position = span->first_position + i;
            places[span->first_token + i] =
                (TokenPlace){.token = step->tokens[span->first_token + i],
                             .position = position,
                             .block = step->blocks[span->first_block + position / BLOCK_TOKENS]};
        }
    }
    for (int32_t i = step->token_count; i < shape->tokens; i++) {
        places[i] = (TokenPlace){.token = geometry->slots};
    }
}

static int compare_tiles(const void *a, const void *b, void *group) {
    const PrefillTile *tiles[] = {a, b};
    int32_t positions[2];
    for (int i = 0; i < 2; i++) {
        positions[i] = tiles[i]->span.first_position + tiles[i]->first_row / *(int32_t *)group;
    }
    return positions[1] - positions[0];
}

/* Those that see the most keys come first, so that the last to start are short. */
static void pack_tiles(const Geometry *geometry, const Step *step, PrefillTile *tiles) {
    size_t count = 0;
    for (int32_t i = step->decode_count; i < step->span_count; i++) {
        for (int32_t tile = 0; tile < tile_count(geometry, step->spans[i].token_count); tile++) {
            tiles[count++] =
                (PrefillTile){step->spans[i], tile * prefill_tile_rows(geometry->head_size)};
        }
    }
    int32_t group = geometry->query_heads / geometry->kv_heads;
    qsort_r(tiles, count, sizeof *tiles, compare_tiles, &group);
}

static void pack_splits(const Step *step, const StepShape *shape, DecodeSplit *splits) {
    const DecodeSplit *end = splits + shape->splits;
    const StepSpan padding = {.first_block = step->block_count};
    for (int32_t token = 0; token < shape->decode_tokens; token++) {
        const StepSpan *span = token < step->decode_count ? &step->spans[token] : &padding;
        int32_t count = decode_split_count(span->first_position + 1);
        for (int32_t index = 0; index < count; index++) {
            *splits++ = (DecodeSplit){token, span->first_position, span->first_block,
                                      (int16_t)index, (int16_t)count};
        }
    }
    while (splits < end) {
        *splits++ = (DecodeSplit){0};
    }
}

int64_t step_pack(const Geometry *geometry, const Step *step, const StepShape *shape, void *results,
                  void *packed) {
    StepOffsets offsets = step_offsets(shape);
    char *bytes = packed;
    memcpy(bytes, &results, sizeof results);
    StepTarget *targets = (StepTarget *)(bytes + offsets.targets);
    for (int32_t i = 0; i < shape->targets; i++) {
        targets[i] = i < step->target_count ? step->targets[i] : (StepTarget){.source = i};
    }
    pack_places(geometry, step, shape, (TokenPlace *)(bytes + offsets.places));
    pack_tiles(geometry, step, (PrefillTile *)(bytes + offsets.tiles));
    pack_splits(step, shape, (DecodeSplit *)(bytes + offsets.splits));
    int32_t *blocks = (int32_t *)(bytes + offsets.blocks);
    memcpy(blocks, step->blocks, (size_t)step->block_count * sizeof *blocks);
    blocks[step->block_count] = 0;
    return offsets.blocks + ((int64_t)step->block_count + 1) * (int64_t)sizeof *blocks;
}
