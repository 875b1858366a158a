/* A rank's workers: a thread for each of its devices, which joins that device to its replica.
 *
 * Nothing in src/replica ends the process. A call that fails returns the error to its own worker,
 * while that worker's peers go on waiting for it; only crew_abort() and the exit may follow. */
#ifndef LLMBATCH_REPLICA_CREW_H
#define LLMBATCH_REPLICA_CREW_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/cluster/layout.h"

/* The same on every rank. All is borrowed until crew_run() returns. */
typedef struct {
    const Backend *backend;
    const Layout *layout;
    ReplicaSize size;
    NumberType activation_type;
    int32_t threads; /* of each worker; 0: its share of the CPUs */
    bool enforce_eager;
    double timeout; /* seconds without progress that the caller allows */
} CrewOptions;

typedef struct Crew Crew;

typedef struct {
    Crew *crew;
    const CrewOptions *options;
    const WorkerPlace *place;
    int32_t index; /* in the layout */
    int32_t threads;
    const char *name; /* of its device, for messages */
    /* From worker_open() on: */
    Group *replica; /* all workers of it, the leader first */
    Group *shards;  /* of its stage */
    Group *stages;  /* the workers that have its shard, from the first stage to the last */
    Device *device;
} Worker;

typedef void WorkerMain(void *context, Worker *worker);

/* Runs `run` in a thread for each of this rank's workers, and returns when all have ended. */
void crew_run(const CrewOptions *options, WorkerMain *run, void *context);

/* From any one thread, before an early exit: releases the peers of this rank's devices. */
void crew_abort(void);

/* Collective, over all workers of all ranks. Opens the device and connects it to its replica. */
MUST_CHECK bool worker_open(Worker *worker, Error *error);

/* Collective, over the workers of its rank and of its replica. */
void worker_close(Worker *worker);

/* Collective, over the same. A rank's replicas run `task` one after another, for work that both
 * allocates and runs collectives: an allocation can wait for kernels on any GPU of the process. */
typedef bool WorkerTask(void *context, Worker *worker, Error *error);
MUST_CHECK bool worker_take_turn(Worker *worker, WorkerTask *task, void *context, Error *error);

#endif
