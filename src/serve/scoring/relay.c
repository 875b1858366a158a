/* To the leader goes a RowMessage and the arrays of its row. Back come its ReplicaLimits, once,
 * and then a RowMessage and the scores. An empty message is the last in either direction. */
#include "relay.h"

#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"

typedef struct {
    Row *original;
    RowShape shape;
    int32_t common_tokens;
    SequenceState state;
    ReplicaWork work;
} RowMessage;

struct Relay {
    int32_t peer;
    int channel;
    RowQueues queues;
    Router *router; /* NULL at the leader's end */
    int32_t replica;
    pthread_t sender, receiver;
};

/* False for the last message. */
static bool receive(const Relay *relay, Buffer *message, RowMessage *head) {
    (void)world_receive(relay->peer, relay->channel, message);
    if (message->size > 0) {
        memcpy(head, message->data, sizeof *head);
    }
    return message->size > 0;
}

static void *send_rows(void *argument) {
    const Relay *relay = argument;
    Buffer message = {0};
    for (Row *row; (row = queue_pop(relay->queues.given));) {
        size_t count = (size_t)row->shape.token_count;
        RowMessage head = {
            .original = row, .shape = row->shape, .common_tokens = row->common_tokens};
        buffer_append(&message, &head, sizeof head);
        buffer_append(&message, row->tokens, count * sizeof *row->tokens);
        buffer_append(&message, row->is_target, count * sizeof *row->is_target);
        buffer_append(&message, row->query_ids.items, row->query_ids.count * sizeof(int32_t));
        world_send(relay->peer, relay->channel, message.data, message.size);
        buffer_truncate(&message, 0);
    }
    world_send(relay->peer, relay->channel, NULL, 0);
    buffer_free(&message);
    return NULL;
}

static void *receive_rows(void *argument) {
    const Relay *relay = argument;
    Buffer message = {0};
    for (RowMessage head; receive(relay, &message, &head);) {
        size_t count = (size_t)head.shape.token_count;
        const char *tokens = message.data + sizeof head;
        const char *marks = tokens + count * sizeof(int32_t);
        const char *query_ids = marks + count * sizeof(bool);
        size_t queries = (size_t)head.shape.target_count * (size_t)head.shape.query_count;
        Row *row = NEW(Row);
        *row = row_create(head.shape);
        row->original = head.original;
        row->common_tokens = head.common_tokens;
        memcpy(row->tokens, tokens, count * sizeof *row->tokens);
        memcpy(row->is_target, marks, count * sizeof *row->is_target);
        row->query_ids =
            (TokenList){duplicate(query_ids, queries * sizeof(int32_t)), queries, queries};
        queue_push(relay->queues.given, row, 0);
    }
    queue_close(relay->queues.given);
    buffer_free(&message);
    return NULL;
}

static void *send_scores(void *argument) {
    const Relay *relay = argument;
    for (Row *row; (row = queue_pop(relay->queues.scored));) {
        RowMessage head = {
            .original = row->original, .state = row->sequence.state, .work = row->work};
        Buffer message = {0};
        buffer_append(&message, &head, sizeof head);
        buffer_append(&message, row->scores, row_score_bytes(row));
        row_clear(row);
        free(row);
        world_send(relay->peer, relay->channel, message.data, message.size);
        buffer_free(&message);
    }
    world_send(relay->peer, relay->channel, NULL, 0);
    return NULL;
}

static void *receive_scores(void *argument) {
    const Relay *relay = argument;
    Buffer message = {0};
    ReplicaLimits limits;
    (void)world_receive(relay->peer, relay->channel, &message);
    memcpy(&limits, message.data, sizeof limits);
    router_enlist(relay->router, relay->replica, limits);
    for (RowMessage head; receive(relay, &message, &head); buffer_free(&message)) {
        Row *row = head.original;
        row->scores = duplicate(message.data + sizeof head, row_score_bytes(row));
        row->sequence.state = head.state;
        row->work = head.work;
        queue_push(relay->queues.scored, row, 0);
    }
    buffer_free(&message);
    return NULL;
}

Relay *relay_to_leader(Router *router, int32_t replica, WorkerAddress leader) {
    Relay *relay = NEW(Relay);
    *relay = (Relay){.peer = leader.rank,
                     .channel = CHANNEL_ROWS + leader.worker,
                     .queues = router_queues(router, replica),
                     .router = router,
                     .replica = replica};
    relay->sender = thread_start("send rows", send_rows, relay);
    relay->receiver = thread_start("receive scores", receive_scores, relay);
    return relay;
}

Relay *relay_to_router(WorkerAddress leader, ReplicaLimits limits, RowQueues *queues) {
    *queues = (RowQueues){.given = queue_create(0), .scored = queue_create(0)};
    Relay *relay = NEW(Relay);
    *relay = (Relay){.channel = CHANNEL_ROWS + leader.worker, .queues = *queues};
    world_send(relay->peer, relay->channel, &limits, sizeof limits);
    relay->sender = thread_start("send scores", send_scores, relay);
    relay->receiver = thread_start("receive rows", receive_rows, relay);
    return relay;
}

void relay_finish(Relay *relay) {
    if (!relay) {
        return;
    }
    PulseState before = pulse_enter(PULSE_RESTING);
    thread_join(relay->sender);
    thread_join(relay->receiver);
    pulse_enter(before);
    if (!relay->router) {
        queue_free(relay->queues.given);
        queue_free(relay->queues.scored);
    }
    free(relay);
}
