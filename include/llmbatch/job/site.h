/* The devices that a launch has, as all of its ranks agree on them. */
#ifndef LLMBATCH_JOB_SITE_H
#define LLMBATCH_JOB_SITE_H

#include "llmbatch/job/teacher.h"
#include "llmbatch/replica/replica.h"

typedef struct {
    const Backend *backend;
    RankInfo *ranks;
    Layout layout;
} Site;

/* Sets what NCCL reads from the environment. Before MPI starts and before any thread. */
void site_prepare_environment(const Options *options);

/* Collective, and the first thing that ranks do. Refuses a job whose ranks got different options.
 */
void site_check_options(const Options *options);

/* Waits a while for a file that rank 0 has just made, since NFS may be slow to show it. */
MUST_CHECK bool site_await_shared_file(const Options *options, const char *path, Error *error);

/* Collective. Opens no device. It returns on every rank, or refuses the job. */
void site_discover(const Options *options, Site *site);
void site_free(Site *site);

/* Whether the back end has all that the teacher needs. */
MUST_CHECK bool site_check_kernels(const Site *site, const Teacher *teacher, const Options *options,
                                   Error *error);

/* Borrows from the site. */
CrewOptions site_crew_options(const Site *site, const Options *options, ReplicaSize size,
                              NumberType activation_type);

/* Logs the layout and what it wastes; call it on one rank. `advice` gets the latter's lines. */
void site_announce(const Site *site, ReplicaSize size, Buffer *advice);

/* Logs the model and the type that it runs in; call it on one rank. */
void site_announce_teacher(const Site *site, const Teacher *teacher);

/* Collective, over all workers. Opens the device and plans its replica, or refuses the launch. */
Replica *site_open_replica(Worker *worker, const Teacher *teacher, const Options *options);

#endif
