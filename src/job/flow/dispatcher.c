/* A parcel is a part's index, then a RecordHead and the bytes of each record. An empty one says
 * that no part is left. Every replica gets its first without asking, so that the quickest to start
 * cannot take all of a small job. */
#include "dispatcher.h"

#include <inttypes.h>

#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/input_scan.h"

typedef struct {
    InputPosition at;
    int64_t size; /* -1: too large */
} RecordHead;

struct Dispatcher {
    const Options *options;
    const Claim *claim;
    const Layout *layout;
    pthread_t thread;
    RecordReader *reader;
    int64_t next_record; /* of the reader */
    size_t parts_sent;
    Buffer parcel;
};

static bool pack_part(Dispatcher *dispatcher, int64_t part, Error *error) {
    const PartEdges *edges = &dispatcher->claim->manifest->parts[part];
    if (edges->start.record != dispatcher->next_record &&
        !record_reader_seek(dispatcher->reader, edges->start, error)) {
        return false;
    }
    buffer_append(&dispatcher->parcel, &part, sizeof part);
    uint64_t hash = 0;
    ReadStatus status = READ_RECORD;
    for (int64_t index = edges->start.record; index < edges->record_end; index++) {
        Record record;
        status = record_reader_next(dispatcher->reader, &record, error);
        if (status != READ_RECORD) {
            break;
        }
        RecordHead head = {record.at, record.too_large ? -1 : (int64_t)record.json.size};
        buffer_append(&dispatcher->parcel, &head, sizeof head);
        buffer_append_text(&dispatcher->parcel, record.json);
        hash = input_scan_hash_record(hash, &record);
        pulse_beat();
    }
    dispatcher->next_record = edges->record_end;
    return status != READ_FAILED &&
           (hash == edges->hash ||
            FAIL(error,
                 "the input has changed since the job began, at or after line %" PRId64
                 " of %s; restore it, or start again with --overwrite",
                 edges->start.line, dispatcher->options->operands.items[edges->start.file]));
}

/* Returns whether it had a part to send. */
static bool serve(Dispatcher *dispatcher, WorkerAddress leader) {
    buffer_truncate(&dispatcher->parcel, 0);
    bool has_part = dispatcher->parts_sent < dispatcher->claim->missing.count;
    Error error;
    if (has_part &&
        !pack_part(dispatcher, dispatcher->claim->missing.items[dispatcher->parts_sent++],
                   &error)) {
        supervisor_fail(EXIT_FAILED, "", &error);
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
    dispatcher->reader =
        record_reader_open(options->operands.items, options->operands.count, &error);
    if (!dispatcher->reader) {
        supervisor_fail(EXIT_FAILED, "", &error);
    }
    int32_t busy = 0;
    for (size_t i = 0; i < dispatcher->layout->workers.count;
         i += (size_t)dispatcher->claim->shards) {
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
    memcpy(&feed->part, unpack(feed, sizeof feed->part), sizeof feed->part);
    return true;
}

Record part_feed_next_record(PartFeed *feed) {
    RecordHead head;
    memcpy(&head, unpack(feed, sizeof head), sizeof head);
    size_t size = (size_t)MAX(head.size, 0);
    return (Record){.at = head.at, .json = {unpack(feed, size), size}, .too_large = head.size < 0};
}

bool part_feed_is_at_end(const PartFeed *feed) {
    return feed->cursor == feed->parcel.size;
}
