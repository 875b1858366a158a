/* The writer thread: from finished tickets to published parts. */
#include <inttypes.h>

#include "flow.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/store/bulletin.h"
#include "row_steering.h"
#include "stop_strings.h"

enum { REJECTS_LOGGED = 3, LONG_ROWS_LOGGED = 3, MOST_COMPRESSING_THREADS = 16 };

/* Where one part at a time is written. */
typedef struct {
    ThreadPool *pool; /* NULL until its first part; an open part may not share it */
    PartWriter *part; /* NULL between parts */
    LongRow long_row; /* the longest so far of a part that is left out */
    Tally tally;      /* what the open part has added */
} Lane;

typedef struct {
    const Flow *flow;
    Lane in_order, overtaking;
    Lane *lane; /* of the ticket in hand */
    TokenList tokens;
    Buffer text;
    int64_t rejects, parts_left_out;
    Tally tally;
} Writer;

static ThreadPool *lane_pool(Writer *writer) {
    const Flow *flow = writer->flow;
    if (!writer->lane->pool) {
        /* A CPU worker needs its threads itself. */
        int threads = flow->on_gpu ? MIN(flow->leader->threads - 1, MOST_COMPRESSING_THREADS) : 1;
        writer->lane->pool = thread_pool_create(threads);
    }
    return writer->lane->pool;
}

static Text decode_answer(Writer *writer, const Row *row, size_t count, unsigned flags) {
    buffer_truncate(&writer->text, 0);
    tokenizer_decode(writer->flow->teacher->tokenizer, row->generated.items, count,
                     flags | (row->ticket->starts_turn ? 0 : DECODE_CONTINUATION), &writer->text);
    return buffer_text(&writer->text);
}

/* Without the token or the string that stopped it. */
static json_t *generated_text(Writer *writer, const Row *row, unsigned flags) {
    const Example *example = &row->ticket->example;
    if (example->task != TASK_GENERATE || !writer->flow->teacher->tokenizer) {
        return NULL;
    }
    if (row->sequence.state != SEQUENCE_STOPPED || row->ended_by_token) {
        return json_string_lossy(
            decode_answer(writer, row, row->generated.count - row->ended_by_token, flags));
    }
    size_t exempt_size =
        decode_answer(writer, row, (size_t)example->generation.min_tokens, flags).size;
    Text text = decode_answer(writer, row, row->generated.count, flags);
    text.size = stop_strings_find(example->generation.stop, text, exempt_size);
    return json_string_lossy(text);
}

/* The same with its special tokens, or NULL where that is `text`. */
static json_t *raw_text(Writer *writer, const Row *row, const json_t *text) {
    bool has_special = false;
    for (size_t i = 0; text && i < row->generated.count - row->ended_by_token; i++) {
        has_special |=
            tokenizer_is_special(writer->flow->teacher->tokenizer, row->generated.items[i]);
    }
    json_t *raw = has_special ? generated_text(writer, row, 0) : NULL;
    if (json_equal(raw, text)) {
        json_decref(raw);
        return NULL;
    }
    return raw;
}

static Finish finish_of(const Row *row) {
    const Example *example = &row->ticket->example;
    if (row->given->truncated) {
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

static void count_row(Writer *writer, const Row *row, Finish finish) {
    double *tally = writer->tally.of;
    tally[TALLY_ROWS]++;
    tally[TALLY_GENERATED_ROWS] += row->generated.count > 0;
    tally[TALLY_CUT_ROWS] += finish == FINISH_LENGTH;
    tally[TALLY_TARGETS] += (double)row->targets.count;
    tally[TALLY_TAIL_MASS] += row->tail_mass;
}

static bool write_row(Writer *writer, Ticket *ticket, Row *row, Error *error) {
    const Example *example = &ticket->example;
    size_t given = (size_t)row->given->length;
    size_t length = given + row->generated.count;
    ARRAY_RESERVE(&writer->tokens, length);
    memcpy(writer->tokens.items, row->sequence.tokens, given * sizeof(int32_t));
    for (size_t i = 0; i < row->generated.count; i++) {
        writer->tokens.items[given + i] = row->generated.items[i];
    }
    StoredRow stored = {.at = ticket->at,
                        .sample = row->given->sample,
                        .sample_count = ticket->row_count,
                        .prompt_length = row->given->prompt_length,
                        .token_offset = row->given->is_piece ? &row->given->token_offset : NULL,
                        .answer = row->given->answer,
                        .lacking = row->lacking,
                        .tokens = writer->tokens.items,
                        .token_count = (int64_t)length,
                        .finish = finish_of(row),
                        .id = example->id,
                        .forced_tokens = row->forced_tokens,
                        .text = generated_text(writer, row, DECODE_SKIP_SPECIAL),
                        .details = buffer_text(&ticket->details)};
    stored.raw_text = raw_text(writer, row, stored.text);
    count_row(writer, row, stored.finish);
    bool ok =
        part_writer_add_row(writer->lane->part, &stored, error) &&
        spool_drain(writer->flow->spool, &row->targets, add_targets, writer->lane->part, error);
    json_decref(stored.text);
    json_decref(stored.raw_text);
    return ok;
}

static bool write_reject(Writer *writer, const Ticket *ticket, Error *error) {
    /* The summary tells of all of them; a few early ones let a user stop a doomed job. */
    if (writer->rejects++ < REJECTS_LOGGED && writer->flow->leader->index == 0) {
        log_warning("rejected %s, line %" PRId64 ": %s",
                    writer->flow->options->operands.items[ticket->at.file], ticket->at.line,
                    ticket->reject);
    }
    writer->tally.of[TALLY_REJECTS]++;
    return part_writer_add_reject(writer->lane->part, ticket->at, ticket->reject, error);
}

static bool publish(Writer *writer, Error *error) {
    int64_t bytes = 0;
    /* Another job may have taken the folder with --overwrite. */
    const Flow *flow = writer->flow;
    bool ok = manifest_check_current(flow->options->output, flow->manifest, error) &&
              part_writer_publish(writer->lane->part, &bytes, error);
    part_writer_close(writer->lane->part);
    writer->lane->part = NULL;
    writer->tally.of[TALLY_PARTS]++;
    writer->tally.of[TALLY_FILE_BYTES] += (double)bytes;
    return ok;
}

static bool write_ticket(Writer *writer, Ticket *ticket, Error *error) {
    const Flow *flow = writer->flow;
    if (!writer->lane->part) {
        writer->lane->part = part_writer_open(flow->options->output, flow->manifest, ticket->part,
                                              &flow->origin, lane_pool(writer), error);
    }
    bool ok = writer->lane->part && (!ticket->reject || write_reject(writer, ticket, error));
    for (int32_t sample = 0; ok && sample < ticket->row_count; sample++) {
        ok = ticket->reject
                 ? spool_drain(flow->spool, &ticket->rows[sample].targets, NULL, NULL, error)
                 : write_row(writer, ticket, &ticket->rows[sample], error);
    }
    if (!ticket->reject) {
        input_notes_count(&writer->tally.notes, &ticket->example.notes);
    }
    return ok && (!ticket->ends_part || publish(writer, error));
}

static void report_left_out(Writer *writer) {
    const Flow *flow = writer->flow;
    if (writer->parts_left_out++ < LONG_ROWS_LOGGED) {
        Buffer cause = {0};
        long_row_describe(flow->manifest, &writer->lane->long_row, &cause);
        log_warning("%s. Part %" PRId64 " is left out, and the others go on", cause.data,
                    writer->lane->long_row.part);
        buffer_free(&cause);
    }
    Error error;
    if (!long_row_write(flow->options->output, flow->manifest, &writer->lane->long_row, &error)) {
        log_warning("`llmbatch status` will not say why a part is missing: %s", error.message);
    }
    writer->tally.of[TALLY_LEFT_OUT_PARTS]++;
    writer->lane->long_row = (LongRow){0};
}

/* Drops what the ticket's part had so far. */
static void leave_out(Writer *writer, const Ticket *ticket) {
    part_writer_close(writer->lane->part);
    writer->lane->part = NULL;
    for (int item = 0; item < TALLY_COUNT; item++) {
        writer->tally.of[item] -= writer->lane->tally.of[item];
    }
    if (ticket->length > writer->lane->long_row.tokens) {
        writer->lane->long_row = (LongRow){.part = ticket->part,
                                           .file = ticket->at.file,
                                           .line = ticket->at.line,
                                           .tokens = ticket->length,
                                           .cache_tokens = ticket->cache_length};
    }
    if (ticket->ends_part) {
        report_left_out(writer);
    }
}

static void free_ticket(Ticket *ticket) {
    for (int32_t sample = 0; sample < ticket->row_count; sample++) {
        free(ticket->rows[sample].generated.items);
        buffer_free(&ticket->rows[sample].recent_bytes);
    }
    free(ticket->rows);
    row_steering_free(ticket->steering);
    free(ticket->lacking.items);
    example_clear(&ticket->example);
    buffer_free(&ticket->details);
    free(ticket->reject);
    free(ticket);
}

void *flow_write(void *argument) {
    const Flow *flow = argument;
    pulse_start(flow->leader->name, "writing a part");
    Writer writer = {.flow = flow};
    for (Ticket *ticket; (ticket = queue_pop(flow->finished));) {
        writer.lane = ticket->overtakes ? &writer.overtaking : &writer.in_order;
        Error error;
        if (ticket->is_left_out) {
            leave_out(&writer, ticket);
        } else if (!write_ticket(&writer, ticket, &error)) {
            supervisor_fail(EXIT_FAILED, "", &error);
        }
        free_ticket(ticket);
        if (writer.lane->part) {
            tally_add(&writer.lane->tally, &writer.tally);
        } else {
            writer.lane->tally = (Tally){0};
        }
        tally_flush(flow->tally, &writer.tally);
        pulse_beat();
    }
    REQUIRE(!writer.in_order.part && !writer.overtaking.part);
    thread_pool_free(writer.in_order.pool);
    thread_pool_free(writer.overtaking.pool);
    free(writer.tokens.items);
    buffer_free(&writer.text);
    pulse_stop();
    return NULL;
}
