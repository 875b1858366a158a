#include "llmbatch/base/thread_pool.h"

#include <sched.h>
#include <stdatomic.h>

#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"

/* A forward pass runs loops microseconds apart, which is less than a sleep and wake-up costs. */
static const double spin_seconds = 100e-6;

typedef struct {
    ThreadPool *pool;
    pthread_t thread;
    int index;
} Helper;

struct ThreadPool {
    int size;
    Helper *helpers;
    pthread_mutex_t mutex;
    pthread_cond_t loop_started;
    /* The fields below change only under the mutex while no helper is inside a loop. */
    PoolTask *task; /* NULL between loops */
    void *context;
    int64_t task_count;
    bool closing;
    atomic_uint_fast64_t loops_started;
    atomic_int_fast64_t next_task;
    atomic_int helpers_inside;
};

static void take_tasks(ThreadPool *pool, PoolTask *task, int thread) {
    for (int64_t next; (next = atomic_fetch_add(&pool->next_task, 1)) < pool->task_count;) {
        task(pool->context, next, thread);
    }
}

static void *help(void *argument) {
    const Helper *helper = argument;
    ThreadPool *pool = helper->pool;
    for (uint64_t seen = 0;;) {
        double since = clock_seconds();
        while (atomic_load(&pool->loops_started) == seen &&
               clock_seconds() - since < spin_seconds) {
            REQUIRE(sched_yield() == 0);
        }
        mutex_lock(&pool->mutex);
        while (atomic_load(&pool->loops_started) == seen && !pool->closing) {
            condition_wait(&pool->loop_started, &pool->mutex);
        }
        seen = atomic_load(&pool->loops_started);
        bool closing = pool->closing;
        PoolTask *task = pool->task;
        atomic_fetch_add(&pool->helpers_inside, task != NULL);
        mutex_unlock(&pool->mutex);
        if (closing) {
            return NULL;
        }
        if (task) {
            take_tasks(pool, task, helper->index);
            atomic_fetch_sub(&pool->helpers_inside, 1);
        }
    }
}

ThreadPool *thread_pool_create(int size) {
    if (size <= 1) {
        return NULL;
    }
    ThreadPool *pool = NEW(ThreadPool);
    *pool = (ThreadPool){.size = size,
                         .helpers = NEW_ARRAY(Helper, size - 1),
                         .mutex = PTHREAD_MUTEX_INITIALIZER,
                         .loop_started = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < size - 1; i++) {
        pool->helpers[i] = (Helper){.pool = pool, .index = i + 1};
        pool->helpers[i].thread = thread_start("pool", help, &pool->helpers[i]);
    }
    return pool;
}

void thread_pool_free(ThreadPool *pool) {
    if (!pool) {
        return;
    }
    mutex_lock(&pool->mutex);
    pool->closing = true;
    condition_wake_all(&pool->loop_started);
    mutex_unlock(&pool->mutex);
    for (int i = 0; i < pool->size - 1; i++) {
        thread_join(pool->helpers[i].thread);
    }
    free(pool->helpers);
    free(pool);
}

int thread_pool_size(const ThreadPool *pool) {
    return pool ? pool->size : 1;
}

void thread_pool_start(ThreadPool *pool, int64_t count, PoolTask *task, void *context) {
    if (!pool) {
        for (int64_t i = 0; i < count; i++) {
            task(context, i, 0);
        }
        return;
    }
    REQUIRE(!pool->task);
    mutex_lock(&pool->mutex);
    pool->task = task;
    pool->context = context;
    pool->task_count = count;
    atomic_store(&pool->next_task, 0);
    atomic_fetch_add(&pool->loops_started, 1);
    condition_wake_all(&pool->loop_started);
    mutex_unlock(&pool->mutex);
}

void thread_pool_finish(ThreadPool *pool) {
    if (!pool || !pool->task) {
        return;
    }
    take_tasks(pool, pool->task, 0);

    /* Close the loop first: a helper that got no CPU in time must not be waited for. */
    mutex_lock(&pool->mutex);
    pool->task = NULL;
    mutex_unlock(&pool->mutex);
    for (double since = clock_seconds(); atomic_load(&pool->helpers_inside) > 0;) {
        poll_pause(since);
    }
}

void thread_pool_run(ThreadPool *pool, int64_t count, PoolTask *task, void *context) {
    ThreadPool *used = count > 1 ? pool : NULL;
    thread_pool_start(used, count, task, context);
    thread_pool_finish(used);
}
