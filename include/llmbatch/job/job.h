/* The two commands that run under a launcher. Both are collective, start and stop MPI, and may
 * exit instead of returning. */
#ifndef LLMBATCH_JOB_JOB_H
#define LLMBATCH_JOB_JOB_H

#include "llmbatch/job/options.h"

ExitCode job_run(const Options *options);
ExitCode job_doctor(const Options *options);

/* Takes their place on a rank whose command line is wrong, so that the error is printed once. */
ExitCode job_refuse(const Error *error);

#endif
