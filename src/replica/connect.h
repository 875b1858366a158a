/* How a worker's device joins the others of its replica. */
#ifndef LLMBATCH_REPLICA_CONNECT_H
#define LLMBATCH_REPLICA_CONNECT_H

#include "llmbatch/replica/crew.h"

/* For DeviceOptions. */
bool connect_allows_graphs(const Worker *worker);
int32_t connect_node_shards(const Worker *worker);

/* Creates the worker's groups, which the caller frees. Not collective. */
void connect_groups(Worker *worker);

/* A WorkerTask that needs no context. Collective, over the replica. */
MUST_CHECK bool connect_device(void *context, Worker *worker, Error *error);

#endif
