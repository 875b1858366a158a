/* The filters of strings and numbers. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <utf8proc.h>

#include "builtins.h"

static Value argument_or(const Call *call, int index, Value otherwise) {
    return call->arguments[index].kind == KIND_ABSENT ? otherwise : call->arguments[index];
}

static Value default_value(const Call *call) {
    bool lacks = call->self.kind == KIND_UNDEFINED ||
                 (jinja_is_true(call->arguments[1]) && !jinja_is_true(call->self));
    return lacks ? argument_or(call, 0, jinja_string(text_of(""))) : call->self;
}

static Value to_string(const Call *call) {
    return jinja_to_string(call->run, call->self);
}

static Value mark_safe(const Call *call) {
    Value string = to_string(call);
    string.is_markup = true;
    return string;
}

static Value escape(const Call *call) {
    return jinja_escape_html(call->run, call->self);
}

/* Unlike the method, the filter takes any value for a string. */
static Value replace(const Call *call) {
    Call method = *call;
    method.self = jinja_string(to_string(call).text);
    method.arguments[0] = jinja_to_string(call->run, call->arguments[0]);
    method.arguments[1] = jinja_to_string(call->run, call->arguments[1]);
    method.arguments[2] = jinja_is_given(call->arguments[2]) ? call->arguments[2] : (Value){0};
    return jinja_builtin_replace(&method);
}

static Value format(const Call *call) {
    Mapping named = call->given->named;
    if (named.count > 0 && call->given->positional.count > 0) {
        jinja_fail(call->run, "'format' takes values by position or by name, not both");
    }
    Value values = named.count > 0 ? (Value){.kind = KIND_MAPPING, .mapping = &named}
                                   : jinja_sequence(KIND_TUPLE, call->given->positional);
    return jinja_percent_format(call->run, jinja_plain_text(call->run, to_string(call)), values);
}

Text jinja_indentation(Run *run, Value width) {
    return width.kind == KIND_STRING
               ? width.text
               : jinja_calculate(run, OPERATOR_MULTIPLY, jinja_string(text_of(" ")), width).text;
}

static Value indent(const Call *call) {
    Run *run = call->run;
    Text indentation = jinja_indentation(run, argument_or(call, 0, jinja_integer(4)));
    Text rest = jinja_concatenate(run, jinja_as_text(run, call->self), text_of("\n"));
    size_t start = run->output->size;
    for (bool is_first = true; rest.size > 0; is_first = false) {
        Text line;
        jinja_next_line(run, &rest, &line);
        jinja_write_string(run, is_first ? "" : "\n");
        if (is_first ? jinja_is_true(call->arguments[1])
                     : line.size > 0 || jinja_is_true(call->arguments[2])) {
            jinja_write(run, indentation);
        }
        jinja_write(run, line);
    }
    return jinja_string_from(call->self, jinja_take(run, start));
}

/* The number that Python would read in `text`, or KIND_ABSENT. */
static Value read_number(Run *run, Text text, bool prefers_integer) {
    text = jinja_strip(run, text, NULL, STRIP_BOTH);
    jinja_spend(run, text.size);
    char *digits = jinja_allocate(run, text.size + 1, 1);
    size_t size = 0;
    for (size_t at = 0; at < text.size;) {
        int32_t code = jinja_next_character(text, &at);
        if (code > 0x7f && utf8proc_category(code) == UTF8PROC_CATEGORY_ND) {
            jinja_fail(run, "digits beyond ASCII are not supported");
        }
        bool groups_digits = code == '_' && size > 0 && isdigit(digits[size - 1]) &&
                             at < text.size && isdigit((uint8_t)text.data[at]);
        if (code > 0x7f || strchr("xX(", code)) { /* C reads more forms than Python */
            return (Value){0};
        }
        if (!groups_digits) {
            digits[size++] = (char)code;
        }
    }
    char *end = NULL;
    errno = 0;
    Value number = jinja_integer(strtoll(digits, &end, 10));
    if (!prefers_integer || *end || errno) {
        number = jinja_float(strtod(digits, &end));
    }
    return size > 0 && !*end ? number : (Value){0};
}

static Value number_in(Run *run, Value value, bool prefers_integer) {
    if (value.kind == KIND_UNDEFINED) {
        jinja_refuse(run, "make a number of", value);
    }
    return value.kind == KIND_STRING ? read_number(run, value.text, prefers_integer) : value;
}

static Value to_integer(const Call *call) {
    Value number = number_in(call->run, call->self, true);
    if (jinja_is_whole(number)) {
        return jinja_integer(number.integer);
    }
    if (number.kind != KIND_FLOAT || isnan(number.real) ||
        (isinf(number.real) && call->self.kind == KIND_STRING)) {
        return argument_or(call, 0, jinja_integer(0));
    }
    if (fabs(number.real) >= 0x1p63) {
        jinja_fail(call->run, "integers beyond 64 bits are not supported");
    }
    return jinja_integer((int64_t)number.real);
}

static Value to_float(const Call *call) {
    Value number = number_in(call->run, call->self, false);
    return jinja_is_number(number) ? jinja_float(jinja_as_real(call->run, number))
                                   : argument_or(call, 0, jinja_float(0));
}

static Value absolute(const Call *call) {
    if (!jinja_is_whole(call->self)) {
        return jinja_float(fabs(jinja_as_real(call->run, call->self)));
    }
    return call->self.integer < 0 ? jinja_negate(call->run, call->self)
                                  : jinja_integer(call->self.integer);
}

static Value round_number(const Call *call) {
    Run *run = call->run;
    double real = jinja_as_real(run, call->self);
    int64_t digits = jinja_as_integer(run, argument_or(call, 0, jinja_integer(0)));
    Text method = jinja_as_text(run, argument_or(call, 1, jinja_string(text_of("common"))));
    if (digits < 0 || digits > 15) {
        jinja_fail(run, "rounding to fewer than 0 or more than 15 decimals is not supported");
    }
    if (jinja_text_is(method, "ceil") || jinja_text_is(method, "floor")) {
        double scale = pow(10, (double)digits);
        double whole = jinja_text_is(method, "ceil") ? ceil(real * scale) : floor(real * scale);
        return jinja_float((whole + 0.0) / scale);
    }
    if (!jinja_text_is(method, "common")) {
        jinja_unsupported(run, "rounding method", method);
    }
    if (jinja_is_whole(call->self)) {
        return jinja_integer(call->self.integer);
    }
    size_t start = run->output->size;
    jinja_write_format(run, "%.*f", (int)digits, real);
    return read_number(run, jinja_take(run, start), false);
}

const Builtin jinja_value_filters[] = {
    {"trim", jinja_builtin_strip, STRIP_BOTH, 0, {"chars"}},
    {"tojson", jinja_builtin_tojson, 0, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"default", default_value, 0, 0, {"default_value", "boolean"}},
    {"d", default_value, 0, 0, {"default_value", "boolean"}},
    {"string", to_string, 0, 0, {0}},
    {"safe", mark_safe, 0, 0, {0}},
    {"escape", escape, 0, 0, {0}},
    {"e", escape, 0, 0, {0}},
    {"lower", jinja_builtin_change_case, CASE_LOWER, 0, {0}},
    {"upper", jinja_builtin_change_case, CASE_UPPER, 0, {0}},
    {"capitalize", jinja_builtin_change_case, CASE_CAPITALIZED, 0, {0}},
    {"title", jinja_builtin_change_case, CASE_JINJA_TITLE, 0, {0}},
    {"replace", replace, 0, 2, {"old", "new", "count"}},
    {"format", format, 0, ANY_ARGUMENTS, {0}},
    {"indent", indent, 0, 0, {"width", "first", "blank"}},
    {"int", to_integer, 0, 0, {"default"}},
    {"float", to_float, 0, 0, {"default"}},
    {"abs", absolute, 0, 0, {0}},
    {"round", round_number, 0, 0, {"precision", "method"}},
    {0},
};
