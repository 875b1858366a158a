/* How a worker's device joins the other shards of its replica. */
#ifndef LLMBATCH_REPLICA_CONNECT_H
#define LLMBATCH_REPLICA_CONNECT_H

#include "llmbatch/replica/crew.h"

bool connect_allows_graphs(const Worker *worker);

/* The caller frees it. Not collective. */
Group *connect_group(const Worker *worker);

/* A WorkerTask that needs no context. Collective, over the replica. */
MUST_CHECK bool connect_device(void *context, Worker *worker, Error *error);

#endif
