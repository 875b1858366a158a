/* What the evaluation of expressions, statements and loops shares. */
#ifndef LLMBATCH_TEXT_TEMPLATE_INTERPRETER_H
#define LLMBATCH_TEXT_TEMPLATE_INTERPRETER_H

#include "syntax.h"

/* The values of one scope's variables. */
typedef struct Frame Frame;

struct Frame {
    const Scope *scope;
    const Frame *outer;
    Value slots[];
};

struct Macro {
    const Node *definition;
    const Frame *home;
};

/* The message that a loop stands at. All zeros is none. */
typedef struct {
    int64_t number;
    Speaker speaker;
} Turn;

typedef struct {
    Run *run;
    int captures;         /* how many of the blocks now running print into a string */
    TemplateTrace *trace; /* or NULL */
    Turn turn;
    int64_t turn_count;
    size_t traced;       /* bytes of output that are accounted for */
    bool awaits_message; /* the innermost loop counts, and may pick a message by its number */
    bool in_mark;
} Interpreter;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } Flow;

/* evaluate.c */

Value jinja_evaluate(Interpreter *interpreter, Frame *frame, const Node *node);

/* Prints the expression's value. A macro prints in place, where it can be traced. */
void jinja_print_expression(Interpreter *interpreter, Frame *frame, const Node *node);

/* execute.c */

Frame *jinja_new_frame(Run *run, const Scope *scope, const Frame *outer);

/* Gives the variables the values that they start with. */
void jinja_enter_frame(Run *run, Frame *frame);

void jinja_assign(Run *run, Frame *frame, const Node *target, Value value);
Flow jinja_execute(Interpreter *interpreter, Frame *frame, const Node *statements);

/* Runs the node's body in its scope. */
Flow jinja_execute_block(Interpreter *interpreter, Frame *frame, const Node *block);

/* loop.c */

Flow jinja_execute_loop(Interpreter *interpreter, Frame *frame, const Node *node);

/* trace.c; these do nothing without a trace, or while the output is captured */

/* Starts a turn if `value` is a message, and says whether it did. */
bool jinja_trace_message(Interpreter *interpreter, Value value);

/* Ends the passage of the current turn, and goes on with `turn`. */
void jinja_trace_turn(Interpreter *interpreter, Turn turn);

#endif
