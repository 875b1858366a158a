/* Errors as messages for the user.
 *
 * A function that can fail takes an Error last, and returns false or NULL after filling it. A
 * message starts in lower case, has no final full stop, and names the cause and, if there is one,
 * the cure. Errors own no memory. */
#ifndef LLMBATCH_BASE_ERROR_H
#define LLMBATCH_BASE_ERROR_H

#include "llmbatch/base/common.h"

typedef enum {
    EXIT_DONE = 0,
    EXIT_FAILED = 1,   /* while running; finished parts are safe */
    EXIT_REFUSED = 2,  /* before any work */
    EXIT_REJECTS = 3,  /* done, with more rejects than allowed */
    EXIT_STOPPED = 75, /* by a signal; the same command resumes */
} ExitCode;

typedef struct {
    char message[2048];
    /* errno, if a call to the system failed, and otherwise 0. Such a failure may pass, and says
     * nothing about what a file holds, or whether there is one. */
    int system_code;
} Error;

void error_set(Error *error, const char *format, ...) PRINTF_LIKE(2);

/* Ends the message with ": " and the text of errno, which becomes the system_code. */
void error_set_errno(Error *error, const char *format, ...) PRINTF_LIKE(2);

/* Puts the context and ": " before the message that is there. The system_code stays. */
void error_add_context(Error *error, const char *format, ...) PRINTF_LIKE(2);

/* The same three as expressions that are false: `return FAIL(error, ...)`. */
#define FAIL(...) (error_set(__VA_ARGS__), false)
#define FAIL_ERRNO(...) (error_set_errno(__VA_ARGS__), false)
#define FAIL_WITHIN(...) (error_add_context(__VA_ARGS__), false)

/* Ends the process with EXIT_FAILED, from any thread. For what no caller could mend: host memory
 * that ran out, a failed lock, a broken invariant. */
NO_RETURN void die(const char *format, ...) PRINTF_LIKE(1);

/* Has die() call `handler` first, so that a job can end its other ranks. */
void die_through(void (*handler)(const char *message));

/* An invariant. The condition is evaluated once, in every build. */
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : die("internal error at %s:%d: %s", __FILE__, __LINE__, #condition))

#endif
