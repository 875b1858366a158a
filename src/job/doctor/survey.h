/* A model's first layers, run in each sensible layout: whether their values agree, and how their
 * times compare with the plan's estimate. */
#ifndef LLMBATCH_JOB_DOCTOR_SURVEY_H
#define LLMBATCH_JOB_DOCTOR_SURVEY_H

#include "llmbatch/replica/gpu_speeds.h"
#include "trial.h"

enum { MOST_SURVEYED_LAYOUTS = 7 };

typedef struct {
    ReplicaSize size;
    int32_t replicas;
    double load_seconds;
    /* Tokens a second over all replicas, at the slowest one's pace. The CPU has no estimate: 0. */
    double rates[TRIAL_TASKS], estimated_rates[TRIAL_TASKS];
    /* The mean change of a logprob from the first layout's, over the mean of how far those lie from
     * their own mean. */
    double difference;
    bool has_same_bits; /* as the first layout with as many shards, in every replica */
    bool is_first_of_its_shards;
} SurveyedLayout;

typedef struct {
    const char *architecture; /* static */
    int32_t layers, model_layers;
    GpuSpeeds speeds; /* that the estimates take; all 0 on the CPU */
    SurveyedLayout layouts[MOST_SURVEYED_LAYOUTS];
    int32_t count;
    bool has_fault;
    Error fault; /* the first */
} Survey;

/* Collective, and all ranks get the same. What keeps it from its end goes to the supervisor. */
Survey survey_take(const Site *site, const Teacher *teacher, const Options *options);

/* survey_report.c */
void survey_describe(const Survey *survey, Buffer *text);
json_t *survey_as_json(const Survey *survey);

#endif
