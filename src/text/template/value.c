#include "value.h"

static Value mapping_from_json(Run *run, const json_t *json) {
    /* jansson's iterators take no const, but write nothing. */
    json_t *object = (json_t *)json;
    Value value = jinja_new_mapping(run, KIND_MAPPING);
    Mapping *mapping = value.mapping;
    mapping->entries = jinja_allocate(run, json_object_size(object), sizeof(Entry));
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        Text key = {json_object_iter_key(at), json_object_iter_key_len(at)};
        mapping->entries[mapping->count++] =
            (Entry){jinja_string(key), jinja_from_json(run, json_object_iter_value(at))};
    }
    return value;
}

Value jinja_from_json(Run *run, const json_t *json) {
    Value value = jinja_none();
    jinja_descend(run);
    if (json_is_string(json)) {
        value = jinja_string(json_text(json));
    } else if (json_is_object(json)) {
        value = mapping_from_json(run, json);
    } else if (json_is_array(json)) {
        value = jinja_sequence(KIND_LIST, jinja_new_list(run, json_array_size(json)));
        for (size_t i = 0; i < value.list.count; i++) {
            value.list.items[i] = jinja_from_json(run, json_array_get(json, i));
        }
    } else if (json_is_integer(json)) {
        value = jinja_integer(json_integer_value(json));
    } else if (json_is_real(json)) {
        value = jinja_float(json_real_value(json));
    } else if (json_is_boolean(json)) {
        value = jinja_boolean(json_is_true(json));
    }
    jinja_ascend(run);
    return value;
}

Value jinja_new_mapping(Run *run, Kind kind) {
    return (Value){.kind = kind, .mapping = JINJA_NEW(run, Mapping)};
}

Value jinja_generator(Run *run, List list) {
    Value generator = {.kind = KIND_GENERATOR, .remaining = JINJA_NEW(run, List)};
    *generator.remaining = list;
    return generator;
}

static Value make_pair(Run *run, Value first, Value second) {
    List pair = jinja_new_list(run, 2);
    pair.items[0] = first;
    pair.items[1] = second;
    return jinja_sequence(KIND_TUPLE, pair);
}

const char *jinja_kind_name(Value value) {
    static const char *const names[] = {
        [KIND_ABSENT] = "nothing",
        [KIND_UNDEFINED] = "an undefined value",
        [KIND_NONE] = "none",
        [KIND_BOOLEAN] = "a boolean",
        [KIND_INTEGER] = "an integer",
        [KIND_FLOAT] = "a float",
        [KIND_STRING] = "a string",
        [KIND_LIST] = "a list",
        [KIND_TUPLE] = "a tuple",
        [KIND_RANGE] = "a range",
        [KIND_VIEW] = "a view of a mapping",
        [KIND_GENERATOR] = "a generator",
        [KIND_MAPPING] = "a mapping",
        [KIND_NAMESPACE] = "a namespace",
        [KIND_LOOP] = "a loop",
        [KIND_MACRO] = "a macro",
        [KIND_FUNCTION] = "a function",
    };
    return names[value.kind];
}

void jinja_refuse(Run *run, const char *action, Value value) {
    if (value.kind == KIND_UNDEFINED) {
        jinja_fail(run, "'%s' is undefined", jinja_shown(run, value.text));
    }
    jinja_fail(run, "cannot %s %s", action, jinja_kind_name(value));
}

Text jinja_as_text(Run *run, Value value) {
    if (value.kind != KIND_STRING) {
        jinja_refuse(run, "take a string from", value);
    }
    return value.text;
}

int64_t jinja_as_integer(Run *run, Value value) {
    if (!jinja_is_whole(value)) {
        jinja_refuse(run, "take an integer from", value);
    }
    return value.integer;
}

double jinja_as_real(Run *run, Value value) {
    if (!jinja_is_number(value)) {
        jinja_refuse(run, "calculate with", value);
    }
    return value.kind == KIND_FLOAT ? value.real : (double)value.integer;
}

bool jinja_is_true(Value value) {
    switch (value.kind) {
    case KIND_ABSENT:
    case KIND_UNDEFINED:
    case KIND_NONE:
        return false;
    case KIND_BOOLEAN:
    case KIND_INTEGER:
        return value.integer != 0;
    case KIND_FLOAT:
        return value.real != 0;
    case KIND_STRING:
        return value.text.size > 0;
    case KIND_MAPPING:
        return value.mapping->count > 0;
    default:
        return !jinja_has_list(value) || value.list.count > 0;
    }
}

int64_t jinja_length(Run *run, Value value) {
    if (jinja_has_list(value)) {
        return (int64_t)value.list.count;
    }
    switch (value.kind) {
    case KIND_UNDEFINED:
        return 0;
    case KIND_STRING:
        return jinja_count_characters(run, value.text);
    case KIND_MAPPING:
        return (int64_t)value.mapping->count;
    default:
        jinja_refuse(run, "take the length of", value);
    }
}

List jinja_items(Run *run, Value value) {
    List list = {0};
    if (jinja_has_list(value)) {
        list = value.list;
    } else if (value.kind == KIND_GENERATOR) {
        list = *value.remaining;
        value.remaining->count = 0;
    } else if (value.kind == KIND_MAPPING) {
        list = jinja_new_list(run, value.mapping->count);
        for (size_t i = 0; i < list.count; i++) {
            list.items[i] = value.mapping->entries[i].key;
        }
    } else if (value.kind == KIND_STRING) {
        for (size_t at = 0; at < value.text.size;) {
            size_t start = at;
            jinja_next_character(value.text, &at);
            jinja_append(run, &list, jinja_string(jinja_part(value.text, start, at)));
        }
    } else if (value.kind != KIND_UNDEFINED) {
        jinja_refuse(run, "iterate over", value);
    }
    return list;
}

List jinja_pairs(Run *run, const Mapping *mapping) {
    List pairs = jinja_new_list(run, mapping->count);
    for (size_t i = 0; i < pairs.count; i++) {
        pairs.items[i] = make_pair(run, mapping->entries[i].key, mapping->entries[i].value);
    }
    return pairs;
}

List jinja_new_list(Run *run, size_t count) {
    return (List){jinja_allocate(run, count, sizeof(Value)), count};
}

void jinja_append(Run *run, List *list, Value item) {
    list->items = jinja_grow(run, list->items, list->count, sizeof item);
    list->items[list->count++] = item;
}

Value *jinja_lookup(Run *run, const Mapping *mapping, Value key) {
    jinja_spend(run, mapping->count / 8);
    for (size_t i = 0; i < mapping->count; i++) {
        Entry *entry = &mapping->entries[i];
        bool sizes_differ = key.kind == KIND_STRING && entry->key.kind == KIND_STRING &&
                            key.text.size != entry->key.text.size;
        if (!sizes_differ && jinja_equal(run, entry->key, key)) {
            return &entry->value;
        }
    }
    return NULL;
}

void jinja_store(Run *run, Mapping *mapping, Value key, Value value) {
    jinja_require_key(run, key);
    Value *place = jinja_lookup(run, mapping, key);
    if (place) {
        *place = value;
        return;
    }
    mapping->entries = jinja_grow(run, mapping->entries, mapping->count, sizeof(Entry));
    mapping->entries[mapping->count++] = (Entry){key, value};
}

void jinja_require_key(Run *run, Value key) {
    if (key.kind == KIND_LIST || key.kind == KIND_MAPPING || key.kind == KIND_VIEW) {
        jinja_refuse(run, "make a key of", key);
    }
    jinja_descend(run);
    for (size_t i = 0; key.kind == KIND_TUPLE && i < key.list.count; i++) {
        jinja_require_key(run, key.list.items[i]);
    }
    jinja_ascend(run);
}
