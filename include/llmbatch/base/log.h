/* Messages on standard error, from any thread. Each is one write, so that lines of several ranks
 * do not mix, and one line: its control characters are escaped, so that no text of a user's can
 * pass for a message. */
#ifndef LLMBATCH_BASE_LOG_H
#define LLMBATCH_BASE_LOG_H

#include "llmbatch/base/common.h"

void log_info(const char *format, ...) PRINTF_LIKE(1);
void log_warning(const char *format, ...) PRINTF_LIKE(1);
void log_error(const char *format, ...) PRINTF_LIKE(1);

/* Keeps line feeds, so it is only for text that holds no path or other words of a user's. */
void log_info_lines(const char *format, ...) PRINTF_LIKE(1);

/* The width of standard error in columns, or 0 if it is not a terminal. */
int log_terminal_width(void);

/* Draws a line that the next message of any kind replaces. For a terminal only. */
void log_transient(const char *line);

/* A quantity as people read it; `.text` lives to the end of the caller's full expression. */
typedef struct {
    char text[32];
} Readable;

Readable readable_count(int64_t count);    /* 1,234,567 */
Readable readable_bytes(int64_t bytes);    /* 1.2 MiB */
Readable readable_seconds(double seconds); /* 4.2 s, 3m05s, 2h07m */

/* "s" unless `count` is 1. */
static inline const char *plural(int64_t count) {
    return count == 1 ? "" : "s";
}

#endif
