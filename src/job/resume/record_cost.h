/* Estimates of what records cost to run, from parsing a few of them. Belongs to one thread. */
#ifndef LLMBATCH_JOB_RECORD_COST_H
#define LLMBATCH_JOB_RECORD_COST_H

#include "llmbatch/job/input_trial.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/model/cost.h"
#include "llmbatch/replica/sharding.h"
#include "llmbatch/store/manifest.h"

/* What a planned part is sized for. */
typedef struct {
    JobOutline job; /* without a workload */
    const ExampleRules *rules;
    TargetFormat format;
    /* Set by part_sizing_choose(): */
    ReplicaSize size;
    MemoryPlan memory;
    int64_t takers; /* replicas, over all tasks of an array */
} PartSizing;

/* Chooses the replica for a workload, or for any if that is NULL. */
MUST_CHECK bool part_sizing_choose(PartSizing *sizing, const Workload *workload, Error *error);

/* Of a record: what scales with its size, and what does not. */
typedef struct {
    double bytes, given_seconds, generated_seconds;
} RecordCost;

typedef struct {
    const PartSizing *sizing;
    ModelFlops flops;
    InputTrial trial;
    int64_t learnt;         /* usable records since the mean began */
    RecordCost mean;        /* of the latest of those */
    int64_t close_look_end; /* every record before it is parsed */
    RowGroup latest;        /* the very last */
    Workload early_sample, later_sample;
    int64_t table_rows_parsed; /* the reader chooses those, and all count as later ones */
} CostModel;

MUST_CHECK bool cost_model_init(CostModel *model, const Options *options, const PartSizing *sizing,
                                Error *error);
void cost_model_free(CostModel *model); /* accepts all zeros */

/* Forgets earlier files, so that it does not matter which thread had them. `guess` stands until a
 * record of this one is usable. */
void cost_model_begin_file(CostModel *model, RecordCost guess);

/* The cost of `rows`, in a record of that size, as the sizing stands. */
RecordCost cost_model_price(const CostModel *model, RowGroup rows, double bytes);

/* Parses the record, and takes it into the mean if it is usable. */
void cost_model_learn(CostModel *model, const Record *record);

/* The seconds that a replica would spend on it. Give a file's records in order, counted from 0. */
double cost_model_estimate(CostModel *model, const Record *record);

/* Adds an estimate of the file's rows, once it has been given all its `records`. */
void cost_model_end_file(const CostModel *model, int64_t records, Workload *workload);

#endif
