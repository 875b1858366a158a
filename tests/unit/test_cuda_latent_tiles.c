/* The contexts of latent attention's prefill, as a GPU gets them. */
#include "../../cuda/plan/latent_tiles.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "unit.h"

enum { ROWS = 12, ROW_BLOCKS = 16, SPAN_TOKENS = 300 };

static Blueprint blueprint_of(int32_t max_tokens) {
    return (Blueprint){.shapes = {{SUBLAYER_LATENT_ATTENTION, .latent = {.heads = 16}}},
                       .shape_count = 1,
                       .limits = {.max_tokens = max_tokens,
                                  .max_spans = ROWS,
                                  .max_blocks = ROWS * ROW_BLOCKS,
                                  .max_length = ROW_BLOCKS * BLOCK_TOKENS,
                                  .block_tables = 1}};
}

static int32_t blocks[ROWS * ROW_BLOCKS];
static StepSpan spans[ROWS];

/* All rows start with the same `common` blocks. */
static void add_span(Step *step, int32_t position, int32_t count, int32_t common) {
    int32_t first = step->span_count * ROW_BLOCKS;
    for (int32_t i = 0; i < ROW_BLOCKS; i++) {
        blocks[first + i] = 1 + (i < common ? 0 : first + ROW_BLOCKS) + i;
    }
    spans[step->span_count++] =
        (StepSpan){step->token_count, count, position, .first_block = first};
    step->token_count += count;
}

/* The caller frees its passes. */
static LatentLists pack(const Blueprint *blueprint, const Step *step) {
    LatentCounts counts = latent_counts(blueprint, step);
    LatentCounts most = latent_most_counts(blueprint);
    ck_assert_int_le(latent_lists_bytes(&counts), latent_lists_bytes(&most));
    LatentLists lists = latent_lists(&counts, NEW_ARRAY(char, latent_lists_bytes(&counts)));
    latent_pack(&blueprint->limits, step, lists);
    return lists;
}

static void check_tile(LatentLists lists, const ContextPass *pass, const LatentTile *tile) {
    const StepSpan *span = spans;
    while (span->first_token + span->token_count <= tile->first_token) {
        span++;
    }
    ck_assert_int_eq(tile->first_position - span->first_position,
                     tile->first_token - span->first_token);
    int32_t end = tile->first_position + tile->token_count;
    for (int32_t block = 0; block * BLOCK_TOKENS < end; block++) {
        int32_t place = lists.places[tile->first_place + block];
        ck_assert_int_lt(place, pass->source_count);
        ContextSource source = lists.sources[pass->first_source + place];
        ck_assert_int_eq(blocks[source.block_row], blocks[span->first_block + block]);
        ck_assert_int_ge(source.key_count, MIN(end - block * BLOCK_TOKENS, BLOCK_TOKENS));
    }
}

START_TEST(every_token_finds_its_keys_in_a_pass_that_fits) {
    Step step = {.spans = spans, .blocks = blocks};
    for (uint32_t row = 0; row < ROWS; row++) {
        uint64_t key = random_key((uint64_t)_i, row);
        add_span(&step, (int32_t)(key % 700), 1 + (int32_t)((key >> 32) % SPAN_TOKENS), _i);
    }
    Blueprint blueprint = blueprint_of(step.token_count);
    LatentLists lists = pack(&blueprint, &step);
    int32_t tokens = 0;
    for (const ContextPass *pass = lists.passes; pass->tile_count > 0; pass++) {
        ck_assert_int_le(pass->source_count, context_capacity(&blueprint.limits));
        for (int32_t i = pass->first_tile; i < pass->first_tile + pass->tile_count; i++) {
            check_tile(lists, pass, &lists.tiles[i]);
            tokens += lists.tiles[i].token_count;
        }
    }
    ck_assert_int_eq(tokens, step.token_count);
    free(lists.passes);
}
END_TEST

/* Each row has ten blocks, and a pass takes sixteen. */
START_TEST(a_common_prefix_is_expanded_once_a_pass) {
    Step step = {.spans = spans, .blocks = blocks};
    for (int32_t row = 0; row < ROWS; row++) {
        add_span(&step, 9 * BLOCK_TOKENS, 5, 9);
    }
    Blueprint blueprint = blueprint_of(step.token_count);
    LatentLists lists = pack(&blueprint, &step);
    ck_assert_int_eq(lists.passes[0].source_count, 9 + 7);
    ck_assert_int_eq(lists.passes[1].source_count, 9 + 5);
    ck_assert_int_eq(lists.passes[2].tile_count, 0);
    free(lists.passes);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, every_token_finds_its_keys_in_a_pass_that_fits, 0, 6);
    tcase_add_test(tests, a_common_prefix_is_expanded_once_a_pass);
    return "cuda_latent_tiles";
}
