#include "rewrite.h"

#include "characters.h"

/* The input's bytes that one byte of the output came from. */
static ByteRange trace_byte(Rewrite *rewrite, size_t at) {
    const RewriteEdit *edits = rewrite->edits.items;
    size_t begun = rewrite->cursor; /* the edits that start at or before the byte */
    while (begun < rewrite->edits.count && edits[begun].after.start <= at) {
        begun++;
    }
    while (begun > 0 && edits[begun - 1].after.start > at) {
        begun--;
    }
    rewrite->cursor = begun;
    if (begun > 0) {
        const RewriteEdit *edit = &edits[begun - 1];
        if (at < edit->after.end) {
            return edit->before;
        }
        at = at - edit->after.end + edit->before.end;
    }
    return (ByteRange){at, at + 1};
}

ByteRange piece_source(const TextPiece *piece, ByteRange range) {
    const char *bytes = piece->text.data;
    while (byte_continues_character(bytes[range.start])) {
        range.start--;
    }
    while (range.end < piece->text.size && byte_continues_character(bytes[range.end])) {
        range.end++;
    }
    for (; piece->within; piece = &piece->within->input) {
        /* An insertion came from no bytes, and so may a later step's range. */
        size_t last = MAX(range.end, range.start + 1) - 1;
        bool is_empty = range.start == range.end;
        range.start = trace_byte(piece->within, piece->offset + range.start).start;
        range.end = is_empty ? range.start : trace_byte(piece->within, piece->offset + last).end;
    }
    return (ByteRange){piece->offset + range.start, piece->offset + range.end};
}

void rewrite_start(Rewrite *rewrite, const TextPiece *input) {
    rewrite->input = *input;
    rewrite->edits.count = rewrite->cursor = 0;
    buffer_truncate(&rewrite->output, 0);
}

static void copy_up_to(Rewrite *rewrite, size_t end) {
    size_t count = rewrite->edits.count;
    size_t start = count > 0 ? rewrite->edits.items[count - 1].before.end : 0;
    buffer_append(&rewrite->output, rewrite->input.text.data + start, end - start);
}

void rewrite_replace(Rewrite *rewrite, ByteRange range, Text replacement) {
    copy_up_to(rewrite, range.start);
    size_t start = rewrite->output.size;
    buffer_append_text(&rewrite->output, replacement);
    ARRAY_PUSH(&rewrite->edits, (RewriteEdit){range, {start, rewrite->output.size}});
}

void rewrite_prepend(Rewrite *rewrite, Text prefix) {
    Text first = {rewrite->input.text.data, character_at(rewrite->input.text.data).size};
    buffer_append_text(&rewrite->output, prefix);
    buffer_append_text(&rewrite->output, first);
    ARRAY_PUSH(&rewrite->edits, (RewriteEdit){{0, first.size}, {0, rewrite->output.size}});
}

TextPiece rewrite_finish(Rewrite *rewrite) {
    if (rewrite->edits.count == 0) {
        return rewrite->input;
    }
    copy_up_to(rewrite, rewrite->input.text.size);
    return (TextPiece){buffer_text(&rewrite->output), 0, rewrite};
}

void rewrite_free(Rewrite *rewrite) {
    buffer_free(&rewrite->output);
    free(rewrite->edits.items);
}
