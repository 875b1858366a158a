/* Input files as one stream of records: the non-blank lines of JSON Lines, or the elements of one
 * JSON array; plain, gzip or zstd. Records are cut out here, not parsed. Memory is bounded by the
 * longest record. A reader belongs to one thread. */
#ifndef LLMBATCH_INPUT_RECORDS_H
#define LLMBATCH_INPUT_RECORDS_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

typedef struct RecordReader RecordReader;

enum { MAX_RECORD_BYTES = 64 * MIB };

/* Where a record starts. */
typedef struct {
    int64_t record; /* from 0, across the files */
    int64_t file;   /* index into the paths */
    int64_t offset; /* in the file's bytes after decompression */
    int64_t line;   /* from 1 */
} InputPosition;

typedef struct {
    InputPosition at;
    Text json;      /* lasts until the reader's next call */
    bool too_large; /* then `json` is empty, and the record is a reject */
} Record;

typedef enum { READ_RECORD, READ_END, READ_FAILED } ReadStatus;

/* Checks that each path is a regular file that can be read. The paths must outlive the reader. */
RecordReader *record_reader_open(char *const *paths, size_t count, Error *error);
void record_reader_close(RecordReader *reader); /* accepts NULL */

/* Fails on a file of another format, and on an archive or array that is cut or corrupt. After a
 * failure, only a seek makes the reader usable again. */
MUST_CHECK ReadStatus record_reader_next(RecordReader *reader, Record *record, Error *error);

/* Makes the record at `position`, which an earlier reading gave, the next one. In a compressed
 * file that costs the decompression of what lies between. */
MUST_CHECK bool record_reader_seek(RecordReader *reader, InputPosition position, Error *error);

#endif
