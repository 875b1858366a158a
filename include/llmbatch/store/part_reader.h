/* Reads one part file, holding a chunk of each column at a time. Every chunk's checksum is checked,
 * and one that was never written is an error. A reader belongs to one thread. Errors say what is
 * wrong with the part; the caller adds its path. */
#ifndef LLMBATCH_STORE_PART_READER_H
#define LLMBATCH_STORE_PART_READER_H

#include "llmbatch/base/memory.h"
#include "llmbatch/store/columns.h"
#include "llmbatch/store/part.h"

typedef struct PartReader PartReader;

/* Reads only the root attributes, and fails unless they are those of the manifest's `part`.
 * The manifest must outlive the reader. Without one, any part will do, for its counts alone. */
PartReader *part_reader_open(const char *path, const Manifest *manifest, int64_t part,
                             Error *error);
void part_reader_close(PartReader *reader); /* accepts NULL */

/* As the attributes give them. A column whose length disagrees cannot be read. */
const PartCounts *part_reader_counts(const PartReader *reader);

/* Lasts as long as the reader. */
const char *part_reader_job_id(const PartReader *reader);

/* How many rows the records that are no rejects asked for. Not every part says so. */
enum { ASKED_ROWS_UNKNOWN = -1 };
int64_t part_reader_asked_rows(const PartReader *reader);

MUST_CHECK bool part_reader_origin(PartReader *reader, StoredOrigin *origin, Error *error);

/* Checks that the file has its format's datasets, in their types and shapes, and nothing else. */
MUST_CHECK bool part_reader_check_schema(PartReader *reader, Error *error);

/* Copies items as they are stored. */
MUST_CHECK bool part_reader_read(PartReader *reader, ColumnId id, int64_t first, int64_t count,
                                 void *items, Error *error);

/* The next line of rows/json or rejects/json. `*object` is a new reference, or NULL at the end;
 * `line`, unless NULL, gets the text, which lasts until the next call. */
MUST_CHECK bool part_reader_next_json(PartReader *reader, ColumnId id, json_t **object, Text *line,
                                      Error *error);

/* The same, without parsing it. The line is empty at the end. */
MUST_CHECK bool part_reader_next_line(PartReader *reader, ColumnId id, Text *line, Error *error);

/* All zeros to begin with, then reused; free(row.tokens.items) ends it. */
typedef struct {
    int64_t record;
    int32_t sample, prompt_length;
    int64_t token_start, target_start, target_count;
    TokenList tokens; /* at least one, each in the vocabulary */
} PartRow;

MUST_CHECK bool part_reader_row(PartReader *reader, int64_t index, PartRow *row, Error *error);

/* The arrays last until the reader's next target. */
typedef struct {
    int32_t position, token; /* the position lies in the row, and the token stands there */
    float logprob, entropy;
    float tail_logprob; /* -inf with the whole vocabulary */
    int32_t entry_count;
    const int32_t *ids; /* NULL with the whole vocabulary: entry i is id i */
    const float *logprobs;
    const int32_t *draw_ids, *query_ids; /* these five are as wide as the format says */
    const float *draw_logprobs, *log_normalizers, *query_logprobs;
} PartTarget;

/* `index` counts the row's targets from 0. */
MUST_CHECK bool part_reader_target(PartReader *reader, const PartRow *row, int64_t index,
                                   PartTarget *target, Error *error);

#endif
