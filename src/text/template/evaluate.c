/* Expressions. */
#include "interpreter.h"

static List evaluate_items(Interpreter *interpreter, Frame *frame, const Node *items) {
    size_t count = 0;
    for (const Node *item = items; item; item = item->next) {
        count++;
    }
    List list = jinja_new_list(interpreter->run, count);
    for (size_t i = 0; i < count; i++, items = items->next) {
        list.items[i] = jinja_evaluate(interpreter, frame, items);
    }
    return list;
}

static void add_named(Run *run, Arguments *arguments, Value name, Value value) {
    size_t count = arguments->named.count;
    jinja_store(run, &arguments->named, jinja_string(jinja_as_text(run, name)), value);
    if (arguments->named.count == count) {
        jinja_fail(run, "the argument '%s' is given twice", jinja_shown(run, name.text));
    }
}

static void spread(Run *run, Arguments *arguments, Operator stars, Value value) {
    if (stars == OPERATOR_MULTIPLY) {
        List list = jinja_items(run, value);
        for (size_t i = 0; i < list.count; i++) {
            jinja_append(run, &arguments->positional, list.items[i]);
        }
        return;
    }
    if (value.kind != KIND_MAPPING) {
        jinja_refuse(run, "take named arguments from", value);
    }
    for (size_t i = 0; i < value.mapping->count; i++) {
        add_named(run, arguments, value.mapping->entries[i].key, value.mapping->entries[i].value);
    }
}

static Arguments evaluate_arguments(Interpreter *interpreter, Frame *frame, const Node *call) {
    Run *run = interpreter->run;
    Arguments arguments = {0};
    for (const Node *item = call->items; item; item = item->next) {
        if (item->kind == NODE_NAMED) {
            add_named(run, &arguments, jinja_string(item->name),
                      jinja_evaluate(interpreter, frame, item->subject));
        } else if (item->kind == NODE_SPREAD) {
            spread(run, &arguments, item->operation,
                   jinja_evaluate(interpreter, frame, item->subject));
        } else {
            jinja_append(run, &arguments.positional, jinja_evaluate(interpreter, frame, item));
        }
    }
    run->line = call->line;
    return arguments;
}

static Value evaluate_mapping(Interpreter *interpreter, Frame *frame, const Node *node) {
    Value made = jinja_new_mapping(interpreter->run, KIND_MAPPING);
    for (const Node *item = node->items; item; item = item->next->next) {
        Value key = jinja_evaluate(interpreter, frame, item);
        jinja_store(interpreter->run, made.mapping, key,
                    jinja_evaluate(interpreter, frame, item->next));
    }
    return made;
}

static const Value *find_argument(Run *run, const Arguments *arguments, size_t index, Text name) {
    return index < arguments->positional.count
               ? &arguments->positional.items[index]
               : jinja_lookup(run, &arguments->named, jinja_string(name));
}

static void run_macro(Interpreter *interpreter, const Macro *macro, const Arguments *arguments) {
    Run *run = interpreter->run;
    const Node *definition = macro->definition;
    Frame *frame = jinja_new_frame(run, definition->scope, macro->home);
    jinja_enter_frame(run, frame);
    size_t index = 0;
    size_t bound = 0;
    for (const Node *parameter = definition->items; parameter; parameter = parameter->next) {
        const Value *given = find_argument(run, arguments, index++, parameter->name);
        if (given) {
            frame->slots[parameter->slot] = *given;
            bound++;
        }
    }
    if (bound < arguments->positional.count + arguments->named.count) {
        jinja_fail(run, "the macro '%s' is given an argument that it does not name",
                   jinja_shown(run, definition->name));
    }
    /* Defaults come second, since they may use any parameter. */
    index = 0;
    for (const Node *parameter = definition->items; parameter; parameter = parameter->next) {
        if (!find_argument(run, arguments, index++, parameter->name) && parameter->operand) {
            frame->slots[parameter->slot] = jinja_evaluate(interpreter, frame, parameter->operand);
        }
    }
    jinja_execute(interpreter, frame, definition->body);
}

static size_t begin_capture(Interpreter *interpreter) {
    interpreter->captures++;
    return interpreter->run->output->size;
}

static Value end_capture(Interpreter *interpreter, size_t start) {
    interpreter->captures--;
    return jinja_string(jinja_take(interpreter->run, start));
}

static NO_RETURN void refuse_call(Run *run, const Node *node, Value callee) {
    if (callee.kind == KIND_UNDEFINED && node->subject->kind == NODE_ATTRIBUTE) {
        jinja_fail(run, "there is no method '%s' here, or it would change a list or a mapping",
                   jinja_shown(run, node->subject->name));
    }
    jinja_refuse(run, "call", callee);
}

static Value evaluate_call(Interpreter *interpreter, Frame *frame, const Node *node, Value callee) {
    Arguments arguments = evaluate_arguments(interpreter, frame, node);
    if (callee.kind == KIND_FUNCTION) {
        const Function *function = callee.function;
        return jinja_call_builtin(interpreter->run, function->builtin, function->self, &arguments);
    }
    if (callee.kind != KIND_MACRO) {
        refuse_call(interpreter->run, node, callee);
    }
    size_t start = begin_capture(interpreter);
    run_macro(interpreter, callee.macro, &arguments);
    return end_capture(interpreter, start);
}

static Value evaluate_builtin(Interpreter *interpreter, Frame *frame, const Node *node,
                              Value subject) {
    Arguments arguments = evaluate_arguments(interpreter, frame, node);
    if (!node->builtin) {
        jinja_unsupported(interpreter->run, node->kind == NODE_TEST ? "test" : "filter",
                          node->name);
    }
    return jinja_call_builtin(interpreter->run, node->builtin, subject, &arguments);
}

static Value evaluate_comparison(Interpreter *interpreter, Frame *frame, const Node *node,
                                 Value left) {
    for (const Node *link = node->items; link; link = link->next) {
        Value right = jinja_evaluate(interpreter, frame, link->subject);
        if (!jinja_compare(interpreter->run, link->operation, left, right)) {
            return jinja_boolean(false);
        }
        left = right;
    }
    return jinja_boolean(true);
}

/* For the nodes that evaluate their subject first. */
static Value apply(Interpreter *interpreter, Frame *frame, const Node *node, Value subject) {
    Run *run = interpreter->run;
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return jinja_attribute(run, subject, node->name);
    case NODE_ITEM:
        return jinja_item(run, subject, jinja_evaluate(interpreter, frame, node->operand));
    case NODE_SLICE: {
        const Value *edges = evaluate_items(interpreter, frame, node->items).items;

        return jinja_slice(run, subject, edges[0], edges[1], edges[2]);
    }
    case NODE_CALL:
        return evaluate_call(interpreter, frame, node, subject);
    case NODE_FILTER:
    case NODE_TEST:
        return evaluate_builtin(interpreter, frame, node, subject);
    case NODE_NOT:
        return jinja_boolean(!jinja_is_true(subject));
    case NODE_SIGN:
        subject = jinja_negate(run, subject);
        return node->operation == OPERATOR_ADD ? jinja_negate(run, subject) : subject;
    case NODE_AND:
    case NODE_OR:
        return jinja_is_true(subject) == (node->kind == NODE_OR)
                   ? subject
                   : jinja_evaluate(interpreter, frame, node->operand);
    case NODE_COMPARE:
        return evaluate_comparison(interpreter, frame, node, subject);
    default:
        REQUIRE(node->kind == NODE_CALCULATE);
        return jinja_calculate(run, node->operation, subject,
                               jinja_evaluate(interpreter, frame, node->operand));
    }
}

static Value evaluate_compound(Interpreter *interpreter, Frame *frame, const Node *node) {
    switch (node->kind) {
    case NODE_LIST:
    case NODE_TUPLE:
        return jinja_sequence(node->kind == NODE_LIST ? KIND_LIST : KIND_TUPLE,
                              evaluate_items(interpreter, frame, node->items));
    case NODE_MAPPING:
        return evaluate_mapping(interpreter, frame, node);
    case NODE_CHOICE: {
        bool holds = jinja_is_true(jinja_evaluate(interpreter, frame, node->condition));
        return jinja_evaluate(interpreter, frame, holds ? node->subject : node->otherwise);
    }
    case NODE_CAPTURE: {
        size_t start = begin_capture(interpreter);
        jinja_execute_block(interpreter, frame, node);
        return end_capture(interpreter, start);
    }
    case NODE_MACRO: {
        Macro *macro = JINJA_NEW(interpreter->run, Macro);
        *macro = (Macro){node, frame};
        return (Value){.kind = KIND_MACRO, .macro = macro};
    }
    default: {
        Value subject = jinja_evaluate(interpreter, frame, node->subject);
        interpreter->run->line = node->line;
        return apply(interpreter, frame, node, subject);
    }
    }
}

Value jinja_evaluate(Interpreter *interpreter, Frame *frame, const Node *node) {
    if (node->kind == NODE_CONSTANT) {
        return node->constant;
    }
    if (node->kind == NODE_VARIABLE) {
        return frame->slots[node->slot];
    }
    jinja_descend(interpreter->run);
    Value value = evaluate_compound(interpreter, frame, node);
    jinja_ascend(interpreter->run);
    return value;
}

void jinja_print_expression(Interpreter *interpreter, Frame *frame, const Node *node) {
    if (node->kind == NODE_CALL && node->subject->kind == NODE_VARIABLE &&
        frame->slots[node->subject->slot].kind == KIND_MACRO) {
        Arguments arguments = evaluate_arguments(interpreter, frame, node);
        run_macro(interpreter, frame->slots[node->subject->slot].macro, &arguments);
    } else {
        jinja_print(interpreter->run, jinja_evaluate(interpreter, frame, node));
    }
}
