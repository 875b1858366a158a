/* Joins the router's queues to those of a leader in another rank, through MPI. Each end has two
 * threads, so that neither the router nor the leader ever waits for the network. */
#ifndef LLMBATCH_SERVE_RELAY_H
#define LLMBATCH_SERVE_RELAY_H

#include "llmbatch/cluster/world.h"
#include "router.h"

typedef struct Relay Relay;

/* Rank 0's end. It enlists the replica once the other end has started. */
Relay *relay_to_leader(Router *router, int32_t replica, WorkerAddress leader);

/* The leader's end, once its weights are loaded. `queues` gets a pair that the relay owns. The
 * leader closes `scored` when it is done. */
Relay *relay_to_router(WorkerAddress leader, ReplicaLimits limits, RowQueues *queues);

/* Waits until the router is closed and the leader is done, and frees the relay. Accepts NULL. */
void relay_finish(Relay *relay);

#endif
