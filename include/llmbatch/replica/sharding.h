/* How many devices a replica takes, and how much of each. Pure arithmetic, so that a plan made
 * without devices agrees with the job. */
#ifndef LLMBATCH_REPLICA_SHARDING_H
#define LLMBATCH_REPLICA_SHARDING_H

#include "llmbatch/replica/time_estimate.h"

/* What one worker may take of a device that has `free_bytes` left once its contexts are open. */
int64_t sharding_budget(const PlanRequest *request, const WorkerPlace *worker, int64_t free_bytes);

/* The same before any device is open, for the layout's poorest worker. */
int64_t sharding_expected_budget(const PlanRequest *request, const Layout *layout);

/* The shards and the stages of a replica. What the request leaves open is planned: `preferred`
 * shards, unless that is 0 or cannot fit; and otherwise the fewest workers, and then the fewest
 * stages, that are about as fast as any by time_estimate(). For a workload that is not known, they
 * are the fewest that leave room for a useful batch, with a stage inside a node if it can be. So it
 * is on the CPU, which gets stages only on request. A model that cannot fit is refused with the
 * number of GPUs that it needs. */
MUST_CHECK bool sharding_choose(const JobOutline *job, int32_t preferred, ReplicaSize *size,
                                Error *error);

typedef ARRAY(ReplicaSize) ReplicaSizes;

/* All that fit and agree with the request, the smallest first; the caller frees the items. Where
 * none does, it fails as sharding_choose() would. */
MUST_CHECK bool sharding_list(const JobOutline *job, ReplicaSizes *sizes, Error *error);

#endif
