/* The devices that a launch has, as all of its ranks agree on them. */
#ifndef LLMBATCH_JOB_SITE_H
#define LLMBATCH_JOB_SITE_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/cluster/layout.h"
#include "llmbatch/job/options.h"

typedef struct {
    const Backend *backend;
    RankInfo *ranks;
    Layout layout;
} Site;

/* Before MPI starts and before any thread. */
void site_prepare_environment(const Options *options);

/* Collective. Opens no device. It returns on every rank, or refuses the job. */
void site_discover(const Options *options, Site *site);
void site_free(Site *site);

/* Logs the layout and what it wastes; call it on one rank. `advice` gets the latter's lines. */
void site_announce(const Site *site, int32_t shards, Buffer *advice);

#endif
