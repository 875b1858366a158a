/* The leader stays a step ahead of the device: it schedules step n + 1 before it has seen the
 * tokens of step n, which reach n + 1 through their slots on the device. A row that stops therefore
 * runs one step too many, whose result is dropped. */
#include "llmbatch/engine/engine.h"

#include "llmbatch/base/pulse.h"
#include "steering.h"

typedef struct {
    int32_t tokens, spans, decodes, blocks, targets, swaps_in, swaps_out, steerings, edits;
    int32_t is_last; /* and then empty */
} StepHeader;

/* Collective: from the leader's `step` into the followers'. Returns whether it is the last. */
static bool share_step(const Engine *engine, Step *step, bool is_last) {
    Group *group = engine->group;
    size_t tables = (size_t)engine->options.limits.block_tables;
    StepHeader header = {step->token_count,    step->span_count,
                         step->decode_count,   step->block_count,
                         step->target_count,   step->swap_in_count,
                         step->swap_out_count, step->steering_count,
                         step->edit_count,     is_last};
    /* A follower waits here for as long as the leader waits for input. */
    PulseState before = pulse_enter(group_index(group) == 0 ? PULSE_WORKING : PULSE_RESTING);
    group_broadcast(group, &header, sizeof header);
    pulse_enter(before);
    step->token_count = header.tokens;
    step->span_count = header.spans;
    step->decode_count = header.decodes;
    step->block_count = header.blocks;
    step->target_count = header.targets;
    step->swap_in_count = header.swaps_in;
    step->swap_out_count = header.swaps_out;
    step->steering_count = header.steerings;
    step->edit_count = header.edits;
    group_broadcast(group, step->tokens, (size_t)header.tokens * sizeof *step->tokens);
    group_broadcast(group, step->spans, (size_t)header.spans * sizeof *step->spans);
    group_broadcast(group, step->blocks, (size_t)header.blocks * tables * sizeof *step->blocks);
    group_broadcast(group, step->targets, (size_t)header.targets * sizeof *step->targets);
    size_t moves = (size_t)header.swaps_in + (size_t)header.swaps_out;
    if (moves > 0) {
        group_broadcast(group, step->moves, moves * sizeof *step->moves);
    }
    if (header.steerings > 0) {
        group_broadcast(group, step->steerings, (size_t)header.steerings * sizeof *step->steerings);
        group_broadcast(group, step->edits, (size_t)header.edits * sizeof *step->edits);
    }
    size_t queries = (size_t)header.targets * (size_t)engine->options.query_count;
    if (queries > 0) {
        group_broadcast(group, step->query_ids, queries * sizeof *step->query_ids);
    }
    return header.is_last;
}

static void start_step(const Engine *engine, const Step *step) {
    engine->swap(engine->model, step);
    engine->backend->submit(engine->device, step, engine->pass, engine->model);
}

static bool await_step(const Engine *engine, StepResults *results, Error *error) {
    /* With shards, the device may be held up in a collective by any of them. */
    PulseState before = pulse_enter(engine->group ? PULSE_EXCHANGING : PULSE_WORKING);
    bool ok = engine->backend->wait(engine->device, results, error);
    pulse_enter(before);
    pulse_beat();
    return ok;
}

bool engine_follow(const Engine *engine, Error *error) {
    ScheduledStep received;
    scheduled_step_init(&received, &engine->options);
    bool ok = true;
    int in_flight = 0;
    for (bool is_last = false; ok && !is_last;) {
        is_last = share_step(engine, &received.step, false);
        if (!is_last) {
            start_step(engine, &received.step);
            in_flight++;
        }
        for (; ok && in_flight > (is_last ? 0 : STEPS_IN_FLIGHT - 1); in_flight--) {
            StepResults unused;
            ok = await_step(engine, &unused, error);
        }
    }
    scheduled_step_free(&received);
    return ok;
}

typedef struct {
    const Engine *engine;
    const EngineClient *client;
    Scheduler *scheduler;
    ScheduledStep steps[STEPS_IN_FLIGHT];
    int64_t submitted, delivered;
} Leader;

/* A sequence's targets stand together in a step. */
static bool is_last_of_its_sequence(const ScheduledStep *scheduled, int32_t target) {
    return target + 1 == scheduled->step.target_count ||
           scheduled->owners[target + 1].sequence != scheduled->owners[target].sequence;
}

static void submit(Leader *leader, ScheduledStep *scheduled) {
    const Engine *engine = leader->engine;
    for (int32_t i = 0; i < scheduled->step.target_count; i++) {
        if (is_last_of_its_sequence(scheduled, i)) {
            scheduled->owners[i].sequence->steps_in_flight++;
        }
    }
    (void)share_step(engine, &scheduled->step, false);
    start_step(engine, &scheduled->step);
    leader->submitted++;
    pulse_beat();
}

static SequenceState deliver_target(const Leader *leader, const ScheduledStep *scheduled,
                                    const StepResults *results, int64_t index) {
    TargetOwner owner = scheduled->owners[index];
    const Report *report = &leader->engine->blueprint->report;
    int64_t width = blueprint_logprob_count(leader->engine->blueprint);
    Target target = {
        .position = owner.position,
        .summary = results->summaries[index],
        .top_ids = report->top_count > 0 ? results->top_ids + index * width : NULL,
        .logprobs = results->logprobs + index * width,
    };
    if (report->draw_count > 0) {
        target.draw_ids = results->draw_ids + index * report->draw_count;
        target.draw_logprobs = results->draw_logprobs + index * report->draw_count;
    }
    if (report->temperatures.count > 0) {
        target.log_normalizers = results->log_normalizers + index * report->temperatures.count;
    }
    if (report->query_count > 0) {
        target.query_ids = scheduled->step.query_ids + index * report->query_count;
        target.query_logprobs = results->query_logprobs + index * report->query_count;
    }
    if (target.summary.token == NO_TOKEN) {
        return SEQUENCE_NOT_FINITE;
    }
    if (owner.position >= owner.sequence->token_count) {
        scheduler_note_drawn(leader->scheduler, owner.sequence, target.summary.token);
        target.is_forced = owner.sequence->steered &&
                           steering_note_token(owner.sequence->steered, target.summary.token);
    }
    return leader->client->take_target(leader->client->context, owner.sequence, &target)
               ? SEQUENCE_STOPPED
               : SEQUENCE_RUNNING;
}

static bool deliver_oldest(Leader *leader, Error *error) {
    const EngineClient *client = leader->client;
    const ScheduledStep *scheduled = &leader->steps[leader->delivered++ % STEPS_IN_FLIGHT];
    StepResults results;
    if (!await_step(leader->engine, &results, error)) {
        return false;
    }
    client->count_step(client->context, scheduled);
    for (int32_t i = 0; i < scheduled->step.target_count; i++) {
        Sequence *sequence = scheduled->owners[i].sequence;
        if (sequence->state == SEQUENCE_RUNNING) {
            sequence->state = deliver_target(leader, scheduled, &results, i);
        }
        if (sequence->state != SEQUENCE_RUNNING) {
            scheduler_remove(leader->scheduler, sequence);
        }
        if (is_last_of_its_sequence(scheduled, i)) {
            sequence->steps_in_flight--;
        }
        if (sequence->steps_in_flight == 0 && sequence->slot == NO_SLOT) {
            if (sequence->state == SEQUENCE_RUNNING) {
                sequence->state = SEQUENCE_COMPLETE;
            }
            steering_state_free(sequence->steered);
            sequence->steered = NULL;
            client->release(client->context, sequence);
        }
    }
    return true;
}

static bool can_run(const Engine *engine, const Sequence *sequence) {
    if (sequence->token_count < 1) {
        return false;
    }
    int64_t length = (int64_t)sequence_fed_tokens(sequence) + 1;
    bool has_target = sequence->max_new_tokens > 0 || length > 1;
    return has_target && length <= engine->options.limits.max_length &&
           length <= scheduler_longest_row(&engine->options);
}

/* A sequence that cannot run would never end, and would hold up all that follow it. */
static Sequence *supply_runnable(void *context) {
    const Leader *leader = context;
    const EngineClient *client = leader->client;
    for (;;) {
        Sequence *sequence = client->supply(client->context);
        if (!sequence) {
            return NULL;
        }
        if (can_run(leader->engine, sequence)) {
            sequence->steered = steering_state_create(sequence);
            return sequence;
        }
        sequence->state = SEQUENCE_REFUSED;
        sequence->slot = NO_SLOT;
        client->release(client->context, sequence);
    }
}

bool engine_lead(const Engine *engine, const EngineClient *client, Error *error) {
    Leader leader = {.engine = engine, .client = client};
    leader.scheduler = scheduler_create(&engine->options, supply_runnable, &leader);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        scheduled_step_init(&leader.steps[i], &engine->options);
    }
    bool ok = true;
    while (ok) {
        ScheduledStep *next = &leader.steps[leader.submitted % STEPS_IN_FLIGHT];
        scheduler_next(leader.scheduler, next);
        bool has_work = next->step.token_count > 0;
        if (has_work) {
            submit(&leader, next);
        } else if (leader.delivered == leader.submitted) {
            (void)share_step(engine, &next->step, true);
            break;
        }
        if (!has_work || leader.submitted - leader.delivered == STEPS_IN_FLIGHT) {
            ok = deliver_oldest(&leader, error);
        }
    }
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        scheduled_step_free(&leader.steps[i]);
    }
    scheduler_free(leader.scheduler);
    return ok;
}
