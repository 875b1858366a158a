#include "llmbatch/input/revised_forms.h"

#include "content.h"
#include "fields.h"
#include "message.h"
#include "unused_fields.h"

static bool is_said_by(const json_t *turn, const char *speaker) {
    return chat_has_role(turn, speaker) ||
           text_equal(json_text(json_member(turn, "from")), text_of(speaker));
}

static bool is_revised_turn(const json_t *turn) {
    const json_t *calls = json_member(turn, "tool_calls");
    return json_array_size(calls) + json_string_length(calls) > 0 ||
           json_member(turn, "function_call") || is_said_by(turn, "function_call") ||
           is_said_by(turn, "tool_call") || content_find_reasoning(turn) ||
           json_is_array(json_member(turn, "content")) || message_weight(turn) == WEIGHT_ZERO ||
           json_is_true(json_member(turn, "prefix")) || json_is_true(json_member(turn, "partial"));
}

static bool has_revised_turn(const json_t *turns) {
    for (size_t i = 0; i < json_array_size(turns); i++) {
        if (is_revised_turn(json_array_get(turns, i))) {
            return true;
        }
    }
    return json_is_object(turns);
}

/* Revision 0 took a completion or a response for a prompt, and an output for an instruction. */
static bool is_revised_answer(const Fields *fields, Field field) {
    const json_t *answer = fields_peek(fields, field);
    const json_t *first = json_array_get(answer, 0);
    bool was_read = fields->shape == (field == FIELD_OUTPUT ? FIELD_INSTRUCTION : FIELD_PROMPT) &&
                    !fields->body && !fields_peek(fields, FIELD_INPUT_IDS);
    bool repeats_prompt =
        is_said_by(first, "system") || is_said_by(first, "user") || is_said_by(first, "human");
    return !was_read || repeats_prompt || has_revised_turn(answer);
}

static bool is_revised_prompt(const Fields *fields, bool has_answer) {
    const json_t *turns = fields_peek(fields, fields->shape);
    const json_t *last = json_array_get(turns, json_array_size(turns) - 1);
    bool is_prefilled = fields->shape == FIELD_PROMPT && !has_answer &&
                        (is_said_by(last, "assistant") || is_said_by(last, "gpt"));
    bool is_dolly = fields->shape == FIELD_INSTRUCTION &&
                    json_string_length(fields_peek(fields, FIELD_CONTEXT)) > 0;
    return is_prefilled || is_dolly || has_revised_turn(turns) ||
           fields_peek(fields, FIELD_TOOLS) || fields_peek(fields, FIELD_DOCUMENTS) ||
           json_is_true(fields_peek(fields, FIELD_CONTINUE_FINAL_MESSAGE)) ||
           json_is_false(fields_peek(fields, FIELD_ADD_GENERATION_PROMPT));
}

static bool is_revised(const ExampleRules *rules, const Fields *fields) {
    if (fields->shape == FIELD_INPUT_IDS) {
        return fields_peek(fields, FIELD_COMPLETION_MASK) ||
               fields_peek(fields, FIELD_ASSISTANT_MASKS);
    }
    if (fields->shape == FIELD_TEXT) {
        return false;
    }
    Field answer = rules->regenerate ? FIELD_COUNT : fields_find_answer(fields, rules->task);
    if (answer == FIELD_COUNT && rules->task != TASK_SCORE && unused_fields_would_steer(fields)) {
        return true;
    }
    if (fields->shape == FIELD_PROMPT_TOKEN_IDS) {
        return false;
    }
    return is_revised_prompt(fields, answer < FIELD_COUNT) ||
           (answer < FIELD_COUNT && is_revised_answer(fields, answer));
}

bool record_has_revised_form(const ExampleRules *rules, const Record *record) {
    FieldNames names;
    Fields fields = {0};
    Error ignored; /* the job reports its rejects */
    bool has_form = !record->too_large && field_names_init(&names, rules->fields, &ignored) &&
                    fields_read(&fields, &names, record->json, &ignored) &&
                    is_revised(rules, &fields);
    fields_free(&fields);
    return has_form;
}
