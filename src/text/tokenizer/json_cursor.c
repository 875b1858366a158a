#include "json_cursor.h"

#include <ctype.h>

#include "characters.h"
#include "llmbatch/base/json.h"

static Text advance(JsonCursor *cursor, size_t size) {
    Text passed = {cursor->rest.data, size};
    cursor->rest = (Text){cursor->rest.data + size, cursor->rest.size - size};
    return passed;
}

/* The next byte, or NUL at the end. */
static char peek(JsonCursor *cursor) {
    for (; cursor->rest.size > 0; advance(cursor, 1)) {
        char byte = cursor->rest.data[0];
        if (byte != ' ' && byte != '\n' && byte != '\r' && byte != '\t') {
            return byte;
        }
    }
    return '\0';
}

/* The place of the quote that closes the string at `at`; the text's size or more if none does. */
static size_t closing_quote(Text text, size_t at) {
    for (at++; at < text.size && text.data[at] != '"'; at++) {
        at += text.data[at] == '\\';
    }
    return at;
}

bool json_cursor_take(JsonCursor *cursor, char punctuation) {
    return peek(cursor) == punctuation && advance(cursor, 1).size > 0;
}

bool json_cursor_string(JsonCursor *cursor, Buffer *string) {
    if (peek(cursor) != '"') {
        return false;
    }
    size_t close = closing_quote(cursor->rest, 0);
    if (close >= cursor->rest.size) {
        return false;
    }
    Text quoted = advance(cursor, close + 1);
    Text inside = {quoted.data + 1, quoted.size - 2};
    buffer_truncate(string, 0);
    if (!memchr(inside.data, '\\', inside.size)) {
        buffer_append_text(string, inside);
        return characters_valid_size(inside) == inside.size;
    }
    json_t *value = json_loadb(quoted.data, quoted.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    bool ok = value != NULL;
    buffer_append_text(string, json_text(value));
    json_decref(value);
    return ok;
}

bool json_cursor_count(JsonCursor *cursor, int32_t limit, int32_t *count) {
    bool ok = isdigit((uint8_t)peek(cursor));
    int64_t value = 0;
    while (ok && cursor->rest.size > 0 && isdigit((uint8_t)cursor->rest.data[0])) {
        value = value * 10 + (advance(cursor, 1).data[0] - '0');
        ok = value < limit;
    }
    *count = ok ? (int32_t)value : 0;
    return ok;
}

Text json_cursor_skip(JsonCursor *cursor) {
    (void)peek(cursor);
    Text text = cursor->rest;
    size_t depth = 0;
    for (size_t at = 0; at < text.size; at++) {
        char byte = text.data[at];
        bool closes = byte == '}' || byte == ']';
        if (byte == '"') {
            at = closing_quote(text, at);
        } else if (depth == 0 && (closes || byte == ',')) {
            return advance(cursor, at);
        } else if (byte == '{' || byte == '[') {
            depth++;
        } else if (closes && --depth == 0) {
            return advance(cursor, at + 1);
        }
    }
    return text_of("");
}
