/* The leader stays a step ahead of the device: it schedules step n + 1 before it has seen the
 * tokens of step n, which reach n + 1 through their slots on the device. A row that stops therefore
 * runs one step too many, whose result is dropped.
 *
 * With pipeline stages it has a step in each. It is the last stage itself, so a step is first
 * scheduled and sent round, later started on the leader's own device, and then delivered. */
#include "llmbatch/engine/engine.h"

#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "steering.h"
#include "step_route.h"

/* Returns whether the device has a step to be awaited, and not only moves. */
static bool start_step(const Engine *engine, const Step *step) {
    engine->swap(engine->model, step);
    if (step->token_count == 0) {
        return false;
    }
    if (engine->stages) {
        engine->receive(engine->model, step);
    }
    engine->backend->submit(engine->device, step, engine->pass, engine->model);
    return true;
}

static bool await_step(const Engine *engine, StepResults *results, Error *error) {
    /* The device may be held up by any other of the replica. */
    PulseState before =
        pulse_enter(engine->shards || engine->stages ? PULSE_EXCHANGING : PULSE_WORKING);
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
        step_take(engine, &received.step);
        is_last = step_is_empty(&received.step);
        bool is_running = start_step(engine, &received.step);
        step_hand_on(engine, &received.step);
        if (is_running && engine->stages) {
            engine->send(engine->model, &received.step);
        }
        in_flight += is_running;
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
    ScheduledStep *ring;
    int32_t ring_size;
    int64_t scheduled, started, delivered; /* counts of steps */
} Leader;

static ScheduledStep *step_numbered(const Leader *leader, int64_t number) {
    return &leader->ring[number % leader->ring_size];
}

/* A sequence's targets stand together in a step. */
static bool is_last_of_its_sequence(const ScheduledStep *scheduled, int32_t target) {
    return target + 1 == scheduled->step.target_count ||
           scheduled->owners[target + 1].sequence != scheduled->owners[target].sequence;
}

static void start_own_steps(Leader *leader, int64_t count) {
    for (; leader->started < MIN(count, leader->scheduled); leader->started++) {
        Step *step = &step_numbered(leader, leader->started)->step;
        step_share_with_shards(leader->engine, step);
        (void)start_step(leader->engine, step);
    }
}

/* Returns whether there was anything to do. */
static bool schedule(Leader *leader) {
    const Engine *engine = leader->engine;
    ScheduledStep *scheduled = step_numbered(leader, leader->scheduled);
    scheduler_next(leader->scheduler, scheduled);
    if (step_is_empty(&scheduled->step)) {
        return false;
    }
    for (int32_t i = 0; i < scheduled->step.target_count; i++) {
        if (is_last_of_its_sequence(scheduled, i)) {
            scheduled->owners[i].sequence->steps_in_flight++;
        }
    }
    leader->scheduled++;
    /* Each earlier stage can hold one step. The first takes no more until the last takes one. */
    start_own_steps(leader, leader->scheduled - (group_size(engine->stages) - 1));
    if (engine->stages) {
        step_send_to_first_stage(engine, &scheduled->step);
    }
    pulse_beat();
    return true;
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
    start_own_steps(leader, leader->delivered + STEPS_IN_FLIGHT);
    const ScheduledStep *scheduled = step_numbered(leader, leader->delivered++);
    StepResults results;
    bool has_run = scheduled->step.token_count > 0;
    if (has_run && !await_step(leader->engine, &results, error)) {
        return false;
    }
    client->count_step(client->context, scheduled);
    for (int32_t i = 0; has_run && i < scheduled->step.target_count; i++) {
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

static void dismiss_followers(const Engine *engine) {
    Step empty = {0};
    step_share_with_shards(engine, &empty);
    if (engine->stages) {
        step_send_to_first_stage(engine, &empty);
    }
}

bool engine_lead(const Engine *engine, const EngineClient *client, Error *error) {
    Leader leader = {.engine = engine,
                     .client = client,
                     .ring_size = scheduler_greatest_depth(&engine->options)};
    leader.scheduler = scheduler_create(&engine->options, supply_runnable, &leader);
    leader.ring = NEW_ARRAY(ScheduledStep, leader.ring_size);
    for (int32_t i = 0; i < leader.ring_size; i++) {
        scheduled_step_init(&leader.ring[i], &engine->options);
    }
    bool ok = true;
    while (ok) {
        int64_t in_flight = leader.scheduled - leader.delivered;
        if (in_flight < scheduler_depth(leader.scheduler) && schedule(&leader)) {
            continue;
        }
        if (in_flight == 0) {
            dismiss_followers(engine);
            break;
        }
        ok = deliver_oldest(&leader, error);
    }
    for (int32_t i = 0; i < leader.ring_size; i++) {
        scheduled_step_free(&leader.ring[i]);
    }
    free(leader.ring);
    scheduler_free(leader.scheduler);
    return ok;
}
