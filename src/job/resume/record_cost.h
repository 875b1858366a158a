/* Estimates of what records cost to run, from parsing a few of them. Belongs to one thread. */
#ifndef LLMBATCH_JOB_RECORD_COST_H
#define LLMBATCH_JOB_RECORD_COST_H

#include "llmbatch/job/input_trial.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/model/cost.h"
#include "llmbatch/store/manifest.h"

/* What a planned part is sized for. */
typedef struct {
    const ModelConfig *config;
    const ExampleRules *rules;
    TargetFormat format;
    double replica_flops;
    int64_t takers; /* replicas, over all tasks of an array */
} PartSizing;

/* Of a record: what scales with its size, and what does not. */
typedef struct {
    double bytes, given_seconds, generated_seconds;
} RecordCost;

typedef struct {
    const PartSizing *sizing;
    ModelFlops flops;
    InputTrial trial;
    int64_t learnt;  /* usable records of this file */
    RecordCost mean; /* of the latest of those */
} CostModel;

MUST_CHECK bool cost_model_init(CostModel *model, const Options *options, const PartSizing *sizing,
                                Error *error);
void cost_model_free(CostModel *model); /* accepts all zeros */

/* Forgets earlier files, so that it does not matter which thread had them. `guess` stands until a
 * record of this one is usable. */
void cost_model_begin_file(CostModel *model, RecordCost guess);

/* Parses the record, and takes it into the mean if it is usable. */
void cost_model_learn(CostModel *model, const Record *record);

/* The seconds that a replica would spend on it. Give a file's records in order, counted from 0. */
double cost_model_estimate(CostModel *model, const Record *record);

#endif
