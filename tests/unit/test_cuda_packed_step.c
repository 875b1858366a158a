/* Steps as a GPU gets them. The sanitized run also checks that they stay within their capacity. */
#include "../../cuda/plan/packed_step.h"
#include "llmbatch/base/memory.h"
#include "unit.h"

enum { ROWS = 100, LENGTH = 9000, ROW_BLOCKS = LENGTH / BLOCK_TOKENS + 1, TABLES = 2 };

/* The first and the third cut a span alike. */
static const Blueprint blueprint = {.shapes = {{SUBLAYER_ATTENTION, .attention = {7, 1, 64}},
                                               {SUBLAYER_MLP, .mlp = {64}},
                                               {SUBLAYER_ATTENTION, .attention = {14, 2, 64}},
                                               {SUBLAYER_ATTENTION, .attention = {7, 1, 512}},
                                               {SUBLAYER_ATTENTION, .attention = {2, 1, 128}}},
                                    .shape_count = 5,
                                    .limits = {.max_tokens = ROWS * 19,
                                               .max_spans = ROWS,
                                               .max_blocks = ROWS * ROW_BLOCKS,
                                               .max_targets = ROWS,
                                               .max_length = LENGTH,
                                               .slots = ROWS,
                                               .block_tables = TABLES}};

static int32_t tokens[ROWS * 19];
static int32_t blocks[ROWS * ROW_BLOCKS * TABLES];
static StepSpan spans[ROWS];
static StepTarget targets[ROWS];

/* Row r ends at `length` - r. Spans of one token decode. */
static Step step_of(int32_t rows, int32_t count, int32_t length) {
    for (int32_t i = 0; i < rows * ROW_BLOCKS * TABLES; i++) {
        blocks[i] = i + 1;
    }
    for (int32_t row = 0; row < rows; row++) {
        spans[row] =
            (StepSpan){row * count, count, length - row - count, row * ROW_BLOCKS, .slot = row};
        targets[row] = (StepTarget){.source = row * count, .token = NO_TOKEN, .slot = row};
    }
    return (Step){.token_count = rows * count,
                  .span_count = rows,
                  .decode_count = count == 1 ? rows : 0,
                  .block_count = rows * ROW_BLOCKS,
                  .target_count = rows,
                  .tokens = tokens,
                  .spans = spans,
                  .blocks = blocks,
                  .targets = targets};
}

static char *pack(const Step *step, const StepShape *shape) {
    char *packed = NEW_ARRAY(char, step_packed_capacity(&blueprint));
    ck_assert_int_le(step_pack(&blueprint, step, shape, NULL, packed),
                     step_packed_capacity(&blueprint));
    return packed;
}

START_TEST(padding_touches_no_row) {
    Step step = step_of(5, 1, 514);
    StepShape shape = step_shape(&blueprint, &step);
    ck_assert_int_eq(shape.splits, 2 + 2 + 1 + 1 + 1);
    ck_assert(step_shape_pad(&blueprint.limits, &shape));
    ck_assert_int_eq(shape.tokens, 8);
    ck_assert_int_eq(shape.splits, 16);
    char *packed = pack(&step, &shape);
    StepOffsets offsets = step_offsets(&shape);
    const TokenPlace *places = (const TokenPlace *)(packed + offsets.places);
    const DecodeSplit *splits = (const DecodeSplit *)(packed + offsets.splits);
    int32_t(*tables)[TABLES] = (void *)(packed + offsets.blocks);
    ck_assert_int_eq(tables[places[1].block_row][1], (ROW_BLOCKS + 8) * TABLES + 2);
    for (int32_t i = 5; i < 8; i++) {
        ck_assert_int_eq(places[i].token, 0);
        ck_assert(tables[places[i].block_row][0] == NO_BLOCK &&
                  tables[places[i].block_row][1] == NO_BLOCK);
        ck_assert_int_ne(((const StepTarget *)(packed + offsets.targets))[i].token, NO_TOKEN);
        ck_assert_int_eq(splits[i + 2].token, i);
        ck_assert_int_eq(splits[i + 2].first_block, places[i].block_row);
    }
    ck_assert_int_eq(splits[10].count, 0);
    free(packed);
}
END_TEST

START_TEST(a_split_tells_what_its_row_shares_with_a_neighbour) {
    Step step = step_of(4, 1, 200);
    memcpy(&blocks[2 * ROW_BLOCKS * TABLES], &blocks[ROW_BLOCKS * TABLES],
           sizeof *blocks * 2 * TABLES);
    StepShape shape = step_shape(&blueprint, &step);
    char *packed = pack(&step, &shape);
    const DecodeSplit *splits = (const DecodeSplit *)(packed + step_offsets(&shape).splits);
    for (int32_t row = 0; row < 4; row++) {
        ck_assert_int_eq(splits[row].shared_tokens, row == 1 || row == 2 ? 2 * BLOCK_TOKENS : 0);
    }
    free(packed);
}
END_TEST

START_TEST(padding_stays_within_the_limits) {
    for (int32_t rows = 1; rows <= ROWS; rows++) {
        Step step = step_of(rows, 1, LENGTH);
        StepShape shape = step_shape(&blueprint, &step);
        ck_assert_int_le(shape.splits, step_split_capacity(&blueprint.limits));
        ck_assert(step_shape_pad(&blueprint.limits, &shape));
        ck_assert(shape.tokens >= rows && shape.tokens <= ROWS);
        free(pack(&step, &shape));
    }
}
END_TEST

START_TEST(prefill_is_tiled_longest_first_and_not_padded) {
    Step step = step_of(ROWS, 19, LENGTH);
    StepShape shape = step_shape(&blueprint, &step);
    ck_assert_int_eq(shape.tiles[0], 2 * ROWS); /* 19 tokens of 7 heads are 133 rows */
    ck_assert(!step_shape_pad(&blueprint.limits, &shape));
    char *packed = pack(&step, &shape);
    const PrefillTile *tiles = (const PrefillTile *)(packed + step_offsets(&shape).tiles[0]);
    ck_assert(tiles[0].first_token == 0 && tiles[0].first_row == 128);
    const PrefillTile *last = &tiles[2 * ROWS - 1];
    ck_assert(last->first_token == (ROWS - 1) * 19 && last->first_row == 0);
    free(packed);
}
END_TEST

START_TEST(each_distinct_tiling_has_one_list) {
    Step step = step_of(ROWS, 19, LENGTH);
    StepShape shape = step_shape(&blueprint, &step);
    const int32_t counts[MAX_SHAPES] = {2 * ROWS, 0, 0, 3 * ROWS, ROWS};
    ck_assert_mem_eq(shape.tiles, counts, sizeof counts);
    ck_assert_int_eq(prefill_tile_list(&blueprint, &blueprint.shapes[2].attention), 0);
    ck_assert_int_eq(prefill_tile_list(&blueprint, &blueprint.shapes[3].attention), 3);
    char *packed = pack(&step, &shape);
    StepOffsets offsets = step_offsets(&shape);
    const PrefillTile *of_64_rows = (const PrefillTile *)(packed + offsets.tiles[3]);
    const PrefillTile *whole = (const PrefillTile *)(packed + offsets.tiles[4]);
    ck_assert(of_64_rows[0].first_row == 128 && of_64_rows[3 * ROWS - 1].first_row == 0);
    for (int32_t row = 0; row < ROWS; row++) {
        ck_assert(whole[row].first_token == row * 19 && whole[row].first_row == 0);
    }
    free(packed);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, each_distinct_tiling_has_one_list);
    tcase_add_test(tests, padding_touches_no_row);
    tcase_add_test(tests, padding_stays_within_the_limits);
    tcase_add_test(tests, a_split_tells_what_its_row_shares_with_a_neighbour);
    tcase_add_test(tests, prefill_is_tiled_longest_first_and_not_padded);
    return "cuda_packed_step";
}
