/* What the unit test programs share. Each defines unit_suite(); unit.c has their main(). */
#ifndef LLMBATCH_TESTS_UNIT_H
#define LLMBATCH_TESTS_UNIT_H

#include <check.h>
#include <math.h>

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

/* Adds the program's tests, and returns its name. */
const char *unit_suite(TCase *tests);

/* A folder of the running test's own, removed after it. */
const char *unit_folder(void);

/* Writes a file there and returns its path, which the caller frees. */
char *unit_write_file(const char *name, Text content);

/* The same for a path whose folders are yet to be made, as in a stand-in for /sys. */
void unit_write_below(const char *name, const char *content);

#define assert_ok(call, error) ck_assert_msg(call, "%s", (error).message)
#define assert_contains(text, part) ck_assert_msg(strstr(text, part), "'%s' lacks '%s'", text, part)

/* Unlike Check's own, these cost nothing while they hold, so that loops can afford them. */
#define assert_that(condition) ((condition) ? (void)0 : ck_abort_msg("not so: %s", #condition))

#define assert_near(value, expected, tolerance)                                                    \
    ((value) == (expected) || fabs((double)(value) - (expected)) <= (tolerance)                    \
         ? (void)0                                                                                 \
         : ck_abort_msg("%s is %.9g, not %.9g", #value, (double)(value), (double)(expected)))

#endif
