/* How far a replica is with the rows that it has begun, measured in work and not in tokens.
 *
 * Tokens mislead: a late one attends to more than an early one, the short answers end first, and a
 * static batch's last rows take whole steps for themselves. So steps are weighed by what they
 * compute and read, and the lengths of the answers under way are foreseen from those seen so far.
 * Belongs to the leader's thread. */
#ifndef LLMBATCH_JOB_FORECAST_H
#define LLMBATCH_JOB_FORECAST_H

#include "flow.h"

typedef struct Forecast Forecast;

Forecast *forecast_create(const ModelConfig *config, bool on_gpu, const SchedulerOptions *options);
void forecast_free(Forecast *forecast);

/* The row is borrowed until its end. */
void forecast_begin_row(Forecast *forecast, Row *row);
void forecast_end_row(Forecast *forecast, Row *row);
void forecast_count_step(Forecast *forecast, const ScheduledStep *scheduled);

/* In the units of the tickets' work. */
typedef struct {
    /* Falls if answers prove longer than foreseen, and is that of the rows begun once all end. */
    double done;
    /* What the job takes beyond its rows' work, with --refill, as the batch empties at its end. */
    double ending;
} Standing;

/* Visits every row under way. */
Standing forecast_standing(const Forecast *forecast, bool input_has_ended);

#endif
