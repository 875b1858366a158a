/* A bump allocator, with which a back end carves arrays out of its working memory. The function
 * that carves them also sizes that memory, when it is given an arena that only counts. */
#ifndef LLMBATCH_BACKEND_ARENA_H
#define LLMBATCH_BACKEND_ARENA_H

#include "llmbatch/base/error.h"

enum { ARENA_ALIGNMENT = 256 };

/* Owns nothing. Without `memory` it counts bytes and hands out NULL. */
typedef struct {
    char *memory;
    int64_t capacity, used;
} Arena;

static inline void *arena_take(Arena *arena, int64_t count, size_t size) {
    char *array = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += round_up(count * (int64_t)size, ARENA_ALIGNMENT);
    REQUIRE(!arena->memory || arena->used <= arena->capacity);
    return array;
}

#define ARENA_ARRAY(arena, Type, count) ((Type *)arena_take(arena, count, sizeof(Type)))

/* The next `bytes`, as an arena of their own. */
static inline Arena arena_split(Arena *arena, int64_t bytes) {
    Arena part = {ARENA_ARRAY(arena, char, bytes), round_up(bytes, ARENA_ALIGNMENT), 0};
    return part;
}

#endif
