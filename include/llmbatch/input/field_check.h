/* Finds a mistyped --field before any work is spent on the input. */
#ifndef LLMBATCH_INPUT_FIELD_CHECK_H
#define LLMBATCH_INPUT_FIELD_CHECK_H

#include "llmbatch/input/records.h"

/* Fails if a name in the reading's `renames` is a field of no record; or only
 * warns, where that hides a field KEY which is not what a record scores. It reads until it has seen
 * every name, and at most the first records of each file. */
MUST_CHECK bool field_check_input(Reading reading, char *const *paths, size_t count, Error *error);

#endif
