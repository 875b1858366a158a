#include "unused_fields.h"

/* What exporters and API clients write where nothing was asked for. */
static bool is_blank(const json_t *value) {
    if (json_is_number(value)) {
        return json_number_value(value) == 0;
    }
    return !json_is_true(value) &&
           json_string_length(value) + json_array_size(value) + json_object_size(value) == 0;
}

static bool is_missing(const Fields *fields, Field field) {
    return fields->names->chosen[field] && !fields_peek(fields, field);
}

/* The first of a range of fields that --field names, if the record has none that it names. */
static Field find_missing(const Fields *fields, Field first, Field last) {
    Field missing = FIELD_COUNT;
    for (Field field = first; field <= last; field++) {
        if (is_missing(fields, field)) {
            missing = MIN(missing, field);
        } else if (fields->names->chosen[field]) {
            return FIELD_COUNT;
        }
    }
    return missing;
}

static bool lacks_shape(const Fields *fields) {
    return find_missing(fields, FIELD_INPUT_IDS, FIELD_TEXT) < FIELD_COUNT;
}

/* A record of another shape, or with an answer of its own, may be from another dataset of the job.
 * A null shows that it is not. */
static bool check_answer(const Fields *fields, const ExampleRules *rules, const Example *example,
                         Error *reason) {
    Field field = find_missing(fields, FIELD_COMPLETION, FIELD_OUTPUT);
    if (field == FIELD_COUNT || lacks_shape(fields) || rules->regenerate ||
        rules->task == TASK_GENERATE) {
        return true;
    }
    const char *name = fields->names->name[field];
    bool is_null = json_object_get(fields->record, name) != NULL;
    return (!is_null && example->task == TASK_SCORE) ||
           FAIL(reason,
                "--field %s=%s names the answer to score, but the record %s; --regenerate has the "
                "teacher answer every prompt",
                field_key(field), name, is_null ? "has null there" : "lacks it");
}

bool unused_fields_check(const Fields *fields, const ExampleRules *rules, const Example *example,
                         Error *reason) {
    for (Field field = FIELD_LABELS; field <= FIELD_CHAT_TEMPLATE_KWARGS; field++) {
        if (fields->names->chosen[field] && fields->fate[field] == FATE_UNUSED &&
            !is_blank(fields_peek(fields, field))) {
            bool needs_chat = field >= FIELD_SYSTEM && fields->shape == FIELD_PROMPT;
            return FAIL(reason, "--field %s=%s cannot be obeyed in a record that is read as %s%s",
                        field_key(field), fields->names->name[field], example->shape,
                        needs_chat ? "; --chat makes it a chat" : "");
        }
    }
    return check_answer(fields, rules, example, reason);
}

static bool is_chosen_name(const FieldNames *names, const char *name) {
    for (Field field = 0; field < FIELD_COUNT; field++) {
        if (names->chosen[field] && strcmp(names->name[field], name) == 0) {
            return true;
        }
    }
    return false;
}

static bool asks_for_nothing(const char *name, const json_t *value) {
    return is_blank(value) ||
           (strcmp(name, "tool_choice") == 0 && text_equal(json_text(value), text_of("auto"))) ||
           (strcmp(name, "repetition_penalty") == 0 && json_number_value(value) == 1);
}

bool unused_fields_would_steer(const Fields *fields) {
    for (Field field = FIELD_STOP_TOKEN_IDS; field <= FIELD_MIN_TOKENS; field++) {
        if (!asks_for_nothing(field_key(field), fields_peek(fields, field))) {
            return true;
        }
    }
    return fields_peek(fields, FIELD_THINKING_TOKEN_BUDGET) != NULL;
}

/* Those that other programs read, and no shape of ours does. */
static void note_foreign(const Fields *fields, json_t *holder, RecordNotes *notes) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (holder, name, value) {
        if (field_of_key(name) == FIELD_COUNT && !asks_for_nothing(name, value) &&
            !is_chosen_name(fields->names, name)) {
            record_notes_ignore(notes, name);
        }
    }
}

void unused_fields_note(const Fields *fields, RecordNotes *notes) {
    for (Field field = 0; field < FIELD_COUNT; field++) {
        Fate fate = fields->fate[field];
        if ((fate == FATE_UNUSED || fate == FATE_OVERRULED) &&
            !asks_for_nothing(field_key(field), fields_peek(fields, field))) {
            record_notes_ignore(notes, field_key(field));
        }
    }
    if (lacks_shape(fields) || find_missing(fields, FIELD_COMPLETION, FIELD_OUTPUT) < FIELD_COUNT) {
        record_notes_ignore(notes, "--field");
    }
    note_foreign(fields, fields->record, notes);
    note_foreign(fields, fields->body, notes);
}
