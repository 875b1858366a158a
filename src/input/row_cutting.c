#include "row_cutting.h"

#include "llmbatch/base/log.h"

/* Windows that overlap almost wholly would multiply a record's memory by their length. */
static const int64_t most_tokens_in_rows = (int64_t)1 << 27;

bool rows_need_cutting(const ExampleRules *rules, const Example *example) {
    bool is_long = example->tokens.count > (size_t)rules->max_length;
    return example->task == TASK_SCORE &&
           (example->rows.count > 0 || (rules->split_long && is_long));
}

static void add_tokens(Example *to, const Example *from, int64_t start, int64_t count) {
    size_t end = to->tokens.count;
    size_t capacity = to->tokens.capacity;
    ARRAY_RESERVE(&to->tokens, end + (size_t)count);
    if (to->tokens.capacity > capacity || end == 0) {
        to->is_target = reallocate(to->is_target, to->tokens.capacity, sizeof(bool));
    }
    memcpy(to->tokens.items + end, from->tokens.items + start, (size_t)count * sizeof(int32_t));
    memcpy(to->is_target + end, from->is_target + start, (size_t)count * sizeof(bool));
    to->tokens.count += (size_t)count;
}

/* `window` lies in `whole`, and its first `context` tokens are no targets here. A window without
 * one is left out. */
static void add_window(Example *cut, const Example *whole, ExampleRow window, int32_t context) {
    if (!memchr(whole->is_target + window.start + context, true,
                (size_t)(window.length - context))) {
        return;
    }
    ExampleRow row = window;
    row.start = (int64_t)cut->tokens.count;
    row.sample = (int32_t)cut->rows.count;
    row.prompt_length = (int32_t)MIN(MAX(whole->prompt_length - window.start, 0), window.length);
    row.is_piece = true;
    row.token_offset = window.start;
    add_tokens(cut, whole, window.start, window.length);
    memset(cut->is_target + row.start, false, (size_t)context * sizeof(bool));
    ARRAY_PUSH(&cut->rows, row);
}

static bool add_windows(const ExampleRules *rules, Example *cut, const Example *whole,
                        ExampleRow sequence, Error *reason) {
    int32_t overlap = MAX(rules->split_overlap, 1);
    int64_t end = sequence.start + sequence.length;
    for (int64_t start = sequence.start;; start += rules->max_length - overlap) {
        ExampleRow window = {.start = start,
                             .length = (int32_t)MIN(end - start, rules->max_length)};
        add_window(cut, whole, window, start == sequence.start ? 1 : overlap);
        if ((int64_t)cut->tokens.count > most_tokens_in_rows) {
            return FAIL(reason, "its windows have more than %s tokens: lower --split-overlap",
                        readable_count(most_tokens_in_rows).text);
        }
        if (start + window.length == end) {
            return true;
        }
    }
}

static bool add_sequence(const ExampleRules *rules, Example *cut, Example *whole,
                         ExampleRow sequence, Error *reason) {
    if (sequence.length <= rules->max_length || rules->split_long) {
        return add_windows(rules, cut, whole, sequence, reason);
    }
    if (!rules->truncate) {
        return FAIL(reason,
                    "a packed sequence has %s tokens, but --max-model-len is %s: raise it, or "
                    "give --split-long or --truncate",
                    readable_count(sequence.length).text, readable_count(rules->max_length).text);
    }
    whole->truncated = sequence.truncated = true;
    whole->notes.cut_tokens += sequence.length - rules->max_length;
    sequence.length = rules->max_length;
    add_window(cut, whole, sequence, 1);
    return true;
}

bool rows_cut(const ExampleRules *rules, Example *example, Error *reason) {
    if (example->rows.count == 0) {
        ARRAY_PUSH(&example->rows, (ExampleRow){.length = (int32_t)example->tokens.count});
    }
    if (rules->target_all) {
        memset(example->is_target, true, example->tokens.count * sizeof(bool));
    }
    Example cut = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < example->rows.count; i++) {
        ok = add_sequence(rules, &cut, example, example->rows.items[i], reason);
    }
    free(example->tokens.items);
    free(example->is_target);
    free(example->rows.items);
    example->tokens = cut.tokens;
    example->is_target = cut.is_target;
    example->rows = cut.rows;
    return ok && (cut.rows.count > 0 ||
                  FAIL(reason, "nothing to score: none of the record's sequences has a target "
                               "after its first token"));
}

void rows_repeat_whole(Example *example) {
    for (int32_t sample = 0; sample < example->generation.completions; sample++) {
        ARRAY_PUSH(&example->rows, (ExampleRow){.length = (int32_t)example->tokens.count,
                                                .prompt_length = example->prompt_length,
                                                .sample = sample,
                                                .truncated = example->truncated});
    }
}

void rows_append(Example *example, const Example *other) {
    for (size_t i = 0; i < other->rows.count; i++) {
        ExampleRow row = other->rows.items[i];
        row.start += (int64_t)example->tokens.count;
        row.sample = (int32_t)example->rows.count;
        ARRAY_PUSH(&example->rows, row);
    }
    /* The targets of an example that was not cut have no room to spare. */
    example->is_target = reallocate(example->is_target, example->tokens.capacity, sizeof(bool));
    add_tokens(example, other, 0, (int64_t)other->tokens.count);
    example->truncated = example->truncated || other->truncated;
}
