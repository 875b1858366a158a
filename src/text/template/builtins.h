/* Filters, tests, methods and global functions: all are rows of one kind of table. */
#ifndef LLMBATCH_TEXT_TEMPLATE_BUILTINS_H
#define LLMBATCH_TEXT_TEMPLATE_BUILTINS_H

#include "value.h"

enum { MAX_PARAMETERS = 4, ANY_ARGUMENTS = -1 };

typedef struct {
    List positional;
    Mapping named;
} Arguments;

typedef struct {
    Run *run;
    Value self;                      /* what is filtered or tested, or whose method this is */
    Value arguments[MAX_PARAMETERS]; /* by parameter; KIND_ABSENT where not given */
    const Arguments *given;          /* as written, for a function of ANY_ARGUMENTS */
    int variant;
} Call;

/* A table ends with a row of zeros. */
typedef struct {
    const char *name;
    Value (*function)(const Call *call);
    int variant;  /* tells apart the rows that share a function */
    int required; /* how many parameters, or ANY_ARGUMENTS */
    const char *parameters[MAX_PARAMETERS];
} Builtin;

struct Function {
    const Builtin *builtin;
    Value self;
};

extern const Builtin jinja_value_filters[], jinja_sequence_filters[], jinja_tests[];
extern const Builtin jinja_string_methods[], jinja_mapping_methods[], jinja_list_methods[];
extern const Builtin jinja_globals[];

/* NULL where there is none of that name. */
const Builtin *jinja_find_builtin(const Builtin *table, Text name);
const Builtin *jinja_find_filter(Text name);

Value jinja_function(Run *run, const Builtin *builtin, Value self);
Value jinja_call_builtin(Run *run, const Builtin *builtin, Value self, const Arguments *arguments);

/* Fails with "the WHAT 'NAME' is not supported". */
NO_RETURN void jinja_unsupported(Run *run, const char *what, Text name);

/* For the methods that Python has and we lack: a template can see them, but not call them. */
Value jinja_unsupported_method(Run *run, Text name);

/* Those that serve several tables, or have a file of their own. */
Value jinja_builtin_strip(const Call *call);
Value jinja_builtin_change_case(const Call *call);
Value jinja_builtin_replace(const Call *call);
Value jinja_builtin_has_case(const Call *call);
Value jinja_builtin_format(const Call *call);
Value jinja_builtin_tojson(const Call *call);

/* `width` if it is a string, else that many spaces. */
Text jinja_indentation(Run *run, Value width);

/* The text of a string, where markup would escape the other arguments and is not supported. */
Text jinja_plain_text(Run *run, Value string);

/* loop.c */
Value jinja_loop_attribute(Run *run, Loop *loop, Text name);

#endif
