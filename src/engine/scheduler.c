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

void scheduled_step_init(ScheduledStep *scheduled, const SchedulerOptions *options) {
    const StepLimits *limits = &options->limits;
    *scheduled = (ScheduledStep){
        .step = {.tokens = NEW_ARRAY(int32_t, limits->max_tokens),
                 .spans = NEW_ARRAY(StepSpan, limits->max_spans),
                 .blocks = NEW_ARRAY(int32_t, (int64_t)limits->max_blocks * limits->block_tables),
                 .targets = NEW_ARRAY(StepTarget, limits->max_targets),
                 .moves = NEW_ARRAY(BlockMove, 2 * (int64_t)options->swap_blocks),
                 .steerings = NEW_ARRAY(TargetSteering, limits->slots),
                 .edits = NEW_ARRAY(LogitEdit, limits->max_edits),
                 .query_ids =
                     NEW_ARRAY(int32_t, (int64_t)limits->max_targets * options->query_count)},
        .owners = NEW_ARRAY(TargetOwner, limits->max_targets)};
}

void scheduled_step_free(ScheduledStep *scheduled) {
    free(scheduled->step.tokens);
    free(scheduled->step.spans);
    free(scheduled->step.blocks);
    free(scheduled->step.targets);
    free(scheduled->step.moves);
    free(scheduled->step.steerings);
    free(scheduled->step.edits);
    free(scheduled->step.query_ids);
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

/* One more than the stages, so that the first has its next step waiting. */
int32_t scheduler_greatest_depth(const SchedulerOptions *options) {
    return MAX(options->stages + 1, STEPS_IN_FLIGHT);
}

/* While rows decode, one more step would only make each smaller. */
int32_t scheduler_depth(const Scheduler *scheduler) {
    const SchedulerOptions *options = &scheduler->options;
    return options->stages > 1 && batch_is_generating(scheduler->batch)
               ? options->stages
               : scheduler_greatest_depth(options);
}

void scheduler_note_drawn(Scheduler *scheduler, const Sequence *sequence, int32_t token) {
    batch_note_drawn(scheduler->batch, sequence, token);
}

void scheduler_remove(Scheduler *scheduler, Sequence *sequence) {
    batch_remove(scheduler->batch, sequence);
}

typedef bool Admission(Scheduler *scheduler, ScheduledStep *scheduled);

/* Fills the step with prompts, until it is full, or a row finds no room or is not admitted. */
static void add_prompts(Scheduler *scheduler, ScheduledStep *scheduled, Admission *admit) {
    Batch *batch = scheduler->batch;
    while (batch_step_has_room(batch, &scheduled->step) &&
           (batch_is_prefilling(batch) || admit(scheduler, scheduled))) {
        batch_add_prefill(batch, scheduled);
        if (batch_is_prefilling(batch)) {
            return;
        }
    }
}

static bool admit_whenever(Scheduler *scheduler, ScheduledStep *scheduled) {
    return batch_admit(scheduler->batch, scheduled);
}

static void schedule_continuous(Scheduler *scheduler, ScheduledStep *scheduled) {
    batch_resume(scheduler->batch, scheduled);
    batch_add_decode(scheduler->batch, scheduled);
    add_prompts(scheduler, scheduled, admit_whenever);
}

/* A static batch begins with its first row that generates. Rows that are only scored count towards
 * it from then on, or a few generating rows could wait behind millions of them. */
static bool admit_until_closed(Scheduler *scheduler, ScheduledStep *scheduled) {
    if (!batch_is_generating(scheduler->batch)) {
        scheduler->admitted = 0;
    }
    bool has_room = !scheduler->is_closed && scheduler->admitted < scheduler->options.limits.slots;
    if (has_room && batch_admit(scheduler->batch, scheduled)) {
        scheduler->admitted++;
        return true;
    }
    scheduler->is_closed = true;
    return false;
}

static void schedule_static(Scheduler *scheduler, ScheduledStep *scheduled) {
    if (!batch_is_generating(scheduler->batch)) {
        scheduler->is_closed = false;
        scheduler->most_decoded = 0;
    }
    batch_resume(scheduler->batch, scheduled);
    add_prompts(scheduler, scheduled, admit_until_closed);
    if (scheduled->step.token_count == 0) {
        batch_add_decode(scheduler->batch, scheduled);
    }
}

void scheduler_next(Scheduler *scheduler, ScheduledStep *scheduled) {
    Step *step = &scheduled->step;
    *scheduled = (ScheduledStep){.step = {.tokens = step->tokens,
                                          .spans = step->spans,
                                          .blocks = step->blocks,
                                          .targets = step->targets,
                                          .moves = step->moves,
                                          .steerings = step->steerings,
                                          .edits = step->edits,
                                          .query_ids = step->query_ids},
                                 .owners = scheduled->owners};
    if (scheduler->options.refill) {
        schedule_continuous(scheduler, scheduled);
    } else {
        schedule_static(scheduler, scheduled);
    }
    batch_end_step(scheduler->batch, scheduled);
    scheduler->most_decoded =
        MAX(scheduler->most_decoded, step->decode_count - scheduled->rebuilt_generated);
    scheduled->batch_rows = scheduler->most_decoded;
}
