#include <fcntl.h>
#include <unistd.h>

#include "../../src/job/flow/spool.h"
#include "unit.h"

enum { LOGS = 5, TARGETS = 700 };

typedef struct {
    int64_t target_bytes;
    int32_t next;
} Expectation;

/* Each target holds its number at both ends. */
static bool check_targets(void *context, const void *packed, int64_t count, Error *error) {
    Expectation *expected = context;
    for (int64_t i = 0; i < count; i++, expected->next++) {
        const char *target = (const char *)packed + i * expected->target_bytes;
        if (memcmp(target, &expected->next, 4) != 0 ||
            memcmp(target + expected->target_bytes - 4, &expected->next, 4) != 0) {
            return FAIL(error, "target %d came back changed", expected->next);
        }
    }
    return true;
}

static void fill_and_drain(Spool *spool, int64_t target_bytes, int32_t count) {
    TargetLog logs[LOGS] = {0};
    Error error;
    for (int32_t i = 0; i < count * LOGS; i++) {
        int32_t number = i % LOGS * count + i / LOGS;
        char *target = spool_append(spool, &logs[i % LOGS], count, &error);
        assert_ok(target, error);
        memcpy(target, &number, 4);
        memcpy(target + target_bytes - 4, &number, 4);
    }
    for (int32_t log = LOGS - 1; log >= 0; log--) {
        assert_ok(spool_seal(spool, &logs[log], &error), error);
        Expectation expected = {target_bytes, log * count};
        assert_ok(spool_drain(spool, &logs[log], check_targets, &expected, &error), error);
        ck_assert_int_eq(expected.next, (log + 1) * count);
    }
}

START_TEST(targets_come_back_in_order_from_memory_or_from_the_scratch_file) {
    const int64_t sizes[] = {20, 400, 100000};
    const int64_t budgets[] = {0, 300 * KIB, GIB};
    int64_t target_bytes = sizes[_i % 3];
    Spool *spool = spool_create(unit_folder(), target_bytes, budgets[_i / 3]);
    for (int round = 0; round < 2; round++) {
        fill_and_drain(spool, target_bytes, target_bytes > 64 * KIB ? 9 : TARGETS);
    }
    spool_free(spool);
}
END_TEST

START_TEST(only_what_exceeds_the_budget_needs_the_scratch_file) {
    Spool *spool = spool_create("/nowhere/at/all", 64 * KIB, MIB);
    TargetLog log = {0};
    Error error;
    while (spool_append(spool, &log, 100, &error)) {
    }
    ck_assert_int_eq(log.count, 17);
    assert_contains(error.message, "/nowhere/at/all");
    assert_ok(spool_drain(spool, &log, NULL, NULL, &error), error);
    spool_free(spool);
}
END_TEST

START_TEST(rows_of_a_single_page_leave_memory_too) {
    Spool *spool = spool_create(unit_folder(), KIB, 0);
    TargetLog log = {0};
    Error error;
    assert_ok(spool_append(spool, &log, 3, &error) && spool_seal(spool, &log, &error), error);
    ck_assert_ptr_null(log.pages.items[0].memory);
    assert_ok(spool_drain(spool, &log, NULL, NULL, &error), error);
    spool_free(spool);
}
END_TEST

START_TEST(a_write_that_the_file_system_lost_later_is_noticed) {
    Spool *spool = spool_create(unit_folder(), KIB, 0);
    TargetLog log = {0};
    Error error;
    char *target = spool_append(spool, &log, 1, &error);
    assert_ok(target, error);
    target[KIB / 2] = 1;
    /* The scratch file has no name, but gets the lowest free descriptor. */
    int scratch = open("/dev/null", O_RDONLY | O_CLOEXEC);
    ck_assert_int_eq(close(scratch), 0);
    assert_ok(spool_seal(spool, &log, &error), error);
    ck_assert(ftruncate(scratch, 0) == 0 && ftruncate(scratch, KIB) == 0);
    ck_assert(!spool_drain(spool, &log, check_targets, &(Expectation){KIB, 0}, &error));
    assert_contains(error.message, "lost what was written");
    spool_free(spool);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, a_write_that_the_file_system_lost_later_is_noticed);
    tcase_add_test(tests, rows_of_a_single_page_leave_memory_too);
    tcase_add_loop_test(tests, targets_come_back_in_order_from_memory_or_from_the_scratch_file, 0,
                        9);
    tcase_add_test(tests, only_what_exceeds_the_budget_needs_the_scratch_file);
    return "spool";
}
