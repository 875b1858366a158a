#include "json_output.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmbatch/store/manifest.h"

/* Each of these copies what starts at `at` and returns what follows it. */

static const char *copy_string(Buffer *buffer, const char *at) {
    static const struct {
        const char *bytes, *escape;
    } escaped[] = {{"\x7f", "\\u007f"},
                   {"\xc2\x85", "\\u0085"},
                   {"\xe2\x80\xa8", "\\u2028"},
                   {"\xe2\x80\xa9", "\\u2029"}};
    const char *copied = at++;
    while (*(at += strcspn(at, "\"\\\x7f\xc2\xe2")) != '"') {
        size_t step = *at == '\\' ? 2 : 1;
        for (size_t i = 0; i < COUNT_OF(escaped); i++) {
            if (strncmp(at, escaped[i].bytes, strlen(escaped[i].bytes)) == 0) {
                step = strlen(escaped[i].bytes);
                buffer_append(buffer, copied, (size_t)(at - copied));
                buffer_append_text(buffer, text_of(escaped[i].escape));
                copied = at + step;
            }
        }
        at += step;
    }
    buffer_append(buffer, copied, (size_t)(at + 1 - copied));
    return at + 1;
}

static const char *copy_number(Buffer *buffer, const char *at) {
    size_t length = strspn(at, "0123456789+-.e");
    if (strspn(at, "0123456789") == length) {
        buffer_append(buffer, at, length);
        return at + length;
    }
    double value = strtod(at, NULL);
    char digits[32];
    int precision = DBL_DIG;
    do {
        REQUIRE(snprintf(digits, sizeof digits, "%.*g", precision++, value) > 0);
    } while (precision <= DBL_DECIMAL_DIG && strtod(digits, NULL) != value);
    buffer_printf(buffer, "%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
    return at + length;
}

void json_write_line(Buffer *buffer, const json_t *value, size_t flags) {
    Buffer written = {0};
    json_write(&written, value, flags);
    for (const char *at = buffer_text(&written).data; *at;) {
        size_t plain = strcspn(at, "\"0123456789");
        buffer_append(buffer, at, plain);
        at += plain;
        if (*at) {
            at = *at == '"' ? copy_string(buffer, at) : copy_number(buffer, at);
        }
    }
    buffer_append(buffer, "\n", 1);
    buffer_free(&written);
}

json_t *json_stamped_object(const char *job_id) {
    json_t *object = json_pack("{ss si ss}", "format", FORMAT_NAME, "format_version",
                               FORMAT_VERSION, "job_id", job_id);
    REQUIRE(object);
    return object;
}

bool json_is_stamped(Text text) {
    static const char stamp[] = "\"format\": \"" FORMAT_NAME "\"";
    return memmem(text.data, MIN(text.size, 2 * sizeof stamp), stamp, strlen(stamp)) != NULL;
}
