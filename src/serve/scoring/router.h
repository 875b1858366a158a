/* Rank 0's one queue of requests, whose rows it deals out to the replicas in order of arrival.
 *
 * A replica holds only a few steps' worth of rows. The others wait here, where whichever replica is
 * free first can have them and a client that hangs up can withdraw them. Any thread may call in. */
#ifndef LLMBATCH_SERVE_ROUTER_H
#define LLMBATCH_SERVE_ROUTER_H

#include <pthread.h>

#include "row.h"
#include "scorer.h"

/* The caller fills in the first group and zeroes the rest. */
typedef struct Request {
    ARRAY(Row) rows;
    int64_t token_count;

    size_t dealt_count, ended_count;
    pthread_cond_t ended;
    struct Request *next;
} Request;

typedef struct {
    int64_t queued_tokens; /* of requests between router_submit() and router_dismiss() */
    int64_t requests, withdrawn_requests, rows, targets;
    ReplicaWork work;
} RouterCounts;

typedef struct Router Router;

Router *router_create(int32_t replica_count, int64_t max_queued_tokens, bool shares_prefixes);

/* After router_close(), and once every replica has ended. Accepts NULL. */
void router_free(Router *router);

RowQueues router_queues(const Router *router, int32_t replica);

/* Says that the replica has loaded its weights. */
void router_enlist(Router *router, int32_t replica, ReplicaLimits limits);

/* The most tokens that every replica can run; 0 until all have enlisted. */
int32_t router_longest_row(Router *router);

/* False, at once, if the queue has no room for it. Only after all replicas have enlisted. */
MUST_CHECK bool router_submit(Router *router, Request *request);

/* Whether all of its rows have ended, after waiting for that no longer than `seconds`. */
MUST_CHECK bool router_await(Router *router, Request *request, double seconds);

/* Gives the request back, and its room to others. Rows that no replica has yet are withdrawn, and
 * it waits for the rest. */
void router_dismiss(Router *router, Request *request);

/* Once no request is left: lets the replicas end. */
void router_close(Router *router);

RouterCounts router_counts(Router *router);

#endif
