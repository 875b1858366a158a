/* The last stage: from finished tickets to published parts. */
#include <inttypes.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "pipeline.h"
#include "stop_strings.h"

enum { REJECTS_LOGGED = 3, MOST_COMPRESSING_THREADS = 16 };

typedef struct {
    const Pipeline *pipeline;
    ThreadPool *pool;
    PartWriter *part; /* NULL between parts */
    TokenList tokens;
    Buffer text;
    int64_t rejects;
    Tally tally;
} Stage;

/* Without the token or the string that stopped it. */
static json_t *generated_text(Stage *stage, const Row *row) {
    const Example *example = &row->ticket->example;
    const Tokenizer *tokenizer = stage->pipeline->teacher->tokenizer;
    if (example->task != TASK_GENERATE || !tokenizer) {
        return NULL;
    }
    buffer_truncate(&stage->text, 0);
    tokenizer_decode(tokenizer, row->generated.items, row->generated.count - row->ended_by_token,
                     DECODE_SKIP_SPECIAL | (example->messages ? 0 : DECODE_CONTINUATION),
                     &stage->text);
    Text text = buffer_text(&stage->text);
    if (row->sequence.state == SEQUENCE_STOPPED && !row->ended_by_token) {
        text.size = stop_strings_find(example->generation.stop, text);
    }
    return json_string_lossy(text);
}

static Finish finish_of(const Row *row) {
    const Example *example = &row->ticket->example;
    if (example->truncated) {
        return FINISH_TRUNCATED;
    }
    if (example->task == TASK_SCORE) {
        return FINISH_SCORED;
    }
    return row->sequence.state == SEQUENCE_STOPPED ? FINISH_STOP : FINISH_LENGTH;
}

static bool add_targets(void *part, const void *packed, int64_t count, Error *error) {
    pulse_beat();
    return part_writer_add_targets(part, packed, count, error);
}

static void count_row(Stage *stage, const Row *row, Finish finish) {
    double *tally = stage->tally.of;
    tally[TALLY_ROWS]++;
    tally[TALLY_GENERATED_ROWS] += row->generated.count > 0;
    tally[TALLY_CUT_ROWS] += finish == FINISH_LENGTH;
    tally[TALLY_TARGETS] += (double)row->targets.count;
    tally[TALLY_TAIL_MASS] += row->tail_mass;
}

static bool write_row(Stage *stage, Ticket *ticket, int32_t sample, Error *error) {
    const Example *example = &ticket->example;
    Row *row = &ticket->rows[sample];
    size_t length = example->tokens.count + row->generated.count;
    ARRAY_RESERVE(&stage->tokens, length);
    memcpy(stage->tokens.items, example->tokens.items, example->tokens.count * sizeof(int32_t));
    for (size_t i = 0; i < row->generated.count; i++) {
        stage->tokens.items[example->tokens.count + i] = row->generated.items[i];
    }
    StoredRow stored = {.at = ticket->at,
                        .sample = sample,
                        .prompt_length = example->prompt_length,
                        .tokens = stage->tokens.items,
                        .token_count = (int64_t)length,
                        .finish = finish_of(row),
                        .id = example->id,
                        .text = generated_text(stage, row),
                        .messages = example->messages,
                        .tools = example->tools,
                        .chat_variables = example->chat_variables,
                        .extra = example->extra};
    count_row(stage, row, stored.finish);
    bool ok = part_writer_add_row(stage->part, &stored, error) &&
              spool_drain(stage->pipeline->spool, &row->targets, add_targets, stage->part, error);
    json_decref(stored.text);
    return ok;
}

static bool write_reject(Stage *stage, const Ticket *ticket, Error *error) {
    /* The summary tells of all of them; a few early ones let a user stop a doomed job. */
    if (stage->rejects++ < REJECTS_LOGGED && stage->pipeline->leader->index == 0) {
        log_warning("rejected %s, line %" PRId64 ": %s",
                    stage->pipeline->options->operands.items[ticket->at.file], ticket->at.line,
                    ticket->reject);
    }
    stage->tally.of[TALLY_REJECTS]++;
    return part_writer_add_reject(stage->part, ticket->at, ticket->reject, error);
}

static bool publish(Stage *stage, Error *error) {
    int64_t bytes = 0;
    /* Another job may have taken the folder with --overwrite. */
    const Pipeline *pipeline = stage->pipeline;
    bool ok = manifest_check_current(pipeline->options->output, pipeline->manifest, error) &&
              part_writer_publish(stage->part, &bytes, error);
    part_writer_close(stage->part);
    stage->part = NULL;
    stage->tally.of[TALLY_PARTS]++;
    stage->tally.of[TALLY_FILE_BYTES] += (double)bytes;
    return ok;
}

static bool write_ticket(Stage *stage, Ticket *ticket, Error *error) {
    const Pipeline *pipeline = stage->pipeline;
    if (!stage->part) {
        stage->part = part_writer_open(pipeline->options->output, pipeline->manifest, ticket->part,
                                       &pipeline->origin, stage->pool, error);
    }
    bool ok = stage->part && (!ticket->reject || write_reject(stage, ticket, error));
    for (int32_t sample = 0; ok && sample < ticket->row_count; sample++) {
        ok = ticket->reject
                 ? spool_drain(pipeline->spool, &ticket->rows[sample].targets, NULL, NULL, error)
                 : write_row(stage, ticket, sample, error);
    }
    return ok && (!ticket->ends_part || publish(stage, error));
}

static void free_ticket(Ticket *ticket) {
    for (int32_t sample = 0; sample < ticket->row_count; sample++) {
        free(ticket->rows[sample].generated.items);
        buffer_free(&ticket->rows[sample].recent_bytes);
    }
    free(ticket->rows);
    example_clear(&ticket->example);
    free(ticket->reject);
    free(ticket);
}

void *pipeline_write(void *argument) {
    const Pipeline *pipeline = argument;
    const Worker *leader = pipeline->leader;
    pulse_start(leader->name, "writing a part");
    /* A CPU worker needs its threads itself. */
    int threads = pipeline->on_gpu ? MIN(leader->threads - 1, MOST_COMPRESSING_THREADS) : 1;
    Stage stage = {.pipeline = pipeline, .pool = thread_pool_create(threads)};
    for (Ticket *ticket; (ticket = queue_pop(pipeline->finished));) {
        Error error;
        if (!write_ticket(&stage, ticket, &error)) {
            supervisor_fail(EXIT_FAILED, "", &error);
        }
        free_ticket(ticket);
        tally_flush(pipeline->tally, &stage.tally);
        pulse_beat();
    }
    REQUIRE(!stage.part);
    thread_pool_free(stage.pool);
    free(stage.tokens.items);
    buffer_free(&stage.text);
    pulse_stop();
    return NULL;
}
