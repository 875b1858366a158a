/* Reads what the old folders have, many parts at once. Their distributions are not read. */
#ifndef LLMBATCH_JOB_OLD_ROWS_H
#define LLMBATCH_JOB_OLD_ROWS_H

#include "forerunners.h"
#include "sorter.h"

/* Adds a RowEntry for each row. `threads` may be 0, for as many as are useful. */
MUST_CHECK bool old_rows_read(const Forerunners *folders, int64_t threads, Sorter *entries,
                              Error *error);

#endif
