/* The middle stage: feeds tickets' rows to the engine, packs their targets, and passes the tickets
 * on in the order in which they came. */
#include <inttypes.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "packing.h"
#include "pipeline.h"
#include "stop_strings.h"

/* Past this much held behind an unfinished row, nothing more is taken in until it ends. */
static const int64_t max_held_bytes = 512 * MIB;
/* The fewest records in a row whose logits, if not finite, blame the model and not the data. */
enum { LEAST_BROKEN_BATCH = 8 };

typedef struct {
    const Pipeline *pipeline;
    const Engine *engine;
    /* The tickets held, oldest first. Those before `unfinished` have ended, but wait with a run of
     * `suspects` until a sound record shows that they may be published as rejects. */
    Ticket *oldest, *unfinished, *newest;
    int64_t held_bytes;
    int32_t suspects, suspect_rows;
    int32_t rows_at_once, most_rows_at_once;
    bool has_seen_sound_record, input_has_ended;
    Tally tally;
} Stage;

NO_RETURN static void fail(const Stage *stage, const Error *error) {
    supervisor_fail(EXIT_FAILED, stage->pipeline->leader->name, error);
}

NO_RETURN static void blame_model(const Stage *stage) {
    const Pipeline *pipeline = stage->pipeline;
    bool may_overflow = pipeline->on_gpu && pipeline->teacher->gpu_type == TYPE_FLOAT16;
    Error error;
    error_set(&error,
              "%d records in a row have NaN or infinite logits, so the fault is not theirs: %s",
              stage->suspects,
              may_overflow ? "float16 may have overflowed; try --dtype bfloat16"
                           : "check the weights and the device");
    fail(stage, &error);
}

static void pass_on_ended(Stage *stage) {
    int64_t target_bytes = packed_target_size(&stage->pipeline->manifest->format);
    while (stage->oldest != stage->unfinished) {
        Ticket *ticket = stage->oldest;
        stage->oldest = ticket->next;
        stage->held_bytes -= ticket->bytes;
        int64_t weight = ticket->bytes;
        for (int32_t i = 0; i < ticket->row_count; i++) {
            weight += ticket->rows[i].targets.count * target_bytes;
        }
        queue_push(stage->pipeline->finished, ticket, weight);
    }
}

static void advance(Stage *stage) {
    while (stage->unfinished && stage->unfinished->rows_ended == stage->unfinished->row_count) {
        const Ticket *ticket = stage->unfinished;
        stage->unfinished = ticket->next;
        if (ticket->row_count > 0) {
            stage->suspects = ticket->reject ? stage->suspects + 1 : 0;
            stage->suspect_rows = ticket->reject ? stage->suspect_rows + ticket->row_count : 0;
            stage->has_seen_sound_record = stage->has_seen_sound_record || !ticket->reject;
        }
        if (stage->suspects >= LEAST_BROKEN_BATCH &&
            stage->suspect_rows >= stage->most_rows_at_once) {
            blame_model(stage);
        }
        if (stage->suspects == 0) {
            pass_on_ended(stage);
        }
    }
}

static void check_fit(const Stage *stage, const Ticket *ticket) {
    int64_t longest = scheduler_longest_row(&stage->engine->options);
    int64_t length = (int64_t)sequence_fed_tokens(&ticket->rows[0].sequence) + 1;
    if (length > longest) {
        Error error;
        error_set(&error,
                  "%s, line %" PRId64 ": the row needs cache for %s tokens, and the replica has it "
                  "for %s. Set --max-model-len %" PRId64
                  " or less (in a new output folder), or give "
                  "the replica more memory with --tensor-parallel-size or --gpu-memory-utilization",
                  stage->pipeline->options->operands.items[ticket->at.file], ticket->at.line,
                  readable_count(length).text, readable_count(longest).text, longest);
        fail(stage, &error);
    }
}

static void hold(Stage *stage, Ticket *ticket) {
    *(stage->oldest ? &stage->newest->next : &stage->oldest) = ticket;
    stage->newest = ticket;
    stage->unfinished = stage->unfinished ? stage->unfinished : ticket;
    stage->held_bytes += ticket->bytes;
    if (ticket->reject) {
        stage->tally.of[TALLY_PROGRESS]++;
        advance(stage);
    } else {
        check_fit(stage, ticket);
    }
}

static Sequence *supply(void *context) {
    Stage *stage = context;
    while (!stage->unfinished || stage->newest->rows_begun == stage->newest->row_count) {
        if (stage->unfinished && stage->held_bytes > max_held_bytes) {
            return NULL;
        }
        Ticket *ticket = queue_pop(stage->pipeline->parsed);
        if (!ticket) {
            stage->input_has_ended = true;
            return NULL;
        }
        hold(stage, ticket);
        pulse_beat();
    }
    stage->rows_at_once++;
    stage->most_rows_at_once = MAX(stage->most_rows_at_once, stage->rows_at_once);
    return &stage->newest->rows[stage->newest->rows_begun++].sequence;
}

static bool take_generated_token(const Teacher *teacher, Row *row, int32_t token) {
    ARRAY_PUSH(&row->generated, token);
    for (size_t i = 0; i < teacher->stop_tokens.count; i++) {
        row->ended_by_token = row->ended_by_token || teacher->stop_tokens.items[i] == token;
    }
    const json_t *stops = row->ticket->example.generation.stop;
    return row->ended_by_token ||
           (stops && teacher->tokenizer &&
            stop_strings_advance(stops, &row->recent_bytes,
                                 tokenizer_token_bytes(teacher->tokenizer, token)));
}

static double progress_of_target(const Ticket *ticket) {
    return 1 / ((double)ticket->row_count * ticket->target_count);
}

static bool take_target(void *context, Sequence *sequence, const Target *target) {
    Stage *stage = context;
    const Pipeline *pipeline = stage->pipeline;
    Row *row = (Row *)sequence;
    Error error;
    char *packed = spool_append(pipeline->spool, &row->targets, row->ticket->target_count, &error);
    if (!packed) {
        fail(stage, &error);
    }
    row->tail_mass += pack_target(&pipeline->manifest->format, target, packed);
    stage->tally.of[TALLY_PROGRESS] += progress_of_target(row->ticket);
    if (target->position < sequence->token_count) {
        return false;
    }
    stage->tally.of[TALLY_GENERATED_TOKENS]++;
    return take_generated_token(pipeline->teacher, row, target->summary.token);
}

static void release(void *context, Sequence *sequence) {
    Stage *stage = context;
    Row *row = (Row *)sequence;
    Ticket *ticket = row->ticket;
    stage->tally.of[TALLY_PROGRESS] +=
        (double)(ticket->target_count - row->targets.count) * progress_of_target(ticket);
    if (sequence->state == SEQUENCE_NOT_FINITE && !ticket->reject) {
        ticket->reject = string_copy("the model gave a NaN or infinite logit");
    }
    Error error;
    if (!spool_seal(stage->pipeline->spool, &row->targets, &error)) {
        fail(stage, &error);
    }
    stage->rows_at_once--;
    ticket->rows_ended++;
    advance(stage);
}

static void count_step(void *context, const ScheduledStep *scheduled) {
    Stage *stage = context;
    const Step *step = &scheduled->step;
    double *tally = stage->tally.of;
    int32_t given = step->token_count - step->decode_count;
    tally[TALLY_GIVEN_TOKENS] += given + scheduled->shared_tokens;
    tally[TALLY_SHARED_TOKENS] += scheduled->shared_tokens;
    if (step->decode_count > 0) {
        tally[TALLY_DECODE_ROWS] += step->decode_count;
        tally[TALLY_DECODE_ROOM] += scheduled->batch_rows;
    } else {
        tally[TALLY_PREFILL_TOKENS] += given;
        tally[TALLY_PREFILL_ROOM] += stage->engine->options.geometry.max_tokens;
    }
    if (stage->engine->options.refill && step->decode_count > 0 && !stage->input_has_ended) {
        tally[TALLY_FILLED_SLOTS] += step->span_count;
        tally[TALLY_SLOTS] += stage->engine->options.geometry.slots;
        tally[TALLY_REFILL_STEPS]++;
    }
    tally_flush(stage->pipeline->tally, &stage->tally);
}

void pipeline_compute(const Pipeline *pipeline, const Engine *engine) {
    Stage stage = {.pipeline = pipeline, .engine = engine};
    EngineClient client = {.context = &stage,
                           .supply = supply,
                           .take_target = take_target,
                           .release = release,
                           .count_step = count_step};
    Error error;
    if (!engine_lead(engine, &client, &error)) {
        fail(&stage, &error);
    }
    /* A resume may be left with just a few bad records, and its model has been seen to work. */
    if (stage.suspects > 1 && !stage.has_seen_sound_record && !pipeline->is_resumed) {
        blame_model(&stage);
    }
    REQUIRE(!stage.unfinished);
    pass_on_ended(&stage);
    queue_close(pipeline->finished);
    tally_flush(pipeline->tally, &stage.tally);
}
