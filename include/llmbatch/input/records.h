/* Input files as one stream of records: the non-blank lines of JSON Lines, or the elements of one
 * JSON array, plain, gzip or zstd; or the rows of a *table*, a Parquet or Arrow file, written as
 * JSON; or the rows of an output folder's part, which count as a table's. Records are cut out here,
 * not parsed. Memory is bounded by the longest record, or by a few rows of a table. A reader
 * belongs to one thread. */
#ifndef LLMBATCH_INPUT_RECORDS_H
#define LLMBATCH_INPUT_RECORDS_H

#include "llmbatch/base/json.h"

typedef struct RecordReader RecordReader;
typedef struct StoredRowSource StoredRowSource;

enum { MAX_RECORD_BYTES = 64 * MIB };

/* Where a record starts. */
typedef struct {
    int64_t record; /* from 0, across the files */
    int64_t file;   /* index into the paths */
    int64_t offset; /* in the file's bytes after decompression; in a table, a code that ascends */
    int64_t line;   /* from 1; in a table, the row */
} InputPosition;

typedef struct {
    InputPosition at;
    Text json;      /* lasts until the reader's next call */
    bool too_large; /* then `json` is empty, and the record is a reject */
    bool is_table_row;
    bool is_stored_row;    /* then `json` has the form of stored_row.h */
    uint64_t group_hash;   /* of the stored group that a table's row is in; 0 under READ_TEXT */
    int64_t guessed_bytes; /* above 0 for a row that a skim did not decode: `json` is empty */
} Record;

static inline int64_t record_bytes(const Record *record) {
    return (int64_t)record->json.size + record->guessed_bytes;
}

/* It makes a difference only in tables. */
typedef enum {
    READ_TEXT,    /* every row's text */
    READ_HASHED,  /* and its group's hash */
    READ_SKIMMED, /* the hashes, but the text of only a sample; no seeking */
} ReadDepth;

typedef struct {
    ReadDepth depth;
    const json_t *renames;         /* --field's, which may name a binary column; or NULL */
    const StoredRowSource *stored; /* NULL unless an input is an output folder */
} Reading;

typedef enum { READ_RECORD, READ_END, READ_FAILED } ReadStatus;

/* Checks that each path is a regular file that can be read. The paths must outlive the reader. */
RecordReader *record_reader_open(char *const *paths, size_t count, Error *error);
void record_reader_close(RecordReader *reader); /* accepts NULL */

/* For the files that are opened from here on; until then it is all zeros. Accepts NULL, and returns
 * the reader, which what the reading points to must outlive. */
RecordReader *record_reader_set(RecordReader *reader, Reading reading);

/* Fails on a file of another format, and on an archive, array or table that is cut or corrupt.
 * After a failure, only a seek makes the reader usable again. */
MUST_CHECK ReadStatus record_reader_next(RecordReader *reader, Record *record, Error *error);

/* Makes the record at `position`, which an earlier reading gave, the next one. In a compressed
 * file that costs the decompression of what lies between, and in Parquet the decoding of the
 * rows before it in its group. */
MUST_CHECK bool record_reader_seek(RecordReader *reader, InputPosition position, Error *error);

/* Under READ_HASHED: fails if a table has changed since its group was hashed, so that the rows
 * given so far may not be what that hash stands for. */
MUST_CHECK bool record_reader_confirm(RecordReader *reader, Error *error);

#endif
