/* Which jobs are at work on a folder, told by watching their heartbeats. No clock is compared with
 * another, and nothing is written, so it works from any node that can read the folder. */
#ifndef LLMBATCH_CLI_JOB_WATCH_H
#define LLMBATCH_CLI_JOB_WATCH_H

#include "llmbatch/store/bulletin.h"
#include "output_folder.h"

typedef struct {
    HeartbeatList running;
    HeartbeatList dead; /* silent for as long as they were watched, with parts still missing */
    double seconds;     /* that those were watched for */
} JobWatch;

/* Returns as soon as each heartbeat has changed, which for a dead job takes a few of its intervals.
 * The caller frees the result after a failure too. */
MUST_CHECK bool job_watch(const OutputFolder *folder, JobWatch *watch, Error *error);
void job_watch_free(JobWatch *watch);

/* Add to what `status` prints. */
void job_watch_describe(const JobWatch *watch, Buffer *text);
void job_watch_describe_as_json(const JobWatch *watch, json_t *status);

#endif
