#include "fields.h"

#include <fnmatch.h>

#include "decode.h"

/* A batch line's body comes before its top level, and a name from --field before the usual one. */
static const char *name_in_body(const Fields *fields, Field field) {
    const FieldNames *names = fields->names;
    if (!fields->body || !names->name[field] || names->unread[field]) {
        return NULL;
    }
    if (json_member(fields->body, names->name[field])) {
        return names->name[field];
    }
    bool is_renamed = names->chosen[field] && json_member(fields->record, names->name[field]);
    return !is_renamed && json_member(fields->body, field_key(field)) ? field_key(field) : NULL;
}

static bool is_in_body(const Fields *fields, Field field) {
    return name_in_body(fields, field) != NULL;
}

const char *fields_name(const Fields *fields, Field field) {
    return is_in_body(fields, field) ? name_in_body(fields, field) : fields->names->name[field];
}

static json_t *holder_of(const Fields *fields, Field field) {
    return is_in_body(fields, field) ? fields->body : fields->record;
}

json_t *fields_peek(const Fields *fields, Field field) {
    const char *name = fields_name(fields, field);
    return name ? json_member(holder_of(fields, field), name) : NULL;
}

json_t *fields_take(Fields *fields, Field field) {
    fields->fate[field] = FATE_USED;
    return fields_peek(fields, field);
}

static bool has_chosen(const Fields *fields, Field field) {
    return fields->names->chosen[field] && fields_peek(fields, field);
}

Field fields_prefer(const Fields *fields, Field usual, Field other) {
    bool wants_other = has_chosen(fields, other) && !has_chosen(fields, usual);
    return fields_peek(fields, other) && (wants_other || !fields_peek(fields, usual)) ? other
                                                                                      : usual;
}

static Field find_chosen_answer(const Fields *fields) {
    Field field = FIELD_COMPLETION;
    while (field <= FIELD_OUTPUT && !has_chosen(fields, field)) {
        field++;
    }
    return field <= FIELD_OUTPUT ? field : FIELD_COUNT;
}

Field fields_find_answer(const Fields *fields, Task task) {
    Field field = find_chosen_answer(fields);
    if (field < FIELD_COUNT || fields->body) {
        return field;
    }
    if (fields->shape == FIELD_PROMPT) {
        field = fields_prefer(fields, FIELD_COMPLETION, FIELD_RESPONSE);
    } else if (fields->shape == FIELD_INSTRUCTION) {
        /* Dolly's name for it, which other datasets give to other things. */
        bool is_dolly =
            task != TASK_GENERATE && json_is_string(fields_peek(fields, FIELD_RESPONSE));
        field = is_dolly ? fields_prefer(fields, FIELD_OUTPUT, FIELD_RESPONSE) : FIELD_OUTPUT;
    }
    return field < FIELD_COUNT && fields_peek(fields, field) ? field : FIELD_COUNT;
}

/* Datasets use names like "seed" and "labels" for other things too. */
bool fields_refuse(const Fields *fields, Field field, const char *wanted, Error *reason) {
    error_set(reason, "\"%s\" must be %s, not %s", fields_name(fields, field), wanted,
              record_excerpt(fields_peek(fields, field)).text);
    if (json_object_get(fields_peek(fields, field), "0")) {
        error_set(reason, "%s (pandas writes rows, not columns, with orient='records')",
                  reason->message);
    } else if (!fields->names->chosen[field]) {
        error_set(reason, "%s (if it means something else, --field %s=none leaves it unread)",
                  reason->message, field_key(field));
    }
    return false;
}

bool fields_take_text(Fields *fields, Field field, Text *text, Error *reason) {
    const json_t *value = fields_take(fields, field);
    *text = json_text(value);
    return !value || json_is_string(value) || fields_refuse(fields, field, "a string", reason);
}

static bool find_shape(Fields *fields, Field first, Field last, bool only_chosen) {
    for (Field field = first; field <= last; field++) {
        if ((fields->names->chosen[field] || !only_chosen) && fields_peek(fields, field)) {
            fields->shape = field;
            return true;
        }
    }
    return false;
}

static bool find_request(Fields *fields) {
    json_t *body = fields_peek(fields, FIELD_BODY);
    fields->body = json_is_object(body) ? body : NULL;
    fields->shape = is_in_body(fields, FIELD_MESSAGES) ? FIELD_MESSAGES : FIELD_PROMPT;
    if (!is_in_body(fields, fields->shape)) {
        fields->body = NULL;
    }
    return fields->body != NULL;
}

/* An answer that --field names needs a shape that is a prompt. */
static bool choose_shape(Fields *fields) {
    return find_shape(fields, FIELD_INPUT_IDS, FIELD_TEXT, true) ||
           (has_chosen(fields, FIELD_BODY) && find_request(fields)) ||
           (find_chosen_answer(fields) < FIELD_COUNT &&
            find_shape(fields, FIELD_MESSAGES, FIELD_INSTRUCTION, false)) ||
           find_shape(fields, FIELD_INPUT_IDS, FIELD_TEXT, false) || find_request(fields);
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
    field_names_list(fields->record, &found);
    Buffer wanted = {0};
    for (Field field = 0; field <= FIELD_TEXT; field++) {
        if (fields->names->name[field]) {
            buffer_printf(&wanted, "%s%s", wanted.size > 0 ? ", " : "", fields->names->name[field]);
        }
    }
    Buffer advice = {0};
    advise_on_fields(fields->record, &advice);
    error_set(reason, "no known field (%s): the record has %s; say which to read, as in %s",
              buffer_text(&wanted).data, found.data, advice.data);
    if (json_member(fields->record, "chosen") && json_member(fields->record, "rejected")) {
        error_set(reason, "%s; --preference scores both \"chosen\" and \"rejected\"",
                  reason->message);
    }
    buffer_free(&advice);
    buffer_free(&found);
    buffer_free(&wanted);
    return false;
}

static bool settle_shape(Fields *fields, Error *reason) {
    if (choose_shape(fields)) {
        return true;
    }
    if (json_is_object(fields_peek(fields, FIELD_BODY)) && json_member(fields->record, "url")) {
        return FAIL(reason, "the request's body has neither \"messages\" nor \"prompt\": only "
                            "/v1/chat/completions and /v1/completions can be run");
    }
    return refuse_shapeless(fields, reason);
}

bool fields_read(Fields *fields, const FieldNames *names, Text text, Error *reason) {
    *fields = (Fields){.names = names};
    fields->record = record_decode(text, &fields->originals, reason);
    return fields->record && settle_shape(fields, reason);
}

bool fields_open(Fields *fields, const FieldNames *names, json_t *record, json_t *originals,
                 Error *reason) {
    *fields = (Fields){
        .names = names, .record = json_incref(record), .originals = json_incref(originals)};
    return settle_shape(fields, reason);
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

/* A null is as good as absent. But without its option, such a field is one of the user's own. */
static bool is_null_to_drop(const Fields *fields, Field field) {
    bool needs_option = field >= FIELD_POSITION_IDS && field <= FIELD_REJECTED;
    return !needs_option && !fields_peek(fields, field);
}

bool fields_finish(Fields *fields, json_t **id, json_t **extra, Error *reason) {
    *id = json_incref(fields_take(fields, fields_prefer(fields, FIELD_ID, FIELD_CUSTOM_ID)));
    for (Field field = 0; field < FIELD_COUNT; field++) {
        if (fields->fate[field] == FATE_USED && !check_as_written(fields, field, reason)) {
            return false;
        }
    }
    for (Field field = 0; field < FIELD_COUNT; field++) {
        const char *name = fields_name(fields, field);
        if (field == fields->shape && fields->set_aside) {
            json_put(holder_of(fields, field), name, json_incref(fields->set_aside));
        } else if (name && (fields->fate[field] == FATE_USED || is_null_to_drop(fields, field))) {
            (void)json_object_del(holder_of(fields, field), name); /* it may be absent */
        }
    }
    if (fields->originals) {
        json_put(fields->record, "llmbatch_as_written", json_incref(fields->originals));
    }
    *extra = json_incref(fields->record);
    return true;
}
