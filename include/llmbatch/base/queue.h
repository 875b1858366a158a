/* A bounded first-in first-out queue of pointers between threads.
 * Items have weights. An empty queue takes any item, so one above the capacity still passes. */
#ifndef LLMBATCH_BASE_QUEUE_H
#define LLMBATCH_BASE_QUEUE_H

#include "llmbatch/base/common.h"

typedef struct Queue Queue;

Queue *queue_create(int64_t capacity);

/* The queue must be empty. Accepts NULL. */
void queue_free(Queue *queue);

/* Waits for room, and passes the item's ownership to whoever pops it. */
void queue_push(Queue *queue, void *item, int64_t weight);

/* Says that nothing more will be pushed. */
void queue_close(Queue *queue);

/* Waits for an item; NULL once the queue is closed and empty. */
void *queue_pop(Queue *queue);

/* NULL whenever the queue is empty. */
void *queue_try_pop(Queue *queue);

#endif
