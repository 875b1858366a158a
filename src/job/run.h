/* One rank's view of a running job, which its threads share. */
#ifndef LLMBATCH_JOB_RUN_H
#define LLMBATCH_JOB_RUN_H

#include "heartbeat.h"
#include "llmbatch/job/site.h"
#include "llmbatch/replica/crew.h"
#include "progress.h"
#include "resume/claim.h"

/* Once the workers run, only the tally, the progress and the heart change. */
typedef struct {
    const Options *options;
    Teacher *teacher;
    Site site;
    Claim claim; /* other ranks have only `manifest`, `size` and `is_resumed` */
    bool has_work;
    SharedTally tally;
    Progress progress;
    Heart heart;
    int64_t parts_left_out; /* on rank 0, once the work is over */
} Run;

/* A WorkerMain: plans the device's memory, loads its shard, and runs steps until no part is left.
 * Its context is the Run. */
void run_worker(void *context, Worker *worker);

/* On rank 0, before the work: logs the job, and the sampling that is in force. */
void run_announce(const Run *run);

#endif
