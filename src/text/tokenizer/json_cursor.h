/* Walks through JSON text without building a tree. Each call first passes any white space. */
#ifndef LLMBATCH_TOKENIZER_JSON_CURSOR_H
#define LLMBATCH_TOKENIZER_JSON_CURSOR_H

#include "llmbatch/base/buffer.h"

typedef struct {
    Text rest;
} JsonCursor;

/* These take what they name, and return false if something else comes next. */
MUST_CHECK bool json_cursor_take(JsonCursor *cursor, char punctuation);
MUST_CHECK bool json_cursor_string(JsonCursor *cursor, Buffer *string);
MUST_CHECK bool json_cursor_count(JsonCursor *cursor, int32_t limit, int32_t *count);

/* Passes one value, of which it checks only that it ends. Returns its text; empty if it has none.
 */
Text json_cursor_skip(JsonCursor *cursor);

#endif
