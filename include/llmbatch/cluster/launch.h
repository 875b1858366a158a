/* What the launcher's environment says. Nothing here is collective. */
#ifndef LLMBATCH_CLUSTER_LAUNCH_H
#define LLMBATCH_CLUSTER_LAUNCH_H

#include "llmbatch/base/error.h"

/* A variable that holds a number from 0 up; -1 where it is unset or holds anything else. */
int32_t launch_number(const char *variable);

/* Whether mpirun or srun started this process as a rank. */
bool launch_is_parallel(void);

/* Whether this process speaks for the launch while MPI is not up. */
bool launch_is_first_task(void);

/* Before MPI starts and before any thread: readies the environment, or fails on a launch in which
 * MPI would abort. Only Open MPI `needs_pmix`; others have their own ways to meet, as Cray's has.
 */
MUST_CHECK bool launch_prepare(bool needs_pmix, Error *error);

/* Once MPI is up: fails if srun's tasks have each started a world of their own. */
MUST_CHECK bool launch_check_size(int32_t ranks, Error *error);

/* The nodes that Slurm gave to this step or, outside a step, to this job; -1 without Slurm. */
int32_t launch_allocated_nodes(void);

#endif
