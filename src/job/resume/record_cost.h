/* Estimates of what records cost to run, from parsing a few of them. Belongs to one thread. */
#ifndef LLMBATCH_JOB_RECORD_COST_H
#define LLMBATCH_JOB_RECORD_COST_H

#include "llmbatch/job/input_scan.h"
#include "llmbatch/job/input_trial.h"

typedef struct {
    const PartSizing *sizing;
    InputTrial trial;
    int64_t file, seen_in_file;
    /* Running means over the parsed records: what scales with a record's size, and what does not.
     */
    double bytes, given_seconds, generated_seconds;
} CostModel;

MUST_CHECK bool cost_model_init(CostModel *model, const Options *options, const PartSizing *sizing,
                                Error *error);
void cost_model_free(CostModel *model);

/* The seconds that a replica would spend on it. Give every record, in order. */
double cost_model_estimate(CostModel *model, const Record *record);

#endif
