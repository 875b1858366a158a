#include "run.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>

enum { FIRST_BLOCK_BYTES = 16 * 1024, SHOWN_BYTES = 400 };

struct ArenaBlock {
    ArenaBlock *older;
    int64_t bytes[];
};

bool jinja_attempt(Run *run, void (*work)(void *context), void *context) {
    if (setjmp(run->escape)) {
        return false;
    }
    work(context);
    return true;
}

void jinja_fail(Run *run, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(run->error->message, sizeof run->error->message, format, arguments);
    va_end(arguments);
    error_add_context(run->error, "line %d", run->line);
    longjmp(run->escape, 1);
}

const char *jinja_shown(Run *run, Text text) {
    size_t size = MIN(text.size, (size_t)SHOWN_BYTES);
    while (size > 0 && size < text.size && (text.data[size] & 0xc0) == 0x80) {
        size--;
    }
    char *shown = jinja_allocate(run, 4 * size + sizeof "...", 1);
    Buffer visible = {0};
    buffer_append_visible(&visible, (Text){text.data, size});
    buffer_append_text(&visible, text_of(size < text.size ? "..." : ""));
    memcpy(shown, visible.data, visible.size);
    buffer_free(&visible);
    return shown;
}

static NO_RETURN void fail_for_memory(Run *run) {
    jinja_fail(run, "the template needs more than %lld MiB of memory",
               (long long)(run->limits.memory / MIB));
}

/* Blocks double, so there are few. */
static void add_block(Run *run, size_t wanted) {
    Arena *arena = &run->arena;
    size_t left = (size_t)(run->limits.memory - arena->size);
    if (wanted > left) {
        fail_for_memory(run);
    }
    size_t size = MIN(left, MAX(wanted, (size_t)arena->size) + FIRST_BLOCK_BYTES);
    ArenaBlock *block = reallocate(NULL, sizeof *block + size, 1);
    block->older = arena->blocks;
    arena->blocks = block;
    arena->next = (char *)block->bytes;
    arena->end = arena->next + size;
    arena->size += (int64_t)size;
}

static char *reserve(Run *run, size_t size, size_t alignment) {
    Arena *arena = &run->arena;
    size_t padding = -(uintptr_t)arena->next & (alignment - 1);
    if (!arena->next || size + padding > (size_t)(arena->end - arena->next)) {
        add_block(run, size);
        padding = 0;
    }
    char *start = arena->next + padding;
    arena->next = start + size;
    return start;
}

void *jinja_allocate(Run *run, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > (size_t)run->limits.memory) {
        fail_for_memory(run);
    }
    return memset(reserve(run, bytes, alignof(int64_t)), 0, bytes);
}

void jinja_free_arena(Arena *arena) {
    while (arena->blocks) {
        ArenaBlock *block = arena->blocks;
        arena->blocks = block->older;
        free(block);
    }
    *arena = (Arena){0};
}

/* The capacity is implied: the next power of two, from four. */
void *jinja_grow(Run *run, void *items, size_t count, size_t size) {
    if (count == 0) {
        return jinja_allocate(run, 4, size);
    }
    if (count < 4 || (count & (count - 1)) != 0) {
        return items;
    }
    return memcpy(jinja_allocate(run, 2 * count, size), items, count * size);
}

Text jinja_concatenate(Run *run, Text left, Text right) {
    if (left.size == 0 || right.size == 0) {
        return left.size == 0 ? right : left;
    }
    Arena *arena = &run->arena;
    size_t size = left.size + right.size;
    if (left.data + left.size == arena->next && right.size <= (size_t)(arena->end - arena->next)) {
        memcpy(reserve(run, right.size, 1), right.data, right.size);
        return (Text){left.data, size};
    }
    char *joined = reserve(run, size, 1);
    memcpy(joined, left.data, left.size);
    memcpy(joined + left.size, right.data, right.size);
    return (Text){joined, size};
}

static NO_RETURN void fail_for_output(Run *run) {
    jinja_fail(run, "the template writes more than %lld MiB",
               (long long)(run->limits.output / MIB));
}

void jinja_write(Run *run, Text text) {
    if (run->output->size + text.size > (size_t)run->limits.output) {
        fail_for_output(run);
    }
    buffer_append_text(run->output, text);
}

void jinja_write_string(Run *run, const char *string) {
    jinja_write(run, text_of(string));
}

void jinja_write_repeated(Run *run, Text text, int64_t times) {
    if (text.size == 0 || times <= 0) {
        return;
    }
    if (times > run->limits.output / (int64_t)text.size) {
        fail_for_output(run);
    }
    jinja_spend(run, (size_t)times);
    for (int64_t i = 0; i < times; i++) {
        jinja_write(run, text);
    }
}

void jinja_write_format(Run *run, const char *format, ...) {
    char piece[512];
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(piece, sizeof piece, format, arguments);
    va_end(arguments);
    REQUIRE(size >= 0 && (size_t)size < sizeof piece);
    jinja_spend(run, 8);
    jinja_write(run, (Text){piece, (size_t)size});
}

Text jinja_take(Run *run, size_t start) {
    size_t size = run->output->size - start;
    char *copy = memcpy(reserve(run, size, 1), buffer_text(run->output).data + start, size);
    buffer_truncate(run->output, start);
    return (Text){copy, size};
}
