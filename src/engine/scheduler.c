/* The two policies: which rows' tokens go into the next step. */
#include "llmbatch/engine/scheduler.h"

#include "batch.h"
#include "llmbatch/base/memory.h"

struct Scheduler {
    SchedulerOptions options;
    Batch *batch;
    int32_t most_decoded; /* in one step; of a static batch, since it began */
    /* Of a static batch: */
    int32_t admitted;
    bool is_closed;
};

void scheduled_step_init(ScheduledStep *scheduled, const StepLimits *limits) {
    *scheduled = (ScheduledStep){
        .step = {.tokens = NEW_ARRAY(int32_t, limits->max_tokens),
                 .spans = NEW_ARRAY(StepSpan, limits->max_spans),
                 .blocks = NEW_ARRAY(int32_t, (int64_t)limits->max_blocks * limits->block_tables),
                 .targets = NEW_ARRAY(StepTarget, limits->max_targets)},
        .owners = NEW_ARRAY(TargetOwner, limits->max_targets)};
}

void scheduled_step_free(ScheduledStep *scheduled) {
    free(scheduled->step.tokens);
    free(scheduled->step.spans);
    free(scheduled->step.blocks);
    free(scheduled->step.targets);
    free(scheduled->owners);
}

Scheduler *scheduler_create(const SchedulerOptions *options, SequenceSupply *supply,
                            void *context) {
    Scheduler *scheduler = NEW(Scheduler);
    scheduler->options = *options;
    scheduler->batch = batch_create(options, supply, context);
    return scheduler;
}

void scheduler_free(Scheduler *scheduler) {
    if (scheduler) {
        batch_free(scheduler->batch);
        free(scheduler);
    }
}

int64_t scheduler_longest_row(const SchedulerOptions *options) {
    /* The last token is never fed. */
    return state_longest_row(&options->state, options->cache_blocks) + 1;
}

void scheduler_remove(Scheduler *scheduler, Sequence *sequence) {
    batch_remove(scheduler->batch, sequence);
}

static void schedule_continuous(Scheduler *scheduler, ScheduledStep *scheduled) {
    Batch *batch = scheduler->batch;
    batch_add_decode(batch, scheduled);
    while (batch_step_has_room(batch, &scheduled->step) &&
           (batch_is_prefilling(batch) || batch_admit(batch, scheduled))) {
        batch_add_prefill(batch, scheduled);
    }
}

/* A static batch begins with its first row that generates. Rows that are only scored count towards
 * it from then on, or a few generating rows could wait behind millions of them. */
static bool admit_to_static_batch(Scheduler *scheduler, ScheduledStep *scheduled) {
    if (batch_decoding_rows(scheduler->batch) == 0) {
        scheduler->admitted = 0;
    }
    if (scheduler->admitted == scheduler->options.limits.slots ||
        !batch_admit(scheduler->batch, scheduled)) {
        return false;
    }
    scheduler->admitted++;
    return true;
}

static void schedule_static(Scheduler *scheduler, ScheduledStep *scheduled) {
    Batch *batch = scheduler->batch;
    if (batch_decoding_rows(batch) == 0) {
        scheduler->is_closed = false;
        scheduler->most_decoded = 0;
    }
    while (!scheduler->is_closed && batch_step_has_room(batch, &scheduled->step)) {
        if (batch_is_prefilling(batch) || admit_to_static_batch(scheduler, scheduled)) {
            batch_add_prefill(batch, scheduled);
        } else {
            scheduler->is_closed = true;
        }
    }
    if (scheduled->step.token_count == 0) {
        batch_add_decode(batch, scheduled);
    }
}

void scheduler_next(Scheduler *scheduler, ScheduledStep *scheduled) {
    Step *step = &scheduled->step;
    *step = (Step){.tokens = step->tokens,
                   .spans = step->spans,
                   .blocks = step->blocks,
                   .targets = step->targets};
    scheduled->shared_tokens = 0;
    if (scheduler->options.refill) {
        schedule_continuous(scheduler, scheduled);
    } else {
        schedule_static(scheduler, scheduled);
    }
    batch_end_step(scheduler->batch, step);
    scheduler->most_decoded = MAX(scheduler->most_decoded, step->decode_count);
    scheduled->batch_rows = scheduler->most_decoded;
}
