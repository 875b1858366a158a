/* What a file's name says of it. That chooses a folder's files; the content says how one is read.
 */
#ifndef LLMBATCH_INPUT_FILE_KIND_H
#define LLMBATCH_INPUT_FILE_KIND_H

#include "llmbatch/base/common.h"

typedef enum {
    FILE_OTHER,
    FILE_JSON, /* rows, or notes about them */
    FILE_JSON_LINES,
    FILE_PARQUET,
    FILE_ARROW,
    FILE_UNFINISHED, /* one of those four, still being written or downloaded */
    FILE_UNREAD,     /* rows in a format that is not read, such as CSV */
    FILE_KIND_COUNT,
} FileKind;

/* The ending of an archive is looked past, whether or not it can be read. */
FileKind file_kind_of(const char *path);

static inline bool file_kind_is_table(FileKind kind) {
    return kind == FILE_PARQUET || kind == FILE_ARROW;
}

#endif
