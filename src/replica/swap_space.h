/* How much of the host's memory a worker takes for the state of rows that wait. */
#ifndef LLMBATCH_REPLICA_SWAP_SPACE_H
#define LLMBATCH_REPLICA_SWAP_SPACE_H

#include "llmbatch/replica/replica.h"

/* In blocks, as SchedulerOptions counts them. Fails if more was asked for than the host has. */
MUST_CHECK bool swap_space_plan(const Worker *worker, const ReplicaOptions *options,
                                const MemoryPlan *plan, int32_t *blocks, Error *error);

#endif
