/* {% for %} and its `loop` variable. */
#include "interpreter.h"

struct Loop {
    Interpreter *interpreter;
    const Node *picker; /* the loop's `if`, or NULL */
    Frame *picker_frame;
    List candidates; /* not yet put to the picker */
    List items;
    size_t index;
    Value last_seen; /* by loop.changed() */
};

/* Items are picked no sooner than needed, because the body may change what the condition reads. */
static bool has_item(Loop *loop, size_t index) {
    Run *run = loop->interpreter->run;
    while (index >= loop->items.count && loop->candidates.count > 0) {
        Value item = *loop->candidates.items++;
        loop->candidates.count--;
        jinja_enter_frame(run, loop->picker_frame);
        jinja_assign(run, loop->picker_frame, loop->picker->target, item);
        if (jinja_is_true(
                jinja_evaluate(loop->interpreter, loop->picker_frame, loop->picker->condition))) {
            jinja_append(run, &loop->items, item);
        }
    }
    return index < loop->items.count;
}

static int64_t count_items(Loop *loop) {
    has_item(loop, SIZE_MAX);
    return (int64_t)loop->items.count;
}

static Value cycle(const Call *call) {
    List choices = call->given->positional;
    if (choices.count == 0) {
        jinja_fail(call->run, "'cycle' needs values to choose from");
    }
    return choices.items[call->self.loop->index % choices.count];
}

static Value changed(const Call *call) {
    Value seen = jinja_sequence(KIND_TUPLE, call->given->positional);
    bool differs = !jinja_equal(call->run, seen, call->self.loop->last_seen);
    call->self.loop->last_seen = seen;
    return jinja_boolean(differs);
}

static const Builtin loop_methods[] = {
    {"cycle", cycle, 0, ANY_ARGUMENTS, {0}},
    {"changed", changed, 0, ANY_ARGUMENTS, {0}},
    {0},
};

Value jinja_loop_attribute(Run *run, Loop *loop, Text name) {
    int64_t index = (int64_t)loop->index;
    int64_t origin = !jinja_ends_with(name, text_of("0"));
    if (jinja_text_is(name, "index0") || jinja_text_is(name, "index")) {
        return jinja_integer(index + origin);
    }
    if (jinja_text_is(name, "first")) {
        return jinja_boolean(index == 0);
    }
    if (jinja_text_is(name, "last")) {
        return jinja_boolean(!has_item(loop, loop->index + 1));
    }
    if (jinja_text_is(name, "length")) {
        return jinja_integer(count_items(loop));
    }
    if (jinja_text_is(name, "revindex0") || jinja_text_is(name, "revindex")) {
        return jinja_integer(count_items(loop) - 1 - index + origin);
    }
    if (jinja_text_is(name, "depth0") || jinja_text_is(name, "depth")) {
        return jinja_integer(origin);
    }
    if (jinja_text_is(name, "previtem") && index > 0) {
        return loop->items.items[index - 1];
    }
    if (jinja_text_is(name, "nextitem") && has_item(loop, loop->index + 1)) {
        return loop->items.items[index + 1];
    }
    const Builtin *method = jinja_find_builtin(loop_methods, name);
    return method ? jinja_function(run, method, (Value){.kind = KIND_LOOP, .loop = loop})
                  : jinja_undefined(name);
}

static Loop *start_loop(Interpreter *interpreter, Frame *frame, const Node *node) {
    Run *run = interpreter->run;
    List items = jinja_items(run, jinja_evaluate(interpreter, frame, node->subject));
    Loop *loop = JINJA_NEW(run, Loop);
    loop->interpreter = interpreter;
    loop->picker = node->operand;
    if (loop->picker) {
        loop->picker_frame = jinja_new_frame(run, loop->picker->scope, frame);
        loop->candidates = items;
    } else {
        loop->items = items;
    }
    return loop;
}

static Flow execute_round(Interpreter *interpreter, Frame *frame, const Node *node, Value item) {
    Turn outer_turn = interpreter->turn;
    bool outer_awaits = interpreter->awaits_message;
    interpreter->awaits_message = item.kind == KIND_INTEGER;
    jinja_trace_message(interpreter, item);
    Flow flow = jinja_execute(interpreter, frame, node->body);
    jinja_trace_turn(interpreter, outer_turn);
    interpreter->awaits_message = outer_awaits;
    return flow;
}

Flow jinja_execute_loop(Interpreter *interpreter, Frame *frame, const Node *node) {
    Run *run = interpreter->run;
    Loop *loop = start_loop(interpreter, frame, node);
    Frame *inner = jinja_new_frame(run, node->scope, frame);
    /* Jinja runs the `else` unless a round reached the end of the body. */
    bool has_finished_round = false;
    Flow flow = FLOW_ON;
    for (size_t index = 0; flow != FLOW_BREAK && has_item(loop, index); index++) {
        Value item = loop->items.items[index];
        run->line = node->line;
        loop->index = index;
        jinja_enter_frame(run, inner);
        inner->slots[node->slot] = (Value){.kind = KIND_LOOP, .loop = loop};
        jinja_assign(run, inner, node->target, item);
        flow = execute_round(interpreter, inner, node, item);
        has_finished_round |= flow == FLOW_ON;
    }
    return node->otherwise && !has_finished_round
               ? jinja_execute_block(interpreter, frame, node->otherwise)
               : FLOW_ON;
}
