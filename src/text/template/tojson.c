/* Transformers' `tojson`, which is Python's json.dumps(). */
#include <math.h>

#include "builtins.h"

typedef struct {
    Run *run;
    bool ascii_only, sorts_keys, breaks_lines;
    Text indent, item_separator, key_separator;
} Writer;

static void write_escape(Run *run, int32_t code) {
    static const char *const short_escapes[] = {
        ['\b'] = "\\b", ['\f'] = "\\f", ['\n'] = "\\n", ['\r'] = "\\r",
        ['\t'] = "\\t", ['"'] = "\\\"", ['\\'] = "\\\\"};
    if ((size_t)code < COUNT_OF(short_escapes) && short_escapes[code]) {
        jinja_write_string(run, short_escapes[code]);
    } else if (code <= 0xffff) {
        jinja_write_format(run, "\\u%04x", (unsigned)code);
    } else {
        unsigned offset = (unsigned)code - 0x10000;
        jinja_write_format(run, "\\u%04x\\u%04x", 0xd800 + (offset >> 10),
                           0xdc00 + (offset & 0x3ff));
    }
}

static void write_string(const Writer *writer, Text text) {
    Run *run = writer->run;
    jinja_spend_bytes(run, text.size);
    jinja_write_string(run, "\"");
    size_t written = 0;
    for (size_t at = 0; at < text.size;) {
        uint8_t byte = (uint8_t)text.data[at];
        if (byte < ' ' || byte == '"' || byte == '\\' || (byte > '~' && writer->ascii_only)) {
            jinja_write(run, jinja_part(text, written, at));
            write_escape(run, jinja_next_character(text, &at));
            written = at;
        } else {
            at++;
        }
    }
    jinja_write(run, jinja_part(text, written, text.size));
    jinja_write_string(run, "\"");
}

static void write_scalar(Run *run, Value value) {
    if (value.kind == KIND_NONE) {
        jinja_write_string(run, "null");
    } else if (value.kind == KIND_BOOLEAN) {
        jinja_write_string(run, value.integer ? "true" : "false");
    } else if (value.kind == KIND_FLOAT && isnan(value.real)) {
        jinja_write_string(run, "NaN");
    } else if (value.kind == KIND_FLOAT && isinf(value.real)) {
        jinja_write_string(run, value.real < 0 ? "-Infinity" : "Infinity");
    } else if (jinja_is_number(value)) {
        jinja_print(run, value);
    } else {
        jinja_refuse(run, "make JSON of", value);
    }
}

static void write_key(const Writer *writer, Value key) {
    if (key.kind == KIND_STRING) {
        write_string(writer, key.text);
    } else {
        jinja_write_string(writer->run, "\"");
        write_scalar(writer->run, key);
        jinja_write_string(writer->run, "\"");
    }
    jinja_write(writer->run, writer->key_separator);
}

static void break_line(const Writer *writer, int level) {
    if (writer->breaks_lines) {
        jinja_write_string(writer->run, "\n");
        jinja_write_repeated(writer->run, writer->indent, level);
    }
}

static const Entry *ordered_entries(const Writer *writer, const Mapping *mapping) {
    if (!writer->sorts_keys || mapping->count == 0) {
        return mapping->entries;
    }
    Entry *sorted = jinja_allocate(writer->run, mapping->count, sizeof *sorted);
    memcpy(sorted, mapping->entries, mapping->count * sizeof *sorted);
    jinja_sort(writer->run, sorted, mapping->count, false);
    return sorted;
}

static void write_value(const Writer *writer, Value value, int level);

static void write_container(const Writer *writer, Value value, int level) {
    bool is_object = value.kind == KIND_MAPPING;
    const Entry *entries = is_object ? ordered_entries(writer, value.mapping) : NULL;
    size_t count = is_object ? value.mapping->count : value.list.count;
    jinja_write_string(writer->run, is_object ? "{" : "[");
    for (size_t i = 0; i < count; i++) {
        if (i > 0) {
            jinja_write(writer->run, writer->item_separator);
        }
        break_line(writer, level + 1);
        if (is_object) {
            write_key(writer, entries[i].key);
        }
        write_value(writer, is_object ? entries[i].value : value.list.items[i], level + 1);
    }
    if (count > 0) {
        break_line(writer, level);
    }
    jinja_write_string(writer->run, is_object ? "}" : "]");
}

static void write_value(const Writer *writer, Value value, int level) {
    jinja_descend(writer->run);
    if (value.kind == KIND_STRING) {
        write_string(writer, value.text);
    } else if (value.kind == KIND_MAPPING || value.kind == KIND_LIST || value.kind == KIND_TUPLE) {
        write_container(writer, value, level);
    } else {
        write_scalar(writer->run, value);
    }
    jinja_ascend(writer->run);
}

Value jinja_builtin_tojson(const Call *call) {
    Run *run = call->run;
    Value indent = call->arguments[1];
    Value separators = call->arguments[2];
    Writer writer = {
        .run = run,
        .ascii_only = jinja_is_true(call->arguments[0]),
        .sorts_keys = jinja_is_true(call->arguments[3]),
        .breaks_lines = jinja_is_given(indent),
        .item_separator = text_of(jinja_is_given(indent) ? "," : ", "),
        .key_separator = text_of(": "),
    };
    if (writer.breaks_lines) {
        writer.indent = jinja_indentation(run, indent);
    }
    if (jinja_is_given(separators)) {
        List pair = jinja_items(run, separators);
        if (pair.count != 2) {
            jinja_fail(run, "'tojson' takes two separators");
        }
        writer.item_separator = jinja_as_text(run, pair.items[0]);
        writer.key_separator = jinja_as_text(run, pair.items[1]);
    }
    size_t start = run->output->size;
    write_value(&writer, call->self, 0);
    return jinja_string(jinja_take(run, start));
}
