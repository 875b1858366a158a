/* A pass over input files on all of the process's cores. A file is one thread's, because neither an
 * archive nor a chain of hashes can be begun in the middle. */
#ifndef LLMBATCH_JOB_INPUT_PASS_H
#define LLMBATCH_JOB_INPUT_PASS_H

#include "llmbatch/job/options.h"

/* One thread's way into the input. */
typedef struct PassReader PassReader;

typedef bool PassTask(void *context, int64_t task, PassReader *reader, Error *error);

typedef struct {
    const Options *options;
    const char *activity; /* for the log, such as "scanning the input" */
    int64_t task_count;   /* one for each file that is to be read */
    ReadDepth depth;
    void *context;
    /* Tasks begin in order. With --limit, which counts across files, they also run one by one. */
    PassTask *run;
    /* Called about once a second in the caller's thread, or NULL. False drops the pass. */
    bool (*watch)(void *context);
} InputPass;

typedef enum { PASS_DONE, PASS_FAILED, PASS_DROPPED } PassResult;

/* A failure cuts only the later tasks short, so the error is the one that a single thread would
 * have met. What those tasks leave, or any task of a dropped pass, is incomplete. */
MUST_CHECK PassResult input_pass_run(const InputPass *pass, Error *error);

/* The most threads that a pass has, and which of them this is. */
int input_pass_thread_count(const Options *options);
int pass_reader_thread(const PassReader *reader);

/* Goes to the start of a file, which then ends after `most` records. They count from 0. */
void pass_reader_open(PassReader *reader, int64_t file, int64_t most);
MUST_CHECK ReadStatus pass_reader_next(PassReader *reader, Record *record, Error *error);

/* Under --limit: how many records a file may have, after `taken` in those before it. */
static inline int64_t records_allowed(const Options *options, int64_t taken) {
    return options->limit > 0 ? MAX(options->limit - taken, 0) : INT64_MAX;
}

#endif
