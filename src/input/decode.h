/* A record's text as a JSON object, within the limits of example.h. */
#ifndef LLMBATCH_INPUT_DECODE_H
#define LLMBATCH_INPUT_DECODE_H

#include "llmbatch/base/json.h"

/* Python writes numbers that JSON or jansson lacks. NaN, its missing value, becomes null; Infinity
 * and integers beyond 64 bits become strings. `*originals` is NULL or, if that happened, a new
 * object that has the text as written of each field concerned. */
json_t *record_decode(Text text, json_t **originals, Error *reason);

/* Any JSON value that a record holds inside a string; no number is respelled. */
json_t *record_decode_nested(Text text, Error *reason);

/* A value as short JSON for messages; `.text` lives to the end of the caller's full expression. */
typedef struct {
    char text[64];
} Excerpt;

Excerpt record_excerpt(const json_t *value);

#endif
