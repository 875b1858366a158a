/* The reader thread: from the dispatcher's parts to tickets. */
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
    uint64_t key = random_key(random_key(0, (uint64_t)settings->seed), (uint64_t)ticket->at.record);
    for (int32_t i = 0; i < ticket->row_count; i++) {
        const ExampleRow *given = &example->rows.items[i];
        sequence.tokens = example->tokens.items + given->start;
        sequence.is_target = example->is_target + given->start;
        sequence.token_count = given->length;
        sequence.key = random_key(key, (uint64_t)given->sample);
        int32_t targets = sequence.max_new_tokens + example_given_targets(example, given);
        ticket->rows[i] =
            (Row){.sequence = sequence, .ticket = ticket, .given = given, .target_count = targets};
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
static double take_work(const Ticket *ticket, const PartEdges *part, double share_of_bytes_left,
                        double *work_left) {
    double share_of_records_left = 1 / (double)(part->record_end - ticket->at.record);
    bool generates = ticket->example.task == TASK_GENERATE;
    double work = *work_left * (generates ? share_of_records_left : share_of_bytes_left);
    *work_left -= work;
    return work;
}

static Ticket *make_ticket(const Flow *flow, ExampleParser *parser, PartFeed *feed) {
    Record record = part_feed_next_record(feed);
    Ticket *ticket = NEW(Ticket);
    ticket->at = record.at;
    ticket->part = feed->part;
    ticket->ends_part = part_feed_is_at_end(feed);
    ticket->bytes = KIB;
    Error reason;
    if (example_parse(parser, &record, &ticket->example, &reason)) {
        ticket->steering = row_steering_create(flow->teacher, &ticket->example);
        make_rows(ticket);
        ticket->starts_turn = ticket->example.messages && !ticket->example.continues_turn;
        row_details_take(&ticket->example, &ticket->details);
        ticket->bytes += (int64_t)(record.json.size + ticket->details.capacity) +
                         ticket->row_count * (int64_t)(sizeof(Row) + sizeof(ExampleRow));
    } else {
        ticket->reject = string_copy(reason.message);
    }
    return ticket;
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
        const PartEdges *part = &flow->manifest->parts[feed.part];
        double work_left = (double)part_work(part);
        while (!part_feed_is_at_end(&feed)) {
            size_t start = feed.cursor;
            Ticket *ticket = make_ticket(flow, parser, &feed);
            double share = (double)(feed.cursor - start) / (double)(feed.parcel.size - start);
            ticket->work = take_work(ticket, part, share, &work_left);
            queue_push(flow->parsed, ticket, queue_weight(ticket));
            pulse_beat();
        }
    }
    queue_close(flow->parsed);
    example_parser_free(parser);
    pulse_stop();
    return NULL;
}
