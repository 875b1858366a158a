/* One compilation or rendering: its memory, its bounds and its way out.
 *
 * All that a run makes lies in its arena, and nothing else needs releasing. So jinja_fail() jumps
 * straight back to jinja_attempt(), and no function between the two returns an error. */
#ifndef LLMBATCH_TEXT_TEMPLATE_RUN_H
#define LLMBATCH_TEXT_TEMPLATE_RUN_H

#include <setjmp.h>

#include "template.h"

typedef struct ArenaBlock ArenaBlock;

typedef struct {
    ArenaBlock *blocks;
    char *next, *end; /* the free part of the newest block */
    int64_t size;
} Arena;

typedef struct {
    Arena arena;
    TemplateLimits limits;
    int64_t steps;
    int depth, max_depth;
    int line;
    Buffer *output; /* strings are built at its end too, then moved by jinja_take() */
    struct tm now;
    Error *error;
    jmp_buf escape;
} Run;

/* Calls `work`; false if that fails. */
MUST_CHECK bool jinja_attempt(Run *run, void (*work)(void *context), void *context);

NO_RETURN void jinja_fail(Run *run, const char *format, ...) PRINTF_LIKE(2);

/* `text` made fit for a message: short, and with no control characters. */
const char *jinja_shown(Run *run, Text text);

ALLOCATES void *jinja_allocate(Run *run, size_t count, size_t size); /* zeroed */
void jinja_free_arena(Arena *arena);

#define JINJA_NEW(run, Type) ((Type *)jinja_allocate(run, 1, sizeof(Type)))

/* Returns the array of `count` items with room for another. It must have grown only this way. */
void *jinja_grow(Run *run, void *items, size_t count, size_t size);

/* Extends `left` in place if it was the last thing made, so that a chain of sums is linear. */
Text jinja_concatenate(Run *run, Text left, Text right);

void jinja_write(Run *run, Text text);
void jinja_write_string(Run *run, const char *string);
void jinja_write_repeated(Run *run, Text text, int64_t times);
void jinja_write_format(Run *run, const char *format, ...) PRINTF_LIKE(2); /* up to 511 bytes */

/* Moves the output from `start` on into the arena. */
Text jinja_take(Run *run, size_t start);

static inline void jinja_spend(Run *run, size_t steps) {
    run->steps += (int64_t)steps;
    if (run->steps > run->limits.steps) {
        jinja_fail(run, "the template takes more than %lld steps", (long long)run->limits.steps);
    }
}

static inline void jinja_spend_bytes(Run *run, size_t bytes) {
    jinja_spend(run, 1 + bytes / 16);
}

/* Every recursive function stands between these two. */
static inline void jinja_descend(Run *run) {
    jinja_spend(run, 1);
    if (++run->depth > run->max_depth) {
        jinja_fail(run, "the template or its data nests more than %d deep", run->max_depth);
    }
}

static inline void jinja_ascend(Run *run) {
    run->depth--;
}

#endif
