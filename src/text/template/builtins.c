/* Finding and calling built-in functions, and the global ones. */
#include "builtins.h"

/* Jinja's sandbox allows no longer range. */
enum { MAX_RANGE = 100000 };

const Builtin *jinja_find_builtin(const Builtin *table, Text name) {
    for (; table->name; table++) {
        if (jinja_text_is(name, table->name)) {
            return table;
        }
    }
    return NULL;
}

const Builtin *jinja_find_filter(Text name) {
    const Builtin *filter = jinja_find_builtin(jinja_value_filters, name);
    return filter ? filter : jinja_find_builtin(jinja_sequence_filters, name);
}

Value jinja_function(Run *run, const Builtin *builtin, Value self) {
    Function *function = JINJA_NEW(run, Function);
    *function = (Function){builtin, self};
    return (Value){.kind = KIND_FUNCTION, .function = function};
}

static void bind_arguments(Call *call, const Builtin *builtin) {
    const Arguments *given = call->given;
    size_t bound = 0;
    for (size_t i = 0; i < MAX_PARAMETERS && builtin->parameters[i]; i++) {
        const Value *value = NULL;
        if (i < given->positional.count) {
            value = &given->positional.items[i];
        } else if (given->named.count > 0) {
            Value name = jinja_string(text_of(builtin->parameters[i]));
            value = jinja_lookup(call->run, &given->named, name);
        }
        if (value) {
            call->arguments[i] = *value;
            bound++;
        } else if ((int)i < builtin->required) {
            jinja_fail(call->run, "'%s' needs the argument '%s'", builtin->name,
                       builtin->parameters[i]);
        }
    }
    if (bound < given->positional.count + given->named.count) {
        jinja_fail(call->run, "'%s' is given an argument that it does not take", builtin->name);
    }
}

Value jinja_call_builtin(Run *run, const Builtin *builtin, Value self, const Arguments *arguments) {
    Call call = {.run = run, .self = self, .given = arguments, .variant = builtin->variant};
    if (builtin->required != ANY_ARGUMENTS) {
        bind_arguments(&call, builtin);
    }
    jinja_descend(run);
    Value result = builtin->function(&call);
    jinja_ascend(run);
    return result;
}

void jinja_unsupported(Run *run, const char *what, Text name) {
    jinja_fail(run, "the %s '%s' is not supported", what, jinja_shown(run, name));
}

static Value refuse_call(const Call *call) {
    jinja_unsupported(call->run, "method", call->self.text);
}

Value jinja_unsupported_method(Run *run, Text name) {
    static const Builtin refusal = {"", refuse_call, 0, ANY_ARGUMENTS, {0}};
    return jinja_function(run, &refusal, jinja_string(name));
}

static Value refuse_function(const Call *call) {
    jinja_unsupported(call->run, "function", call->self.text);
}

static Value make_range(const Call *call) {
    Run *run = call->run;
    const Value *given = call->arguments;
    bool has_start = given[1].kind != KIND_ABSENT;
    int64_t start = has_start ? jinja_as_integer(run, given[0]) : 0;
    int64_t stop = jinja_as_integer(run, given[has_start]);
    int64_t step = given[2].kind == KIND_ABSENT ? 1 : jinja_as_integer(run, given[2]);
    if (step == 0) {
        jinja_fail(run, "the step of a range cannot be zero");
    }
    uint64_t count = 0;
    if (step > 0 && start < stop) {
        count = ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1;
    } else if (step < 0 && start > stop) {
        count = ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1;
    }
    if (count > MAX_RANGE) {
        jinja_fail(run, "a range cannot have more than %d items", MAX_RANGE);
    }
    List list = jinja_new_list(run, count);
    for (size_t i = 0; i < count; i++) {
        list.items[i] = jinja_integer((int64_t)((uint64_t)start + i * (uint64_t)step));
    }
    return jinja_sequence(KIND_RANGE, list);
}

static void store_entries(Run *run, Mapping *mapping, const Mapping *source) {
    for (size_t i = 0; i < source->count; i++) {
        jinja_store(run, mapping, source->entries[i].key, source->entries[i].value);
    }
}

static Value make_mapping(const Call *call) {
    Run *run = call->run;
    List sources = call->given->positional;
    Value made = jinja_new_mapping(run, (Kind)call->variant);
    if (sources.count > 1) {
        jinja_fail(run, "%s is made from one value at most", jinja_kind_name(made));
    }
    if (sources.count == 1 && sources.items[0].kind == KIND_MAPPING) {
        store_entries(run, made.mapping, sources.items[0].mapping);
    } else if (sources.count == 1 && sources.items[0].kind == KIND_UNDEFINED) {
        jinja_refuse(run, "copy", sources.items[0]);
    } else if (sources.count == 1) {
        List pairs = jinja_items(run, sources.items[0]);
        for (size_t i = 0; i < pairs.count; i++) {
            List pair = jinja_items(run, pairs.items[i]);
            if (pair.count != 2) {
                jinja_fail(run, "%s is made from pairs", jinja_kind_name(made));
            }
            jinja_store(run, made.mapping, pair.items[0], pair.items[1]);
        }
    }
    store_entries(run, made.mapping, &call->given->named);
    return made;
}

static Value raise_exception(const Call *call) {
    Text message = jinja_to_string(call->run, call->arguments[0]).text;
    jinja_fail(call->run, "%s", jinja_shown(call->run, message));
}

/* Python's clock has microseconds and no zone; the C library does the rest. */
static void write_time_field(Run *run, Text field) {
    char format[16] = {0};
    char piece[256];
    if (field.size >= sizeof format) {
        jinja_unsupported(run, "time format", field);
    }
    memcpy(format, field.data, field.size);
    if (jinja_text_is(field, "%f")) {
        jinja_write_string(run, "000000");
    } else if (!jinja_text_is(field, "%z") && !jinja_text_is(field, "%Z")) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
        jinja_write(run, (Text){piece, strftime(piece, sizeof piece, format, &run->now)});
#pragma GCC diagnostic pop
    }
}

static Value strftime_now(const Call *call) {
    Run *run = call->run;
    Text format = jinja_as_text(run, call->arguments[0]);
    size_t start = run->output->size;
    jinja_spend(run, 4 * format.size);
    for (size_t at = 0, end = 1; at < format.size; at = end++) {
        if (format.data[at] != '%') {
            jinja_write(run, jinja_part(format, at, end));
            continue;
        }
        while (end < format.size && strchr("-_^#EO0123456789", format.data[end])) {
            end++;
        }
        end = MIN(end + 1, format.size);
        write_time_field(run, jinja_part(format, at, end));
    }
    return jinja_string(jinja_take(run, start));
}

const Builtin jinja_globals[] = {
    {"range", make_range, 0, 1, {"start", "stop", "step"}},
    {"dict", make_mapping, KIND_MAPPING, ANY_ARGUMENTS, {0}},
    {"namespace", make_mapping, KIND_NAMESPACE, ANY_ARGUMENTS, {0}},
    {"raise_exception", raise_exception, 0, 1, {"message"}},
    {"strftime_now", strftime_now, 0, 1, {"format"}},
    {"cycler", refuse_function, 0, ANY_ARGUMENTS, {0}},
    {"joiner", refuse_function, 0, ANY_ARGUMENTS, {0}},
    {"lipsum", refuse_function, 0, ANY_ARGUMENTS, {0}},
    {0},
};
