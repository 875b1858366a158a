#include <stdatomic.h>

#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/world.h"
#include "members.h"
#include "unit.h"

/* None, fewer than the members, uneven slices, and more than MPI sends eagerly. */
static const size_t counts[] = {0, 1, 2, 7, 100003, 5};

/* Of such different sizes that the order of additions shows in the sum. */
static float addend(int member, size_t index) {
    return ldexpf(random_uniform((uint64_t)member, (uint32_t)index) - 0.5F, member * 7 % 11);
}

static void sum_floats(Group *group, void *context) {
    (void)context;
    for (size_t c = 0; c < COUNT_OF(counts); c++) {
        float *values = NEW_ARRAY(float, counts[c]);
        for (size_t i = 0; i < counts[c]; i++) {
            values[i] = addend(group_index(group), i);
        }
        group_sum_floats(group, values, counts[c]);
        for (size_t i = 0; i < counts[c]; i++) {
            float expected = 0;
            for (int member = 0; member < group_size(group); member++) {
                expected += addend(member, i);
            }
            assert_that(values[i] == expected);
        }
        free(values);
    }
}

static void sum_integers(Group *group, void *context) {
    (void)context;
    uint64_t size = (uint64_t)group_size(group);
    for (size_t c = 0; c < COUNT_OF(counts); c++) {
        uint64_t *values = NEW_ARRAY(uint64_t, counts[c]);
        for (size_t i = 0; i < counts[c]; i++) {
            values[i] = ((uint64_t)group_index(group) << 58) + UINT32_MAX + i;
        }
        group_sum_integers(group, values, counts[c]);
        for (size_t i = 0; i < counts[c]; i++) {
            assert_that(values[i] == (size * (size - 1) / 2 << 58) + size * (UINT32_MAX + i));
        }
        free(values);
    }
}

static void share_bytes(Group *group, void *context) {
    (void)context;
    size_t size = (size_t)group_size(group);
    for (size_t c = 0; c < COUNT_OF(counts); c++) {
        size_t bytes = counts[c];
        uint8_t *mine = allocate(bytes, 1);
        uint8_t *all = allocate(bytes, size);
        for (size_t i = 0; i < bytes; i++) {
            mine[i] = (uint8_t)(((size_t)group_index(group) * bytes + i) % 251);
        }
        group_all_gather(group, mine, all, bytes);
        for (size_t i = 0; i < size * bytes; i++) {
            assert_that(all[i] == i % 251);
        }
        group_broadcast(group, mine, bytes);
        assert_that(memcmp(mine, all, bytes) == 0);
        free(all), free(mine);
    }
}

static void find_minimum(Group *group, void *context) {
    ck_assert_int_eq(group_size(group), *(int *)context);
    for (int least = 0; least < group_size(group); least++) {
        int64_t value = group_index(group) == least ? INT64_MIN + least : group_index(group);
        ck_assert_int_eq(group_minimum(group, value), INT64_MIN + least);
    }
}

/* The last member sets out only when the first can go no further. */
static void keep_pace(Group *group, void *context) {
    atomic_int *begun = context;
    int own = group_index(group);
    int last = group_size(group) - 1;
    if (own == last) {
        for (double since = clock_seconds(); atomic_load(&begun[0]) <= GROUP_PACE;) {
            poll_pause(since);
        }
        sleep_seconds(0.05);
    }
    for (int call = 1; call <= 20 * GROUP_PACE; call++) {
        atomic_store(&begun[own], call);
        group_keep_pace(group);
        for (int member = 0; member <= last; member++) {
            assert_that(atomic_load(&begun[member]) >= call - GROUP_PACE);
        }
    }
}

START_TEST(no_thread_runs_far_ahead) {
    for (int size = 4; size >= 2; size--) {
        atomic_int begun[4] = {0};
        members_run(size, keep_pace, begun);
    }
}
END_TEST

typedef struct {
    Group *group;
    int *value;
} Broadcast;

static void *broadcast_value(void *argument) {
    const Broadcast *broadcast = argument;
    sleep_seconds(group_index(broadcast->group) == 0 ? 0.05 : 0);
    group_broadcast(broadcast->group, broadcast->value, sizeof *broadcast->value);
    return NULL;
}

/* Two groups of the same two workers. One sends in one order and the other receives in the
 * opposite, so messages that shared a channel would cross. */
static void cross_messages(Group *first, void *context) {
    (void)context;
    const WorkerAddress members[] = {{.worker = 0}, {.worker = 1}};
    bool sends = group_index(first) == 0;
    Group *second = group_create(1, members, 2, group_index(first));
    int values[2] = {sends ? 10 : 0, sends ? 20 : 0};
    Broadcast other = {second, &values[1]};
    pthread_t thread = thread_start("second", broadcast_value, &other);
    sleep_seconds(sends ? 0 : 0.05);
    group_broadcast(first, &values[0], sizeof *values);
    thread_join(thread);
    assert_that(values[0] == 10 && values[1] == 20);
    group_free(second);
}

START_TEST(a_workers_groups_keep_their_messages_apart) {
    members_run(2, cross_messages, NULL);
}
END_TEST

START_TEST(groups_of_one_to_five_threads) {
    MemberMain *const checks[] = {sum_floats, sum_integers, share_bytes, find_minimum};
    for (int size = 1; size <= 5; size++) {
        members_run(size, checks[_i], &size);
    }
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, groups_of_one_to_five_threads, 0, 4);
    tcase_add_test(tests, no_thread_runs_far_ahead);
    tcase_add_test(tests, a_workers_groups_keep_their_messages_apart);
    return "group";
}
