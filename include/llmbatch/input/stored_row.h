/* A row of an output folder as a record. Its numbers stay binary, since with --query-ids their text
 * would take longer to parse than a small teacher takes to score them. A record's bytes are:
 *
 *     StoredRowHead
 *     the row's line of rows/json
 *     int32 tokens
 *     int32 positions of its targets, ascending
 *     int32 [targets, --query-ids] the best ids of each, with -1 where it has fewer
 *
 * Nothing there is aligned. The store, which comes after this module, provides the rows. */
#ifndef LLMBATCH_INPUT_STORED_ROW_H
#define LLMBATCH_INPUT_STORED_ROW_H

#include "llmbatch/input/records.h"

typedef struct {
    char job_id[32]; /* with no NUL */
    int64_t record, json_bytes;
    int32_t sample, prompt_length, token_count, target_count;
} StoredRowHead;

/* The rows of one part, by record and sample. It belongs to one thread. */
typedef struct StoredRows StoredRows;

/* Any thread may call these. Their errors name the file. */
struct StoredRowSource {
    /* `*rows` is NULL for a path that is no part of the source's folders. */
    bool (*open)(const StoredRowSource *source, const char *path, ReadDepth depth,
                 StoredRows **rows, Error *error);
    void (*close)(StoredRows *rows); /* accepts NULL */
    /* Sets all of the record but its position. Rows are cheapest in ascending order. */
    ReadStatus (*read)(StoredRows *rows, int64_t index, Record *record, Error *error);
};

#endif
