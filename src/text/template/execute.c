/* Statements, and the frames that hold their variables. */
#include "interpreter.h"

Frame *jinja_new_frame(Run *run, const Scope *scope, const Frame *outer) {
    Frame *frame = jinja_allocate(run, 1, sizeof(Frame) + scope->count * sizeof(Value));
    frame->scope = scope;
    frame->outer = outer;
    return frame;
}

void jinja_enter_frame(Run *run, Frame *frame) {
    jinja_spend(run, 1 + frame->scope->count / 4);
    for (size_t slot = 0; slot < frame->scope->count; slot++) {
        const Variable *variable = &frame->scope->variables[slot];
        const Frame *source = frame;
        for (int i = 0; i < variable->outer_distance; i++) {
            source = source->outer;
        }
        frame->slots[slot] =
            source == frame ? jinja_undefined(variable->name) : source->slots[variable->outer_slot];
    }
}

void jinja_assign(Run *run, Frame *frame, const Node *target, Value value) {
    if (target->kind == NODE_VARIABLE) {
        frame->slots[target->slot] = value;
        return;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        Value owner = frame->slots[target->subject->slot];
        if (owner.kind != KIND_NAMESPACE) {
            jinja_refuse(run, "set an attribute of", owner);
        }
        jinja_store(run, owner.mapping, jinja_string(target->name), value);
        return;
    }
    List values = jinja_items(run, value);
    size_t count = 0;
    jinja_descend(run);
    for (const Node *item = target->items; item; item = item->next, count++) {
        if (count < values.count) {
            jinja_assign(run, frame, item, values.items[count]);
        }
    }
    jinja_ascend(run);
    if (count != values.count) {
        jinja_fail(run, "cannot unpack %zu values into %zu", values.count, count);
    }
}

Flow jinja_execute_block(Interpreter *interpreter, Frame *frame, const Node *block) {
    Frame *inner = jinja_new_frame(interpreter->run, block->scope, frame);
    jinja_enter_frame(interpreter->run, inner);
    for (const Node *assignment = block->items; assignment; assignment = assignment->next) {
        Value value = jinja_evaluate(interpreter, frame, assignment->subject);
        jinja_assign(interpreter->run, inner, assignment->target, value);
    }
    return jinja_execute(interpreter, inner, block->body);
}

static Flow execute_if(Interpreter *interpreter, Frame *frame, const Node *node) {
    for (const Node *branch = node->items; branch; branch = branch->next) {
        jinja_spend(interpreter->run, 1);
        if (!branch->condition ||
            jinja_is_true(jinja_evaluate(interpreter, frame, branch->condition))) {
            return jinja_execute(interpreter, frame, branch->body);
        }
    }
    return FLOW_ON;
}

static void execute_set(Interpreter *interpreter, Frame *frame, const Node *node) {
    Value value = jinja_evaluate(interpreter, frame, node->subject);
    interpreter->run->line = node->line;
    jinja_assign(interpreter->run, frame, node->target, value);
    if (interpreter->awaits_message && jinja_trace_message(interpreter, value)) {
        interpreter->awaits_message = false;
    }
}

static void execute_generation(Interpreter *interpreter, Frame *frame, const Node *node) {
    TemplateTrace *trace = interpreter->trace;
    bool was_in_mark = interpreter->in_mark;
    size_t start = interpreter->run->output->size;
    interpreter->in_mark = true;
    jinja_execute_block(interpreter, frame, node);
    interpreter->in_mark = was_in_mark;
    size_t end = interpreter->run->output->size;
    if (!trace || was_in_mark || start == end) {
        return;
    }
    if (interpreter->captures > 0) {
        trace->stray_mark_line = node->line;
    } else {
        ARRAY_PUSH(&trace->marks, (ByteRange){start, end});
    }
}

static Flow execute_statement(Interpreter *interpreter, Frame *frame, const Node *node) {
    switch (node->kind) {
    case NODE_CONSTANT:
        jinja_write(interpreter->run, node->constant.text);
        return FLOW_ON;
    case NODE_PRINT:
        jinja_print_expression(interpreter, frame, node->subject);
        return FLOW_ON;
    case NODE_SET:
        execute_set(interpreter, frame, node);
        return FLOW_ON;
    case NODE_GENERATION:
        execute_generation(interpreter, frame, node);
        return FLOW_ON;
    case NODE_IF:
        return execute_if(interpreter, frame, node);
    case NODE_FOR:
        return jinja_execute_loop(interpreter, frame, node);
    case NODE_BLOCK:
        return jinja_execute_block(interpreter, frame, node);
    default:
        return node->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

Flow jinja_execute(Interpreter *interpreter, Frame *frame, const Node *statements) {
    Run *run = interpreter->run;
    Flow flow = FLOW_ON;
    jinja_descend(run);
    for (const Node *node = statements; node && flow == FLOW_ON; node = node->next) {
        run->line = node->line;
        jinja_spend(run, 1);
        flow = execute_statement(interpreter, frame, node);
    }
    jinja_ascend(run);
    return flow;
}
