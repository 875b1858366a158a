/* The common part of Python's two ways to format: `%` and str.format(). */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "builtins.h"

enum { MAX_PRECISION = 100 };

/* %[-0][width][.precision]conversion */
typedef struct {
    bool to_left, with_zeros;
    int64_t width, precision; /* -1 where not given */
    char conversion;
} Field;

static bool take_byte(Text *rest, char byte) {
    bool found = rest->size > 0 && rest->data[0] == byte;
    *rest = jinja_part(*rest, found, rest->size);
    return found;
}

/* Of up to nine digits; -1 where there is none. */
static int64_t take_number(Text *rest) {
    int64_t number = -1;
    for (int i = 0; i < 9 && rest->size > 0 && isdigit((uint8_t)rest->data[0]); i++) {
        number = MAX(number, 0) * 10 + (rest->data[0] - '0');
        *rest = jinja_part(*rest, 1, rest->size);
    }
    return number;
}

static Field take_field(Run *run, Text *rest) {
    Field field = {.precision = -1};
    field.to_left = take_byte(rest, '-');
    field.with_zeros = take_byte(rest, '0');
    field.width = take_number(rest);
    if (take_byte(rest, '.')) {
        int64_t digits = take_number(rest);
        field.precision = MAX(digits, 0);
    }
    if (rest->size == 0) {
        jinja_fail(run, "the format ends within a field");
    }
    field.conversion = rest->data[0];
    *rest = jinja_part(*rest, 1, rest->size);
    return field;
}

static Text convert(Run *run, const Field *field, Value value) {
    size_t start = run->output->size;
    bool is_text = field->conversion == 's' || field->conversion == 'r';
    if (is_text) {
        (field->conversion == 's' ? jinja_print : jinja_print_repr)(run, value);
    } else if ((field->conversion == 'd' || field->conversion == 'i') && field->precision < 0) {
        if (jinja_is_whole(value)) {
            jinja_write_format(run, "%" PRId64, value.integer);
        } else {
            jinja_write_format(run, "%.0f", trunc(jinja_as_real(run, value)) + 0.0);
        }
    } else if (field->conversion == 'f' && field->precision <= MAX_PRECISION) {
        jinja_write_format(run, "%.*f", (int)field->precision, jinja_as_real(run, value));
    } else {
        jinja_unsupported(run, "format", (Text){&field->conversion, 1});
    }
    Text text = jinja_take(run, start);
    if (is_text && field->precision >= 0) {
        text.size = jinja_character_offset(run, text, field->precision);
    }
    return text;
}

static void write_field(Run *run, const Field *field, Value value) {
    Text text = convert(run, field, value);
    int64_t padding = field->width - jinja_count_characters(run, text);
    bool with_zeros = field->with_zeros && field->conversion != 's' && field->conversion != 'r';
    if (!field->to_left) {
        jinja_write_string(run, with_zeros && take_byte(&text, '-') ? "-" : "");
        jinja_write_repeated(run, text_of(with_zeros ? "0" : " "), padding);
    }
    jinja_write(run, text);
    jinja_write_repeated(run, text_of(" "), field->to_left ? padding : 0);
}

/* Takes what stands before `closing`, and that too. */
static Text take_name(Run *run, Text *rest, const char *closing) {
    size_t end = jinja_find(run, *rest, text_of(closing));
    if (end == NOT_FOUND) {
        jinja_fail(run, "the format lacks a '%s'", closing);
    }
    Text name = jinja_part(*rest, 0, end);
    *rest = jinja_part(*rest, end + 1, rest->size);
    return name;
}

static Value named_value(Run *run, const Mapping *mapping, Text name) {
    const Value *value = mapping ? jinja_lookup(run, mapping, jinja_string(name)) : NULL;
    if (!value) {
        jinja_fail(run, "the format's field '%s' has no value, or is not supported",
                   jinja_shown(run, name));
    }
    return *value;
}

static Value numbered_value(Run *run, List values, size_t index) {
    if (index >= values.count) {
        jinja_fail(run, "the format has more fields than values");
    }
    return values.items[index];
}

static void copy_byte(Run *run, Text *rest) {
    jinja_write(run, jinja_part(*rest, 0, 1));
    *rest = jinja_part(*rest, 1, rest->size);
}

Value jinja_percent_format(Run *run, Text format, Value values) {
    List list = values.kind == KIND_TUPLE ? values.list : (List){&values, 1};
    const Mapping *mapping = values.kind == KIND_MAPPING ? values.mapping : NULL;
    size_t used = 0;
    size_t start = run->output->size;
    jinja_spend(run, format.size);
    while (format.size > 0) {
        if (!take_byte(&format, '%') || text_starts_with(format, text_of("%"))) {
            copy_byte(run, &format);
            continue;
        }
        Value value = take_byte(&format, '(')
                          ? named_value(run, mapping, take_name(run, &format, ")"))
                          : numbered_value(run, list, used++);
        Field field = take_field(run, &format);
        write_field(run, &field, value);
    }
    /* Python lets anything that takes a subscript go unused. */
    bool may_go_unused = mapping || values.kind == KIND_LIST || values.kind == KIND_RANGE ||
                         values.kind == KIND_UNDEFINED;
    if (used < list.count && !may_go_unused) {
        jinja_fail(run, "the format has fewer fields than values");
    }
    return jinja_string(jinja_take(run, start));
}

/* Fields are {}, {0} or {name}. */
Value jinja_builtin_format(const Call *call) {
    Run *run = call->run;
    Text format = jinja_plain_text(run, call->self);
    size_t used = 0;
    size_t start = run->output->size;
    jinja_spend(run, format.size);
    while (format.size > 0) {
        bool closes = take_byte(&format, '}');
        if (closes && !text_starts_with(format, text_of("}"))) {
            jinja_fail(run, "the format has a single '}'");
        }
        if (closes || !take_byte(&format, '{') || text_starts_with(format, text_of("{"))) {
            copy_byte(run, &format);
            continue;
        }
        Text name = take_name(run, &format, "}");
        Text after_number = name;
        int64_t number = take_number(&after_number);
        if (after_number.size > 0) {
            jinja_print(run, named_value(run, &call->given->named, name));
        } else {
            size_t index = number < 0 ? used++ : (size_t)number;
            jinja_print(run, numbered_value(run, call->given->positional, index));
        }
    }
    return jinja_string(jinja_take(run, start));
}
