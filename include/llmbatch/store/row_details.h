/* The members of a line of rows/json that come from the record and may be large. They are kept as
 * text from the moment that the record is parsed, since a tree of small values takes some twenty
 * times the memory. */
#ifndef LLMBATCH_STORE_ROW_DETAILS_H
#define LLMBATCH_STORE_ROW_DETAILS_H

#include "llmbatch/input/example.h"
#include "llmbatch/store/columns.h"

/* Appends the example's chat and extra fields to `text` as one line, and releases their trees. */
void row_details_take(Example *example, Buffer *text);

/* What such lines take in a part, once compressed. */
int64_t row_details_stored_bytes(Text lines);

#endif
