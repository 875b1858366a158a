/* Readies an output folder on any machine, so that the job finds its manifest and need not scan the
 * input while its GPUs wait. Starts no MPI. */
#ifndef LLMBATCH_JOB_PREPARE_H
#define LLMBATCH_JOB_PREPARE_H

#include "llmbatch/cluster/layout.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/replica/time_estimate.h"

/* Sizes the parts for `layout`, which is each task's if there is an array. A folder that is this
 * job's already keeps its manifest, and only learns of inputs that were touched. Logs the outcome.
 * The teacher must have been loaded with NEED_WEIGHTS. */
ExitCode job_prepare(const Options *options, const Teacher *teacher, const Layout *layout,
                     GpuSpeeds speeds);

#endif
