/* Prints a stored row as a table: a line for each target, and between them the other tokens. */
#ifndef LLMBATCH_CLI_SHOW_ROW_H
#define LLMBATCH_CLI_SHOW_ROW_H

#include "llmbatch/store/part_reader.h"
#include "llmbatch/text/tokenizer.h"

typedef struct {
    const Tokenizer *tokenizer; /* NULL: tokens are shown as ids */
    bool shorten;
} RowStyle;

/* `details` is the row's line of rows/json. */
MUST_CHECK bool show_row(PartReader *reader, const PartRow *row, const json_t *details,
                         const RowStyle *style, Error *error);

/* Appends "FILE:LINE" from the JSON of a row or a reject. */
void append_source(Buffer *text, const json_t *object);

#endif
