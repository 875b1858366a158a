/* Attributes, items and slices, as Jinja's immutable sandbox gives them. */
#include "builtins.h"

/* Python's attributes that are in none of our tables. */
static const char *const other_string_methods[] = {
    "casefold",  "center",       "encode",      "expandtabs", "format_map", "isalnum",
    "isdecimal", "isidentifier", "isprintable", "isnumeric",  "istitle",    "ljust",
    "maketrans", "rjust",        "swapcase",    "translate",  "zfill",      NULL};
static const char *const other_mapping_methods[] = {"fromkeys", NULL};
static const char *const mapping_changers[] = {"clear",      "pop",    "popitem",
                                               "setdefault", "update", NULL};

static bool is_among(Text name, const char *const *names) {
    while (*names && !jinja_text_is(name, *names)) {
        names++;
    }
    return *names != NULL;
}

/* Python's own attribute of that name, or KIND_ABSENT. */
static Value own_attribute(Run *run, Value value, Text name) {
    const Builtin *method = NULL;
    const Value *member = NULL;
    switch (value.kind) {
    case KIND_UNDEFINED:
        jinja_refuse(run, "look into", value);
    case KIND_MAPPING:
        if (is_among(name, mapping_changers)) {
            return jinja_undefined(name);
        }
        if (is_among(name, other_mapping_methods)) {
            return jinja_unsupported_method(run, name);
        }
        method = jinja_find_builtin(jinja_mapping_methods, name);
        break;
    case KIND_STRING:
        method = jinja_find_builtin(jinja_string_methods, name);
        if (!method && is_among(name, other_string_methods)) {
            return jinja_unsupported_method(run, name);
        }
        break;
    case KIND_LIST:
    case KIND_TUPLE:
    case KIND_RANGE:
        method = jinja_find_builtin(jinja_list_methods, name);
        break;
    case KIND_NAMESPACE:
        member = jinja_lookup(run, value.mapping, jinja_string(name));
        /* The sandbox hides what Python calls private. */
        return member && !text_starts_with(name, text_of("_")) ? *member : jinja_undefined(name);
    case KIND_LOOP:
        return jinja_loop_attribute(run, value.loop, name);
    case KIND_MACRO:
        jinja_refuse(run, "look into", value);
    default:
        break;
    }
    return method ? jinja_function(run, method, value) : (Value){0};
}

/* A method comes before a key: `schema.items` is not `schema['items']`. */
Value jinja_attribute(Run *run, Value value, Text name) {
    Value own = own_attribute(run, value, name);
    if (own.kind != KIND_ABSENT) {
        return own;
    }
    const Value *member =
        value.kind == KIND_MAPPING ? jinja_lookup(run, value.mapping, jinja_string(name)) : NULL;
    return member ? *member : jinja_undefined(name);
}

static bool has_positions(Value value) {
    return value.kind >= KIND_STRING && value.kind <= KIND_RANGE;
}

static Text characters_between(Run *run, Text text, int64_t start, int64_t count) {
    text = jinja_part(text, jinja_character_offset(run, text, start), text.size);
    return jinja_part(text, 0, jinja_character_offset(run, text, count));
}

Value jinja_item(Run *run, Value value, Value key) {
    if (value.kind == KIND_UNDEFINED) {
        jinja_refuse(run, "look into", value);
    }
    if (value.kind == KIND_MAPPING) {
        const Value *member = jinja_lookup(run, value.mapping, key);
        if (member) {
            return *member;
        }
    } else if (has_positions(value) && jinja_is_whole(key)) {
        int64_t length = jinja_length(run, value);
        int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length) {
            return value.kind == KIND_STRING
                       ? jinja_string_from(value, characters_between(run, value.text, index, 1))
                       : value.list.items[index];
        }
    }
    if (key.kind == KIND_STRING) {
        Value own = own_attribute(run, value, key.text);
        return own.kind == KIND_ABSENT ? jinja_undefined(key.text) : own;
    }
    return jinja_undefined(jinja_is_whole(key) ? jinja_to_string(run, key).text : text_of("item"));
}

static int64_t slice_edge(Run *run, Value edge, int64_t length, bool backwards, int64_t otherwise) {
    if (!jinja_is_given(edge)) {
        return otherwise;
    }
    int64_t index = jinja_as_integer(run, edge);
    return index < 0 ? MAX(index + length, -(int64_t)backwards) : MIN(index, length - backwards);
}

Value jinja_slice(Run *run, Value value, Value start, Value stop, Value step) {
    if (!has_positions(value)) {
        jinja_refuse(run, "slice", value);
    }
    int64_t length = jinja_length(run, value);
    int64_t stride = jinja_is_given(step) ? jinja_as_integer(run, step) : 1;
    if (stride == 0) {
        jinja_fail(run, "the step of a slice cannot be zero");
    }
    bool backwards = stride < 0;
    int64_t first = slice_edge(run, start, length, backwards, backwards ? length - 1 : 0);
    int64_t end = slice_edge(run, stop, length, backwards, backwards ? -1 : length);
    bool is_empty = backwards ? first <= end : first >= end;
    int64_t count = is_empty ? 0 : (end - first + (backwards ? 1 : -1)) / stride + 1;
    if (stride == 1 && value.kind == KIND_STRING) {
        return jinja_string_from(value, characters_between(run, value.text, first, count));
    }
    List all = jinja_items(run, value);
    if (stride == 1 && count > 0) {
        return jinja_sequence(value.kind, (List){all.items + first, (size_t)count});
    }
    List picked = jinja_new_list(run, (size_t)count);
    for (int64_t i = 0; i < count; i++) {
        picked.items[i] = all.items[first + i * stride];
    }
    if (value.kind != KIND_STRING) {
        return jinja_sequence(value.kind, picked);
    }
    size_t begun = run->output->size;
    for (size_t i = 0; i < picked.count; i++) {
        jinja_write(run, picked.items[i].text);
    }
    return jinja_string_from(value, jinja_take(run, begun));
}
