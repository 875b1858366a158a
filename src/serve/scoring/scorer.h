/* A replica's client: its leader scores the rows of one queue into another. */
#ifndef LLMBATCH_SERVE_SCORER_H
#define LLMBATCH_SERVE_SCORER_H

#include "llmbatch/base/queue.h"
#include "llmbatch/replica/replica.h"

/* Of Rows. Neither has a bound of its own, since the router bounds what is in them. */
typedef struct {
    Queue *given, *scored;
} RowQueues;

/* What the router must know of a replica. */
typedef struct {
    int32_t longest_row;
    int64_t busy_tokens; /* that it must hold, so that no stage waits for rows */
} ReplicaLimits;

ReplicaLimits scorer_limits(const Replica *replica);

/* Collective, with replica_follow(). Returns when `given` is closed and every row is scored. */
MUST_CHECK bool scorer_run(Replica *replica, RowQueues queues, Error *error);

#endif
