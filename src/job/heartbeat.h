/* Keeps a running job's heartbeat in its output folder. For rank 0. It has a thread of its own, so
 * that a slow file system holds up neither the work nor the supervisor. */
#ifndef LLMBATCH_JOB_HEARTBEAT_H
#define LLMBATCH_JOB_HEARTBEAT_H

#include "llmbatch/store/bulletin.h"
#include "progress.h"

/* Starts as all zeros but for the lock. */
typedef struct {
    pthread_mutex_t lock; /* of the file and of `is_beating` */
    bool is_beating;
    const char *folder;
    const Manifest *manifest;
    Progress *progress;
    Heartbeat latest;
    int wake; /* an eventfd, written to end the thread */
    pthread_t thread;
} Heart;

/* The arguments must outlive the beating. */
void heart_start(Heart *heart, const char *folder, const Manifest *manifest, PartShare share,
                 Progress *progress);

/* Removes the heartbeat for good. For any thread, at any time, as before an early exit. */
void heart_silence(Heart *heart);

/* The same, and ends the thread. For the one that started it; does nothing if none did. */
void heart_stop(Heart *heart);

#endif
