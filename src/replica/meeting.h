/* Barriers among workers. Waiting in one is no stall: the slow worker is the one to be named. */
#ifndef LLMBATCH_REPLICA_MEETING_H
#define LLMBATCH_REPLICA_MEETING_H

#include "llmbatch/replica/crew.h"

/* Collective, over all workers of all ranks. */
void worker_meet_all(Worker *worker);

/* Collective, over the workers of its rank and of its replica. */
void worker_meet_neighbours(Worker *worker);

#endif
