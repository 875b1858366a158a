/* Which share of the parts a task of a Slurm array does. */
#ifndef LLMBATCH_JOB_ARRAY_SHARE_H
#define LLMBATCH_JOB_ARRAY_SHARE_H

#include "llmbatch/job/options.h"
#include "llmbatch/store/manifest.h"

typedef struct {
    Shard shard;
    int32_t first_task, task_step; /* as in Manifest */
} Share;

/* Resolves --shard. `manifest` is the output folder's, or NULL if it has none yet.
 *
 * An evenly spaced array divides all the parts among its own tasks, so it misses none, whatever ran
 * before. A single task or a sparse array cannot: it is a resubmission, and each task takes the
 * share that its index had in the manifest's array. With no such array, a single task does all the
 * parts and a sparse array is refused. */
MUST_CHECK bool share_resolve(const Options *options, const Manifest *manifest, Share *share,
                              Error *error);

#endif
