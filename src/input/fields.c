#include "fields.h"

#include <fnmatch.h>

#include "decode.h"

static const char *const keys[FIELD_COUNT] = {
    [FIELD_INPUT_IDS] = "input_ids",
    [FIELD_PROMPT_TOKEN_IDS] = "prompt_token_ids",
    [FIELD_MESSAGES] = "messages",
    [FIELD_CONVERSATIONS] = "conversations",
    [FIELD_PROMPT] = "prompt",
    [FIELD_INSTRUCTION] = "instruction",
    [FIELD_TEXT] = "text",
    [FIELD_LABELS] = "labels",
    [FIELD_ATTENTION_MASK] = "attention_mask",
    [FIELD_COMPLETION] = "completion",
    [FIELD_RESPONSE] = "response",
    [FIELD_INPUT] = "input",
    [FIELD_OUTPUT] = "output",
    [FIELD_SYSTEM] = "system",
    [FIELD_HISTORY] = "history",
    [FIELD_TOOLS] = "tools",
    [FIELD_CHAT_TEMPLATE_KWARGS] = "chat_template_kwargs",
    [FIELD_BODY] = "body",
    [FIELD_ID] = "id",
    [FIELD_CUSTOM_ID] = "custom_id",
    [FIELD_MAX_TOKENS] = "max_tokens",
    [FIELD_MAX_COMPLETION_TOKENS] = "max_completion_tokens",
    [FIELD_TEMPERATURE] = "temperature",
    [FIELD_TOP_P] = "top_p",
    [FIELD_TOP_K] = "top_k",
    [FIELD_MIN_P] = "min_p",
    [FIELD_SEED] = "seed",
    [FIELD_N] = "n",
    [FIELD_STOP] = "stop",
};

enum { MOST_NAMES_SHOWN = 20 };

const char *field_key(Field field) {
    return keys[field];
}

static Field field_of_key(const char *key) {
    Field field = 0;
    while (field < FIELD_COUNT && strcmp(keys[field], key) != 0) {
        field++;
    }
    return field;
}

static bool refuse_key(const char *key, Error *error) {
    Buffer known = {0};
    for (Field field = 0; field < FIELD_COUNT; field++) {
        buffer_printf(&known, "%s%s", field > 0 ? ", " : "", keys[field]);
    }
    error_set(error,
              "--field KEY=NAME reads KEY from your field NAME, but %s is not one of the keys: %s",
              key, known.data);
    buffer_free(&known);
    return false;
}

bool field_names_init(FieldNames *names, const json_t *renames, Error *error) {
    *names = (FieldNames){0};
    memcpy(names->name, keys, sizeof keys);
    const char *key = NULL;
    json_t *name = NULL;
    json_object_foreach ((json_t *)renames, key, name) {
        Field field = field_of_key(key);
        if (field == FIELD_COUNT) {
            return refuse_key(key, error);
        }
        if (!json_is_string(name)) {
            return FAIL(error, "--field %s needs the name of a field", key);
        }
        names->name[field] = json_string_value(name);
        names->chosen[field] = true;
        Field displaced = field_of_key(names->name[field]);
        if (displaced < FIELD_COUNT && !names->chosen[displaced]) {
            names->name[displaced] = NULL;
        }
    }
    return true;
}

static bool is_in_body(const Fields *fields, Field field) {
    return json_member(fields->body, keys[field]) != NULL;
}

const char *fields_name(const Fields *fields, Field field) {
    return is_in_body(fields, field) ? keys[field] : fields->names->name[field];
}

static json_t *holder_of(const Fields *fields, Field field) {
    return is_in_body(fields, field) ? fields->body : fields->record;
}

json_t *fields_peek(const Fields *fields, Field field) {
    const char *name = fields_name(fields, field);
    return name ? json_member(holder_of(fields, field), name) : NULL;
}

json_t *fields_take(Fields *fields, Field field) {
    fields->used[field] = true;
    return fields_peek(fields, field);
}

/* Datasets use names like "seed" and "labels" for other things too. */
bool fields_refuse(const Fields *fields, Field field, const char *wanted, Error *reason) {
    error_set(reason, "\"%s\" must be %s, not %s", fields_name(fields, field), wanted,
              record_excerpt(fields_peek(fields, field)).text);
    if (json_object_get(fields_peek(fields, field), "0")) {
        error_set(reason, "%s (pandas writes rows, not columns, with orient='records')",
                  reason->message);
    } else if (!is_in_body(fields, field) && !fields->names->chosen[field]) {
        error_set(reason, "%s (if it means something else, --field %s=none leaves it unread)",
                  reason->message, keys[field]);
    }
    return false;
}

bool fields_take_text(Fields *fields, Field field, Text *text, Error *reason) {
    const json_t *value = fields_take(fields, field);
    *text = json_text(value);
    return !value || json_is_string(value) || fields_refuse(fields, field, "a string", reason);
}

static bool find_shape(Fields *fields, bool only_chosen) {
    for (Field field = 0; field <= FIELD_TEXT; field++) {
        if ((fields->names->chosen[field] || !only_chosen) && fields_peek(fields, field)) {
            fields->shape = field;
            return true;
        }
    }
    return false;
}

/* A chat read as a prompt would get a second answer, so the advice must fit what is there. */
static void advise_on_fields(json_t *record, Buffer *advice) {
    const char *name = NULL;
    json_t *value = NULL;
    bool has_list_of_objects = false;
    json_object_foreach (record, name, value) {
        const json_t *first = json_array_get(value, 0);
        if (json_member(first, "role") || json_member(first, "from")) {
            /* The advice may be pasted into a shell. */
            bool is_plain =
                *name && strlen(name) <= 64 && fnmatch("*[![:alnum:]_.-]*", name, 0) == FNM_NOMATCH;
            buffer_printf(advice, "--field messages=%s", is_plain ? name : "NAME");
            return;
        }
        has_list_of_objects = has_list_of_objects || json_is_object(first);
    }
    buffer_printf(advice, "--field prompt=NAME or --field text=NAME%s",
                  has_list_of_objects ? "; if a field holds all the rows, jq -c '.NAME[]' FILE "
                                        "takes them out"
                                      : "");
}

static bool refuse_shapeless(const Fields *fields, Error *reason) {
    Buffer found = {0};
    size_t count = 0;
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (fields->record, name, value) {
        if (count++ == MOST_NAMES_SHOWN) {
            buffer_printf(&found, " and %zu more", json_object_size(fields->record) - (count - 1));
            break;
        }
        json_t *quoted = json_string(name);
        buffer_printf(&found, "%s%s%s", count > 1 ? ", " : "", record_excerpt(quoted).text,
                      json_is_null(value) ? " (null)" : "");
        json_decref(quoted);
    }
    Buffer wanted = {0};
    for (Field field = 0; field <= FIELD_TEXT; field++) {
        if (fields->names->name[field]) {
            buffer_printf(&wanted, "%s%s", wanted.size > 0 ? ", " : "", fields->names->name[field]);
        }
    }
    Buffer advice = {0};
    advise_on_fields(fields->record, &advice);
    error_set(reason, "no known field (%s): the record has %s; say which to read, as in %s",
              buffer_text(&wanted).data, count > 0 ? found.data : "no field at all", advice.data);
    buffer_free(&advice);
    buffer_free(&found);
    buffer_free(&wanted);
    return false;
}

bool fields_read(Fields *fields, const FieldNames *names, Text text, Error *reason) {
    *fields = (Fields){.names = names};
    fields->record = record_decode(text, &fields->originals, reason);
    if (!fields->record) {
        return false;
    }
    if (find_shape(fields, true) || find_shape(fields, false)) {
        return true;
    }
    json_t *body = fields_peek(fields, FIELD_BODY);
    if (json_member(body, "messages") || json_member(body, "prompt")) {
        fields->shape = json_member(body, "messages") ? FIELD_MESSAGES : FIELD_PROMPT;
        fields->body = body;
        return true;
    }
    if (json_is_object(body) && json_member(fields->record, "url")) {
        return FAIL(reason, "the request's body has neither \"messages\" nor \"prompt\": only "
                            "/v1/chat/completions and /v1/completions can be run");
    }
    return refuse_shapeless(fields, reason);
}

void fields_free(Fields *fields) {
    json_decref(fields->record);
    json_decref(fields->originals);
    json_decref(fields->set_aside);
    *fields = (Fields){0};
}

/* A respelled number may be passed on, but must not reach the model. */
static bool check_as_written(const Fields *fields, Field field, Error *reason) {
    const char *name = fields->names->name[is_in_body(fields, field) ? FIELD_BODY : field];
    if (field == FIELD_ID || field == FIELD_CUSTOM_ID || !fields_peek(fields, field) ||
        !json_object_get(fields->originals, name)) {
        return true;
    }
    return FAIL(reason,
                "\"%s\" holds NaN, Infinity or an integer beyond 64 bits: write it as null "
                "or as a string",
                name);
}

bool fields_finish(Fields *fields, json_t **id, json_t **extra, Error *reason) {
    *id = json_incref(
        fields_take(fields, fields_peek(fields, FIELD_ID) ? FIELD_ID : FIELD_CUSTOM_ID));
    for (Field field = 0; field < FIELD_COUNT; field++) {
        if (fields->used[field] && !check_as_written(fields, field, reason)) {
            return false;
        }
    }
    for (Field field = 0; field < FIELD_COUNT; field++) {
        const char *name = fields_name(fields, field);
        if (field == fields->shape && fields->set_aside) {
            json_put(holder_of(fields, field), name, json_incref(fields->set_aside));
        } else if (name && (fields->used[field] || !fields_peek(fields, field))) {
            (void)json_object_del(holder_of(fields, field), name); /* it may be absent */
        }
    }
    if (fields->originals) {
        json_put(fields->record, "llmbatch_as_written", json_incref(fields->originals));
    }
    *extra = json_incref(fields->record);
    return true;
}
