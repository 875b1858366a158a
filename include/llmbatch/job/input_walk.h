/* The whole input as a job would see it, for the commands that run no model. Records are parsed on
 * all of the process's cores, and visited in order in the caller's thread. */
#ifndef LLMBATCH_JOB_INPUT_WALK_H
#define LLMBATCH_JOB_INPUT_WALK_H

#include "llmbatch/job/teacher.h"

/* `example` is NULL for a reject, and `reason` then says why. An example has lost its chat and its
 * extra fields, and under --after the rows that the old folders have, which may be all. Returning
 * false ends the walk. */
typedef bool RecordVisitor(void *context, InputPosition at, const Example *example,
                           const char *reason);

/* Under --after, of the whole input's rows. Those that replace a cut one are among the lacking. */
typedef struct {
    int64_t asked, lacking, replacing;
} MatchCounts;

void match_counts_describe(const MatchCounts *counts, Buffer *line);

typedef struct {
    int64_t records, rejects; /* that were visited */
    int64_t input_records;    /* more than those, if --sample chose among them */
    int64_t detail_bytes;     /* what their chats and extra fields would take in the output */
    MatchCounts matched;
} WalkCounts;

/* Fails on an input that cannot be read, or that has no usable record. */
MUST_CHECK bool input_walk(const Options *options, const Teacher *teacher, RecordVisitor *visit,
                           void *context, WalkCounts *counts, Error *error);

#endif
