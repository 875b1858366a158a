/* Python's str() and repr(). */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "value.h"

/* The fewest digits that read back as the same number. */
static void print_float(Run *run, double real) {
    if (!isfinite(real)) {
        jinja_write_string(run, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char scientific[32];
    int decimals = -1;
    do {
        jinja_spend(run, 16);
        REQUIRE(snprintf(scientific, sizeof scientific, "%.*e", ++decimals, real) > 0);
    } while (strtod(scientific, NULL) != real);
    int exponent = (int)strtol(strchr(scientific, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        jinja_write_string(run, scientific);
    } else {
        jinja_write_format(run, "%.*f", MAX(decimals - exponent, 1), real);
    }
}

static void print_escape(Run *run, int32_t code) {
    if (code == '\n' || code == '\r' || code == '\t') {
        jinja_write_string(run, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
    } else if (code <= 0xff) {
        jinja_write_format(run, "\\x%02x", (unsigned)code);
    } else {
        jinja_write_format(run, code <= 0xffff ? "\\u%04x" : "\\U%08x", (unsigned)code);
    }
}

static void print_quoted(Run *run, Text text) {
    jinja_spend(run, text.size);
    bool uses_double = memchr(text.data, '\'', text.size) && !memchr(text.data, '"', text.size);
    int32_t quote = uses_double ? '"' : '\'';
    jinja_write_character(run, quote);
    for (size_t at = 0; at < text.size;) {
        int32_t code = jinja_next_character(text, &at);
        if (code == quote || code == '\\') {
            jinja_write_character(run, '\\');
        }
        if (jinja_is_printable(code)) {
            jinja_write_character(run, code);
        } else {
            print_escape(run, code);
        }
    }
    jinja_write_character(run, quote);
}

static void print_list(Run *run, List list, const char *opening, const char *closing) {
    jinja_write_string(run, opening);
    for (size_t i = 0; i < list.count; i++) {
        jinja_write_string(run, i > 0 ? ", " : "");
        jinja_print_repr(run, list.items[i]);
    }
    jinja_write_string(run, closing);
}

static void print_mapping(Run *run, const Mapping *mapping, const char *opening,
                          const char *closing) {
    jinja_write_string(run, opening);
    for (size_t i = 0; i < mapping->count; i++) {
        jinja_write_string(run, i > 0 ? ", " : "");
        jinja_print_repr(run, mapping->entries[i].key);
        jinja_write_string(run, ": ");
        jinja_print_repr(run, mapping->entries[i].value);
    }
    jinja_write_string(run, closing);
}

void jinja_print_repr(Run *run, Value value) {
    jinja_descend(run);
    switch (value.kind) {
    case KIND_UNDEFINED:
        jinja_write_string(run, "Undefined");
        break;
    case KIND_NONE:
        jinja_write_string(run, "None");
        break;
    case KIND_BOOLEAN:
        jinja_write_string(run, value.integer ? "True" : "False");
        break;
    case KIND_INTEGER:
        jinja_write_format(run, "%" PRId64, value.integer);
        break;
    case KIND_FLOAT:
        print_float(run, value.real);
        break;
    case KIND_STRING:
        jinja_write_string(run, value.is_markup ? "Markup(" : "");
        print_quoted(run, value.text);
        jinja_write_string(run, value.is_markup ? ")" : "");
        break;
    case KIND_LIST:
        print_list(run, value.list, "[", "]");
        break;
    case KIND_TUPLE:
        print_list(run, value.list, "(", value.list.count == 1 ? ",)" : ")");
        break;
    case KIND_MAPPING:
        print_mapping(run, value.mapping, "{", "}");
        break;
    case KIND_NAMESPACE:
        print_mapping(run, value.mapping, "<Namespace {", "}>");
        break;
    default:
        /* For most of these Python prints an address. */
        jinja_fail(run, "printing %s is not supported", jinja_kind_name(value));
    }
    jinja_ascend(run);
}

void jinja_print(Run *run, Value value) {
    if (value.kind == KIND_STRING) {
        jinja_write(run, value.text);
    } else if (value.kind != KIND_UNDEFINED) {
        jinja_print_repr(run, value);
    }
}

Value jinja_to_string(Run *run, Value value) {
    if (value.kind == KIND_STRING) {
        return value;
    }
    size_t start = run->output->size;
    jinja_print(run, value);
    return jinja_string(jinja_take(run, start));
}

Value jinja_escape_html(Run *run, Value value) {
    static const char *const entities[UINT8_MAX + 1] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    if (value.is_markup) {
        return value;
    }
    Text text = jinja_to_string(run, value).text;
    jinja_spend(run, text.size);
    size_t start = run->output->size;
    for (size_t at = 0; at < text.size; at++) {
        const char *entity = entities[(uint8_t)text.data[at]];
        jinja_write(run, entity ? text_of(entity) : jinja_part(text, at, at + 1));
    }
    return (Value){.kind = KIND_STRING, .is_markup = true, .text = jinja_take(run, start)};
}
