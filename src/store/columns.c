#include "llmbatch/store/columns.h"

#include "llmbatch/store/packed_target.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "items are stored as they lie in memory");

Column column_describe(ColumnId id, const TargetFormat *format) {
    const int64_t top = format->top_count;
    const ElementType stored =
        format->stored_type == TYPE_FLOAT16 ? ELEMENT_FLOAT16 : ELEMENT_FLOAT32;
    const int64_t draws = format->draw_count;
    const int64_t temperatures = format->temperatures.count;
    const int64_t queries = format->query_count;
    const PackedOffsets at = packed_offsets(format);
    const Column columns[COLUMN_COUNT] = {
        [COLUMN_RECORD] = {"rows/record", PER_ROW, ELEMENT_INT64, true, 0, 0},
        [COLUMN_SAMPLE] = {"rows/sample", PER_ROW, ELEMENT_INT32, true, 0, 0},
        [COLUMN_PROMPT_LENGTH] = {"rows/prompt_length", PER_ROW, ELEMENT_INT32, true, 0, 0},
        [COLUMN_TOKEN_START] = {"rows/token_start", PER_ROW_EDGE, ELEMENT_INT64, true, 0, 0},
        [COLUMN_TARGET_START] = {"rows/target_start", PER_ROW_EDGE, ELEMENT_INT64, true, 0, 0},
        [COLUMN_ROW_JSON] = {"rows/json", PER_BYTE, ELEMENT_UINT8, true, 0, 0},
        [COLUMN_TOKEN_ID] = {"tokens/id", PER_TOKEN, ELEMENT_INT32, true, 0, 0},
        [COLUMN_POSITION] = {"targets/position", PER_TARGET, ELEMENT_INT32, true, 0,
                             offsetof(TargetHead, position)},
        [COLUMN_LOGPROB] = {"targets/logprob", PER_TARGET, ELEMENT_FLOAT32, true, 0,
                            offsetof(TargetHead, logprob)},
        [COLUMN_ENTROPY] = {"targets/entropy", PER_TARGET, ELEMENT_FLOAT32, true, 0,
                            offsetof(TargetHead, entropy)},
        [COLUMN_TOP_IDS] = {"targets/top_ids", PER_TARGET, ELEMENT_INT32, top > 0, top, at.top_ids},
        [COLUMN_TOP_LOGPROBS] = {"targets/top_logprobs", PER_TARGET, stored, top > 0, top,
                                 at.logprobs},
        [COLUMN_TAIL_LOGPROB] = {"targets/tail_logprob", PER_TARGET, ELEMENT_FLOAT32, top > 0, 0,
                                 offsetof(TargetHead, tail_logprob)},
        [COLUMN_LOGPROBS] = {"targets/logprobs", PER_TARGET, stored, top == 0, format->vocab_size,
                             at.logprobs},
        [COLUMN_DRAW_IDS] = {"targets/draw_ids", PER_TARGET, ELEMENT_INT32, draws > 0, draws,
                             at.draw_ids},
        [COLUMN_DRAW_LOGPROBS] = {"targets/draw_logprobs", PER_TARGET, stored, draws > 0, draws,
                                  at.draw_logprobs},
        [COLUMN_LOG_NORMALIZER] = {"targets/log_normalizer", PER_TARGET, ELEMENT_FLOAT32,
                                   temperatures > 0, temperatures, at.log_normalizers},
        [COLUMN_QUERY_IDS] = {"targets/query_ids", PER_TARGET, ELEMENT_INT32, queries > 0, queries,
                              at.query_ids},
        [COLUMN_QUERY_LOGPROBS] = {"targets/query_logprobs", PER_TARGET, stored, queries > 0,
                                   queries, at.query_logprobs},
        [COLUMN_REJECT_JSON] = {"rejects/json", PER_BYTE, ELEMENT_UINT8, true, 0, 0},
        [COLUMN_ORIGIN] = {"rows/origin", PER_ROW, ELEMENT_INT64, format->has_origins, 0, 0},
        [COLUMN_REPLACES] = {"rows/replaces", PER_ROW, ELEMENT_INT64, format->has_origins, 2, 0},
    };
    return columns[id];
}

size_t column_element_size(const Column *column) {
    static const size_t sizes[] = {[ELEMENT_UINT8] = 1,
                                   [ELEMENT_INT32] = 4,
                                   [ELEMENT_INT64] = 8,
                                   [ELEMENT_FLOAT16] = 2,
                                   [ELEMENT_FLOAT32] = 4};
    return sizes[column->type];
}

size_t column_item_size(const Column *column) {
    return column_element_size(column) * (size_t)MAX(column->width, 1);
}
