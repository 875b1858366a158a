#include "decode.h"

#include <ctype.h>

#include "framing.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/input/example.h"

/* A field of the record in which a number was respelled. */
typedef struct {
    size_t index;
    Text value;
} RespelledField;

/* One pass before jansson's, which checks the limits while that is still cheap. */
typedef struct {
    Text text;
    int64_t depth, values;
    size_t field_index, field_start;
    bool field_is_respelled;
    ARRAY(RespelledField) fields;
    Buffer respelled; /* the first `copied` bytes of the text, with their numbers respelled */
    size_t copied;
} Prepass;

static size_t string_end(Text text, size_t opening) {
    size_t at = opening + 1;
    while (at < text.size && text.data[at] != '"') {
        at += text.data[at] == '\\' ? 2 : 1;
    }
    return MIN(at + 1, text.size);
}

static bool is_part_of_number(char byte) {
    return isalnum((uint8_t)byte) || byte == '-' || byte == '+' || byte == '.';
}

static bool is_wide_integer(Text word) {
    bool negative = word.data[0] == '-';
    Text limit = text_of(negative ? "-9223372036854775808" : "9223372036854775807");
    if (word.size < limit.size) {
        return false;
    }
    for (size_t at = negative; at < word.size; at++) {
        if (!isdigit((uint8_t)word.data[at])) {
            return false;
        }
    }
    return word.size > limit.size || memcmp(word.data, limit.data, limit.size) > 0;
}

static size_t prepass_word(Prepass *prepass, size_t start) {
    size_t end = start;
    while (end < prepass->text.size && is_part_of_number(prepass->text.data[end])) {
        end++;
    }
    Text word = {prepass->text.data + start, end - start};
    bool is_nan = text_equal(word, text_of("NaN"));
    if (is_nan || text_equal(word, text_of("Infinity")) || text_equal(word, text_of("-Infinity")) ||
        is_wide_integer(word)) {
        buffer_append(&prepass->respelled, prepass->text.data + prepass->copied,
                      start - prepass->copied);
        if (is_nan) {
            buffer_append_text(&prepass->respelled, text_of("null"));
        } else {
            buffer_printf(&prepass->respelled, "\"%.*s\"", (int)word.size, word.data);
        }
        prepass->copied = end;
        prepass->field_is_respelled = true;
    }
    return end;
}

static void end_field(Prepass *prepass, size_t end) {
    if (prepass->field_is_respelled) {
        const char *text = prepass->text.data;
        size_t start = prepass->field_start;
        while (is_json_space(text[start])) {
            start++;
        }
        while (is_json_space(text[end - 1])) {
            end--;
        }
        RespelledField field = {prepass->field_index, {text + start, end - start}};
        ARRAY_PUSH(&prepass->fields, field);
    }
    prepass->field_is_respelled = false;
    prepass->field_index++;
}

static void prepass_punctuation(Prepass *prepass, size_t at) {
    char byte = prepass->text.data[at];
    if (prepass->depth == 1 && byte == ':') {
        prepass->field_start = at + 1;
        prepass->field_is_respelled = false;
    } else if (prepass->depth == 1 && (byte == ',' || byte == '}')) {
        end_field(prepass, at);
    }
    bool opens = byte == '{' || byte == '[';
    prepass->values += opens || byte == ',';
    prepass->depth += opens - (byte == '}' || byte == ']');
}

static bool prepass_text(Prepass *prepass, Error *reason) {
    for (size_t at = 0; at < prepass->text.size;) {
        char byte = prepass->text.data[at];
        if (byte == '"') {
            at = string_end(prepass->text, at);
        } else if (is_part_of_number(byte)) {
            at = prepass_word(prepass, at);
        } else {
            prepass_punctuation(prepass, at++);
        }
        if (prepass->depth > MAX_RECORD_DEPTH) {
            return FAIL(reason, "lists and objects are nested more than %d deep", MAX_RECORD_DEPTH);
        }
        if (prepass->values > MAX_RECORD_VALUES) {
            return FAIL(reason, "the record holds more than %s values",
                        readable_count(MAX_RECORD_VALUES).text);
        }
    }
    return true;
}

static void prepass_free(Prepass *prepass) {
    free(prepass->fields.items);
    buffer_free(&prepass->respelled);
}

static const char *advice_on(const json_error_t *syntax) {
    switch (json_error_code(syntax)) {
    case json_error_invalid_utf8:
        return "the file must be saved as UTF-8";
    case json_error_duplicate_key:
        return "keep one of the two";
    case json_error_end_of_input_expected:
        return "a line must hold one object and nothing else";
    case json_error_premature_end_of_input:
        return "the record is cut short, or a line break in it must be written as \\n";
    default:
        if (strstr(syntax->text, "near '''")) {
            return "JSON has double quotes: write it with json.dumps(), not str()";
        }
        return strstr(syntax->text, "invalid Unicode '")
                   ? "that is half of a surrogate pair, left by text cut inside a character"
                   : NULL;
    }
}

static json_t *parse(Text text, Error *reason) {
    json_error_t syntax;
    json_t *value = json_loadb(text.data, text.size,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &syntax);
    if (!value) {
        const char *advice = advice_on(&syntax);
        error_set(reason, "not valid JSON at byte %d: %s%s%s", syntax.position, syntax.text,
                  advice ? "; " : "", advice ? advice : "");
    }
    return value;
}

/* jansson keeps the fields in their order, and no name stands twice. */
static json_t *collect_originals(const Prepass *prepass, json_t *record) {
    json_t *originals = json_object();
    void *member = json_object_iter(record);
    size_t index = 0;
    for (size_t i = 0; i < prepass->fields.count; i++) {
        const RespelledField *field = &prepass->fields.items[i];
        for (; index < field->index; index++) {
            member = json_object_iter_next(record, member);
        }
        json_put(originals, json_object_iter_key(member), json_string_lossy(field->value));
    }
    return originals;
}

static const char *kind_of(const json_t *value) {
    switch (value ? json_typeof(value) : JSON_NULL) {
    case JSON_OBJECT:
        return "an object";
    case JSON_ARRAY:
        return "a list";
    case JSON_STRING:
        return "a string";
    case JSON_INTEGER:
    case JSON_REAL:
        return "a number";
    case JSON_NULL:
        return "null";
    default:
        return "a boolean";
    }
}

json_t *record_decode(Text text, json_t **originals, Error *reason) {
    Prepass prepass = {.text = text};
    json_t *record = NULL;
    if (prepass_text(&prepass, reason)) {
        if (prepass.copied > 0) {
            buffer_append(&prepass.respelled, text.data + prepass.copied,
                          text.size - prepass.copied);
            text = buffer_text(&prepass.respelled);
        }
        record = parse(text, reason);
    }
    if (record && !json_is_object(record)) {
        error_set(reason, "the record is %s, but must be an object such as {\"prompt\": \"...\"}",
                  kind_of(record));
        json_decref(record);
        record = NULL;
    }
    *originals = record && prepass.fields.count > 0 ? collect_originals(&prepass, record) : NULL;
    prepass_free(&prepass);
    return record;
}

json_t *record_decode_nested(Text text, Error *reason) {
    Prepass prepass = {.text = text};
    json_t *value = prepass_text(&prepass, reason) ? parse(text, reason) : NULL;
    prepass_free(&prepass);
    return value;
}

Excerpt record_excerpt(const json_t *value) {
    Excerpt excerpt = {{0}};
    Buffer json = {0};
    json_write(&json, value, JSON_REAL_PRECISION(15));
    size_t size = sizeof excerpt.text - sizeof "...";
    if (json.size > size) {
        while (((uint8_t)json.data[size] & 0xc0) == 0x80) { /* not inside a character */
            size--;
        }
        buffer_truncate(&json, size);
        buffer_append_text(&json, text_of("..."));
    }
    memcpy(excerpt.text, json.data, json.size);
    buffer_free(&json);
    return excerpt;
}
