/* Records go in rounds. While the pool parses one, the caller visits the round before and reads the
 * round after into its place. */
#include "input_walk_orders.h"

#include <math.h>

#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/base/thread_pool.h"
#include "llmbatch/input/field_check.h"
#include "llmbatch/job/input_sample.h"
#include "llmbatch/job/input_trial.h"
#include "llmbatch/store/row_details.h"

/* A bunch is a pool's task. Its edges do not depend on the number of threads, and so no count does.
 */
enum { BUNCH_BYTES = 128 * KIB, BUNCH_RECORDS = 1024, BUNCHES_PER_THREAD = 8 };
enum { MOST_ROUND_BYTES = 64 * MIB, MOST_THREADS = 64 };

typedef struct {
    Record record;
    size_t start; /* of its text, in the round's */
    Example example;
    char *reason; /* NULL unless it is a reject */
} Item;

typedef struct {
    size_t first, end; /* items */
    int64_t detail_bytes;
} Bunch;

typedef struct {
    ExampleParser **parsers; /* each thread's */
    bool weighs_details;
    Buffer text;
    ARRAY(Item) items;
    ARRAY(Bunch) bunches;
} Round;

typedef struct {
    const WalkOrders *orders;
    const Options *options;
    RecordReader *reader;
    InputSample sample; /* takes the reader's place under --sample */
    int64_t records_read;
    ReadStatus status;
    InputTrial trial;
    bool takes_sample, goes_on, has_failed;
    int64_t detail_bytes;
} Walk;

static ReadStatus next_record(Walk *walk, Record *record, Error *error) {
    const Options *options = walk->options;
    int64_t index = walk->records_read++;
    if (!walk->takes_sample) {
        return options->limit > 0 && index == options->limit
                   ? READ_END
                   : record_reader_next(walk->reader, record, error);
    }
    if ((size_t)index == walk->sample.drawn.count) {
        return READ_END;
    }
    *record = walk->sample.drawn.items[index].record;
    return READ_RECORD;
}

static void read_bunch(Walk *walk, Round *round, Error *error) {
    Bunch bunch = {.first = round->items.count};
    size_t text_end = round->text.size + BUNCH_BYTES;
    Record record;
    while (round->text.size < text_end && round->items.count < bunch.first + BUNCH_RECORDS &&
           (walk->status = next_record(walk, &record, error)) == READ_RECORD) {
        ARRAY_PUSH(&round->items, (Item){.record = record, .start = round->text.size});
        buffer_append_text(&round->text, record.json);
    }
    bunch.end = round->items.count;
    ARRAY_PUSH(&round->bunches, bunch);
}

static void read_round(Walk *walk, Round *round, size_t bunches, Error *error) {
    while (walk->goes_on && walk->status == READ_RECORD && round->bunches.count < bunches &&
           round->text.size < MOST_ROUND_BYTES) {
        read_bunch(walk, round, error);
    }
}

static void parse_bunch(void *context, int64_t task, int thread) {
    Round *round = context;
    Bunch *bunch = &round->bunches.items[task];
    Buffer details = {0};
    double copied_bytes = 0;
    for (size_t i = bunch->first; i < bunch->end; i++) {
        Item *item = &round->items.items[i];
        item->record.json.data = buffer_text(&round->text).data + item->start;
        pulse_beat();
        Error reason;
        if (!example_parse(round->parsers[thread], &item->record, &item->example, &reason)) {
            item->reason = string_copy(reason.message);
            continue;
        }
        size_t before = details.size;
        row_details_take(&item->example, &details);
        /* Each row repeats the line, which costs next to nothing within one chunk. */
        double size = (double)(details.size - before);
        double repeats = (double)item->example.rows.count - 1;
        copied_bytes += size * (1 + repeats * fmin(size / CHUNK_BYTES, 1));
    }
    double stored_bytes =
        round->weighs_details ? (double)row_details_stored_bytes(buffer_text(&details)) : 0;
    bunch->detail_bytes = llround(copied_bytes * stored_bytes / fmax((double)details.size, 1));
    buffer_free(&details);
}

static void visit_item(Walk *walk, Item *item, Error *error) {
    const WalkOrders *orders = walk->orders;
    Example *example = item->reason ? NULL : &item->example;
    const char *reason = item->reason ? item->reason : "";
    input_trial_count(&walk->trial, item->record.at, example, reason);
    walk->has_failed = example && orders->narrow &&
                       !orders->narrow(orders->narrow_context, item->record.at, example, error);
    walk->goes_on = !walk->has_failed &&
                    orders->visit(orders->context, item->record.at, example, reason) &&
                    !input_trial_is_hopeless(&walk->trial);
}

/* Leaves the round empty. */
static void visit_round(Walk *walk, Round *round, Error *error) {
    double parsed_rows = 0;
    double visited_rows = 0;
    for (size_t i = 0; i < round->items.count; i++) {
        Item *item = &round->items.items[i];
        parsed_rows += (double)item->example.rows.count;
        if (walk->goes_on) {
            visit_item(walk, item, error);
        }
        visited_rows += (double)item->example.rows.count;
        example_clear(&item->example);
        free(item->reason);
    }
    for (size_t i = 0; i < round->bunches.count; i++) {
        walk->detail_bytes += llround((double)round->bunches.items[i].detail_bytes * visited_rows /
                                      fmax(parsed_rows, 1));
    }
    round->items.count = round->bunches.count = 0;
    buffer_truncate(&round->text, 0);
}

static void walk_rounds(Walk *walk, ExampleParser **parsers, int threads, Error *error) {
    ThreadPool *pool = thread_pool_create(threads);
    size_t bunches = (size_t)threads * BUNCHES_PER_THREAD;
    Round empty = {.parsers = parsers, .weighs_details = !walk->orders->wants_only_tokens};
    Round rounds[2] = {empty, empty};
    read_round(walk, &rounds[0], bunches, error);
    int turn = 0;
    for (; rounds[turn].bunches.count > 0; turn = !turn) {
        thread_pool_start(pool, (int64_t)rounds[turn].bunches.count, parse_bunch, &rounds[turn]);
        visit_round(walk, &rounds[!turn], error);
        read_round(walk, &rounds[!turn], bunches, error);
        thread_pool_finish(pool);
    }
    visit_round(walk, &rounds[!turn], error);
    for (size_t i = 0; i < COUNT_OF(rounds); i++) {
        buffer_free(&rounds[i].text);
        free(rounds[i].items.items);
        free(rounds[i].bunches.items);
    }
    thread_pool_free(pool);
}

static bool walk_records(Walk *walk, const ExampleRules *rules, Error *error) {
    const Options *options = walk->options;
    int threads = (int)MIN(options->threads ? options->threads : usable_cpu_count(), MOST_THREADS);
    ExampleParser **parsers = NEW_ARRAY(ExampleParser *, threads);
    bool ok = true;
    for (int i = 0; ok && i < threads; i++) {
        parsers[i] = example_parser_create(rules, error);
        ok = parsers[i] != NULL;
    }
    if (ok) {
        walk_rounds(walk, parsers, threads, error);
    }
    for (int i = 0; i < threads; i++) {
        example_parser_free(parsers[i]);
    }
    free((void *)parsers);
    /* A fault in what was only read ahead is none. */
    return ok && !walk->has_failed && (walk->status != READ_FAILED || !walk->goes_on);
}

bool input_walk_run(const WalkOrders *orders, WalkCounts *counts, Error *error) {
    const Options *options = orders->options;
    ExampleRules rules = teacher_rules(orders->teacher, options, orders->date);
    Walk walk = {.orders = orders,
                 .options = options,
                 .status = READ_RECORD,
                 .takes_sample = options->sample > 0 && !orders->wants_only_tokens,
                 .goes_on = true};
    if (input_trial_init(&walk.trial, options, &rules, error) &&
        (orders->wants_only_tokens ||
         field_check_input(options_reading(options, READ_TEXT), options->operands.items,
                           options->operands.count, error))) {
        walk.reader = record_reader_set(
            record_reader_open(options->operands.items, options->operands.count, error),
            options_reading(options, READ_TEXT));
    }
    bool ok =
        walk.reader &&
        (!walk.takes_sample || input_sample_draw(options, options->sample, &walk.sample, error)) &&
        walk_records(&walk, &rules, error) && input_trial_check(&walk.trial, options, error);
    *counts = (WalkCounts){.records = walk.trial.tried,
                           .rejects = walk.trial.tried - walk.trial.usable,
                           .input_records = MAX(walk.sample.input_records, walk.trial.tried),
                           .detail_bytes = walk.detail_bytes};
    if (ok && !orders->wants_only_tokens) {
        input_trial_warn(&walk.trial);
    }
    input_sample_free(&walk.sample);
    record_reader_close(walk.reader);
    input_trial_free(&walk.trial);
    return ok;
}
