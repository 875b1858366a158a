/* A parallel loop. One thread at a time may use a pool; NULL is a pool of the caller alone. */
#ifndef LLMBATCH_BASE_THREAD_POOL_H
#define LLMBATCH_BASE_THREAD_POOL_H

#include "llmbatch/base/common.h"

typedef struct ThreadPool ThreadPool;

/* `thread` is below thread_pool_size() and indexes scratch memory. Which thread gets which task
 * varies, so results must not depend on it. */
typedef void PoolTask(void *context, int64_t task, int thread);

/* `size` counts the caller, who takes tasks too. */
ThreadPool *thread_pool_create(int size);
void thread_pool_free(ThreadPool *pool);
int thread_pool_size(const ThreadPool *pool);

/* Returns once tasks 0 to count-1 have all run. */
void thread_pool_run(ThreadPool *pool, int64_t count, PoolTask *task, void *context);

/* The same in two halves, between which the caller is free for other work. A NULL pool runs every
 * task in the first. The second takes what tasks are left, and does nothing without a loop. */
void thread_pool_start(ThreadPool *pool, int64_t count, PoolTask *task, void *context);
void thread_pool_finish(ThreadPool *pool);

#endif
