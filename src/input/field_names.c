#include "field_names.h"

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
    [FIELD_COMPLETION_MASK] = "completion_mask",
    [FIELD_ASSISTANT_MASKS] = "assistant_masks",
    [FIELD_POSITION_IDS] = "position_ids",
    [FIELD_SEQ_LENGTHS] = "seq_lengths",
    [FIELD_CHOSEN] = "chosen",
    [FIELD_REJECTED] = "rejected",
    [FIELD_COMPLETION] = "completion",
    [FIELD_RESPONSE] = "response",
    [FIELD_OUTPUT] = "output",
    [FIELD_INPUT] = "input",
    [FIELD_CONTEXT] = "context",
    [FIELD_SYSTEM] = "system",
    [FIELD_HISTORY] = "history",
    [FIELD_TOOLS] = "tools",
    [FIELD_DOCUMENTS] = "documents",
    [FIELD_CHAT_TEMPLATE_KWARGS] = "chat_template_kwargs",
    [FIELD_QUERY_IDS] = "query_ids",
    [FIELD_BODY] = "body",
    [FIELD_ID] = "id",
    [FIELD_CUSTOM_ID] = "custom_id",
    [FIELD_CONTINUE_FINAL_MESSAGE] = "continue_final_message",
    [FIELD_ADD_GENERATION_PROMPT] = "add_generation_prompt",
    [FIELD_MAX_TOKENS] = "max_tokens",
    [FIELD_MAX_COMPLETION_TOKENS] = "max_completion_tokens",
    [FIELD_TEMPERATURE] = "temperature",
    [FIELD_TOP_P] = "top_p",
    [FIELD_TOP_K] = "top_k",
    [FIELD_MIN_P] = "min_p",
    [FIELD_SEED] = "seed",
    [FIELD_N] = "n",
    [FIELD_STOP] = "stop",
    [FIELD_STOP_TOKEN_IDS] = "stop_token_ids",
    [FIELD_PRESENCE_PENALTY] = "presence_penalty",
    [FIELD_FREQUENCY_PENALTY] = "frequency_penalty",
    [FIELD_REPETITION_PENALTY] = "repetition_penalty",
    [FIELD_LOGIT_BIAS] = "logit_bias",
    [FIELD_MIN_TOKENS] = "min_tokens",
    [FIELD_THINKING_TOKEN_BUDGET] = "thinking_token_budget",
};

enum { MOST_NAMES_SHOWN = 20 };

const char *field_key(Field field) {
    return keys[field];
}

Field field_of_key(const char *key) {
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
        names->unread[field] = strcmp(names->name[field], "none") == 0;
        names->chosen[field] = !names->unread[field];
        Field displaced = field_of_key(names->name[field]);
        if (displaced < FIELD_COUNT && !json_object_get(renames, keys[displaced])) {
            names->name[displaced] = NULL;
        }
    }
    return true;
}

void field_names_list(json_t *record, Buffer *list) {
    size_t count = 0;
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (record, name, value) {
        if (count == MOST_NAMES_SHOWN) {
            buffer_printf(list, " and %zu more", json_object_size(record) - count);
            break;
        }
        json_t *quoted = json_string(name);
        buffer_printf(list, "%s%s%s", count++ > 0 ? ", " : "", record_excerpt(quoted).text,
                      json_is_null(value) ? " (null)" : "");
        json_decref(quoted);
    }
    buffer_append_text(list, text_of(count > 0 ? "" : "no field at all"));
}
