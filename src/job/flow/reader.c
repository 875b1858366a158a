/* The reader thread: from the dispatcher's parts to tickets. */
#include <inttypes.h>

#include "../after/matching.h"
#include "dispatcher.h"
#include "flow.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/random.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/store/row_details.h"
#include "row_steering.h"

/* In the queue's units, which are tokens, a record weighs its tokens but at least its bytes over
 * this, since the fields that it carries along take memory too. */
enum { BYTES_PER_QUEUED_TOKEN = 256 };

static int32_t common_tokens(const Sequence *one, const Sequence *other) {
    int32_t count = 0;
    while (count < MIN(one->token_count, other->token_count) &&
           one->tokens[count] == other->tokens[count]) {
        count++;
    }
    return count;
}

/* Tells its rows where later ones leave their tokens. `next` may be NULL. */
static void note_forks(Ticket *ticket, const Ticket *next) {
    Row *rows = ticket->rows;
    for (int32_t i = 0; i + 1 < ticket->row_count; i++) {
        rows[i].sequence.common_tokens = common_tokens(&rows[i].sequence, &rows[i + 1].sequence);
    }
    if (ticket->row_count > 0 && next && next->row_count > 0) {
        rows[0].sequence.stem_tokens = common_tokens(&rows[0].sequence, &next->rows[0].sequence);
    }
}

static void make_rows(Ticket *ticket) {
    const Example *example = &ticket->example;
    const GenerationSettings *settings = &example->generation;
    Sequence sequence = {
        .max_new_tokens = example->task == TASK_GENERATE ? (int32_t)settings->max_tokens : 0,
        .sampling = {.temperature = (float)settings->temperature,
                     .top_k = (int32_t)MIN(settings->top_k, INT32_MAX),
                     .top_p = (float)settings->top_p,
                     .min_p = (float)settings->min_p},
        .steering = ticket->steering,
    };
    ticket->row_count = (int32_t)example->rows.count;
    ticket->rows = NEW_ARRAY(Row, ticket->row_count);
    uint64_t seed = random_key(0, (uint64_t)settings->seed);
    for (int32_t i = 0; i < ticket->row_count; i++) {
        const ExampleRow *given = &example->rows.items[i];
        sequence.tokens = example->tokens.items + given->start;
        sequence.is_target = example->is_target + given->start;
        sequence.token_count = given->length;
        const LackingRow *lacking = ticket->lacking.count > 0 ? &ticket->lacking.items[i] : NULL;
        int64_t origin = lacking ? lacking->origin : ticket->at.record;
        sequence.key = random_key(random_key(seed, (uint64_t)origin), (uint64_t)given->sample);
        int32_t targets = sequence.max_new_tokens + example_given_targets(example, given);
        ticket->rows[i] = (Row){.sequence = sequence,
                                .ticket = ticket,
                                .given = given,
                                .lacking = lacking,
                                .target_count = targets};
    }
}

/* The example has them for all its targets, also in rows that --after left out. */
static void share_out_query_ids(Ticket *ticket, int64_t query_count) {
    const Example *example = &ticket->example;
    int64_t token = 0;
    int64_t targets = 0;
    for (int32_t i = 0; example->query_ids && i < ticket->row_count; i++) {
        Row *row = &ticket->rows[i];
        for (; token < row->given->start; token++) {
            targets += example->is_target[token];
        }
        row->sequence.query_ids = example->query_ids + targets * query_count;
        ticket->bytes += row->target_count * query_count * (int64_t)sizeof(int32_t);
    }
}

static int64_t queue_weight(const Ticket *ticket) {
    int64_t tokens = 0;
    for (int32_t i = 0; i < ticket->row_count; i++) {
        tokens += MAX(ticket->rows[i].given->length, ticket->rows[i].target_count);
    }
    return MAX(tokens, ticket->bytes / BYTES_PER_QUEUED_TOKEN);
}

/* Takes it from `work_left`, of which a part's last record gets all. Scoring takes about as long as
 * a record is, and generating about as long for any. */
static double take_work(const Ticket *ticket, const PartFeed *feed, double share_of_bytes_left,
                        double *work_left) {
    double share_of_records_left = 1 / (double)(feed->records_left + 1);
    bool generates = ticket->example.task == TASK_GENERATE;
    double work = *work_left * (generates ? share_of_records_left : share_of_bytes_left);
    *work_left -= work;
    return work;
}

static void keep_lacking_rows(Ticket *ticket) {
    const LackingRowList *lacking = &ticket->lacking;
    if (lacking->count > 0 && !matching_narrow(&ticket->example, lacking->items, lacking->count)) {
        Error error;
        error_set(&error,
                  "record %" PRId64 " gives other rows than when --after matched it, as with "
                  "another version of llmbatch: remove the output folder's .llmbatch-*.tmp, and "
                  "run the command again",
                  ticket->at.record);
        supervisor_fail(EXIT_FAILED, "", &error);
    }
}

static Ticket *make_empty_ticket(const PartFeed *feed) {
    Ticket *ticket = NEW(Ticket);
    *ticket =
        (Ticket){.part = feed->part, .ends_part = true, .work = (double)feed->work, .bytes = KIB};
    return ticket;
}

static Ticket *make_ticket(const Flow *flow, ExampleParser *parser, PartFeed *feed) {
    Ticket *ticket = NEW(Ticket);
    Record record = part_feed_next_record(feed, &ticket->lacking);
    ticket->at = record.at;
    ticket->part = feed->part;
    ticket->ends_part = part_feed_is_at_end(feed);
    ticket->bytes = KIB;
    Error reason;
    if (example_parse(parser, &record, &ticket->example, &reason)) {
        keep_lacking_rows(ticket);
        ticket->steering = row_steering_create(flow->teacher, &ticket->example);
        make_rows(ticket);
        share_out_query_ids(ticket, flow->rules.query_count);
        ticket->starts_turn = ticket->example.messages && !ticket->example.continues_turn;
        row_details_take(&ticket->example, &ticket->details);
        ticket->bytes += (int64_t)(record.json.size + ticket->details.capacity) +
                         ticket->row_count * (int64_t)(sizeof(Row) + sizeof(ExampleRow));
    } else {
        ticket->reject = string_copy(reason.message);
    }
    return ticket;
}

static void pass_on(const Flow *flow, Ticket *ticket, const Ticket *next) {
    if (ticket) {
        note_forks(ticket, next);
        queue_push(flow->parsed, ticket, queue_weight(ticket));
    }
}

void *flow_read(void *argument) {
    const Flow *flow = argument;
    pulse_start(flow->leader->name, "tokenising");
    Error error;
    ExampleParser *parser = example_parser_create(&flow->rules, &error);
    if (!parser) {
        supervisor_fail(EXIT_REFUSED, "", &error);
    }
    PartFeed feed = {.worker = flow->leader->place->address.worker};
    while (part_feed_next_part(&feed)) {
        double work_left = (double)feed.work;
        if (part_feed_is_at_end(&feed)) {
            pass_on(flow, make_empty_ticket(&feed), NULL);
        }
        Ticket *held = NULL; /* until the next is known */
        while (!part_feed_is_at_end(&feed)) {
            size_t start = feed.cursor;
            Ticket *ticket = make_ticket(flow, parser, &feed);
            double share = (double)(feed.cursor - start) / (double)(feed.parcel.size - start);
            ticket->work = take_work(ticket, &feed, share, &work_left);
            pass_on(flow, held, ticket);
            held = ticket;
            pulse_beat();
        }
        pass_on(flow, held, NULL);
    }
    queue_close(flow->parsed);
    example_parser_free(parser);
    pulse_stop();
    return NULL;
}
