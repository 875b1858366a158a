/* An external merge sort of items of one size. What does not fit in its budget goes to a file
 * without a name, so its memory does not grow with the items. It belongs to one thread at a time.
 */
#ifndef LLMBATCH_JOB_SORTER_H
#define LLMBATCH_JOB_SORTER_H

#include "llmbatch/base/error.h"

typedef struct Sorter Sorter;

/* As for qsort(). Items that compare equal come in any order. */
typedef int ItemOrder(const void *a, const void *b);

/* `folder` takes the file, and must outlive the sorter. */
Sorter *sorter_create(size_t item_size, ItemOrder *order, const char *folder, size_t budget_bytes);
void sorter_free(Sorter *sorter); /* accepts NULL */

MUST_CHECK bool sorter_add(Sorter *sorter, const void *item, Error *error);

/* Ends the adding, and begins the reading. */
MUST_CHECK bool sorter_sort(Sorter *sorter, Error *error);

/* The least item that is left, or NULL. It lasts until it is dropped. */
const void *sorter_first(const Sorter *sorter);
MUST_CHECK bool sorter_drop_first(Sorter *sorter, Error *error);

#endif
