/* The filters of lists and mappings. Those that give a generator in Jinja give one here, but work
 * it out at once. */
#include <ctype.h>

#include "builtins.h"

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static List items_of(const Call *call) {
    List list = jinja_items(call->run, call->self);
    jinja_spend(call->run, list.count);
    return list;
}

/* Moves what stands before the first `separator` from `*rest` to `*piece`; false for the last. */
static bool cut_at(Run *run, Text *rest, const char *separator, Text *piece) {
    size_t at = jinja_find(run, *rest, text_of(separator));
    *piece = jinja_part(*rest, 0, MIN(at, rest->size));
    *rest = jinja_part(*rest, MIN(piece->size + 1, rest->size), rest->size);
    return at != NOT_FOUND;
}

static Value key_of_step(Text step) {
    int64_t index = 0;
    for (size_t at = 0; at < step.size; at++) {
        if (!isdigit((uint8_t)step.data[at]) || at >= 18) {
            return jinja_string(step);
        }
        index = index * 10 + (step.data[at] - '0');
    }
    return step.size > 0 ? jinja_integer(index) : jinja_string(step);
}

/* Follows a path such as "function.name" or "calls.0". */
static Value follow(Run *run, Value value, Value path, Value otherwise) {
    Text rest = path.kind == KIND_STRING ? path.text : text_of("");
    for (bool goes_on = jinja_is_given(path); goes_on;) {
        Text step;
        goes_on = cut_at(run, &rest, ".", &step);
        value = jinja_item(run, value, path.kind == KIND_STRING ? key_of_step(step) : path);
        if (value.kind == KIND_UNDEFINED && jinja_is_given(otherwise)) {
            value = otherwise;
        }
    }
    return value;
}

static Value sort_key(Run *run, Value item, Value path, Value case_sensitive) {
    Value key = follow(run, item, path, jinja_none());
    return key.kind == KIND_STRING && !jinja_is_true(case_sensitive)
               ? jinja_string(jinja_change_case(run, key.text, CASE_LOWER))
               : key;
}

static Value length(const Call *call) {
    return jinja_integer(jinja_length(call->run, call->self));
}

static Value to_list(const Call *call) {
    return jinja_sequence(KIND_LIST, jinja_items(call->run, call->self));
}

static Value first(const Call *call) {
    List list = jinja_items(call->run, call->self);
    if (list.count == 0) {
        return jinja_undefined(text_of("first"));
    }
    if (call->self.kind == KIND_GENERATOR) {
        *call->self.remaining = (List){list.items + 1, list.count - 1};
    }
    return list.items[0];
}

static Value last(const Call *call) {
    if (call->self.kind == KIND_GENERATOR) {
        jinja_refuse(call->run, "take the last item of", call->self);
    }
    List list = jinja_items(call->run, call->self);
    return list.count > 0 ? list.items[list.count - 1] : jinja_undefined(text_of("last"));
}

static Value reverse(const Call *call) {
    Kind kind = call->self.kind;
    Value reversed = jinja_slice(call->run, kind == KIND_STRING ? call->self : to_list(call),
                                 jinja_none(), jinja_none(), jinja_integer(-1));
    return kind == KIND_STRING || kind == KIND_GENERATOR
               ? reversed
               : jinja_generator(call->run, reversed.list);
}

static Value join(const Call *call) {
    Run *run = call->run;
    Value separator = call->arguments[0];
    Text between =
        separator.kind == KIND_ABSENT ? text_of("") : jinja_to_string(run, separator).text;
    List list = items_of(call);
    size_t start = run->output->size;
    for (size_t i = 0; i < list.count; i++) {
        jinja_write(run, i > 0 ? between : text_of(""));
        jinja_print(run, follow(run, list.items[i], call->arguments[1], jinja_none()));
    }
    return jinja_string(jinja_take(run, start));
}

static List pairs_of(const Call *call) {
    if (call->self.kind != KIND_MAPPING) {
        jinja_refuse(call->run, "take the items of", call->self);
    }
    return jinja_pairs(call->run, call->self.mapping);
}

static Value items(const Call *call) {
    return jinja_generator(call->run,
                           call->self.kind == KIND_UNDEFINED ? (List){0} : pairs_of(call));
}

/* `paths` may name several keys, with commas between them. */
static Value sorted(Run *run, List list, Value paths, Value case_sensitive, Value descending) {
    Entry *entries = jinja_allocate(run, list.count, sizeof *entries);
    for (size_t i = 0; i < list.count; i++) {
        List keys = {0};
        Text rest = paths.kind == KIND_STRING ? paths.text : text_of("");
        for (bool goes_on = true; goes_on;) {
            Text piece;
            goes_on = cut_at(run, &rest, ",", &piece);
            Value path = paths.kind == KIND_STRING ? jinja_string(piece) : paths;
            jinja_append(run, &keys, sort_key(run, list.items[i], path, case_sensitive));
        }
        entries[i] = (Entry){jinja_sequence(KIND_LIST, keys), list.items[i]};
    }
    jinja_sort(run, entries, list.count, jinja_is_true(descending));
    List result = jinja_new_list(run, list.count);
    for (size_t i = 0; i < list.count; i++) {
        result.items[i] = entries[i].value;
    }
    return jinja_sequence(KIND_LIST, result);
}

static Value sort(const Call *call) {
    const Value *given = call->arguments;
    return sorted(call->run, items_of(call), given[2], given[1], given[0]);
}

static Value sort_mapping(const Call *call) {
    const Value *given = call->arguments;
    Text by = given[1].kind == KIND_ABSENT ? text_of("key") : jinja_as_text(call->run, given[1]);
    bool by_value = jinja_text_is(by, "value");
    if (!by_value && !jinja_text_is(by, "key")) {
        jinja_fail(call->run, "'dictsort' sorts by key or by value");
    }
    return sorted(call->run, pairs_of(call), jinja_integer(by_value), given[0], given[2]);
}

static Value unique(const Call *call) {
    Run *run = call->run;
    List list = items_of(call);
    Mapping seen = {0};
    List kept = {0};
    for (size_t i = 0; i < list.count; i++) {
        Value key = sort_key(run, list.items[i], call->arguments[1], call->arguments[0]);
        jinja_store(run, &seen, key, jinja_none());
        if (seen.count > kept.count) {
            jinja_append(run, &kept, list.items[i]);
        }
    }
    return jinja_generator(run, kept);
}

static Value extreme(const Call *call) {
    List list = items_of(call);
    Entry best = {jinja_none(), jinja_undefined(text_of("item"))};
    for (size_t i = 0; i < list.count; i++) {
        Value key = sort_key(call->run, list.items[i], call->arguments[1], call->arguments[0]);
        if (i == 0 || jinja_compare(call->run, (Operator)call->variant, key, best.key)) {
            best = (Entry){key, list.items[i]};
        }
    }
    return best.value;
}

static Value sum(const Call *call) {
    Run *run = call->run;
    List list = items_of(call);
    Value total = call->arguments[1].kind == KIND_ABSENT ? jinja_integer(0) : call->arguments[1];
    if (total.kind == KIND_STRING) {
        jinja_refuse(run, "start a sum with", total);
    }
    for (size_t i = 0; i < list.count; i++) {
        Value term = follow(run, list.items[i], call->arguments[0], jinja_none());
        total = jinja_calculate(run, OPERATOR_ADD, total, term);
    }
    return total;
}

static Value shift_argument(Run *run, Arguments *arguments, const char *what) {
    List *list = &arguments->positional;
    if (list->count == 0) {
        jinja_fail(run, "the filter needs the name of %s", what);
    }
    list->count--;
    return *list->items++;
}

/* These two take anything false for an empty list. */
static Value select_items(const Call *call) {
    Run *run = call->run;
    List kept = {0};
    if (!jinja_is_true(call->self)) {
        return jinja_generator(run, kept);
    }
    Arguments rest = *call->given;
    Value path =
        call->variant & BY_ATTRIBUTE ? shift_argument(run, &rest, "an attribute") : jinja_none();
    const Builtin *test = NULL;
    if (rest.positional.count > 0) {
        Text name = jinja_as_text(run, shift_argument(run, &rest, "a test"));
        test = jinja_find_builtin(jinja_tests, name);
        if (!test) {
            jinja_unsupported(run, "test", name);
        }
    }
    List list = items_of(call);
    for (size_t i = 0; i < list.count; i++) {
        Value tested = follow(run, list.items[i], path, jinja_none());
        bool passes = jinja_is_true(test ? jinja_call_builtin(run, test, tested, &rest) : tested);
        if (passes != (call->variant & REJECTS)) {
            jinja_append(run, &kept, list.items[i]);
        }
    }
    return jinja_generator(run, kept);
}

static Value attribute_of_item(const Call *call) {
    return follow(call->run, call->self, call->arguments[0], call->arguments[1]);
}

static Value map(const Call *call) {
    static const Builtin by_attribute = {"map", attribute_of_item, 0, 1, {"attribute", "default"}};
    Run *run = call->run;
    if (!jinja_is_true(call->self)) {
        return jinja_generator(run, (List){0});
    }
    Arguments rest = *call->given;
    const Builtin *filter = &by_attribute;
    if (rest.positional.count > 0) {
        Text name = jinja_as_text(run, shift_argument(run, &rest, "a filter"));
        filter = jinja_find_filter(name);
        if (!filter) {
            jinja_unsupported(run, "filter", name);
        }
    }
    List list = items_of(call);
    List mapped = jinja_new_list(run, list.count);
    for (size_t i = 0; i < list.count; i++) {
        mapped.items[i] = jinja_call_builtin(run, filter, list.items[i], &rest);
    }
    return jinja_generator(run, mapped);
}

const Builtin jinja_sequence_filters[] = {
    {"length", length, 0, 0, {0}},
    {"count", length, 0, 0, {0}},
    {"list", to_list, 0, 0, {0}},
    {"first", first, 0, 0, {0}},
    {"last", last, 0, 0, {0}},
    {"reverse", reverse, 0, 0, {0}},
    {"join", join, 0, 0, {"d", "attribute"}},
    {"items", items, 0, 0, {0}},
    {"sort", sort, 0, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", sort_mapping, 0, 0, {"case_sensitive", "by", "reverse"}},
    {"unique", unique, 0, 0, {"case_sensitive", "attribute"}},
    {"min", extreme, OPERATOR_LESS, 0, {"case_sensitive", "attribute"}},
    {"max", extreme, OPERATOR_GREATER, 0, {"case_sensitive", "attribute"}},
    {"sum", sum, 0, 0, {"attribute", "start"}},
    {"select", select_items, 0, ANY_ARGUMENTS, {0}},
    {"reject", select_items, REJECTS, ANY_ARGUMENTS, {0}},
    {"selectattr", select_items, BY_ATTRIBUTE, ANY_ARGUMENTS, {0}},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECTS, ANY_ARGUMENTS, {0}},
    {"map", map, 0, ANY_ARGUMENTS, {0}},
    {0},
};
