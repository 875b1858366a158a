#include "show_row.h"

#include <inttypes.h>
#include <math.h>
#include <utf8proc.h>

#include "llmbatch/base/log.h"
#include "output_folder.h"

/* Widths are in terminal columns, and make lines of 100. */
enum {
    POSITION_WIDTH = 6,
    TOKEN_WIDTH = 16,
    CHOICE_WIDTH = 12,
    CONTEXT_WIDTH = 90,
    CHOICES = 3,
    SHORT_TARGETS = 12,
    SHORT_CONTEXT_TOKENS = 48,
};

/* The bytes of the longest start of valid UTF-8 that fits in `width` columns, and what it takes. */
static size_t fit(Text text, int width, int *taken) {
    size_t size = 0;
    *taken = 0;
    while (size < text.size) {
        int32_t code = 0;
        ptrdiff_t length = utf8proc_iterate((const uint8_t *)text.data + size,
                                            (ptrdiff_t)(text.size - size), &code);
        if (*taken + utf8proc_charwidth(code) > width) {
            break;
        }
        *taken += utf8proc_charwidth(code);
        size += (size_t)length;
    }
    return size;
}

/* In quotes, so that spaces show, and with \ doubled, so that \n can only be a line feed. */
static void append_quoted(Buffer *text, Text bytes) {
    Buffer escaped = {0};
    for (size_t i = 0; i < bytes.size; i++) {
        buffer_append(&escaped, "\\", bytes.data[i] == '\\' || bytes.data[i] == '"');
        buffer_append(&escaped, &bytes.data[i], 1);
    }
    buffer_printf(text, "\"");
    buffer_append_visible(text, buffer_text(&escaped));
    buffer_printf(text, "\"");
    buffer_free(&escaped);
}

static Text token_bytes(const RowStyle *style, int32_t id) {
    return style->tokenizer ? tokenizer_token_bytes(style->tokenizer, id) : text_of("");
}

/* Pads to `width`. A token that is wider is cut if it `may_cut`, and else gets its own line. */
static void append_token(Buffer *text, const RowStyle *style, int32_t id, int width, bool may_cut) {
    Buffer cell = {0};
    if (token_bytes(style, id).size > 0) {
        append_quoted(&cell, token_bytes(style, id));
    } else {
        buffer_printf(&cell, "#%d", id);
    }
    int taken = 0;
    if (fit(buffer_text(&cell), width, &taken) < cell.size) {
        if (may_cut) {
            buffer_truncate(&cell, fit(buffer_text(&cell), width - 1, &taken));
            buffer_printf(&cell, "…");
            taken++;
        } else {
            buffer_printf(&cell, "\n%*s", POSITION_WIDTH + 2, "");
            taken = 0;
        }
    }
    buffer_printf(text, "%s%*s", cell.data, width - taken, "");
    buffer_free(&cell);
}

/* The tokens [first, end), which are no targets, as running text. */
static void append_context(Buffer *text, const RowStyle *style, const PartRow *row, int32_t first,
                           int32_t end) {
    Buffer bytes = {0};
    Buffer shown = {0};
    if (style->shorten && end - first > SHORT_CONTEXT_TOKENS) {
        first = end - SHORT_CONTEXT_TOKENS;
        buffer_printf(&shown, "…");
    }
    for (int32_t position = first; position < end; position++) {
        int32_t id = row->tokens.items[position];
        buffer_append_text(&bytes, token_bytes(style, id));
        if (token_bytes(style, id).size == 0) {
            buffer_printf(&bytes, "%s#%d", position > first ? " " : "", id);
        }
    }
    if (style->tokenizer && bytes.size > 0) {
        append_quoted(&shown, buffer_text(&bytes));
    } else {
        buffer_append_text(&shown, buffer_text(&bytes));
    }
    for (Text rest = buffer_text(&shown); rest.size > 0;) {
        int taken = 0;
        size_t size = fit(rest, CONTEXT_WIDTH, &taken);
        const char *space = size < rest.size ? memrchr(rest.data + 1, ' ', size - 1) : NULL;
        size = space ? (size_t)(space - rest.data) : size;
        buffer_printf(text, "%*s  %.*s\n", POSITION_WIDTH, "", (int)size, rest.data);
        rest = (Text){rest.data + size, rest.size - size};
    }
    buffer_free(&shown);
    buffer_free(&bytes);
}

/* The entries with the highest logprobs, best first; returns how many there are. */
static int find_choices(const PartTarget *target, int32_t entries[CHOICES]) {
    int count = 0;
    for (int32_t entry = 0; entry < target->entry_count; entry++) {
        int place = count;
        while (place > 0 && target->logprobs[entry] > target->logprobs[entries[place - 1]]) {
            place--;
        }
        if (place < CHOICES && target->logprobs[entry] > -INFINITY) {
            count = MIN(count + 1, CHOICES);
            memmove(entries + place + 1, entries + place,
                    (size_t)(count - 1 - place) * sizeof *entries);
            entries[place] = entry;
        }
    }
    return count;
}

static void append_target(Buffer *text, const RowStyle *style, const PartTarget *target) {
    buffer_printf(text, "%*d  ", POSITION_WIDTH, target->position);
    append_token(text, style, target->token, TOKEN_WIDTH, style->shorten);
    buffer_printf(text, " %7.3f %7.3f", target->logprob, target->entropy);
    int32_t entries[CHOICES];
    int count = find_choices(target, entries);
    for (int i = 0; i < count; i++) {
        buffer_printf(text, " %5.1f%% ", 100 * expf(target->logprobs[entries[i]]));
        append_token(text, style, target->ids ? target->ids[entries[i]] : entries[i], CHOICE_WIDTH,
                     true);
    }
    while (text->data[text->size - 1] == ' ') {
        buffer_truncate(text, text->size - 1);
    }
    buffer_printf(text, "\n");
}

void append_source(Buffer *text, const json_t *object) {
    buffer_append_visible(text, json_text(json_object_get(object, "file")));
    buffer_printf(text, ":%lld", json_integer_value(json_object_get(object, "line")));
}

static void append_heading(Buffer *text, const PartRow *row, const json_t *details) {
    buffer_printf(text, "record %" PRId64, row->record);
    if (row->sample > 0) {
        buffer_printf(text, ", sample %d", row->sample);
    }
    if (json_member(details, "id")) {
        Buffer id = {0};
        json_write(&id, json_member(details, "id"), JSON_COMPACT | JSON_REAL_PRECISION(15));
        buffer_printf(text, ", id ");
        buffer_append_visible(text, buffer_text(&id));
        buffer_free(&id);
    }
    buffer_printf(text, " (");
    append_source(text, details);
    int64_t tokens = (int64_t)row->tokens.count;
    buffer_printf(text, "): %s token%s, %s target%s, finish: ", readable_count(tokens).text,
                  plural(tokens), readable_count(row->target_count).text,
                  plural(row->target_count));
    buffer_append_visible(text, json_text(json_object_get(details, "finish")));
    buffer_printf(text, "\n%*s  %-*s logprob entropy  the teacher's best\n", POSITION_WIDTH, "at",
                  TOKEN_WIDTH, "token");
}

bool show_row(PartReader *reader, const PartRow *row, const json_t *details, const RowStyle *style,
              Error *error) {
    Buffer text = {0};
    append_heading(&text, row, details);
    int64_t shown = style->shorten ? MIN(row->target_count, SHORT_TARGETS) : row->target_count;
    int32_t next = 0;
    bool ok = true;
    for (int64_t i = 0; ok && i < shown; i++) {
        PartTarget target;
        ok = part_reader_target(reader, row, i, &target, error);
        if (ok) {
            append_context(&text, style, row, next, target.position);
            append_target(&text, style, &target);
            print_buffer(&text);
            next = target.position + 1;
        }
    }
    if (ok && shown < row->target_count) {
        buffer_printf(&text, "%*s  … %s more; --record %" PRId64 " shows all\n", POSITION_WIDTH, "",
                      readable_count(row->target_count - shown).text, row->record);
    } else if (ok) {
        append_context(&text, style, row, next, (int32_t)row->tokens.count);
    }
    print_buffer(&text);
    buffer_free(&text);
    return ok;
}
