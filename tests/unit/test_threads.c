/* The queue and the thread pool. */
#include <stdatomic.h>

#include "llmbatch/base/queue.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/base/thread_pool.h"
#include "unit.h"

START_TEST(a_queue_takes_one_heavy_item_and_drains_after_closing) {
    int item = 0;
    Queue *queue = queue_create(10);
    queue_push(queue, &item, 1000);
    queue_close(queue);
    ck_assert_ptr_eq(queue_pop(queue), &item);
    ck_assert_ptr_null(queue_pop(queue));
    queue_free(queue);
}
END_TEST

enum { ITEMS = 2000, WEIGHT = 3, ROOM = 4 };

typedef struct {
    Queue *queue;
    char items[ITEMS];
    atomic_int pushed;
} Flow;

static void *produce(void *argument) {
    Flow *flow = argument;
    for (int i = 0; i < ITEMS; i++) {
        queue_push(flow->queue, &flow->items[i], WEIGHT);
        flow->pushed++;
    }
    queue_close(flow->queue);
    return NULL;
}

START_TEST(a_queue_keeps_order_and_holds_the_producer_back) {
    Flow flow = {.queue = queue_create(WEIGHT * ROOM)};
    pthread_t producer = thread_start("producer", produce, &flow);
    for (double since = clock_seconds(); flow.pushed < ROOM;) {
        poll_pause(since);
    }
    sleep_seconds(0.02); /* time to overrun, if it could */
    for (int i = 0; i < ITEMS; i++) {
        assert_that(flow.pushed <= i + ROOM);
        assert_that(queue_pop(flow.queue) == &flow.items[i]);
    }
    ck_assert_ptr_null(queue_pop(flow.queue));
    thread_join(producer);
    queue_free(flow.queue);
}
END_TEST

enum { MAX_TASKS = 40, MAX_THREADS = 5 };

typedef struct {
    int size;
    atomic_int runs[MAX_TASKS];
    atomic_int busy[MAX_THREADS];
    atomic_int arrived;
} Loop;

static void count_run(void *context, int64_t task, int thread) {
    Loop *loop = context;
    assert_that(thread >= 0 && thread < loop->size && loop->busy[thread]++ == 0);
    loop->runs[task]++;
    loop->busy[thread]--;
}

START_TEST(a_pool_runs_every_task_once) {
    ThreadPool *pool = thread_pool_create(_i);
    ck_assert_int_eq(thread_pool_size(pool), MAX(_i, 1));
    for (int round = 0; round < 3000; round++) {
        Loop loop = {.size = thread_pool_size(pool)};
        thread_pool_run(pool, round % MAX_TASKS, count_run, &loop);
        for (int task = 0; task < MAX_TASKS; task++) {
            assert_that(loop.runs[task] == (task < round % MAX_TASKS));
        }
    }
    thread_pool_free(pool);
}
END_TEST

/* Ends only if every thread of the pool takes a task. The helpers finish last. */
static void meet(void *context, int64_t task, int thread) {
    Loop *loop = context;
    loop->arrived++;
    for (double since = clock_seconds(); loop->arrived < loop->size;) {
        poll_pause(since);
    }
    sleep_seconds(thread * 0.002);
    loop->runs[task]++;
}

START_TEST(a_pool_wakes_its_helpers_and_waits_for_them) {
    ThreadPool *pool = thread_pool_create(MAX_THREADS);
    for (int round = 0; round < 3; round++) {
        Loop loop = {.size = MAX_THREADS};
        sleep_seconds(0.01);
        thread_pool_run(pool, MAX_THREADS, meet, &loop);
        for (int task = 0; task < MAX_THREADS; task++) {
            ck_assert_int_eq(loop.runs[task], 1);
        }
    }
    thread_pool_free(pool);
}
END_TEST

START_TEST(a_started_loop_runs_without_its_caller) {
    ThreadPool *pool = thread_pool_create(_i);
    Loop loop = {.size = thread_pool_size(pool)};
    thread_pool_finish(pool);
    thread_pool_start(pool, MAX_TASKS, count_run, &loop);
    for (double since = clock_seconds(); loop.runs[MAX_TASKS - 1] == 0;) {
        poll_pause(since);
    }
    thread_pool_finish(pool);
    for (int task = 0; task < MAX_TASKS; task++) {
        ck_assert_int_eq(loop.runs[task], 1);
    }
    thread_pool_free(pool);
}
END_TEST

static void *measure_stack(void *bytes) {
    pthread_attr_t attributes;
    REQUIRE(pthread_getattr_np(pthread_self(), &attributes) == 0 &&
            pthread_attr_getstacksize(&attributes, bytes) == 0 &&
            pthread_attr_destroy(&attributes) == 0);
    return NULL;
}

static void *start_as_a_library_does(void *bytes) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, measure_stack, bytes) == 0);
    thread_join(thread);
    return NULL;
}

START_TEST(a_librarys_threads_get_a_full_stack_too) {
    pthread_attr_t small; /* what `ulimit -s unlimited` gives */
    REQUIRE(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, 2 * MIB) == 0 &&
            pthread_setattr_default_np(&small) == 0 && pthread_attr_destroy(&small) == 0);
    size_t bytes = 0;
    thread_join(thread_start("test", start_as_a_library_does, &bytes));
    ck_assert_uint_ge(bytes, 8 * MIB);
}
END_TEST

static void *await_closing(void *queue) {
    return queue_pop(queue);
}

START_TEST(a_join_gives_up_on_a_running_thread_only) {
    Queue *queue = queue_create(1);
    pthread_t thread = thread_start("test", await_closing, queue);
    ck_assert(!thread_join_within(thread, 0.01));
    queue_close(queue);
    ck_assert(thread_join_within(thread, 60));
    queue_free(queue);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, a_librarys_threads_get_a_full_stack_too);
    tcase_add_test(tests, a_join_gives_up_on_a_running_thread_only);
    tcase_add_test(tests, a_queue_takes_one_heavy_item_and_drains_after_closing);
    tcase_add_test(tests, a_queue_keeps_order_and_holds_the_producer_back);
    tcase_add_loop_test(tests, a_pool_runs_every_task_once, 0, MAX_THREADS + 1);
    tcase_add_test(tests, a_pool_wakes_its_helpers_and_waits_for_them);
    tcase_add_loop_test(tests, a_started_loop_runs_without_its_caller, 1, MAX_THREADS + 1);
    return "threads";
}
