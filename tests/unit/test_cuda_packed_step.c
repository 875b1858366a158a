/* Steps as a GPU gets them. The sanitized run also checks that they stay within their capacity. */
#include "../../cuda/packed_step.h"
#include "llmbatch/base/memory.h"
#include "unit.h"

enum { ROWS = 100, LENGTH = 9000, ROW_BLOCKS = LENGTH / BLOCK_TOKENS + 1 };

static const Geometry geometry = {.query_heads = 7,
                                  .kv_heads = 1,
                                  .head_size = 128,
                                  .max_tokens = ROWS * 19,
                                  .max_spans = ROWS,
                                  .max_blocks = ROWS * ROW_BLOCKS,
                                  .max_targets = ROWS,
                                  .max_length = LENGTH,
                                  .slots = ROWS};

static int32_t tokens[ROWS * 19];
static int32_t blocks[ROWS * ROW_BLOCKS];
static StepSpan spans[ROWS];
static StepTarget targets[ROWS];

/* Row r ends at `length` - r. Spans of one token decode. */
static Step step_of(int32_t rows, int32_t count, int32_t length) {
    for (int32_t i = 0; i < rows * ROW_BLOCKS; i++) {
        blocks[i] = i + 1;
    }
    for (int32_t row = 0; row < rows; row++) {
        spans[row] = (StepSpan){row * count, count, length - row - count, row * ROW_BLOCKS};
        targets[row] = (StepTarget){.source = row * count, .token = NO_TOKEN, .slot = row};
    }
    return (Step){
        rows * count, rows,   count == 1 ? rows : 0, rows * ROW_BLOCKS, rows, tokens, spans,
        blocks,       targets};
}

static char *pack(const Step *step, const StepShape *shape) {
    char *packed = NEW_ARRAY(char, step_packed_capacity(&geometry));
    ck_assert_int_le(step_pack(&geometry, step, shape, NULL, packed),
                     step_packed_capacity(&geometry));
    return packed;
}

START_TEST(padding_touches_no_row) {
    Step step = step_of(5, 1, 514);
    StepShape shape = step_shape(&geometry, &step);
    ck_assert_int_eq(shape.splits, 2 + 2 + 1 + 1 + 1);
    ck_assert(step_shape_pad(&geometry, &shape));
    ck_assert_int_eq(shape.tokens, 8);
    ck_assert_int_eq(shape.splits, 16);
    char *packed = pack(&step, &shape);
    StepOffsets offsets = step_offsets(&shape);
    const TokenPlace *places = (const TokenPlace *)(packed + offsets.places);
    const DecodeSplit *splits = (const DecodeSplit *)(packed + offsets.splits);
    ck_assert_int_eq(places[1].block, ROW_BLOCKS + 9);
    for (int32_t i = 5; i < 8; i++) {
        ck_assert_int_eq(places[i].token, geometry.slots);
        ck_assert_int_eq(places[i].block, 0);
        ck_assert_int_ne(((const StepTarget *)(packed + offsets.targets))[i].token, NO_TOKEN);
        ck_assert_int_eq(splits[i + 2].token, i);
        ck_assert_int_eq(((const int32_t *)(packed + offsets.blocks))[splits[i + 2].first_block],
                         0);
    }
    ck_assert_int_eq(splits[10].count, 0);
    free(packed);
}
END_TEST

START_TEST(padding_stays_within_the_limits) {
    for (int32_t rows = 1; rows <= ROWS; rows++) {
        Step step = step_of(rows, 1, LENGTH);
        StepShape shape = step_shape(&geometry, &step);
        ck_assert_int_le(shape.splits, step_split_capacity(&geometry));
        ck_assert(step_shape_pad(&geometry, &shape));
        ck_assert(shape.tokens >= rows && shape.tokens <= ROWS);
        free(pack(&step, &shape));
    }
}
END_TEST

START_TEST(prefill_is_tiled_longest_first_and_not_padded) {
    Step step = step_of(ROWS, 19, LENGTH);
    StepShape shape = step_shape(&geometry, &step);
    ck_assert_int_eq(shape.tiles, 2 * ROWS); /* 19 tokens of 7 heads are 133 rows */
    ck_assert(!step_shape_pad(&geometry, &shape));
    char *packed = pack(&step, &shape);
    const PrefillTile *tiles = (const PrefillTile *)(packed + step_offsets(&shape).tiles);
    ck_assert(tiles[0].span.first_token == 0 && tiles[0].first_row == 128);
    const PrefillTile *last = &tiles[2 * ROWS - 1];
    ck_assert(last->span.first_token == (ROWS - 1) * 19 && last->first_row == 0);
    free(packed);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, padding_touches_no_row);
    tcase_add_test(tests, padding_stays_within_the_limits);
    tcase_add_test(tests, prefill_is_tiled_longest_first_and_not_padded);
    return "cuda_packed_step";
}
