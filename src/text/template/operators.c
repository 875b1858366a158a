/* Arithmetic as Python does it, except that integers end at 64 bits. */
#include <math.h>

#include "value.h"

static const char *const symbols[] = {"+", "-", "*", "/", "//", "%", "**"};

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    bool overflows = false;
    for (*result = 1; exponent > 0; exponent /= 2) {
        overflows |= exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result);
        overflows |= exponent > 1 && __builtin_mul_overflow(base, base, &base);
    }
    return overflows;
}

/* The quotient rounds down, so the remainder has the divisor's sign. */
static bool division_overflows(Operator operation, int64_t left, int64_t right, int64_t *result) {
    if (right == -1) {
        *result = 0;
        return operation == OPERATOR_FLOOR_DIVIDE && __builtin_sub_overflow(0, left, result);
    }
    bool adjusts = left % right != 0 && (left < 0) != (right < 0);
    *result = operation == OPERATOR_MODULO ? left % right + (adjusts ? right : 0)
                                           : left / right - adjusts;
    return false;
}

static int64_t calculate_integers(Run *run, Operator operation, int64_t left, int64_t right) {
    int64_t result = 0;
    bool overflows = false;
    switch (operation) {
    case OPERATOR_ADD:
        overflows = __builtin_add_overflow(left, right, &result);
        break;
    case OPERATOR_SUBTRACT:
        overflows = __builtin_sub_overflow(left, right, &result);
        break;
    case OPERATOR_MULTIPLY:
        overflows = __builtin_mul_overflow(left, right, &result);
        break;
    case OPERATOR_POWER:
        overflows = power_overflows(left, right, &result);
        break;
    default:
        overflows = division_overflows(operation, left, right, &result);
    }
    if (overflows) {
        jinja_fail(run, "integers beyond 64 bits are not supported");
    }
    return result;
}

static double floored_remainder(double left, double right) {
    double rest = fmod(left, right);
    if (rest == 0) {
        return copysign(0, right);
    }
    return (rest < 0) != (right < 0) ? rest + right : rest;
}

static double calculate_reals(Run *run, Operator operation, double left, double right) {
    switch (operation) {
    case OPERATOR_ADD:
        return left + right;
    case OPERATOR_SUBTRACT:
        return left - right;
    case OPERATOR_MULTIPLY:
        return left * right;
    case OPERATOR_DIVIDE:
        return left / right;
    case OPERATOR_MODULO:
        return floored_remainder(left, right);
    case OPERATOR_FLOOR_DIVIDE: {
        double rest = fmod(left, right);
        double quotient = (left - rest) / right - (rest != 0 && (rest < 0) != (right < 0));
        return quotient == 0 ? copysign(0, left / right) : round(quotient);
    }
    default: {
        double power = pow(left, right);
        if (!isfinite(power) && isfinite(left) && isfinite(right)) {
            jinja_fail(run, "the power is no finite real number");
        }
        return power;
    }
    }
}

static Value calculate_numbers(Run *run, Operator operation, Value left, Value right) {
    if (operation >= OPERATOR_DIVIDE && operation <= OPERATOR_MODULO && !jinja_is_true(right)) {
        jinja_fail(run, "division by zero");
    }
    if (jinja_is_whole(left) && jinja_is_whole(right) && operation != OPERATOR_DIVIDE &&
        (operation != OPERATOR_POWER || right.integer >= 0)) {
        return jinja_integer(calculate_integers(run, operation, left.integer, right.integer));
    }
    return jinja_float(
        calculate_reals(run, operation, jinja_as_real(run, left), jinja_as_real(run, right)));
}

static bool is_repeatable(Value value) {
    return value.kind == KIND_STRING || value.kind == KIND_LIST || value.kind == KIND_TUPLE;
}

static Value add_sequences(Run *run, Value left, Value right) {
    if (left.kind == KIND_STRING) {
        if (left.is_markup != right.is_markup) {
            left = jinja_escape_html(run, left);
            right = jinja_escape_html(run, right);
        }
        return jinja_string_from(left, jinja_concatenate(run, left.text, right.text));
    }
    List sum = jinja_new_list(run, left.list.count + right.list.count);
    for (size_t i = 0; i < sum.count; i++) {
        sum.items[i] =
            i < left.list.count ? left.list.items[i] : right.list.items[i - left.list.count];
    }
    return jinja_sequence(left.kind, sum);
}

static Value repeat(Run *run, Value sequence, int64_t times) {
    if (sequence.kind == KIND_STRING) {
        size_t start = run->output->size;
        jinja_write_repeated(run, sequence.text, times);
        return jinja_string_from(sequence, jinja_take(run, start));
    }
    size_t count = sequence.list.count;
    size_t copies = (size_t)MAX(times, 0);
    List list = {jinja_allocate(run, copies, count * sizeof(Value)), copies * count};
    for (size_t i = 0; i < list.count; i++) {
        list.items[i] = sequence.list.items[i % count];
    }
    return jinja_sequence(sequence.kind, list);
}

Value jinja_calculate(Run *run, Operator operation, Value left, Value right) {
    if (operation == OPERATOR_JOIN) {
        Text head = jinja_to_string(run, left).text;
        return jinja_string(jinja_concatenate(run, head, jinja_to_string(run, right).text));
    }
    if (operation == OPERATOR_ADD && left.kind == right.kind && is_repeatable(left)) {
        return add_sequences(run, left, right);
    }
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return calculate_numbers(run, operation, left, right);
    }
    if (operation == OPERATOR_MULTIPLY && is_repeatable(left) && jinja_is_whole(right)) {
        return repeat(run, left, right.integer);
    }
    if (operation == OPERATOR_MULTIPLY && jinja_is_whole(left) && is_repeatable(right)) {
        return repeat(run, right, left.integer);
    }
    if (operation == OPERATOR_MODULO && left.kind == KIND_STRING && !left.is_markup) {
        return jinja_percent_format(run, left.text, right);
    }
    if (left.kind == KIND_UNDEFINED || right.kind == KIND_UNDEFINED) {
        jinja_refuse(run, "calculate with", left.kind == KIND_UNDEFINED ? left : right);
    }
    jinja_fail(run, "cannot apply %s to %s and %s", symbols[operation], jinja_kind_name(left),
               jinja_kind_name(right));
}

Value jinja_negate(Run *run, Value value) {
    return jinja_is_whole(value)
               ? jinja_integer(calculate_integers(run, OPERATOR_SUBTRACT, 0, value.integer))
               : jinja_float(-jinja_as_real(run, value));
}
