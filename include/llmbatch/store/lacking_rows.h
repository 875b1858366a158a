/* What a job with --after has to make: a temporary file in its folder, which spares later runs and
 * other shares the matching. It follows from the job's identity, so it does not matter who makes
 * it, and it is swept with the drafts once the folder is complete. A list or a writer belongs to
 * one thread at a time, and the manifest must outlive it. */
#ifndef LLMBATCH_STORE_LACKING_ROWS_H
#define LLMBATCH_STORE_LACKING_ROWS_H

#include "llmbatch/store/manifest.h"

/* The `sample` of a record that is a reject, and so has to be listed again. */
enum { LACKING_REJECT = -1 };

typedef struct {
    int64_t record;
    int64_t origin; /* the record's number that its draws go by */
    /* The cut row that it goes on with, which has the same sample; else both are -1. */
    int64_t replaced_record;
    int32_t replaced_folder; /* among the manifest's forerunners */
    int32_t sample;
} LackingRow;

typedef ARRAY(LackingRow) LackingRowList;

typedef struct LackingRows LackingRows;

/* Sets `*list` to NULL where the folder has none. */
MUST_CHECK bool lacking_rows_open(const char *folder, const Manifest *manifest, LackingRows **list,
                                  Error *error);
void lacking_rows_close(LackingRows *list); /* accepts NULL */

/* part_work(), less the share of the rows that the old folders have. `list` may be NULL. */
int64_t lacking_rows_work(const LackingRows *list, const Manifest *manifest, int64_t part);

/* Replaces `rows` with the part's, by record and sample. */
MUST_CHECK bool lacking_rows_read(const LackingRows *list, int64_t part, LackingRowList *rows,
                                  Error *error);

typedef struct LackingWriter LackingWriter;

LackingWriter *lacking_writer_open(const char *folder, const Manifest *manifest, Error *error);
void lacking_writer_close(LackingWriter *writer); /* accepts NULL */

/* By record and sample. */
MUST_CHECK bool lacking_writer_add(LackingWriter *writer, const LackingRow *row, Error *error);

/* `asked_rows` has for each part how many rows its records ask for, lacking or not. */
MUST_CHECK bool lacking_writer_publish(LackingWriter *writer, const int64_t *asked_rows,
                                       Error *error);

#endif
