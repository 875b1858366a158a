/* The progress line and the closing summary, on standard error. Only rank 0 shows them. */
#ifndef LLMBATCH_JOB_PROGRESS_H
#define LLMBATCH_JOB_PROGRESS_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/job/options.h"
#include "tally.h"

typedef struct {
    bool has_started;
    double done; /* from 0 to 1 */
    double tokens_per_second;
    double seconds_left; /* negative: not known yet */
} Pace;

/* Starts as all zeros but for the lock and `launched`. Any thread may call. */
typedef struct {
    pthread_mutex_t lock;
    double launched, started, finished; /* clock_seconds() */
    double next_line;
    int64_t work, parts; /* to do in this run */
    bool has_ended;
    Pace pace;
} Progress;

/* The first call starts the clock of the work. */
void progress_start(Progress *progress, int64_t work, int64_t parts);

/* By each worker of any rank, before it frees its memory: that can take a second, and is no work.
 */
void progress_finish(Progress *progress);

/* Redraws the bar on a terminal; in a log, adds a line now and then. */
void progress_show(Progress *progress, const Tally *tally);

/* As last shown. */
Pace progress_pace(Progress *progress);

/* `finished` is when the job's last worker did, on this rank's clock. */
void progress_summarize(Progress *progress, const Options *options, const Tally *tally,
                        double finished);

#endif
