/* Holds rows' packed targets from the step that made them until their part is written. Past a
 * fixed budget of memory they go to a scratch file, so long rows in large batches cannot exhaust
 * the host. One thread may append while another drains; a TargetLog is one thread's at a time. */
#ifndef LLMBATCH_JOB_SPOOL_H
#define LLMBATCH_JOB_SPOOL_H

#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"

typedef struct Spool Spool;

typedef struct {
    char *memory; /* NULL: in the scratch file */
    int64_t offset;
    uint64_t hash;           /* of what was written there */
    int64_t count, capacity; /* in targets */
} SpoolPage;

/* All zeros is empty. */
typedef struct {
    ARRAY(SpoolPage) pages;
    int64_t count;
} TargetLog;

/* The scratch file is made in `folder` when first needed. The name must outlive the spool. */
Spool *spool_create(const char *folder, int64_t target_bytes, int64_t budget_bytes);
void spool_free(Spool *spool); /* accepts NULL */

/* Room for one more target, zeroed, of a log that will have at most `most`. NULL on failure. */
void *spool_append(Spool *spool, TargetLog *log, int64_t most, Error *error);

/* Says that the log gets no more, so that its last page may leave memory too. */
MUST_CHECK bool spool_seal(Spool *spool, TargetLog *log, Error *error);

typedef bool TargetSink(void *context, const void *packed, int64_t count, Error *error);

/* Gives the targets to `sink` in order, unless that is NULL, and empties the log. */
MUST_CHECK bool spool_drain(Spool *spool, TargetLog *log, TargetSink *sink, void *context,
                            Error *error);

#endif
