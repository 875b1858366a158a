#include "llmbatch/base/queue.h"

#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"

typedef struct Entry {
    struct Entry *next;
    void *item;
    int64_t weight;
} Entry;

struct Queue {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    Entry *first, *last;
    int64_t weight, capacity;
    bool closed;
};

Queue *queue_create(int64_t capacity) {
    Queue *queue = NEW(Queue);
    *queue = (Queue){.mutex = PTHREAD_MUTEX_INITIALIZER,
                     .changed = PTHREAD_COND_INITIALIZER,
                     .capacity = capacity};
    return queue;
}

void queue_free(Queue *queue) {
    REQUIRE(!queue || !queue->first);
    free(queue);
}

static void await_change(Queue *queue) {
    PulseState before = pulse_enter(PULSE_RESTING);
    condition_wait(&queue->changed, &queue->mutex);
    pulse_enter(before);
}

void queue_push(Queue *queue, void *item, int64_t weight) {
    Entry *entry = NEW(Entry);
    *entry = (Entry){.item = item, .weight = weight};
    mutex_lock(&queue->mutex);
    while (queue->first && queue->weight + weight > queue->capacity) {
        await_change(queue);
    }
    if (queue->first) {
        queue->last->next = entry;
    } else {
        queue->first = entry;
    }
    queue->last = entry;
    queue->weight += weight;
    condition_wake_all(&queue->changed);
    mutex_unlock(&queue->mutex);
}

void queue_close(Queue *queue) {
    mutex_lock(&queue->mutex);
    queue->closed = true;
    condition_wake_all(&queue->changed);
    mutex_unlock(&queue->mutex);
}

static void *pop(Queue *queue, bool waits) {
    mutex_lock(&queue->mutex);
    while (waits && !queue->first && !queue->closed) {
        await_change(queue);
    }
    Entry *entry = queue->first;
    void *item = NULL;
    if (entry) {
        item = entry->item;
        queue->first = entry->next;
        queue->weight -= entry->weight;
        condition_wake_all(&queue->changed);
    }
    mutex_unlock(&queue->mutex);
    free(entry);
    return item;
}

void *queue_pop(Queue *queue) {
    return pop(queue, true);
}

void *queue_try_pop(Queue *queue) {
    return pop(queue, false);
}
