/* The rows of one Parquet or Arrow file, as records. Errors name the file. */
#ifndef LLMBATCH_INPUT_TABLE_H
#define LLMBATCH_INPUT_TABLE_H

#include "arrow/module.h"
#include "llmbatch/input/records.h"

typedef struct Table Table;

/* Whether a file that starts with `head` is a table, and of which format. */
bool table_detect(Text head, TableFormat *format);

/* Such as "a Parquet file". */
const char *table_format_name(TableFormat format);

/* The path and the reading's renames must outlive the table. */
Table *table_open(const char *path, TableFormat format, Reading reading, Error *error);
void table_close(Table *table); /* accepts NULL */

/* These three are as those of records.h, but know nothing of a position's record and file. */
MUST_CHECK ReadStatus table_next(Table *table, Record *record, Error *error);
MUST_CHECK bool table_seek(Table *table, InputPosition position, Error *error);
MUST_CHECK bool table_confirm(Table *table, Error *error);

#endif
