/* Rank 0's part of a server: it listens, turns requests into rows for the replicas, and decides
 * when they end. */
#ifndef LLMBATCH_SERVE_FRONT_H
#define LLMBATCH_SERVE_FRONT_H

#include "http/address.h"
#include "llmbatch/cluster/layout.h"
#include "llmbatch/job/teacher.h"
#include "routes/service.h"
#include "scoring/relay.h"

/* All zeros at first. Others use only `service.router`, once it is open. */
typedef struct {
    const Options *options;
    Service service;
    Listener listener;
    HttpServer *http;
    ARRAY(Relay *) relays;
    pthread_t thread;
} Front;

/* Takes the address, before any weight is read, and has clients wait until all replicas have
 * enlisted. The options must outlive it. */
MUST_CHECK bool front_open(Front *front, const Options *options, const Teacher *teacher,
                           uint64_t model_hash, const Layout *layout, int32_t workers_each,
                           Error *error);

/* From any thread, at any time. Refuses new requests, and ends the replicas after the last running
 * one. False, with nothing done, before the server is ready. */
bool front_wind_down(Front *front);

/* Once this rank's workers have ended. */
void front_close(Front *front);

#endif
