#include "llmbatch/base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"

char *buffer_extend(Buffer *buffer, size_t size) {
    REQUIRE(size < SIZE_MAX - buffer->size);
    size_t wanted = buffer->size + size + 1;
    if (!buffer->data || wanted > buffer->capacity) {
        buffer->data = array_grow(buffer->data, &buffer->capacity, wanted, 1);
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return added;
}

void buffer_append(Buffer *buffer, const void *data, size_t size) {
    char *added = buffer_extend(buffer, size);
    if (size > 0) {
        memcpy(added, data, size);
    }
}

void buffer_append_text(Buffer *buffer, Text text) {
    buffer_append(buffer, text.data, text.size);
}

void buffer_printf(Buffer *buffer, const char *format, ...) {
    char *string = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    REQUIRE(length >= 0);
    buffer_append(buffer, string, (size_t)length);
    free(string);
}

static bool reorders_or_breaks_lines(int32_t code) {
    return code == 0x061c || code == 0x200e || code == 0x200f ||
           (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

void buffer_append_visible(Buffer *buffer, Text text) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    for (size_t at = 0; at < text.size;) {
        int32_t code = 0;
        ptrdiff_t length = utf8proc_iterate(bytes + at, (ptrdiff_t)(text.size - at), &code);
        if (length < 0) {
            buffer_printf(buffer, "\\x%02x", bytes[at]);
            length = 1;
        } else if (code == '\n' || code == '\r' || code == '\t') {
            buffer_append(buffer, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t", 2);
        } else if (code < 0x20 || code == 0x7f) {
            buffer_printf(buffer, "\\x%02x", (unsigned)code);
        } else if ((code >= 0x80 && code < 0xa0) || reorders_or_breaks_lines(code)) {
            buffer_printf(buffer, "\\u%04x", (unsigned)code);
        } else {
            buffer_append(buffer, bytes + at, (size_t)length);
        }
        at += (size_t)length;
    }
}

void buffer_truncate(Buffer *buffer, size_t size) {
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

void buffer_free(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}
