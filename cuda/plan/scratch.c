#include "scratch.h"

#include "packed_step.h"

/* Room for 1,024 targets of the usual vocabularies: fewer would slow the head's GEMM. */
#define LOGIT_BUDGET (640 * MIB)
enum { CHUNK_UNIT = 128, MAX_CHUNK_TARGETS = 2048 };

float *take_split_partials(Arena *arena, const Blueprint *blueprint, const AttentionShape *shape) {
    bool has_splits = decode_split_count(blueprint->limits.max_length) > 1;
    int64_t splits = has_splits ? step_split_capacity(&blueprint->limits) : 0;
    return ARENA_ARRAY(arena, float, (splits * shape->query_heads * (shape->head_size + 2)));
}

DeltaScratch take_delta_scratch(Arena *arena, const Blueprint *blueprint,
                                const DeltaNetShape *shape) {
    int64_t tokens = blueprint->limits.max_tokens;
    int64_t heads = shape->value_heads;
    DeltaScratch scratch;
    scratch.queries_and_keys =
        arena_take(arena, tokens * 2 * delta_net_key_width(shape), ACTIVATION_BYTES);
    scratch.mixers = arena_take(arena, tokens * heads * 2 * BLOCK_TOKENS, ACTIVATION_BYTES);
    scratch.log_decays = ARENA_ARRAY(arena, float, (heads * tokens));
    return scratch;
}

QkSquares *take_qk_squares(Arena *arena, const Blueprint *blueprint, const AttentionShape *shape) {
    int64_t tokens = shape->across_heads.query_heads > 0 ? blueprint->limits.max_tokens : 0;
    return ARENA_ARRAY(arena, QkSquares, (blueprint->shards * tokens));
}

void *take_gate_and_up(Arena *arena, const Blueprint *blueprint, const MlpShape *shape) {
    int64_t tokens = blueprint->limits.max_tokens;
    return arena_take(arena, tokens * 2 * shape->width, ACTIVATION_BYTES);
}

Fp8Input take_fp8_input(Arena *arena, int64_t rows, int64_t columns) {
    Fp8Input input;
    input.values = ARENA_ARRAY(arena, char, (rows * columns));
    input.scales = ARENA_ARRAY(arena, float, rows);
    return input;
}

MoeScratch take_moe_scratch(Arena *arena, const Blueprint *blueprint, const MoeShape *shape) {
    int64_t tokens = blueprint->limits.max_tokens;
    int64_t experts = shape->expert_count;
    int64_t pairs = tokens * shape->experts_per_token;
    /* A short step has lower tiles, but never lower than an expert's mean number of pairs. */
    int64_t tiles = MAX(most_row_tiles(pairs, experts, TILE_ROWS), 2 * experts);
    int64_t logits = tokens * round_up(experts, VECTOR_VALUES);
    int64_t shared_rows = shape->shared_width > 0 ? tokens : 0;
    MoeScratch scratch;
    scratch.router_logits = ARENA_ARRAY(arena, float, logits);
    scratch.router_ranks = ARENA_ARRAY(arena, float, (moe_has_sigmoid_router(shape) ? logits : 0));
    scratch.choices = ARENA_ARRAY(arena, Choice, pairs);
    scratch.first_pairs = ARENA_ARRAY(arena, int32_t, experts);
    scratch.gate_up_tiles = ARENA_ARRAY(arena, RowTile, tiles);
    scratch.down_tiles = ARENA_ARRAY(arena, RowTile, tiles);
    scratch.tile_count = ARENA_ARRAY(arena, int32_t, 1);
    scratch.pair_count = ARENA_ARRAY(arena, int32_t, 1);
    scratch.pair_rows = arena_take(arena, pairs * blueprint->hidden_size, ACTIVATION_BYTES);
    scratch.pair_gated = arena_take(arena, pairs * shape->expert.width, ACTIVATION_BYTES);
    scratch.shared_gated = arena_take(arena, shared_rows * shape->shared_width, ACTIVATION_BYTES);
    scratch.shared_outputs =
        arena_take(arena, shared_rows * blueprint->hidden_size, ACTIVATION_BYTES);
    scratch.shared_weights = ARENA_ARRAY(arena, float, shared_rows);
    return scratch;
}

/* Only a report of the whole vocabulary gathers the shards' logits. */
static int64_t logits_per_target(const Blueprint *blueprint) {
    int64_t shards = blueprint->report.top_count > 0 ? 1 : blueprint->shards;
    return shards * blueprint->head.vocab_stride;
}

int32_t select_chunk_targets(const Blueprint *blueprint) {
    int64_t fitting = LOGIT_BUDGET / (logits_per_target(blueprint) * (int64_t)sizeof(float));
    int64_t wanted = MAX(fitting / CHUNK_UNIT, 1) * CHUNK_UNIT;
    return (int32_t)MIN(wanted, MIN(blueprint->limits.max_targets, MAX_CHUNK_TARGETS));
}

int32_t weight_totals_per_target(const Blueprint *blueprint) {
    const Report *report = &blueprint->report;
    return report->temperatures.count + (report->draw_count > 0 ? blueprint->shards : 0);
}

SelectScratch take_select_scratch(Arena *arena, const Blueprint *blueprint) {
    const Report *report = &blueprint->report;
    int64_t chunk = select_chunk_targets(blueprint);
    int64_t runs = report->draw_count > 0 ? divide_up(blueprint->head.vocab_stride, RUN_LOGITS) : 0;
    SelectScratch scratch;
    scratch.sources = arena_take(arena, chunk * blueprint->hidden_size, ACTIVATION_BYTES);
    scratch.logits = ARENA_ARRAY(arena, float, (chunk * logits_per_target(blueprint)));
    scratch.statistics_bytes =
        (int64_t)sizeof(ShardStatistics) + report->top_count * (int64_t)sizeof(uint64_t);
    scratch.all_statistics =
        arena_take(arena, blueprint->shards * chunk, (size_t)scratch.statistics_bytes);
    scratch.maxima = ARENA_ARRAY(arena, float, chunk);
    scratch.searches = ARENA_ARRAY(arena, FilterSearch, chunk);
    scratch.histograms = ARENA_ARRAY(arena, uint64_t, chunk * HISTOGRAM_BINS);
    scratch.weight_totals =
        ARENA_ARRAY(arena, uint64_t, chunk * weight_totals_per_target(blueprint));
    scratch.run_totals = ARENA_ARRAY(arena, uint64_t, chunk * runs);
    scratch.draws = ARENA_ARRAY(arena, uint64_t, chunk * report->draw_count);
    scratch.unedited = ARENA_ARRAY(arena, float, blueprint->limits.max_edits);
    scratch.unedited_last = ARENA_ARRAY(arena, float, chunk);
    scratch.steered_draws = ARENA_ARRAY(arena, uint64_t, chunk);
    int64_t pieces = MIN(chunk * MAX_ROW_PIECES, (int64_t)MAX_PIECE_BLOCKS);
    scratch.piece_maxima = ARENA_ARRAY(arena, float, (pieces * LOGIT_GROUPS));
    scratch.piece_draws = ARENA_ARRAY(arena, uint64_t, pieces);
    scratch.query_bits = ARENA_ARRAY(arena, uint64_t, chunk * report->query_count);
    return scratch;
}
