/* Runs of bytes, which may hold NULs: Text borrows them, Buffer owns them. */
#ifndef LLMBATCH_BASE_BUFFER_H
#define LLMBATCH_BASE_BUFFER_H

#include <string.h>

#include "llmbatch/base/common.h"

typedef struct {
    const char *data;
    size_t size;
} Text;

/* All zeros is empty. Once `data` is set, a NUL follows the last byte. */
typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

static inline Text text_of(const char *string) {
    Text text = {string, strlen(string)};
    return text;
}

static inline bool text_equal(Text a, Text b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

static inline bool text_starts_with(Text text, Text prefix) {
    Text head = {text.data, MIN(text.size, prefix.size)};
    return text_equal(head, prefix);
}

/* Copies a string into an array of char, cutting it to fit. */
#define STRING_STORE(array, string) string_store(array, sizeof(array), string)

static inline void string_store(char *to, size_t capacity, const char *string) {
    size_t length = MIN(strlen(string), capacity - 1);
    memcpy(to, string, length);
    to[length] = '\0';
}

/* Valid until the buffer next changes; `data` is never NULL. */
static inline Text buffer_text(const Buffer *buffer) {
    Text text = {buffer->data ? buffer->data : "", buffer->size};
    return text;
}

/* Adds `size` unset bytes and returns the first. */
char *buffer_extend(Buffer *buffer, size_t size);
void buffer_append(Buffer *buffer, const void *data, size_t size);
void buffer_append_text(Buffer *buffer, Text text);
void buffer_printf(Buffer *buffer, const char *format, ...) PRINTF_LIKE(2);

/* Appends `text` so that a terminal shows it and obeys none of it: control characters, marks that
 * reorder text, and bytes that are not UTF-8 become escapes such as \n, \x1b and \u202e. */
void buffer_append_visible(Buffer *buffer, Text text);

void buffer_truncate(Buffer *buffer, size_t size);

/* Leaves the buffer empty and usable. */
void buffer_free(Buffer *buffer);

#endif
