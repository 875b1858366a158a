#include "packed_step.h"

#include <stdlib.h>
#include <string.h>

#include "llmbatch/base/error.h"

/* Past this, a step's launches cost nothing beside its GEMMs. */
enum { MAX_GRAPH_TOKENS = 2048 };

static int32_t heads_per_group(const AttentionShape *shape) {
    return shape->query_heads / shape->kv_heads;
}

static int32_t tile_count(const AttentionShape *shape, int64_t tokens) {
    return (int32_t)divide_up(tokens * heads_per_group(shape), prefill_tile_rows(shape->head_size));
}

int32_t prefill_tile_list(const Blueprint *blueprint, const AttentionShape *shape) {
    for (int32_t list = 0; list < blueprint->shape_count; list++) {
        const AttentionShape *other = &blueprint->shapes[list].attention;
        if (blueprint->shapes[list].kind == SUBLAYER_ATTENTION &&
            heads_per_group(other) == heads_per_group(shape) &&
            prefill_tile_rows(other->head_size) == prefill_tile_rows(shape->head_size)) {
            return list;
        }
    }
    die("internal error: an attention shape is not in the blueprint");
}

/* The shape that a list's tiles are cut for, or NULL if there is no such list. */
static const AttentionShape *list_owner(const Blueprint *blueprint, int32_t list) {
    const SublayerShape *shape = &blueprint->shapes[list];
    bool is_first = shape->kind == SUBLAYER_ATTENTION &&
                    prefill_tile_list(blueprint, &shape->attention) == list;
    return is_first ? &shape->attention : NULL;
}

int32_t blueprint_split_count(const Blueprint *blueprint, int64_t length) {
    return (int32_t)divide_up(decode_split_count(length), latent_joined_splits(blueprint));
}

StepShape step_shape(const Blueprint *blueprint, const Step *step) {
    StepShape shape = {.tokens = step->token_count,
                       .decode_tokens = step->decode_count,
                       .targets = step->target_count,
                       .is_steered = step->steering_count > 0,
                       .query_count = blueprint->report.query_count,
                       .recurrent = recurrent_counts(blueprint, step),
                       .latent = latent_counts(blueprint, step)};
    for (int32_t i = 0; i < step->decode_count; i++) {
        shape.splits += blueprint_split_count(blueprint, step->spans[i].first_position + 1);
    }
    for (int32_t list = 0; list < blueprint->shape_count; list++) {
        const AttentionShape *owner = list_owner(blueprint, list);
        for (int32_t i = step->decode_count; owner && i < step->span_count; i++) {
            shape.tiles[list] += tile_count(owner, step->spans[i].token_count);
        }
    }
    for (int32_t i = 0; i < step->target_count; i++) {
        shape.filters |= target_filters(&step->targets[i]);
    }
    return shape;
}

static int32_t padding_unit(int32_t tokens) {
    if (tokens <= 128) {
        return tokens <= 64 ? 8 : 16;
    }
    return tokens <= 512 ? 32 : 64;
}

bool step_shape_pad(const StepLimits *limits, StepShape *shape) {
    int32_t limit =
        MIN(MIN(limits->max_tokens, limits->max_spans), MIN(limits->max_targets, MAX_GRAPH_TOKENS));
    if (shape->decode_tokens != shape->tokens || shape->targets != shape->tokens ||
        shape->tokens > limit) {
        return false;
    }
    int32_t tokens = MIN((int32_t)round_up(shape->tokens, padding_unit(shape->tokens)), limit);
    int32_t padding = tokens - shape->tokens; /* each such token has one split */
    int32_t splits = tokens;
    while (splits < shape->splits + padding) {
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
    offsets.targets = after(0, 1, sizeof(PackedHead));
    offsets.steerings = after(offsets.targets, shape->targets, sizeof(StepTarget));
    offsets.query_ids =
        after(offsets.steerings, shape->is_steered ? shape->targets : 0, sizeof(TargetSteering));
    offsets.places =
        after(offsets.query_ids, (int64_t)shape->targets * shape->query_count, sizeof(int32_t));
    int64_t next = after(offsets.places, shape->tokens, sizeof(TokenPlace));
    for (int32_t list = 0; list < MAX_SHAPES; list++) {
        offsets.tiles[list] = next;
        next = after(next, shape->tiles[list], sizeof(PrefillTile));
    }
    offsets.splits = next;
    offsets.runs = after(offsets.splits, shape->splits, sizeof(DecodeSplit));
    offsets.latent =
        after(offsets.runs, recurrent_run_count(&shape->recurrent, shape->decode_tokens),
              sizeof(RecurrentRun));
    offsets.blocks = after(offsets.latent, latent_lists_bytes(&shape->latent), 1);
    return offsets;
}

int64_t step_packed_capacity(const Blueprint *blueprint) {
    const StepLimits *limits = &blueprint->limits;
    StepShape most = {.tokens = limits->max_tokens,
                      .targets = limits->max_targets,
                      .splits = limits->max_spans * MAX_SPLITS,
                      .is_steered = true,
                      .query_count = blueprint->report.query_count,
                      .recurrent = recurrent_most_counts(blueprint),
                      .latent = latent_most_counts(blueprint)};
    for (int32_t list = 0; list < blueprint->shape_count; list++) {
        const AttentionShape *owner = list_owner(blueprint, list);
        most.tiles[list] = owner ? tile_count(owner, limits->max_tokens) + limits->max_spans : 0;
    }
    int64_t block_rows = (int64_t)limits->max_blocks + 1; /* the last is the padding's */
    int64_t edits =
        after(step_offsets(&most).blocks, block_rows * limits->block_tables, sizeof(int32_t));
    return after(edits, limits->max_edits, sizeof(LogitEdit));
}

int64_t step_split_capacity(const StepLimits *limits) {
    return MIN((int64_t)limits->max_spans * decode_split_count(limits->max_length),
               (int64_t)limits->max_spans + limits->max_blocks / SPLIT_BLOCKS);
}

static void pack_places(const Step *step, const StepShape *shape, TokenPlace *places) {
    for (const StepSpan *span = step->spans; span < step->spans + step->span_count; span++) {
        for (int32_t i = 0; i < span->token_count; i++) {
            int32_t position = span->first_position + i;
            places[span->first_token + i] =
                (TokenPlace){.token = step->tokens[span->first_token + i],
                             .position = position,
                             .block_row = span->first_block + position / BLOCK_TOKENS};
        }
    }
    for (int32_t i = step->token_count; i < shape->tokens; i++) {
        places[i] = (TokenPlace){.block_row = step->block_count};
    }
}

static int32_t tile_position(const PrefillTile *tile, int32_t group) {
    return tile->first_position + tile->first_row / group;
}

static int compare_latest_first(const void *a, const void *b, void *group) {
    return tile_position(b, *(int32_t *)group) - tile_position(a, *(int32_t *)group);
}

/* Those that see the most keys come first, so that the last to start are short. */
static void pack_tiles(const AttentionShape *shape, const Step *step, PrefillTile *tiles) {
    size_t count = 0;
    for (int32_t i = step->decode_count; i < step->span_count; i++) {
        const StepSpan *span = &step->spans[i];
        for (int32_t tile = 0; tile < tile_count(shape, span->token_count); tile++) {
            tiles[count++] =
                (PrefillTile){span->first_token, span->token_count, span->first_position,
                              span->first_block, tile * prefill_tile_rows(shape->head_size)};
        }
    }
    int32_t group = heads_per_group(shape);
    qsort_r(tiles, count, sizeof *tiles, compare_latest_first, &group);
}

/* How many first blocks a decoding row has in common with the next, if there is one. */
static int32_t common_blocks(const Step *step, int64_t tables, int32_t row) {
    if (row + 1 >= step->decode_count) {
        return 0;
    }
    const StepSpan *a = &step->spans[row];
    const StepSpan *b = a + 1;
    const int64_t most = (MIN(a->first_position, b->first_position) / BLOCK_TOKENS + 1) * tables;
    int64_t same = 0;
    while (same < most && step->blocks[a->first_block * tables + same] ==
                              step->blocks[b->first_block * tables + same]) {
        same++;
    }
    return (int32_t)(same / tables);
}

static void pack_splits(const Blueprint *blueprint, const Step *step, const StepShape *shape,
                        DecodeSplit *splits) {
    const DecodeSplit *end = splits + shape->splits;
    const StepSpan padding = {.first_block = step->block_count};
    int32_t with_last = 0;
    for (int32_t token = 0; token < shape->decode_tokens; token++) {
        const int32_t with_next = common_blocks(step, blueprint->limits.block_tables, token);
        const int32_t shared_tokens = MAX(with_last, with_next) * BLOCK_TOKENS;
        with_last = with_next;
        const StepSpan *span = token < step->decode_count ? &step->spans[token] : &padding;
        int32_t count = blueprint_split_count(blueprint, span->first_position + 1);
        for (int32_t index = 0; index < count; index++) {
            *splits++ = (DecodeSplit){token,          span->first_position, span->first_block,
                                      (int16_t)index, (int16_t)count,       shared_tokens};
        }
    }
    while (splits < end) {
        *splits++ = (DecodeSplit){0};
    }
}

/* Returns the bytes written. One more row of the tables serves the padding. */
static int64_t pack_blocks(const Step *step, int64_t tables, int32_t *blocks) {
    int64_t count = step->block_count * tables;
    memcpy(blocks, step->blocks, (size_t)count * sizeof *blocks);
    for (int64_t table = 0; table < tables; table++) {
        blocks[count + table] = NO_BLOCK;
    }
    return (count + tables) * (int64_t)sizeof *blocks;
}

static void pack_query_ids(const Step *step, const StepShape *shape, int32_t *ids) {
    int64_t given = (int64_t)step->target_count * shape->query_count;
    if (given > 0) {
        memcpy(ids, step->query_ids, (size_t)given * sizeof *ids);
    }
    for (int64_t i = given; i < (int64_t)shape->targets * shape->query_count; i++) {
        ids[i] = NO_TOKEN;
    }
}

int64_t step_pack(const Blueprint *blueprint, const Step *step, const StepShape *shape,
                  void *results, void *packed) {
    StepOffsets offsets = step_offsets(shape);
    char *bytes = packed;
    StepTarget *targets = (StepTarget *)(bytes + offsets.targets);
    for (int32_t i = 0; i < shape->targets; i++) {
        targets[i] = i < step->target_count ? step->targets[i] : (StepTarget){.source = i};
    }
    if (shape->is_steered) {
        memcpy(bytes + offsets.steerings, step->steerings,
               (size_t)step->steering_count * sizeof(TargetSteering));
    }
    pack_query_ids(step, shape, (int32_t *)(bytes + offsets.query_ids));
    pack_places(step, shape, (TokenPlace *)(bytes + offsets.places));
    for (int32_t list = 0; list < blueprint->shape_count; list++) {
        const AttentionShape *owner = list_owner(blueprint, list);
        if (owner) {
            pack_tiles(owner, step, (PrefillTile *)(bytes + offsets.tiles[list]));
        }
    }
    pack_splits(blueprint, step, shape, (DecodeSplit *)(bytes + offsets.splits));
    if (shape->recurrent.is_needed) {
        recurrent_pack(step, shape->decode_tokens, (RecurrentRun *)(bytes + offsets.runs));
    }
    if (shape->latent.spans > 0) {
        latent_pack(&blueprint->limits, step, latent_lists(&shape->latent, bytes + offsets.latent));
    }
    int32_t *blocks = (int32_t *)(bytes + offsets.blocks);
    PackedHead head = {.results = results,
                       .edits_offset = offsets.blocks +
                                       pack_blocks(step, blueprint->limits.block_tables, blocks)};
    memcpy(bytes, &head, sizeof head);
    int64_t edit_bytes = step->edit_count * (int64_t)sizeof(LogitEdit);
    if (edit_bytes > 0) {
        memcpy(bytes + head.edits_offset, step->edits, (size_t)edit_bytes);
    }
    return head.edits_offset + edit_bytes;
}
