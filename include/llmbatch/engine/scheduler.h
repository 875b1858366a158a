/* Packs sequences into steps. It touches no tensor and belongs to one thread.
 *
 * A static batch takes its prompts, and then decodes until its last row ends. With refill, which is
 * continuous batching, a row takes the slot of any that ends, and every step does both. Under
 * either, a row takes cache as it grows, and the youngest rows wait when that runs short.
 *
 * With pipeline stages, a row decodes only once the host has seen its last token. The rows are
 * dealt evenly into as many steps as there are stages, which follow one another round. */
#ifndef LLMBATCH_ENGINE_SCHEDULER_H
#define LLMBATCH_ENGINE_SCHEDULER_H

#include "llmbatch/engine/sequence.h"
#include "llmbatch/model/state.h"

typedef struct Scheduler Scheduler;

/* The next sequence, waiting for it if need be. NULL: none until some have ended, or if none is
 * running, none at all. */
typedef Sequence *SequenceSupply(void *context);

typedef struct {
    StepLimits limits;
    StatePlan state;
    int32_t query_count;               /* the Report's */
    int32_t cache_blocks, swap_blocks; /* each with NO_BLOCK, or no swap space */
    bool refill, share_prefixes;
    int32_t stages;
} SchedulerOptions;

/* Whose each of a step's targets is. */
typedef struct {
    Sequence *sequence;
    int32_t position;
} TargetOwner;

/* Arrays with room for the StepLimits. */
typedef struct {
    Step step;
    TargetOwner *owners;
    int32_t shared_tokens; /* that its new rows found in the cache */
    int32_t batch_rows;    /* the most that have decoded together since the batch began */
    int32_t rebuilt_given,
        rebuilt_generated; /* of its tokens, those that an evicted row feeds again */
    int32_t running_rows, waiting_rows;
    bool holds_back;          /* the next row, which has a slot but no room in the cache */
    int32_t evictions, swaps; /* the second are those of the first that went to the swap space */
    int32_t used_blocks;
} ScheduledStep;

void scheduled_step_init(ScheduledStep *scheduled, const SchedulerOptions *options);
void scheduled_step_free(ScheduledStep *scheduled);

Scheduler *scheduler_create(const SchedulerOptions *options, SequenceSupply *supply, void *context);
void scheduler_free(Scheduler *scheduler); /* accepts NULL */

/* The longest sequence, in tokens, that fits alone. The supply must give none longer. */
int64_t scheduler_longest_row(const SchedulerOptions *options);

/* How many steps may be in flight now, and the most that it ever is. */
int32_t scheduler_depth(const Scheduler *scheduler);
int32_t scheduler_greatest_depth(const SchedulerOptions *options);

/* Fills in the next step, which has no tokens if nothing can run, though it may have moves. A
 * sequence leaves its slot with its last step: the device runs steps in order, so the next may
 * already reuse what it held. */
void scheduler_next(Scheduler *scheduler, ScheduledStep *scheduled);

/* Tells it each token that a running sequence draws, as soon as the step's results show it. */
void scheduler_note_drawn(Scheduler *scheduler, const Sequence *sequence, int32_t token);

/* Takes a sequence out early, unless it has left already. */
void scheduler_remove(Scheduler *scheduler, Sequence *sequence);

#endif
