/* One copy of the model, as each of its workers sees it. It plans its memory, loads its weights,
 * and runs the rows of a client, of whose files, options and output it knows nothing. The first
 * worker, the leader, has the client. Failures are as crew.h says. */
#ifndef LLMBATCH_REPLICA_REPLICA_H
#define LLMBATCH_REPLICA_REPLICA_H

#include "llmbatch/engine/engine.h"
#include "llmbatch/engine/memory_plan.h"
#include "llmbatch/model/adapter.h"
#include "llmbatch/model/checkpoint.h"
#include "llmbatch/replica/crew.h"

typedef struct Replica Replica;

enum { PLANNED_SWAP = -1 };

/* The same in every worker. What it points to must outlive the replica. */
typedef struct {
    PlanRequest request;
    const Checkpoint *checkpoint; /* NULL: seeded random weights */
    const Adapter *adapter;       /* or NULL */
    bool refill, share_prefixes;
    int64_t swap_bytes;     /* of each worker, or PLANNED_SWAP */
    int64_t longest_answer; /* that most rows are allowed; it only guides that plan */
} ReplicaOptions;

/* Collective, over all workers of all ranks, each of them open. Measures the device and plans its
 * memory, but takes none. It returns a replica only if every worker's plan is sound. */
Replica *replica_create(Worker *worker, const ReplicaOptions *options, Error *error);
void replica_free(Replica *replica); /* before worker_close() */

bool replica_is_leader(const Replica *replica);
const MemoryPlan *replica_plan(const Replica *replica);
const SchedulerOptions *replica_scheduling(const Replica *replica);

/* The most tokens of a row that it can run. */
int64_t replica_longest_row(const Replica *replica);

/* Collective, over the workers of its rank and of its replica. Takes all the device memory that the
 * replica will ever need, and reads the weights. */
MUST_CHECK bool replica_load(Replica *replica, Error *error);

/* Collective: the leader calls the first and the others the second. They return when the client's
 * supply is spent, and may then be called again. */
MUST_CHECK bool replica_lead(Replica *replica, const EngineClient *client, Error *error);
MUST_CHECK bool replica_follow(Replica *replica, Error *error);

#endif
