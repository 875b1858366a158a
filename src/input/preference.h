/* Preference rows, under --preference: a record with `chosen` and `rejected` is read as two
 * records with one answer each. */
#ifndef LLMBATCH_INPUT_PREFERENCE_H
#define LLMBATCH_INPUT_PREFERENCE_H

#include "field_names.h"
#include "llmbatch/input/example.h"

/* One answer with its prompt: a record, and the names by which to read it. */
typedef struct {
    json_t *record; /* owned */
    FieldNames names;
    const char *answer; /* "chosen" or "rejected" */
} PairSide;

bool preference_is_pair(const FieldNames *names, const json_t *record);

/* The sides are the chosen and the rejected, and share nothing. The caller releases their records,
 * also after a failure. */
MUST_CHECK bool preference_split(const ExampleRules *rules, const FieldNames *names,
                                 const json_t *record, PairSide sides[2], Error *reason);

#endif
