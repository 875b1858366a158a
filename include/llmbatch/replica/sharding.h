/* How many devices a replica takes, and how much of each. Pure arithmetic, so that a plan made
 * without devices agrees with the job. */
#ifndef LLMBATCH_REPLICA_SHARDING_H
#define LLMBATCH_REPLICA_SHARDING_H

#include "llmbatch/replica/time_estimate.h"

/* What one worker may take of a device that has `free_bytes` left once its contexts are open. */
int64_t sharding_budget(const PlanRequest *request, const WorkerPlace *worker, int64_t free_bytes);

/* The same before any device is open, for the layout's poorest worker. */
int64_t sharding_expected_budget(const PlanRequest *request, const Layout *layout);

/* The tensor-parallel size: the request's; else `preferred`, unless that is 0 or does not fit; else
 * the smallest that is about as fast as any, by time_estimate(). On the CPU, and for a workload
 * that is not known, it is the smallest that leaves room for a useful batch, inside a node if it
 * can be. A model that cannot fit is refused with the number of GPUs that it needs. */
MUST_CHECK bool sharding_choose(const JobOutline *job, int32_t preferred, int32_t *shards,
                                Error *error);

#endif
