/* Host memory. Nothing here returns NULL: when memory runs out, the process dies.
 * The caller owns what is returned and releases it with free(). */
#ifndef LLMBATCH_BASE_MEMORY_H
#define LLMBATCH_BASE_MEMORY_H

#include <stdlib.h>

#include "llmbatch/base/common.h"

#define ALLOCATES __attribute__((returns_nonnull, warn_unused_result))

ALLOCATES void *allocate(size_t count, size_t size); /* zeroed */
ALLOCATES void *reallocate(void *memory, size_t count, size_t size);
ALLOCATES void *duplicate(const void *memory, size_t bytes);
ALLOCATES char *string_copy(const char *string);
ALLOCATES char *string_format(const char *format, ...) PRINTF_LIKE(1);

#define NEW(Type) ((Type *)allocate(1, sizeof(Type)))
#define NEW_ARRAY(Type, count) ((Type *)allocate((size_t)(count), sizeof(Type)))

/* A growing array: `typedef ARRAY(int) IntList;`. All zeros is empty; free(list.items) ends it.
 * The macros take its address, which they evaluate more than once. */
#define ARRAY(Type)                                                                                \
    struct {                                                                                       \
        Type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

ALLOCATES void *array_grow(void *items, size_t *capacity, size_t wanted, size_t item_size);

#define ARRAY_RESERVE(array, wanted)                                                               \
    ((array)->items && (wanted) <= (array)->capacity                                               \
         ? (void)0                                                                                 \
         : (void)((array)->items = array_grow((array)->items, &(array)->capacity, (wanted),        \
                                              sizeof *(array)->items)))

#define ARRAY_PUSH(array, ...)                                                                     \
    (ARRAY_RESERVE(array, (array)->count + 1),                                                     \
     (void)((array)->items[(array)->count] = (__VA_ARGS__)), (void)(array)->count++)

typedef ARRAY(int32_t) TokenList;

#endif
