/* One part's rows as records, in the form of input/stored_row.h. */
#ifndef LLMBATCH_STORE_STORED_ROWS_H
#define LLMBATCH_STORE_STORED_ROWS_H

#include "llmbatch/input/stored_row.h"
#include "llmbatch/store/manifest.h"

/* The path and the manifest must outlive the result. */
StoredRows *stored_rows_open(const char *path, const Manifest *manifest, int64_t part,
                             int32_t query_count, ReadDepth depth, Error *error);
void stored_rows_close(StoredRows *rows);
MUST_CHECK ReadStatus stored_rows_read(StoredRows *rows, int64_t index, Record *record,
                                       Error *error);

#endif
