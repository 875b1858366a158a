/* Notes which message each stretch of the output was printed for. */
#include "interpreter.h"

static bool is_tracing(const Interpreter *interpreter) {
    return interpreter->trace && interpreter->captures == 0;
}

void jinja_trace_turn(Interpreter *interpreter, Turn turn) {
    Turn ended = interpreter->turn;
    if (!is_tracing(interpreter) || turn.number == ended.number) {
        return;
    }
    ByteRange range = {interpreter->traced, interpreter->run->output->size};
    interpreter->traced = range.end;
    interpreter->turn = turn;
    if (ended.number == 0 || range.start == range.end) {
        return;
    }
    TemplateTrace *trace = interpreter->trace;
    size_t count = trace->passages.count;
    if (count > 0 && trace->passages.items[count - 1].turn == ended.number) {
        trace->passages.items[count - 1].range.end = range.end;
    } else {
        ARRAY_PUSH(&trace->passages, (Passage){range, ended.number, ended.speaker});
    }
}

bool jinja_trace_message(Interpreter *interpreter, Value value) {
    if (!is_tracing(interpreter) || value.kind != KIND_MAPPING) {
        return false;
    }
    Run *run = interpreter->run;
    const Value *role = jinja_lookup(run, value.mapping, jinja_string(text_of("role")));
    if (role) {
        Text name = role->kind == KIND_STRING ? role->text : text_of("");
        Speaker speaker = jinja_text_is(name, "assistant") ? SPEAKER_ASSISTANT
                          : jinja_text_is(name, "tool")    ? SPEAKER_TOOL
                                                           : SPEAKER_OTHER;
        jinja_trace_turn(interpreter, (Turn){++interpreter->turn_count, speaker});
    }
    return role != NULL;
}

void template_trace_free(TemplateTrace *trace) {
    free(trace->passages.items);
    free(trace->marks.items);
    *trace = (TemplateTrace){0};
}
