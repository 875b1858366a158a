#include "thinking.h"

#include <string.h>

static const TokenList *awaited_mark(const Thinking *thinking) {
    return thinking->is_open ? &thinking->marks->closing : &thinking->marks->opening;
}

static void take_free_token(Thinking *thinking, int32_t token) {
    int32_t *recent = thinking->recent;
    memmove(recent, recent + 1, (MAX_MARK_TOKENS - 1) * sizeof *recent);
    recent[MAX_MARK_TOKENS - 1] = token;
    thinking->spent += thinking->is_open;
    const TokenList *mark = awaited_mark(thinking);
    const int32_t *tail = recent + MAX_MARK_TOKENS - mark->count;
    if (memcmp(tail, mark->items, mark->count * sizeof *recent) == 0) {
        thinking->is_open = !thinking->is_open;
        thinking->spent = 0;
    }
}

static Thinking outside_a_block(const ThinkMarks *marks, int32_t budget) {
    Thinking thinking = {.marks = marks, .budget = budget};
    for (int i = 0; i < MAX_MARK_TOKENS; i++) {
        thinking.recent[i] = NO_TOKEN;
    }
    return thinking;
}

static bool ends_with(const int32_t *tokens, int32_t count, const TokenList *mark) {
    return (size_t)count >= mark->count &&
           memcmp(tokens + count - mark->count, mark->items, mark->count * sizeof *tokens) == 0;
}

/* The prompt's last opening counts, since an earlier turn may mention one and never close it. */
Thinking thinking_begin(const ThinkMarks *marks, int32_t budget, const int32_t *prompt,
                        int32_t count) {
    int32_t after_opening = count;
    while (after_opening > 0 && !ends_with(prompt, after_opening, &marks->opening)) {
        after_opening--;
    }
    Thinking thinking = outside_a_block(marks, budget);
    thinking.is_open = after_opening > 0;
    for (int32_t i = after_opening; i < count; i++) {
        take_free_token(&thinking, prompt[i]);
    }
    return thinking;
}

int32_t thinking_forced_token(const Thinking *thinking) {
    bool is_spent = thinking->is_open && thinking->spent >= thinking->budget;
    return is_spent ? thinking->marks->forced_closing.items[thinking->forced] : NO_TOKEN;
}

Thinking thinking_after(Thinking thinking, int32_t token) {
    if (thinking_forced_token(&thinking) == NO_TOKEN) {
        take_free_token(&thinking, token);
    } else if ((size_t)++thinking.forced == thinking.marks->forced_closing.count) {
        return outside_a_block(thinking.marks, thinking.budget);
    }
    return thinking;
}

int32_t thinking_decisive_token(const Thinking *thinking) {
    const TokenList *mark = awaited_mark(thinking);
    return mark->items[mark->count - 1];
}
