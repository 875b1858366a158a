#include "llmbatch/base/json.h"

#include <math.h>
#include <utf8proc.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/memory.h"

static json_t *parse_object(const char *path, Text text, size_t flags, Error *error) {
    json_error_t syntax;
    json_t *value = json_loadb(text.data, text.size, flags | JSON_ALLOW_NUL, &syntax);
    if (!value) {
        error_set(error, "%s, line %d: not valid JSON: %s", path, syntax.line, syntax.text);
    } else if (!json_is_object(value)) {
        error_set(error, "%s must hold a JSON object", path);
        json_decref(value);
        value = NULL;
    }
    return value;
}

json_t *json_read_object(const char *path, size_t flags, Error *error) {
    Buffer content = {0};
    json_t *value = file_read_text(path, &content, error)
                        ? parse_object(path, buffer_text(&content), flags, error)
                        : NULL;
    buffer_free(&content);
    return value;
}

/* The word for a number that Python writes and JSON lacks, if the text starts with one. */
static Text special_float_at(Text text) {
    static const char *const words[] = {"Infinity", "-Infinity", "NaN"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (text_starts_with(text, text_of(words[i]))) {
            return text_of(words[i]);
        }
    }
    return text_of("");
}

static void wrap_special_floats(Text text, Buffer *wrapped) {
    size_t copied = 0;
    bool is_in_string = false;
    for (size_t at = 0; at < text.size; at++) {
        Text word =
            is_in_string ? text_of("") : special_float_at((Text){text.data + at, text.size - at});
        if (word.size > 0) {
            buffer_append(wrapped, text.data + copied, at - copied);
            buffer_printf(wrapped, "{\"__float__\": \"%s\"}", word.data);
            copied = at + word.size;
            at = copied - 1;
        } else if (text.data[at] == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string && text.data[at] == '\\') {
            at++;
        }
    }
    buffer_append(wrapped, text.data + copied, text.size - copied);
}

static json_t *read_python_object(const char *path, Error *error) {
    Buffer content = {0};
    Buffer wrapped = {0};
    json_t *value = NULL;
    if (file_read_text(path, &content, error)) {
        wrap_special_floats(buffer_text(&content), &wrapped);
        value = parse_object(path, buffer_text(&wrapped), JSON_DECODE_INT_AS_REAL, error);
    }
    buffer_free(&content);
    buffer_free(&wrapped);
    return value;
}

json_t *json_read_model_file(const char *directory, const char *name, bool required, Error *error) {
    char *path = path_join(directory, name);
    bool is_wanted = true;
    json_t *value = NULL;
    if (required || path_check_exists(path, &is_wanted, error)) {
        value = is_wanted ? read_python_object(path, error) : json_object();
    }
    free(path);
    return value;
}

bool json_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *number) {
    int64_t whole = json_integer_value(value);
    if (json_is_real(value)) {
        double real = json_real_value(value);
        if (real != floor(real) || fabs(real) > 0x1p53) {
            return false;
        }
        whole = (int64_t)real;
    }
    if (!json_is_number(value) || whole < low || whole > high) {
        return false;
    }
    *number = whole;
    return true;
}

json_t *json_member(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

Text json_text(const json_t *value) {
    return json_is_string(value) ? (Text){json_string_value(value), json_string_length(value)}
                                 : text_of("");
}

json_t *json_string_lossy(Text text) {
    Buffer valid = {0};
    for (size_t at = 0; at < text.size;) {
        int32_t code = 0;
        ptrdiff_t length =
            utf8proc_iterate((const uint8_t *)text.data + at, (ptrdiff_t)(text.size - at), &code);
        buffer_append_text(&valid, length < 0 ? text_of("\xef\xbf\xbd")
                                              : (Text){text.data + at, (size_t)length});
        at += length < 0 ? 1 : (size_t)length;
    }
    json_t *string = json_stringn_nocheck(buffer_text(&valid).data, valid.size);
    buffer_free(&valid);
    REQUIRE(string);
    return string;
}

void json_put(json_t *object, const char *key, json_t *value) {
    REQUIRE(json_object_set_new(object, key, value) == 0);
}

void json_push(json_t *array, json_t *value) {
    REQUIRE(json_array_append_new(array, value) == 0);
}

static int append_piece(const char *piece, size_t size, void *buffer) {
    buffer_append(buffer, piece, size);
    return 0;
}

void json_write(Buffer *buffer, const json_t *value, size_t flags) {
    REQUIRE(json_dump_callback(value, append_piece, buffer, flags | JSON_ENCODE_ANY) == 0);
}

/* The digits that jansson gives a real by default depend on its version. */
uint64_t json_hash(uint64_t hash, const json_t *value) {
    Buffer text = {0};
    json_write(&text, value, JSON_COMPACT | JSON_SORT_KEYS | JSON_REAL_PRECISION(17));
    hash = hash_more(hash, buffer_text(&text));
    buffer_free(&text);
    return hash;
}
