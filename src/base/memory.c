#include "llmbatch/base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "llmbatch/base/error.h"

static void *present(void *memory, size_t count, size_t size) {
    if (!memory) {
        die("out of host memory for %zu x %zu bytes", count, size);
    }
    return memory;
}

void *allocate(size_t count, size_t size) {
    return present(calloc(MAX(count, 1), MAX(size, 1)), count, size);
}

void *reallocate(void *memory, size_t count, size_t size) {
    return present(reallocarray(memory, MAX(count, 1), MAX(size, 1)), count, size);
}

void *duplicate(const void *memory, size_t bytes) {
    void *copy = reallocate(NULL, bytes, 1);
    return bytes > 0 ? memcpy(copy, memory, bytes) : copy;
}

char *string_copy(const char *string) {
    return duplicate(string, strlen(string) + 1);
}

char *string_format(const char *format, ...) {
    char *string = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    return present(length < 0 ? NULL : string, strlen(format), 1);
}

void *array_grow(void *items, size_t *capacity, size_t wanted, size_t item_size) {
    *capacity = MAX(MAX(wanted, 8), *capacity * 2);
    return reallocate(items, *capacity, item_size);
}
