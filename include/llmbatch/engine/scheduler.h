/* Packs sequences into steps. It touches no tensor and belongs to one thread.
 *
 * A sequence is admitted with all the cache that it can ever need, so none is ever evicted. Given
 * tokens go in order of arrival, cut wherever a step is full. A static batch takes its prompts,
 * then decodes until its last row ends; with refill, every step does both. */
#ifndef LLMBATCH_ENGINE_SCHEDULER_H
#define LLMBATCH_ENGINE_SCHEDULER_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/engine/sequence.h"

typedef struct Scheduler Scheduler;

/* The next sequence, waiting for it if need be. NULL: none until some have ended, or if none is
 * running, none at all. */
typedef Sequence *SequenceSupply(void *context);

typedef struct {
    Geometry geometry; /* only its limits are read */
    int32_t cache_blocks;
    bool refill, share_prefixes;
} SchedulerOptions;

/* Whose each of a step's targets is. */
typedef struct {
    Sequence *sequence;
    int32_t position;
} TargetOwner;

/* Arrays with room for the geometry's limits. */
typedef struct {
    Step step;
    TargetOwner *owners;
    int32_t shared_tokens; /* that its new rows found in the cache */
    int32_t batch_rows;    /* the most that have decoded together since the batch began */
} ScheduledStep;

void scheduled_step_init(ScheduledStep *scheduled, const Geometry *geometry);
void scheduled_step_free(ScheduledStep *scheduled);

Scheduler *scheduler_create(const SchedulerOptions *options, SequenceSupply *supply, void *context);
void scheduler_free(Scheduler *scheduler); /* accepts NULL */

/* The longest sequence, in tokens, that fits alone. The supply must give none longer. */
int64_t scheduler_longest_row(const SchedulerOptions *options);

/* Fills in the next step, which has no tokens if nothing can run. A sequence leaves its slot with
 * its last step: the device runs steps in order, so the next may already reuse what it held. */
void scheduler_next(Scheduler *scheduler, ScheduledStep *scheduled);

/* Takes a sequence out early, unless it has left already. */
void scheduler_remove(Scheduler *scheduler, Sequence *sequence);

#endif
