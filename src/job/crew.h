/* A rank's workers: a thread for each of its devices, open and connected to its replica. */
#ifndef LLMBATCH_JOB_CREW_H
#define LLMBATCH_JOB_CREW_H

#include "site.h"

typedef struct Crew Crew;

typedef struct {
    Crew *crew;
    const WorkerPlace *place;
    int32_t index; /* in the layout */
    int32_t threads;
    const char *name; /* of its device, for messages */
    Group *group;
    Device *device;
} Worker;

typedef void WorkerTask(void *context, Worker *worker);

typedef struct {
    const Options *options;
    const Site *site;
    int32_t shards;
    NumberType activation_type;
    WorkerTask *work;
    void *context;
} CrewOrders;

/* Collective. Runs `work` in every worker and returns when this rank's have all ended. A device
 * that cannot be opened or connected refuses the job. */
void crew_run(const CrewOrders *orders);

/* Collective, over all workers of all ranks. */
void crew_meet(Worker *worker);

/* Collective, over the workers of its rank and of its replica. A slow one is no stall of the rest.
 */
void crew_meet_neighbours(Worker *worker);

/* Collective, over the same. A rank's replicas run `task` one after another, for work that both
 * allocates and runs collectives: an allocation can wait for kernels on any GPU of the process. */
void crew_take_turns(Worker *worker, WorkerTask *task, void *context);

/* From the main thread, before an early exit: releases the peers of this rank's devices. */
void crew_abort(void);

#endif
