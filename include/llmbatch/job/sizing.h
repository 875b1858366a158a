/* How a model is spread over devices. Pure arithmetic, for the job and for `llmbatch plan`. */
#ifndef LLMBATCH_JOB_SIZING_H
#define LLMBATCH_JOB_SIZING_H

#include "llmbatch/cluster/layout.h"
#include "llmbatch/engine/memory_plan.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/store/manifest.h"

TargetFormat sizing_target_format(const Teacher *teacher, const Options *options);

/* Borrows from the teacher. */
PlanRequest sizing_request(const Teacher *teacher, const Options *options, bool on_gpu);

/* What one worker may take of a device that has `free_bytes` left once its contexts are open. */
int64_t sizing_budget(const Options *options, const WorkerPlace *worker, int64_t free_bytes);

/* The same before any device is open, for the layout's poorest worker. */
int64_t sizing_expected_budget(const Options *options, const Layout *layout);

/* The tensor-parallel size: the user's; else `preferred`, unless that is 0 or does not fit; else
 * the smallest that leaves room for a useful batch, inside a node if it can be. A model that cannot
 * fit is refused with the number of GPUs that it needs. */
MUST_CHECK bool sizing_choose_shards(const PlanRequest *request, const Options *options,
                                     const Layout *layout, int32_t preferred, int32_t *shards,
                                     Error *error);

/* Such as "15.0 GiB of weights, 1.9 GiB to work in, ...". */
void sizing_describe(const MemoryPlan *plan, Buffer *text);

#endif
