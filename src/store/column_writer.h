/* Appends to the datasets of a new file. Items gather into chunks; full chunks are compressed
 * several at a time, without HDF5's lock, and then written as they are. The pool does both while
 * the caller goes on, so a call may report the failure of an earlier one's chunks. */
#ifndef LLMBATCH_STORE_COLUMN_WRITER_H
#define LLMBATCH_STORE_COLUMN_WRITER_H

#include "hdf5_file.h"
#include "llmbatch/base/thread_pool.h"

typedef struct ColumnWriter ColumnWriter;

/* The file and the pool are the writer's alone until it is finished or freed. */
ColumnWriter *column_writer_create(Hdf5File *file, const TargetFormat *format, ThreadPool *pool);
void column_writer_free(ColumnWriter *writer); /* accepts NULL */

/* Creates the groups before any chunk, so that all of the root's header lies in the file's head. */
MUST_CHECK bool column_writer_begin(ColumnWriter *writer, Error *error);

MUST_CHECK bool column_writer_append(ColumnWriter *writer, ColumnId id, const void *items,
                                     int64_t count, Error *error);

/* Appends to every column that has an item for each target. */
MUST_CHECK bool column_writer_append_targets(ColumnWriter *writer, const void *packed,
                                             int64_t count, Error *error);

/* Writes what is left, and creates the datasets that are empty. */
MUST_CHECK bool column_writer_finish(ColumnWriter *writer, Error *error);

#endif
