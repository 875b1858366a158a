#include "llmbatch/base/log.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

static const char erase_line[] = "\r\033[K";
static atomic_bool transient_is_showing;

/* `breaks` has the characters at which a new line begins. */
static void emit(const char *label, const char *breaks, const char *format, va_list arguments) {
    char *message = NULL;
    REQUIRE(vasprintf(&message, format, arguments) >= 0);
    Buffer line = {0};
    buffer_printf(&line, "%sllmbatch: %s",
                  atomic_exchange(&transient_is_showing, false) ? erase_line : "", label);
    const char *rest = message;
    do {
        size_t length = strcspn(rest, breaks);
        buffer_append_visible(&line, (Text){rest, length});
        buffer_append(&line, "\n", 1);
        rest += length + (rest[length] != '\0');
    } while (*rest);
    (void)fputs(line.data, stderr); /* a lost message is no reason to end a job */
    buffer_free(&line);
    free(message);
}

#define DEFINE_LOG_LEVEL(name, label, breaks)                                                      \
    void name(const char *format, ...) {                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        emit(label, breaks, format, arguments);                                                    \
        va_end(arguments);                                                                         \
    }

DEFINE_LOG_LEVEL(log_info, "", "")
DEFINE_LOG_LEVEL(log_warning, "warning: ", "")
DEFINE_LOG_LEVEL(log_error, "error: ", "")
DEFINE_LOG_LEVEL(log_info_lines, "", "\n")

int log_terminal_width(void) {
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) {
        return 0;
    }
    return size.ws_col > 0 ? size.ws_col : 80;
}

void log_transient(const char *line) {
    (void)fprintf(stderr, "%s%s", erase_line, line);
    atomic_store(&transient_is_showing, true);
}

PRINTF_LIKE(1) static Readable readable(const char *format, ...) {
    Readable result;
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vsnprintf(result.text, sizeof result.text, format, arguments) >= 0);
    va_end(arguments);
    return result;
}

Readable readable_count(int64_t count) {
    if (count > -1000 && count < 1000) {
        return readable("%" PRId64, count);
    }
    return readable("%s,%03d", readable_count(count / 1000).text, abs((int)(count % 1000)));
}

Readable readable_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; fabs(amount) >= 1023.95 && unit + 1 < COUNT_OF(units); unit++) {
        amount /= 1024;
    }
    return readable("%.*f %s", unit > 0 ? 1 : 0, amount, units[unit]);
}

Readable readable_seconds(double seconds) {
    if (seconds < 59.95) {
        return readable("%.1f s", seconds);
    }
    int64_t whole = (int64_t)fmin(round(seconds), 1e15);
    if (whole < 3600) {
        return readable("%dm%02ds", (int)(whole / 60), (int)(whole % 60));
    }
    return readable("%" PRId64 "h%02dm", whole / 3600, (int)(whole / 60 % 60));
}
