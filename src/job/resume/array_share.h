/* Which share of the parts a task of a Slurm array does. */
#ifndef LLMBATCH_JOB_ARRAY_SHARE_H
#define LLMBATCH_JOB_ARRAY_SHARE_H

#include "llmbatch/job/options.h"
#include "llmbatch/store/manifest.h"

typedef struct {
    PartShare parts;
    int32_t first_task, task_step; /* as in Manifest */
} ResolvedShare;

/* Resolves --shard, or --array as for its first task. `manifest` is the output folder's, or NULL if
 * it has none yet.
 *
 * Tasks of the manifest's own array are a resubmission, and each takes the share that its index had
 * there. But an evenly spaced array from the same first index may as well be a smaller one for the
 * whole job, so like any other even array it divides all the parts among its own tasks, and misses
 * none. Any other sparse array is refused. */
MUST_CHECK bool share_resolve(const Options *options, const Manifest *manifest,
                              ResolvedShare *share, Error *error);

#endif
