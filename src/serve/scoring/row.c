#include "row.h"

#include "llmbatch/base/memory.h"

Row row_create(RowShape shape) {
    return (Row){.shape = shape,
                 .tokens = NEW_ARRAY(int32_t, shape.token_count),
                 .is_target = NEW_ARRAY(bool, shape.token_count)};
}

void row_clear(Row *row) {
    free(row->tokens);
    free(row->is_target);
    free(row->query_ids.items);
    free(row->scores);
    *row = (Row){0};
}

int32_t score_width(RowShape shape, ScoreColumn column) {
    switch (column) {
    case SCORE_LOG_NORMALIZER:
        return shape.temperature_count;
    case SCORE_TOP_IDS:
    case SCORE_TOP_LOGPROBS:
        return shape.top_count;
    case SCORE_QUERY_LOGPROBS:
        return shape.query_count;
    default:
        return 1;
    }
}

static size_t column_offset(RowShape shape, ScoreColumn column) {
    size_t width = 0;
    for (ScoreColumn before = 0; before < column; before++) {
        width += (size_t)score_width(shape, before);
    }
    return width * (size_t)shape.target_count * SCORE_BYTES;
}

size_t row_score_bytes(const Row *row) {
    return column_offset(row->shape, SCORE_COLUMN_COUNT);
}

void *row_scores(const Row *row, ScoreColumn column, int32_t target) {
    size_t entry = (size_t)target * (size_t)score_width(row->shape, column);
    return row->scores + column_offset(row->shape, column) + entry * SCORE_BYTES;
}
