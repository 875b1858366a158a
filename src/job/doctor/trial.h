/* One layout's trial: every replica runs the same made-up rows, and is timed. */
#ifndef LLMBATCH_JOB_DOCTOR_TRIAL_H
#define LLMBATCH_JOB_DOCTOR_TRIAL_H

#include "llmbatch/job/site.h"
#include "llmbatch/replica/workload.h"

typedef enum { TRIAL_SCORING, TRIAL_GENERATING, TRIAL_TASKS } TrialTask;

enum { TRIAL_LONGEST_ROW = 512, TRIAL_LOGPROBS = 256 };

/* What a replica's leader found. */
typedef struct {
    double load_seconds, seconds[TRIAL_TASKS];
    /* Of a few rows that are the same in every layout. */
    uint64_t hash;                  /* of all their tokens and logprobs, given or drawn */
    float logprobs[TRIAL_LOGPROBS]; /* of given tokens; NaN where the model gave no number */
    int32_t logprob_count;
} TrialOutcome;

/* The timed rows of one replica with that plan. */
RowGroup trial_rows(TrialTask task, const MemoryPlan *plan);

/* Collective. `plan` sizes the rows. Returns an outcome for each replica, which the caller frees. A
 * failure goes to the supervisor. */
TrialOutcome *trial_run(const Site *site, const Teacher *teacher, const Options *options,
                        const MemoryPlan *plan);

#endif
