/* What the program and its Arrow module know of each other. The module is all that links Apache
 * Arrow, and is loaded only for a Parquet or Arrow file. Valid as C and as C++.
 *
 * A *table* is such a file, and a *group* is one of its row groups or record batches. A TableFile
 * belongs to one thread, and starts none. Errors give only the cause, and name no file. */
#ifndef LLMBATCH_INPUT_ARROW_MODULE_H
#define LLMBATCH_INPUT_ARROW_MODULE_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

/* Its number changes with anything in this file. */
#define ARROW_MODULE_SYMBOL llmbatch_arrow_module_1

typedef enum { TABLE_PARQUET, TABLE_ARROW_FILE, TABLE_ARROW_STREAM } TableFormat;

typedef struct {
    TableFormat format;
    int descriptor; /* stays open for as long as the TableFile */
    int64_t size;
    void *context;
    /* Binary values are read only within a column that is used. */
    bool (*is_used)(void *context, const char *column);
    /* Called for each column that loses some or all of its values. */
    void (*note_left_out)(void *context, const char *column);
    uint64_t (*hash_more)(uint64_t hash, Text bytes);
    void (*beat)(void);
} TableSource;

typedef struct {
    int64_t rows;
    int64_t bytes; /* of the columns that are read, as encoded but not compressed */
} GroupSize;

typedef struct TableFile TableFile;

typedef struct {
    /* Fails on a file that is cut. */
    TableFile *(*open)(const TableSource *source, int64_t *group_count, Error *error);
    void (*close)(TableFile *file); /* accepts NULL */

    /* Groups may be entered in any order. The two calls below are about the latest. */
    bool (*enter_group)(TableFile *file, int64_t group, GroupSize *size, Error *error);

    /* Of the names, types and stored bytes of the columns that are read. None is decoded or printed
     * for that, so the version of Arrow makes no difference. A second call reads them again. */
    bool (*hash_group)(TableFile *file, uint64_t *hash, Error *error);

    /* A row as a JSON object, which lasts until the next call. Rows are asked for in ascending
     * order. The text is incomplete if it is longer than `most_bytes`. */
    bool (*read_row)(TableFile *file, int64_t row, size_t most_bytes, Text *json, Error *error);
} ArrowModule;

#endif
