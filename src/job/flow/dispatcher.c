/* A parcel is a PartHead, then for each record a RecordHead, its LackingRows and its bytes. An
 * empty one says that no part is left. Every replica gets its first without asking, so that the
 * quickest to start cannot take all of a small job. */
#include "dispatcher.h"

#include <inttypes.h>

#include "../resume/input_scan.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"

#define CURE "restore it, or start again with --overwrite"

typedef struct {
    int64_t part, work, records;
} PartHead;

typedef struct {
    InputPosition at;
    int64_t size; /* -1: too large */
    int32_t lacking_rows;
    int32_t is_stored_row;
} RecordHead;

struct Dispatcher {
    const Options *options;
    const Claim *claim;
    const Layout *layout;
    pthread_t thread;
    RecordReader *reader;
    int64_t next_record, file; /* of the reader */
    size_t parts_sent;
    Buffer parcel;
    LackingRowList lacking; /* of the part in hand, under --after */
    size_t next_lacking;
};

/* Returns whether the record has anything to do. */
static bool pack_record(Dispatcher *dispatcher, const Record *record) {
    const LackingRowList *lacking = &dispatcher->lacking;
    size_t first = dispatcher->next_lacking;
    while (dispatcher->next_lacking < lacking->count &&
           lacking->items[dispatcher->next_lacking].record == record->at.record) {
        dispatcher->next_lacking++;
    }
    size_t count = dispatcher->next_lacking - first;
    if (dispatcher->claim->lacking && count == 0) {
        return false;
    }
    RecordHead head = {record->at, record->too_large ? -1 : (int64_t)record->json.size,
                       (int32_t)count, record->is_stored_row};
    buffer_append(&dispatcher->parcel, &head, sizeof head);
    if (count > 0) {
        buffer_append(&dispatcher->parcel, &lacking->items[first], count * sizeof(LackingRow));
    }
    buffer_append_text(&dispatcher->parcel, record->json);
    return true;
}

static bool pack_part(Dispatcher *dispatcher, int64_t part, Error *error) {
    const PartEdges *edges = &dispatcher->claim->manifest->parts[part];
    if ((edges->start.record != dispatcher->next_record || edges->start.file != dispatcher->file) &&
        !record_reader_seek(dispatcher->reader, edges->start, error)) {
        return false;
    }
    const Claim *claim = dispatcher->claim;
    dispatcher->next_lacking = 0;
    if (claim->lacking && !lacking_rows_read(claim->lacking, part, &dispatcher->lacking, error)) {
        return false;
    }
    PartHead head = {.part = part,
                     .work = lacking_rows_work(claim->lacking, claim->manifest, part)};
    buffer_append(&dispatcher->parcel, &head, sizeof head);
    uint64_t hash = 0;
    ReadStatus status = READ_RECORD;
    for (int64_t index = edges->start.record; index < edges->record_end; index++) {
        Record record;
        status = record_reader_next(dispatcher->reader, &record, error);
        if (status != READ_RECORD) {
            break;
        }
        head.records += pack_record(dispatcher, &record);
        hash = input_scan_hash_record(hash, &record);
        dispatcher->file = record.at.file;
        pulse_beat();
    }
    memcpy(dispatcher->parcel.data, &head, sizeof head);
    dispatcher->next_record = edges->record_end;
    /* The hash covers no record's number, so it may fit though the part's edges were moved. */
    if (status == READ_END && hash == edges->hash) {
        return FAIL(error,
                    "%s/" MANIFEST_NAME " is damaged: it gives part %" PRId64
                    " more records than the input has; restore it from a copy",
                    dispatcher->options->output, part);
    }
    return status != READ_FAILED && record_reader_confirm(dispatcher->reader, error) &&
           (hash == edges->hash ||
            FAIL(error,
                 "the input has changed since the job began, at or after line %" PRId64
                 " of %s; " CURE,
                 edges->start.line, dispatcher->options->operands.items[edges->start.file]));
}

/* A file of another size shows as a failed read, a cut archive, or a fault in the file after it. */
NO_RETURN static void fail_in_part(const Dispatcher *dispatcher, int64_t part, Error *error) {
    const Claim *claim = dispatcher->claim;
    const PartEdges *edges = &claim->manifest->parts[part];
    bool is_last = part + 1 == claim->manifest->part_count;
    int64_t end_file =
        is_last ? (int64_t)dispatcher->options->operands.count : edges[1].start.file + 1;
    if (!input_stamps_check_sizes(dispatcher->options, claim->stamps, edges->start.file, end_file,
                                  error)) {
        error_set(error, "the input has changed since the job began: %s; " CURE, error->message);
    }
    supervisor_fail(EXIT_FAILED, "", error);
}

/* Returns whether it had a part to send. */
static bool serve(Dispatcher *dispatcher, WorkerAddress leader) {
    buffer_truncate(&dispatcher->parcel, 0);
    bool has_part = dispatcher->parts_sent < dispatcher->claim->missing.count;
    if (has_part) {
        int64_t part = dispatcher->claim->missing.items[dispatcher->parts_sent++];
        Error error;
        if (!pack_part(dispatcher, part, &error)) {
            fail_in_part(dispatcher, part, &error);
        }
    }
    world_send(leader.rank, CHANNEL_PART + leader.worker, dispatcher->parcel.data,
               dispatcher->parcel.size);
    return has_part;
}

static void *dispatch(void *argument) {
    Dispatcher *dispatcher = argument;
    const Options *options = dispatcher->options;
    pulse_start("", "reading the input");
    Error error;
    dispatcher->reader = record_reader_set(
        record_reader_open(options->operands.items, options->operands.count, &error),
        options_reading(options, READ_HASHED));
    if (!dispatcher->reader) {
        supervisor_fail(EXIT_FAILED, "", &error);
    }
    int32_t busy = 0;
    for (size_t i = 0; i < dispatcher->layout->workers.count;
         i += (size_t)replica_workers(dispatcher->claim->size)) {
        busy += serve(dispatcher, dispatcher->layout->workers.items[i].address);
    }
    Buffer request = {0};
    while (busy > 0) {
        WorkerAddress leader = {.rank = world_receive(ANY_RANK, CHANNEL_PART_REQUEST, &request)};
        REQUIRE(request.size == sizeof leader.worker);
        memcpy(&leader.worker, request.data, request.size);
        busy -= !serve(dispatcher, leader);
    }
    buffer_free(&request);
    free(dispatcher->lacking.items);
    buffer_free(&dispatcher->parcel);
    record_reader_close(dispatcher->reader);
    pulse_stop();
    return NULL;
}

Dispatcher *dispatcher_start(const Options *options, const Claim *claim, const Layout *layout) {
    Dispatcher *dispatcher = NEW(Dispatcher);
    *dispatcher = (Dispatcher){.options = options, .claim = claim, .layout = layout};
    dispatcher->thread = thread_start("dispatcher", dispatch, dispatcher);
    return dispatcher;
}

void dispatcher_finish(Dispatcher *dispatcher) {
    if (dispatcher) {
        thread_join(dispatcher->thread);
        free(dispatcher);
    }
}

static const char *unpack(PartFeed *feed, size_t size) {
    REQUIRE(size <= feed->parcel.size - feed->cursor);
    feed->cursor += size;
    return feed->parcel.data + feed->cursor - size;
}

bool part_feed_next_part(PartFeed *feed) {
    if (feed->has_begun) {
        world_send(0, CHANNEL_PART_REQUEST, &feed->worker, sizeof feed->worker);
    }
    feed->has_begun = true;
    (void)world_receive(0, CHANNEL_PART + feed->worker, &feed->parcel);
    feed->cursor = 0;
    if (feed->parcel.size == 0) {
        buffer_free(&feed->parcel);
        return false;
    }
    PartHead head;
    memcpy(&head, unpack(feed, sizeof head), sizeof head);
    feed->part = head.part;
    feed->work = head.work;
    feed->records_left = head.records;
    return true;
}

Record part_feed_next_record(PartFeed *feed, LackingRowList *lacking) {
    RecordHead head;
    memcpy(&head, unpack(feed, sizeof head), sizeof head);
    for (int64_t i = 0; i < head.lacking_rows; i++) {
        LackingRow row;
        memcpy(&row, unpack(feed, sizeof row), sizeof row);
        ARRAY_PUSH(lacking, row);
    }
    feed->records_left--;
    size_t size = (size_t)MAX(head.size, 0);
    return (Record){.at = head.at,
                    .json = {unpack(feed, size), size},
                    .too_large = head.size < 0,
                    .is_stored_row = head.is_stored_row};
}

bool part_feed_is_at_end(const PartFeed *feed) {
    return feed->cursor == feed->parcel.size;
}
