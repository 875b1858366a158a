/* The Python values that a template handles. They lie in the run's arena or borrow from its input,
 * and only a namespace, a generator and a loop ever change. */
#ifndef LLMBATCH_TEXT_TEMPLATE_VALUE_H
#define LLMBATCH_TEXT_TEMPLATE_VALUE_H

#include "unicode.h"

typedef enum {
    KIND_ABSENT, /* an argument that was not given; templates never see it */
    KIND_UNDEFINED,
    KIND_NONE,
    KIND_BOOLEAN,
    KIND_INTEGER,
    KIND_FLOAT,
    KIND_STRING,
    KIND_LIST,
    KIND_TUPLE,
    KIND_RANGE,
    KIND_VIEW, /* of a mapping's keys, values or items */
    KIND_GENERATOR,
    KIND_MAPPING,
    KIND_NAMESPACE,
    KIND_LOOP,
    KIND_MACRO,
    KIND_FUNCTION,
} Kind;

typedef struct Value Value;
typedef struct Mapping Mapping;
typedef struct Loop Loop;
typedef struct Macro Macro;
typedef struct Function Function;

typedef struct {
    Value *items;
    size_t count;
} List;

struct Value {
    Kind kind;
    bool is_markup; /* a string from the filter `safe`: what is added to it gets HTML escapes */
    union {
        int64_t integer; /* also a boolean */
        double real;
        Text text;        /* a string, or the name of what is undefined */
        List list;        /* also a tuple, a range or a view */
        List *remaining;  /* of a generator, which can be read once */
        Mapping *mapping; /* also a namespace */
        Loop *loop;
        const Macro *macro;
        const Function *function;
    };
};

typedef struct {
    Value key, value;
} Entry;

/* In the order of insertion. All zeros is empty. */
struct Mapping {
    Entry *entries;
    size_t count;
};

static inline Value jinja_undefined(Text name) {
    return (Value){.kind = KIND_UNDEFINED, .text = name};
}

static inline Value jinja_none(void) {
    return (Value){.kind = KIND_NONE};
}

static inline Value jinja_boolean(bool truth) {
    return (Value){.kind = KIND_BOOLEAN, .integer = truth};
}

static inline Value jinja_integer(int64_t integer) {
    return (Value){.kind = KIND_INTEGER, .integer = integer};
}

static inline Value jinja_float(double real) {
    return (Value){.kind = KIND_FLOAT, .real = real};
}

static inline Value jinja_string(Text text) {
    return (Value){.kind = KIND_STRING, .text = text};
}

/* A string that is markup if `origin` is. */
static inline Value jinja_string_from(Value origin, Text text) {
    return (Value){.kind = KIND_STRING, .is_markup = origin.is_markup, .text = text};
}

static inline Value jinja_sequence(Kind kind, List list) {
    return (Value){.kind = kind, .list = list};
}

static inline bool jinja_is_whole(Value value) {
    return value.kind == KIND_BOOLEAN || value.kind == KIND_INTEGER;
}

static inline bool jinja_is_number(Value value) {
    return jinja_is_whole(value) || value.kind == KIND_FLOAT;
}

static inline bool jinja_has_list(Value value) {
    return value.kind >= KIND_LIST && value.kind <= KIND_VIEW;
}

/* Of an optional argument: neither left out nor none. */
static inline bool jinja_is_given(Value value) {
    return value.kind != KIND_ABSENT && value.kind != KIND_NONE;
}

/* value.c */

Value jinja_from_json(Run *run, const json_t *json);
Value jinja_new_mapping(Run *run, Kind kind);
Value jinja_generator(Run *run, List list);

/* Fails with "cannot ACTION a list", or with the name of what is undefined. */
NO_RETURN void jinja_refuse(Run *run, const char *action, Value value);
const char *jinja_kind_name(Value value);

/* These fail for a value of another kind. */
Text jinja_as_text(Run *run, Value value);
int64_t jinja_as_integer(Run *run, Value value);
double jinja_as_real(Run *run, Value value);

bool jinja_is_true(Value value);
int64_t jinja_length(Run *run, Value value);

/* What a loop over `value` would visit. Uses a generator up. */
List jinja_items(Run *run, Value value);

/* A mapping's (key, value) tuples. */
List jinja_pairs(Run *run, const Mapping *mapping);

List jinja_new_list(Run *run, size_t count);

/* For a list that began as all zeros. */
void jinja_append(Run *run, List *list, Value item);

/* NULL where the key is missing. */
Value *jinja_lookup(Run *run, const Mapping *mapping, Value key);
void jinja_store(Run *run, Mapping *mapping, Value key, Value value);

/* Fails for what Python cannot hash. */
void jinja_require_key(Run *run, Value key);

/* operators.c */

typedef enum {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_JOIN,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_OR_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_OR_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} Operator;

Value jinja_calculate(Run *run, Operator operation, Value left, Value right);
Value jinja_negate(Run *run, Value value);

/* compare.c */

bool jinja_equal(Run *run, Value left, Value right);
bool jinja_compare(Run *run, Operator comparison, Value left, Value right);

/* Orders the entries by key; equal ones keep their order. */
void jinja_sort(Run *run, Entry *entries, size_t count, bool descending);

/* access.c: value.name, value[key] and value[start:stop:step] */

Value jinja_attribute(Run *run, Value value, Text name);
Value jinja_item(Run *run, Value value, Value key);
Value jinja_slice(Run *run, Value value, Value start, Value stop, Value step);

/* print.c */

void jinja_print(Run *run, Value value);      /* str() */
void jinja_print_repr(Run *run, Value value); /* repr() */
Value jinja_to_string(Run *run, Value value);
Value jinja_escape_html(Run *run, Value value);

/* format.c: `format % values` */

Value jinja_percent_format(Run *run, Text format, Value values);

#endif
