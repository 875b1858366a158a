/* What can follow `is`. */
#include "builtins.h"

#define BIT(kind) (1 << KIND_##kind)

enum {
    NUMBERS = BIT(BOOLEAN) | BIT(INTEGER) | BIT(FLOAT),
    /* To Jinja, a sequence is whatever has a length and takes a subscript. */
    SEQUENCES = BIT(UNDEFINED) | BIT(STRING) | BIT(LIST) | BIT(TUPLE) | BIT(RANGE) | BIT(MAPPING),
    ITERABLES = SEQUENCES | BIT(VIEW) | BIT(GENERATOR) | BIT(LOOP),
    CALLABLES = BIT(UNDEFINED) | BIT(LOOP) | BIT(MACRO) | BIT(FUNCTION),
};

static Value is_of_kinds(const Call *call) {
    return jinja_boolean(call->variant & (1 << call->self.kind));
}

static Value is_truth(const Call *call) {
    return jinja_boolean(call->self.kind == KIND_BOOLEAN && call->self.integer == call->variant);
}

static Value leaves_remainder(const Call *call) {
    Value divisor = call->arguments[0].kind == KIND_ABSENT ? jinja_integer(2) : call->arguments[0];
    Value remainder = jinja_calculate(call->run, OPERATOR_MODULO, call->self, divisor);
    return jinja_boolean(jinja_equal(call->run, remainder, jinja_integer(call->variant)));
}

static Value compares(const Call *call) {
    return jinja_boolean(
        jinja_compare(call->run, (Operator)call->variant, call->self, call->arguments[0]));
}

/* Whether two equal numbers, strings or lists are one object is an accident of Python's. */
static Value is_same(const Call *call) {
    Value self = call->self;
    Value other = call->arguments[0];
    if (self.kind != other.kind || !jinja_equal(call->run, self, other)) {
        return jinja_boolean(false);
    }
    if (self.kind == KIND_MAPPING || self.kind == KIND_NAMESPACE) {
        return jinja_boolean(self.mapping == other.mapping);
    }
    bool is_shared = self.kind == KIND_NONE ||
                     (jinja_is_whole(self) && self.integer >= -5 && self.integer <= 256);
    if (!is_shared) {
        jinja_fail(call->run, "'sameas' is not supported for %s", jinja_kind_name(self));
    }
    return jinja_boolean(true);
}

static Value is_escaped(const Call *call) {
    return jinja_boolean(call->self.is_markup);
}

const Builtin jinja_tests[] = {
    {"defined", is_of_kinds, ~BIT(UNDEFINED), 0, {0}},
    {"undefined", is_of_kinds, BIT(UNDEFINED), 0, {0}},
    {"none", is_of_kinds, BIT(NONE), 0, {0}},
    {"boolean", is_of_kinds, BIT(BOOLEAN), 0, {0}},
    {"integer", is_of_kinds, BIT(INTEGER), 0, {0}},
    {"float", is_of_kinds, BIT(FLOAT), 0, {0}},
    {"number", is_of_kinds, NUMBERS, 0, {0}},
    {"string", is_of_kinds, BIT(STRING), 0, {0}},
    {"mapping", is_of_kinds, BIT(MAPPING), 0, {0}},
    {"sequence", is_of_kinds, SEQUENCES, 0, {0}},
    {"iterable", is_of_kinds, ITERABLES, 0, {0}},
    {"callable", is_of_kinds, CALLABLES, 0, {0}},
    {"true", is_truth, true, 0, {0}},
    {"false", is_truth, false, 0, {0}},
    {"even", leaves_remainder, 0, 0, {0}},
    {"odd", leaves_remainder, 1, 0, {0}},
    {"divisibleby", leaves_remainder, 0, 1, {"num"}},
    {"lower", jinja_builtin_has_case, CASE_LOWER, 0, {0}},
    {"upper", jinja_builtin_has_case, CASE_UPPER, 0, {0}},
    {"escaped", is_escaped, 0, 0, {0}},
    {"sameas", is_same, 0, 1, {"other"}},
    {"in", compares, OPERATOR_IN, 1, {"seq"}},
    {"==", compares, OPERATOR_EQUAL, 1, {"other"}},
    {"eq", compares, OPERATOR_EQUAL, 1, {"other"}},
    {"equalto", compares, OPERATOR_EQUAL, 1, {"other"}},
    {"!=", compares, OPERATOR_NOT_EQUAL, 1, {"other"}},
    {"ne", compares, OPERATOR_NOT_EQUAL, 1, {"other"}},
    {"<", compares, OPERATOR_LESS, 1, {"other"}},
    {"lt", compares, OPERATOR_LESS, 1, {"other"}},
    {"lessthan", compares, OPERATOR_LESS, 1, {"other"}},
    {"<=", compares, OPERATOR_LESS_OR_EQUAL, 1, {"other"}},
    {"le", compares, OPERATOR_LESS_OR_EQUAL, 1, {"other"}},
    {">", compares, OPERATOR_GREATER, 1, {"other"}},
    {"gt", compares, OPERATOR_GREATER, 1, {"other"}},
    {"greaterthan", compares, OPERATOR_GREATER, 1, {"other"}},
    {">=", compares, OPERATOR_GREATER_OR_EQUAL, 1, {"other"}},
    {"ge", compares, OPERATOR_GREATER_OR_EQUAL, 1, {"other"}},
    {0},
};
