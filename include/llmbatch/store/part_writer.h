/* Writes one part file, a row at a time, in bounded memory. The part appears under its name whole
 * or not at all. A writer belongs to one thread; writers of several threads may run at once. */
#ifndef LLMBATCH_STORE_PART_WRITER_H
#define LLMBATCH_STORE_PART_WRITER_H

#include "llmbatch/base/json.h"
#include "llmbatch/base/thread_pool.h"
#include "llmbatch/store/lacking_rows.h"
#include "llmbatch/store/packed_target.h"
#include "llmbatch/store/part.h"

typedef struct PartWriter PartWriter;

/* What made a part. */
typedef struct {
    const char *device;
    int32_t tensor_parallel_size;
} PartOrigin;

/* All borrowed for the call. */
typedef struct {
    InputPosition at;
    int32_t sample, sample_count; /* its number, and how many rows its record has here */
    int32_t prompt_length;
    const int64_t *token_offset; /* NULL unless it was cut from a longer row */
    const char *answer;          /* which of a preference pair, or NULL */
    const LackingRow *lacking;   /* in a job with --after */
    const int32_t *tokens;
    int64_t token_count;
    Finish finish;
    json_t *id;            /* or NULL */
    json_t *text;          /* NULL unless generated */
    json_t *raw_text;      /* with its special tokens; NULL where that is `text` */
    int32_t forced_tokens; /* those generated that are no targets */
    Text details;          /* from row_details_take(), or empty */
} StoredRow;

/* The manifest and the pool, which compresses and may be NULL, must outlive the writer. The
 * pool works on between calls, so nothing else may use it until the writer is closed. */
PartWriter *part_writer_open(const char *folder, const Manifest *manifest, int64_t part,
                             const PartOrigin *origin, ThreadPool *pool, Error *error);

/* Adds a row, which owns the targets added from now until the next row. A record's rows must follow
 * each other. */
MUST_CHECK bool part_writer_add_row(PartWriter *writer, const StoredRow *row, Error *error);
MUST_CHECK bool part_writer_add_targets(PartWriter *writer, const void *packed, int64_t count,
                                        Error *error);
MUST_CHECK bool part_writer_add_reject(PartWriter *writer, InputPosition at, const char *reason,
                                       Error *error);

/* Syncs the file and gives it its name. If another job got there first, that file stays. */
MUST_CHECK bool part_writer_publish(PartWriter *writer, int64_t *file_bytes, Error *error);

/* Removes the file unless it was published. Accepts NULL. */
void part_writer_close(PartWriter *writer);

#endif
