/* An estimate of a job's time on GPUs, from its arithmetic and its traffic, if every answer runs to
 * its limit. Pure arithmetic. docs/performance.md says how near it comes on one GPU; its term for
 * the links has not been checked against any. */
#ifndef LLMBATCH_REPLICA_TIME_ESTIMATE_H
#define LLMBATCH_REPLICA_TIME_ESTIMATE_H

#include "llmbatch/cluster/layout.h"
#include "llmbatch/engine/memory_plan.h"
#include "llmbatch/replica/gpu_speeds.h"
#include "llmbatch/replica/workload.h"

/* A job, all but the size of its replicas. It borrows what it points to. */
typedef struct {
    const PlanRequest *request;
    const Layout *layout;
    const Workload *workload; /* NULL or empty where it is not known */
    GpuSpeeds speeds;
    int32_t shares; /* how many such layouts divide the workload, as an array's tasks do */
    bool refill;
} JobOutline;

typedef struct {
    double seconds;
    double link_seconds; /* of those, the transfers that no arithmetic hides */
    double fp8_speedup;  /* that it takes FP8 layers to have */
} TimeEstimate;

/* `plan` is the tightest worker's, and fits. */
TimeEstimate time_estimate(const JobOutline *job, const MemoryPlan *plan);

/* What a replica spends on generating these rows' answers, among endless others like them. */
double time_estimate_answers(const JobOutline *job, const MemoryPlan *plan, RowGroup group);

#endif
