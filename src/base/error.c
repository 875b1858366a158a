#include "llmbatch/base/error.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void (*die_handler)(const char *message);

/* A message too long for an Error is cut. */
__attribute__((format(printf, 3, 0))) static void compose(Error *error, const char *cause,
                                                          const char *format, va_list arguments) {
    Error fresh = {0}; /* the arguments may point into `error` */
    int length = vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    size_t used = length < 0 ? 0 : MIN((size_t)length, sizeof fresh.message - 1);
    fresh.message[used] = '\0';
    if (*cause && snprintf(fresh.message + used, sizeof fresh.message - used, ": %s", cause) < 0) {
        fresh.message[used] = '\0';
    }
    *error = fresh;
}

void error_set(Error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    compose(error, "", format, arguments);
    va_end(arguments);
}

void error_set_errno(Error *error, const char *format, ...) {
    char storage[128];
    int code = errno;
    const char *cause = strerror_r(code, storage, sizeof storage);
    va_list arguments;
    va_start(arguments, format);
    compose(error, cause, format, arguments);
    va_end(arguments);
    error->system_code = code;
}

void error_add_context(Error *error, const char *format, ...) {
    int code = error->system_code;
    va_list arguments;
    va_start(arguments, format);
    compose(error, error->message, format, arguments);
    va_end(arguments);
    error->system_code = code;
}

void die(const char *format, ...) {
    Error error;
    va_list arguments;
    va_start(arguments, format);
    compose(&error, "", format, arguments);
    va_end(arguments);
    if (die_handler) {
        die_handler(error.message);
    }
    /* Not through the log, which allocates. */
    for (char *next = error.message; *next; next++) {
        if (!isprint((unsigned char)*next)) {
            *next = '?';
        }
    }
    (void)fprintf(stderr, "llmbatch: error: %s\n", error.message);
    _exit(EXIT_FAILED);
}

void die_through(void (*handler)(const char *message)) {
    die_handler = handler;
}
