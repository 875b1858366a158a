/* A compiled template: a tree of nodes, and the scopes that give each variable a slot. */
#ifndef LLMBATCH_TEXT_TEMPLATE_SYNTAX_H
#define LLMBATCH_TEXT_TEMPLATE_SYNTAX_H

#include "builtins.h"

typedef struct Scope Scope;

/* On entry to its scope a variable starts as a copy of the enclosing one of its name, so that
 * setting it changes nothing outside, nor in the next round of a loop. */
typedef struct {
    Text name;
    bool is_parameter;
    bool is_set_first;  /* outside any `if`, before it is read */
    int outer_distance; /* how many scopes up that one is, or 0 to start undefined */
    size_t outer_slot;
} Variable;

/* The outermost scope holds the template's inputs. The template itself, loop bodies, macros and
 * blocks have one each; an `if` has none. */
struct Scope {
    Scope *outer;
    Scope *next;    /* in the order of the source */
    int macro_line; /* of the macro that it is or lies in, or 0 */
    Variable *variables;
    size_t count;
};

/* The comments name the fields that each kind uses. Lists are linked by `next`. */
typedef enum {
    NODE_CONSTANT,   /* constant */
    NODE_VARIABLE,   /* name, slot */
    NODE_LIST,       /* items */
    NODE_TUPLE,      /* items */
    NODE_MAPPING,    /* items: keys and values in turn */
    NODE_ATTRIBUTE,  /* subject.name */
    NODE_ITEM,       /* subject[operand] */
    NODE_SLICE,      /* subject, three items */
    NODE_CALL,       /* subject(items) */
    NODE_NAMED,      /* name=subject, among a call's items */
    NODE_SPREAD,     /* *subject or, with the operation POWER, **subject, among a call's items */
    NODE_FILTER,     /* subject | name(items), builtin */
    NODE_TEST,       /* subject is name(items), builtin */
    NODE_NOT,        /* subject */
    NODE_SIGN,       /* operation, subject */
    NODE_AND,        /* subject, operand */
    NODE_OR,         /* subject, operand */
    NODE_CALCULATE,  /* subject, operation, operand */
    NODE_COMPARE,    /* subject, items: each an operation with a subject */
    NODE_CHOICE,     /* subject if condition else otherwise */
    NODE_CAPTURE,    /* what body prints, in scope */
    NODE_MACRO,      /* name, items: variables with an operand as default; body, scope */
    NODE_PRINT,      /* subject */
    NODE_IF,         /* items: each a condition, or none, with a body */
    NODE_FOR,        /* target in subject, body, scope, slot of `loop`; operand: a NODE_BLOCK with
                        target and condition that picks the items; otherwise: a NODE_BLOCK */
    NODE_SET,        /* target = subject */
    NODE_BLOCK,      /* items: NODE_SET from the enclosing scope into this; body, scope */
    NODE_GENERATION, /* body, scope */
    NODE_BREAK,
    NODE_CONTINUE,
} NodeKind;

typedef struct Node Node;

struct Node {
    NodeKind kind;
    int line;
    Operator operation;
    Node *next;
    Node *subject, *operand, *items;
    Node *condition, *otherwise, *target, *body;
    Text name;
    size_t slot;
    Scope *scope;
    const Builtin *builtin; /* NULL for one that we lack, which fails only if it is reached */
    Value constant;
};

struct Template {
    Arena arena;
    Scope *inputs;
    Node *root; /* a NODE_BLOCK */
    bool has_marks;
};

/* Fills all but the arena, which is the run's. */
void jinja_parse(Run *run, Text source, Template *template);

/* scopes.c */

typedef enum { USE_READ, USE_SET, USE_SET_MAYBE, USE_PARAMETER } Use;

/* The variable's slot in `scope`, new at its first use. */
size_t jinja_use_variable(Run *run, Scope *scope, Text name, Use use);

/* Links every variable to the enclosing one, adding to the inputs those that have none. */
void jinja_link_scopes(Run *run, Scope *inputs);

#endif
