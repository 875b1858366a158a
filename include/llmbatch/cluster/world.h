/* The job's ranks, and messages between them. This is the only user of MPI.
 *
 * Any thread may call in. One lock serialises MPI and no call blocks inside it: waits poll, so a
 * waiting thread takes no core and never keeps another from MPI. A failed MPI call dies. */
#ifndef LLMBATCH_CLUSTER_WORLD_H
#define LLMBATCH_CLUSTER_WORLD_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"
#include "llmbatch/cluster/group.h"

enum { MAX_WORKERS_PER_RANK = 64, MAX_GROUPS_PER_WORKER = 4 };

/* Messages from one rank to another on one channel arrive in order. */
enum {
    CHANNEL_REPORT,       /* to rank 0's supervisor */
    CHANNEL_VERDICT,      /* from it */
    CHANNEL_PART_REQUEST, /* to the dispatcher */
    CHANNEL_SETUP,        /* of the collectives below */
    CHANNEL_PART,         /* from the dispatcher; add the receiving worker's number */
    /* A server has no parts. To and from a leader; add its number in its rank. */
    CHANNEL_ROWS = CHANNEL_PART,
    /* The first of one for each group id, receiving worker and sending worker. */
    CHANNEL_GROUP = CHANNEL_PART + MAX_WORKERS_PER_RANK,
};

enum { ANY_RANK = -1 };

typedef struct {
    int32_t rank;
    int32_t worker; /* its number in the rank */
} WorkerAddress;

/* Collective. Starts MPI, without a fork also where there is no launcher. Call it once, from the
 * main thread, before any other thread exists. */
MUST_CHECK bool world_start(Error *error);

/* Collective; from the main thread. A thread that calls in afterwards waits for the exit. */
void world_stop(void);

/* Has the launcher end every rank. */
NO_RETURN void world_abort(ExitCode code);

int32_t world_rank(void);
int32_t world_size(void);
const char *world_host(int32_t rank);

/* Waits until the bytes have left, which may be when the receiver takes them. */
void world_send(int32_t rank, int channel, const void *data, size_t size);

/* Sends a copy and never waits, so a peer that has hung cannot hold the sender. */
void world_post(int32_t rank, int channel, const void *data, size_t size);

/* Replaces `message` with the next one, and returns its sender. One thread listens to a channel. */
int32_t world_receive(int32_t rank, int channel, Buffer *message);

/* The same without waiting for a message to come: ANY_RANK if there is none. */
int32_t world_try_receive(int32_t rank, int channel, Buffer *message);

/* Collective, for one thread of each rank. Replaces `message` with rank 0's. */
void world_broadcast(Buffer *message);

/* Collective, likewise. Returns every rank's `size` bytes in rank order; the caller frees them. */
void *world_all_gather(const void *mine, size_t size);

/* Member `index`'s view of a group. Not collective. All members give the same `id`, below
 * MAX_GROUPS_PER_WORKER, and a worker's groups have different ones: their messages then never mix.
 */
Group *group_create(int id, const WorkerAddress *members, int size, int index);
void group_free(Group *group); /* accepts NULL */

#endif
