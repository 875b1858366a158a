/* Stop strings, which may cross the edges of tokens. `stops` is a JSON array of them, none empty,
 * or NULL. */
#ifndef LLMBATCH_JOB_STOP_STRINGS_H
#define LLMBATCH_JOB_STOP_STRINGS_H

#include "llmbatch/base/json.h"

/* The offset of the earliest in `text` that ends after its first `exempt_size` bytes, or its size
 * if there is none. */
size_t stop_strings_find(const json_t *stops, Text text, size_t exempt_size);

/* Whether a token's bytes complete one. `recent` carries the end of the text from call to call. */
bool stop_strings_advance(const json_t *stops, Buffer *recent, Text token);

#endif
