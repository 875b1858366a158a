/* The leader: feeds tickets' rows to the engine, packs their targets, and passes the tickets
 * on as flow.h says. */
#include "flow.h"
#include "forecast.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"
#include "packing.h"
#include "row_steering.h"
#include "stop_strings.h"

/* Past this much held behind an unfinished row, nothing more is taken in until it ends. */
static const int64_t max_held_bytes = 512 * MIB;
/* The fewest records in a row whose logits, if not finite, blame the model and not the data. */
enum { LEAST_BROKEN_BATCH = 8 };
static const double forecast_gap_seconds = 0.25;

typedef struct {
    const Flow *flow;
    const Replica *replica;
    /* The tickets held, oldest first. Those before `unfinished` have ended, but wait with a run of
     * `suspects` until a sound record shows that they may be published as rejects. */
    Ticket *oldest, *unfinished, *newest;
    int64_t held_bytes;
    int32_t suspects, suspect_rows;
    int32_t rows_at_once, most_rows_at_once;
    bool has_seen_sound_record, input_has_ended;
    int64_t left_out_part; /* the latest, or -1 */
    Forecast *forecast;
    Standing standing; /* as last added to the tally */
    double next_forecast, last_step_ended;
    Tally tally;
} Feeder;

NO_RETURN static void fail(const Feeder *feeder, const Error *error) {
    supervisor_fail(EXIT_FAILED, feeder->flow->leader->name, error);
}

/* What may have given a NaN, or NULL if nothing has a narrow range. */
static const char *overflow_advice(const Flow *flow) {
    if (flow->on_gpu && flow->teacher->gpu_type == TYPE_FLOAT16) {
        return "float16 may have overflowed; try --dtype bfloat16";
    }
    if (flow->teacher->config->has_fp8_cache) {
        return "the FP8 KV cache may have overflowed; try --kv-cache-dtype auto";
    }
    return NULL;
}

NO_RETURN static void blame_model(const Feeder *feeder) {
    const char *advice = overflow_advice(feeder->flow);
    Error error;
    error_set(&error,
              "%d records in a row have NaN or infinite logits, so the fault is not theirs: %s",
              feeder->suspects, advice ? advice : "check the weights and the device");
    fail(feeder, &error);
}

static void pass_on(Feeder *feeder, Ticket *ticket) {
    int64_t target_bytes = packed_target_size(&feeder->flow->manifest->format);
    feeder->held_bytes -= ticket->bytes;
    int64_t weight = ticket->bytes;
    for (int32_t i = 0; i < ticket->row_count; i++) {
        weight += ticket->rows[i].targets.count * target_bytes;
    }
    queue_push(feeder->flow->finished, ticket, weight);
}

static void pass_on_ended(Feeder *feeder) {
    while (feeder->oldest != feeder->unfinished) {
        Ticket *ticket = feeder->oldest;
        feeder->oldest = ticket->next;
        pass_on(feeder, ticket);
    }
}

static bool has_ended(const Ticket *ticket) {
    return ticket->rows_ended == ticket->row_count;
}

/* If so, and it is a reject, its logits were not finite. */
static bool has_run(const Ticket *ticket) {
    return ticket->row_count > 0 && !ticket->is_left_out && !ticket->is_all_forced;
}

static void clear_suspects(Feeder *feeder) {
    feeder->suspects = feeder->suspect_rows = 0;
    feeder->has_seen_sound_record = true;
}

static void advance(Feeder *feeder) {
    while (feeder->unfinished && has_ended(feeder->unfinished)) {
        const Ticket *ticket = feeder->unfinished;
        feeder->unfinished = ticket->next;
        if (has_run(ticket) && ticket->reject) {
            feeder->suspects++;
            feeder->suspect_rows += ticket->row_count;
        } else if (has_run(ticket)) {
            clear_suspects(feeder);
        }
        if (feeder->suspects >= LEAST_BROKEN_BATCH &&
            feeder->suspect_rows >= feeder->most_rows_at_once) {
            blame_model(feeder);
        }
        if (ticket->precedes_sound_record) {
            clear_suspects(feeder);
        }
        if (feeder->suspects == 0) {
            pass_on_ended(feeder);
        }
    }
}

/* A suspect keeps its place, since only the records around it can clear it. */
static bool may_overtake(const Ticket *ticket) {
    return has_ended(ticket) && !(has_run(ticket) && ticket->reject);
}

/* Passes on the ticket's part if all of it may overtake. The ticket lies after `unfinished`, where
 * the search back ends at the latest. */
static void try_to_overtake(Feeder *feeder, Ticket *ticket) {
    Ticket *last = ticket;
    while (may_overtake(last) && !last->ends_part && last->next) {
        last = last->next;
    }
    if (!may_overtake(last) || !last->ends_part) {
        return;
    }
    Ticket *before = ticket->previous;
    for (; before->part == ticket->part; before = before->previous) {
        if (!may_overtake(before)) {
            return;
        }
    }
    Ticket *after = last->next;
    while (before->next != after) {
        Ticket *leaving = before->next;
        before->next = leaving->next;
        before->precedes_sound_record |= has_run(leaving) || leaving->precedes_sound_record;
        leaving->overtakes = true;
        pass_on(feeder, leaving);
    }
    if (after) {
        after->previous = before;
    } else {
        feeder->newest = before;
    }
}

/* Once its last row has ended. The ticket may be gone afterwards. */
static void end_ticket(Feeder *feeder, Ticket *ticket) {
    if (ticket == feeder->unfinished) {
        advance(feeder);
    } else {
        try_to_overtake(feeder, ticket);
    }
}

/* Such a row is no reject, since a replica with more memory could do it. */
static void check_fit(Feeder *feeder, Ticket *ticket) {
    int64_t longest = replica_longest_row(feeder->replica);
    int64_t length = 0;
    for (int32_t i = 0; i < ticket->row_count; i++) {
        length = MAX(length, sequence_fed_tokens(&ticket->rows[i].sequence) + 1);
    }
    if (length > longest) {
        ticket->length = length;
        ticket->cache_length = longest;
        feeder->left_out_part = ticket->part;
    }
    ticket->is_left_out = ticket->part == feeder->left_out_part;
}

static void warn_of_short_cache(const Flow *flow, const Replica *replica) {
    int64_t longest = replica_longest_row(replica);
    if (flow->leader->index == 0 && longest < flow->teacher->max_length) {
        log_warning("a replica has cache for a row of %s tokens, and --max-model-len allows %s: a "
                    "part with a longer row will be left for a run with more memory. `llmbatch "
                    "plan` finds the longest row",
                    readable_count(longest).text, readable_count(flow->teacher->max_length).text);
    }
}

static void hold(Feeder *feeder, Ticket *ticket) {
    if (feeder->oldest) {
        feeder->newest->next = ticket;
        ticket->previous = feeder->newest;
    } else {
        feeder->oldest = ticket;
    }
    feeder->newest = ticket;
    feeder->unfinished = feeder->unfinished ? feeder->unfinished : ticket;
    feeder->held_bytes += ticket->bytes;
    check_fit(feeder, ticket);
    if (ticket->row_count == 0 || ticket->is_left_out) {
        ticket->rows_begun = ticket->rows_ended = ticket->row_count;
        feeder->tally.of[TALLY_PROGRESS] += ticket->work;
        end_ticket(feeder, ticket);
    }
}

static Sequence *supply(void *context) {
    Feeder *feeder = context;
    while (!feeder->unfinished || feeder->newest->rows_begun == feeder->newest->row_count) {
        if (feeder->unfinished && feeder->held_bytes > max_held_bytes) {
            return NULL;
        }
        Ticket *ticket = queue_pop(feeder->flow->parsed);
        if (!ticket) {
            feeder->input_has_ended = true;
            return NULL;
        }
        hold(feeder, ticket);
        pulse_beat();
    }
    feeder->rows_at_once++;
    feeder->most_rows_at_once = MAX(feeder->most_rows_at_once, feeder->rows_at_once);
    Row *row = &feeder->newest->rows[feeder->newest->rows_begun++];
    const Example *example = &row->ticket->example;
    row->sequence.can_stop =
        row->sequence.max_new_tokens > 0 &&
        (row_has_stop_tokens(feeder->flow->teacher, example) || example->generation.stop);
    forecast_begin_row(feeder->forecast, row);
    return &row->sequence;
}

static bool take_generated_token(const Teacher *teacher, Row *row, int32_t token) {
    ARRAY_PUSH(&row->generated, token);
    const Example *example = &row->ticket->example;
    const json_t *stops = example->generation.stop;
    bool ends_string = stops && teacher->tokenizer &&
                       stop_strings_advance(stops, &row->recent_bytes,
                                            tokenizer_token_bytes(teacher->tokenizer, token));
    if ((int64_t)row->generated.count <= example->generation.min_tokens) {
        return false;
    }
    row->ended_by_token = row_stops_at(teacher, example, token);
    return row->ended_by_token || ends_string;
}

static void store_target(const Feeder *feeder, Row *row, const Target *target) {
    const Flow *flow = feeder->flow;
    Error error;
    char *packed = spool_append(flow->spool, &row->targets, row->target_count, &error);
    if (!packed) {
        fail(feeder, &error);
    }
    row->tail_mass += pack_target(&flow->manifest->format, target, packed);
}

static bool take_target(void *context, Sequence *sequence, const Target *target) {
    Feeder *feeder = context;
    Row *row = (Row *)sequence;
    if (target->is_forced) {
        row->forced_tokens++;
    } else {
        store_target(feeder, row, target);
    }
    if (target->position < sequence->token_count) {
        return false;
    }
    feeder->tally.of[TALLY_GENERATED_TOKENS]++;
    return take_generated_token(feeder->flow->teacher, row, target->summary.token);
}

static void release(void *context, Sequence *sequence) {
    Feeder *feeder = context;
    Row *row = (Row *)sequence;
    Ticket *ticket = row->ticket;
    forecast_end_row(feeder->forecast, row);
    if (sequence->state == SEQUENCE_NOT_FINITE && !ticket->reject) {
        const char *advice = overflow_advice(feeder->flow);
        ticket->reject = string_format("the model gave a NaN or infinite logit%s%s",
                                       advice ? ": " : "", advice ? advice : "");
    }
    if (row->forced_tokens > 0 && row->targets.count == 0 && !ticket->reject) {
        ticket->is_all_forced = true;
        ticket->reject = string_copy(
            "the answer has no target: it ended within the tokens that the thinking budget forced");
    }
    Error error;
    if (!spool_seal(feeder->flow->spool, &row->targets, &error)) {
        fail(feeder, &error);
    }
    feeder->rows_at_once--;
    ticket->rows_ended++;
    if (has_ended(ticket)) {
        end_ticket(feeder, ticket);
    }
}

static void count_progress(Feeder *feeder) {
    Standing standing = forecast_standing(feeder->forecast, feeder->input_has_ended);
    feeder->tally.of[TALLY_PROGRESS] += standing.done - feeder->standing.done;
    feeder->tally.of[TALLY_ENDING_WORK] += standing.ending - feeder->standing.ending;
    feeder->standing = standing;
    feeder->next_forecast = clock_seconds() + forecast_gap_seconds;
}

static void count_cache(Feeder *feeder, const ScheduledStep *scheduled) {
    double now = clock_seconds();
    double seconds = now - feeder->last_step_ended;
    feeder->last_step_ended = now;
    double used = scheduled->used_blocks / (replica_plan(feeder->replica)->cache_blocks - 1.0);
    double *tally = feeder->tally.of;
    tally[TALLY_STEP_SECONDS] += seconds;
    tally[TALLY_CACHE_SECONDS] += used * seconds;
    tally[TALLY_ROW_SECONDS] += (scheduled->running_rows + scheduled->waiting_rows) * seconds;
    tally[TALLY_WAITING_SECONDS] += scheduled->waiting_rows * seconds;
    tally[TALLY_HELD_BACK_SECONDS] += scheduled->holds_back ? seconds : 0;
    tally[TALLY_EVICTIONS] += scheduled->evictions;
    tally[TALLY_SWAPS] += scheduled->swaps;
    tally[TALLY_REBUILT_TOKENS] += scheduled->rebuilt_given + scheduled->rebuilt_generated;
}

static void count_step(void *context, const ScheduledStep *scheduled) {
    Feeder *feeder = context;
    const Step *step = &scheduled->step;
    const StepLimits *limits = &replica_plan(feeder->replica)->blueprint.limits;
    double *tally = feeder->tally.of;
    int32_t given = step->token_count - step->decode_count;
    tally[TALLY_GIVEN_TOKENS] += given - scheduled->rebuilt_given + scheduled->shared_tokens;
    tally[TALLY_SHARED_TOKENS] += scheduled->shared_tokens;
    if (step->decode_count > 0) {
        tally[TALLY_DECODE_ROWS] += step->decode_count - scheduled->rebuilt_generated;
        tally[TALLY_DECODE_ROOM] += scheduled->batch_rows;
    } else {
        tally[TALLY_PREFILL_TOKENS] += given;
        tally[TALLY_PREFILL_ROOM] += limits->max_tokens;
    }
    if (feeder->flow->options->refill && step->decode_count > 0 && !feeder->input_has_ended) {
        tally[TALLY_FILLED_SLOTS] += scheduled->running_rows;
        tally[TALLY_SLOTS] += limits->slots;
        tally[TALLY_REFILL_STEPS]++;
    }
    count_cache(feeder, scheduled);
    forecast_count_step(feeder->forecast, scheduled);
    if (clock_seconds() > feeder->next_forecast) {
        count_progress(feeder);
    }
    tally_flush(feeder->flow->tally, &feeder->tally);
}

void flow_feed(const Flow *flow, Replica *replica) {
    warn_of_short_cache(flow, replica);
    Feeder feeder = {.flow = flow,
                     .replica = replica,
                     .left_out_part = -1,
                     .last_step_ended = clock_seconds(),
                     .forecast = forecast_create(flow->teacher->config, flow->on_gpu,
                                                 replica_scheduling(replica))};
    EngineClient client = {.context = &feeder,
                           .supply = supply,
                           .take_target = take_target,
                           .release = release,
                           .count_step = count_step};
    Error error;
    if (!replica_lead(replica, &client, &error)) {
        fail(&feeder, &error);
    }
    /* A resume may be left with just a few bad records, and its model has been seen to work. */
    if (feeder.suspects > 1 && !feeder.has_seen_sound_record && !flow->is_resumed) {
        blame_model(&feeder);
    }
    REQUIRE(!feeder.unfinished);
    pass_on_ended(&feeder);
    queue_close(flow->finished);
    count_progress(&feeder);
    forecast_free(feeder.forecast);
    tally_flush(flow->tally, &feeder.tally);
}
