/* The user's options as the store and a replica take them, for the job and for `llmbatch plan`. */
#ifndef LLMBATCH_JOB_SIZING_H
#define LLMBATCH_JOB_SIZING_H

#include "llmbatch/job/teacher.h"
#include "llmbatch/replica/sharding.h"
#include "llmbatch/store/manifest.h"

TargetFormat sizing_target_format(const Teacher *teacher, const Options *options);

/* Borrows from the teacher. */
PlanRequest sizing_request(const Teacher *teacher, const Options *options, bool on_gpu);

#endif
