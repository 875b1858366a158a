/* The datasets of a part file. Writing, reading and verifying all go by this one table. */
#ifndef LLMBATCH_STORE_COLUMNS_H
#define LLMBATCH_STORE_COLUMNS_H

#include "llmbatch/store/manifest.h"

/* What is compressed as one, unless a single item is larger. A larger chunk compresses no better,
 * and makes a reader of one row decode more. */
enum { CHUNK_BYTES = 256 * KIB };

typedef enum {
    COLUMN_RECORD,
    COLUMN_SAMPLE,
    COLUMN_PROMPT_LENGTH,
    COLUMN_TOKEN_START,
    COLUMN_TARGET_START,
    COLUMN_ROW_JSON,
    COLUMN_TOKEN_ID,
    COLUMN_POSITION,
    COLUMN_LOGPROB,
    COLUMN_ENTROPY,
    COLUMN_TOP_IDS,
    COLUMN_TOP_LOGPROBS,
    COLUMN_TAIL_LOGPROB,
    COLUMN_LOGPROBS,
    COLUMN_DRAW_IDS,
    COLUMN_DRAW_LOGPROBS,
    COLUMN_LOG_NORMALIZER,
    COLUMN_QUERY_IDS,
    COLUMN_QUERY_LOGPROBS,
    COLUMN_REJECT_JSON,
    COLUMN_ORIGIN,
    COLUMN_REPLACES,
    COLUMN_COUNT
} ColumnId;

/* What the first dimension counts. There is one more row edge than there are rows. */
typedef enum { PER_ROW, PER_ROW_EDGE, PER_TOKEN, PER_TARGET, PER_BYTE } Axis;

typedef enum {
    ELEMENT_UINT8,
    ELEMENT_INT32,
    ELEMENT_INT64,
    ELEMENT_FLOAT16,
    ELEMENT_FLOAT32
} ElementType;

/* An item is what a column holds at one index of its first dimension. */
typedef struct {
    const char *name;
    Axis axis;
    ElementType type;
    bool present;          /* in parts of this format */
    int64_t width;         /* the second dimension, or 0 if there is none */
    int64_t packed_offset; /* of the item in a packed target */
} Column;

Column column_describe(ColumnId id, const TargetFormat *format);
size_t column_element_size(const Column *column);
size_t column_item_size(const Column *column);

#endif
