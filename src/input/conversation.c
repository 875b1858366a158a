#include "conversation.h"

#include "chat_context.h"
#include "tools.h"

static json_t *last_of(const json_t *messages) {
    return json_array_get(messages, json_array_size(messages) - 1);
}

static bool ends_in_answer(const Conversation *chat) {
    return chat_has_role(last_of(chat->messages), "assistant");
}

static bool add_list(Conversation *chat, Fields *fields, Field field, json_t *messages,
                     Error *reason) {
    const json_t *turns = fields_take(fields, field);
    return json_array_size(turns) > 0
               ? messages_read(&chat->reader, turns, fields_name(fields, field), messages, reason)
               : fields_refuse(fields, field, "a list of one or more messages", reason);
}

/* A field that is a list of messages, one message, or a string that `role` says. */
static bool add_turns(Conversation *chat, Fields *fields, Field field, const char *role,
                      json_t *messages, Error *reason) {
    json_t *value = fields_take(fields, field);
    if (json_is_string(value)) {
        json_push(messages, message_create(role, json_text(value)));
        return true;
    }
    if (json_member(value, "role") || json_member(value, "from")) {
        json_t *turns = json_pack("[O]", value);
        bool ok = messages_read(&chat->reader, turns, fields_name(fields, field), messages, reason);
        json_decref(turns);
        return ok;
    }
    return json_is_array(value)
               ? add_list(chat, fields, field, messages, reason)
               : fields_refuse(fields, field, "a string or a list of messages", reason);
}

static bool add_history(Conversation *chat, Fields *fields, Error *reason) {
    const json_t *rounds = fields_take(fields, FIELD_HISTORY);
    bool ok = !rounds || json_is_array(rounds);
    for (size_t i = 0; ok && i < json_array_size(rounds); i++) {
        const json_t *round = json_array_get(rounds, i);
        const json_t *question = json_array_get(round, 0);
        const json_t *answer = json_array_get(round, 1);
        ok = json_array_size(round) == 2 && json_is_string(question) && json_is_string(answer);
        json_push(chat->messages, message_create("user", json_text(question)));
        json_push(chat->messages, message_create("assistant", json_text(answer)));
    }
    return ok || fields_refuse(fields, FIELD_HISTORY, "a list of [instruction, output]", reason);
}

static bool add_instruction(Conversation *chat, Fields *fields, Error *reason) {
    /* Dolly's name for the input, which other datasets give to other things. */
    bool is_dolly = json_is_string(fields_peek(fields, FIELD_CONTEXT));
    Field input_field = is_dolly ? fields_prefer(fields, FIELD_INPUT, FIELD_CONTEXT) : FIELD_INPUT;
    Text instruction;
    Text input;
    if (!fields_take_text(fields, FIELD_INSTRUCTION, &instruction, reason) ||
        !fields_take_text(fields, input_field, &input, reason)) {
        return false;
    }
    Buffer question = {0};
    buffer_append_text(&question, instruction);
    buffer_append_text(&question, text_of(instruction.size > 0 && input.size > 0 ? "\n\n" : ""));
    buffer_append_text(&question, input);
    json_push(chat->messages, message_create("user", buffer_text(&question)));
    buffer_free(&question);
    return true;
}

/* All that the shape's own field says, which for a whole chat includes its answer. */
static bool add_prompt(Conversation *chat, Fields *fields, Error *reason) {
    if (fields->shape == FIELD_INSTRUCTION) {
        return add_history(chat, fields, reason) && add_instruction(chat, fields, reason);
    }
    if (fields->shape == FIELD_PROMPT) {
        return (!fields->names->chosen[FIELD_HISTORY] || add_history(chat, fields, reason)) &&
               add_turns(chat, fields, FIELD_PROMPT, "user", chat->messages, reason);
    }
    return add_list(chat, fields, fields->shape, chat->messages, reason);
}

static bool set_answer_aside(Conversation *chat, Fields *fields, Error *reason) {
    const json_t *turns = fields_peek(fields, fields->shape);
    fields->set_aside = json_array();
    for (size_t i = chat->reader.last_start; i < json_array_size(turns); i++) {
        json_push(fields->set_aside, json_incref(json_array_get(turns, i)));
    }
    REQUIRE(json_array_remove(chat->messages, json_array_size(chat->messages) - 1) == 0);
    return json_array_size(chat->messages) > 0 ||
           FAIL(reason, "the chat is only an answer, so setting that aside leaves no prompt");
}

static bool say_the_same(const json_t *a, const json_t *b) {
    return json_equal(json_object_get(a, "role"), json_object_get(b, "role")) &&
           json_equal(json_object_get(a, "content"), json_object_get(b, "content"));
}

/* Preference datasets repeat the prompt in each answer. It is kept in its fuller form. */
static bool drop_repeated_prompt(Conversation *chat, json_t *answer) {
    size_t turns = json_array_size(chat->messages);
    size_t end = MAX(turns - 1, 1); /* the answer may lack the system turn */
    while (!say_the_same(json_array_get(answer, end - 1), last_of(chat->messages))) {
        if (end++ >= json_array_size(answer)) {
            return false;
        }
    }
    json_t *repeated = json_array();
    for (size_t i = 0; i < end; i++) {
        json_push(repeated, json_incref(json_array_get(answer, 0)));
        REQUIRE(json_array_remove(answer, 0) == 0);
    }
    if (end > turns) {
        json_decref(chat->messages);
        chat->messages = json_incref(repeated);
    }
    json_decref(repeated);
    return true;
}

/* Makes the prompt's open turn and the answer's first one message. */
static bool join_prefill(Conversation *chat, json_t *answer, Error *reason) {
    json_t *first = json_array_get(answer, 0);
    chat->prefill = json_incref(last_of(chat->messages));
    REQUIRE(json_array_remove(chat->messages, json_array_size(chat->messages) - 1) == 0);
    const json_t *begun = json_object_get(chat->prefill, "content");
    const json_t *rest = json_object_get(first, "content");
    if (!chat_has_role(first, "assistant") || !json_is_string(begun) || !json_is_string(rest)) {
        return FAIL(reason, "the prompt's last turn is left open, so its content and that of the "
                            "assistant's turn after it must be strings");
    }
    Buffer whole = {0};
    buffer_append_text(&whole, json_text(begun));
    buffer_append_text(&whole, json_text(rest));
    json_put(first, "content", json_stringn_nocheck(buffer_text(&whole).data, whole.size));
    buffer_free(&whole);
    REQUIRE(json_object_update_missing(first, chat->prefill) == 0);
    return true;
}

static bool add_answer(Conversation *chat, Fields *fields, Field field, bool is_begun,
                       Error *reason) {
    json_t *answer = json_array();
    bool ok = add_turns(chat, fields, field, "assistant", answer, reason);
    const json_t *first = json_array_get(answer, 0);
    if (ok && is_begun) {
        ok = join_prefill(chat, answer, reason);
    } else if (ok && !ends_in_answer(chat) &&
               (chat_has_role(first, "user") || chat_has_role(first, "system"))) {
        ok = drop_repeated_prompt(chat, answer) ||
             !chat_has_role(last_of(chat->messages), "user") ||
             FAIL(reason,
                  "\"%s\" is a whole chat, but not one with the record's prompt: --field "
                  "messages=%s reads it alone",
                  fields_name(fields, field), fields_name(fields, field));
    }
    /* Alpaca's history is scored with its output. */
    chat->completion_turn =
        fields->shape == FIELD_INSTRUCTION ? 0 : json_array_size(chat->messages);
    REQUIRE(json_array_extend(chat->messages, answer) == 0);
    json_decref(answer);
    return ok;
}

/* The APIs of Mistral, DeepSeek and Kimi mark the message. The mark must not outlive the prompt,
 * or the finished chat would be read as open again. */
static bool take_open_mark(json_t *message) {
    static const char *const marks[] = {"prefix", "partial"};
    bool is_marked = false;
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        if (json_is_true(json_object_get(message, marks[i]))) {
            REQUIRE(json_object_del(message, marks[i]) == 0);
            is_marked = true;
        }
    }
    return is_marked;
}

static bool is_left_open(Conversation *chat, const Fields *fields) {
    return (ends_in_answer(chat) && take_open_mark(last_of(chat->messages))) ||
           json_is_true(fields_peek(fields, FIELD_CONTINUE_FINAL_MESSAGE));
}

/* Decides what answers the prompt: its own last turn, another field, or the teacher. */
static bool settle_answer(Conversation *chat, Fields *fields, Error *reason) {
    const ExampleRules *rules = chat->rules;
    Field field = fields_find_answer(fields, rules->task);
    bool is_open = is_left_open(chat, fields);
    chat->ending = is_open ? ENDING_OPEN_TURN : ENDING_NEW_TURN;
    bool is_begun = is_open && ends_in_answer(chat);
    if (fields->shape <= FIELD_CONVERSATIONS && ends_in_answer(chat) && !is_open) {
        bool is_replaced = field < FIELD_COUNT || rules->regenerate;
        chat->has_answer = !is_replaced && !fields->body;
        if (is_replaced && !set_answer_aside(chat, fields, reason)) {
            return false;
        }
    }
    if (field == FIELD_COUNT) {
        return true;
    }
    bool is_prefill = is_open && !is_begun;
    if (rules->regenerate && !is_prefill) {
        fields->fate[field] = FATE_KEPT;
        return true;
    }
    if (is_begun) {
        fields->fate[FIELD_CONTINUE_FINAL_MESSAGE] = FATE_USED;
    }
    chat->has_answer = !is_prefill;
    return add_answer(chat, fields, field, is_begun, reason);
}

static const json_t *take_switch(Fields *fields, Field field) {
    return json_is_boolean(fields_peek(fields, field)) ? fields_take(fields, field) : NULL;
}

static bool settle_ending(Conversation *chat, Fields *fields, Error *reason) {
    if (chat->has_answer || chat->rules->task == TASK_SCORE) {
        return true;
    }
    const json_t *continues = take_switch(fields, FIELD_CONTINUE_FINAL_MESSAGE);
    const json_t *adds_prompt = take_switch(fields, FIELD_ADD_GENERATION_PROMPT);
    /* So it is in TRL, whereas vLLM starts a new turn unless it is told. */
    bool is_implied = fields->shape == FIELD_PROMPT && ends_in_answer(chat) && !continues &&
                      !json_is_true(adds_prompt) &&
                      !json_object_get(last_of(chat->messages), "tool_calls");
    if (is_implied || chat->ending == ENDING_OPEN_TURN) {
        chat->ending = ENDING_OPEN_TURN;
        return !json_is_true(adds_prompt) ||
               FAIL(reason, "the last turn is left open, so \"add_generation_prompt\" cannot be "
                            "true");
    }
    chat->ending = json_is_false(adds_prompt) ? ENDING_BARE : ENDING_NEW_TURN;
    return true;
}

/* ShareGPT and Alpaca have this field by convention. Elsewhere it could mean anything. */
static bool add_system(Conversation *chat, Fields *fields, Error *reason) {
    bool is_meant = fields->names->chosen[FIELD_SYSTEM] || fields->shape == FIELD_CONVERSATIONS ||
                    fields->shape == FIELD_INSTRUCTION;
    if (!is_meant || chat_has_role(json_array_get(chat->messages, 0), "system")) {
        fields->fate[FIELD_SYSTEM] = FATE_OVERRULED;
        return true;
    }
    Text system;
    if (!fields_take_text(fields, FIELD_SYSTEM, &system, reason)) {
        return false;
    }
    if (system.size > 0) {
        REQUIRE(json_array_insert_new(chat->messages, 0, message_create("system", system)) == 0);
        if (chat->completion_turn > 0 || chat->prefill) {
            chat->completion_turn++;
        }
    }
    return true;
}

static void choose_dialect(Conversation *chat) {
    Dialect *dialect = &chat->dialects[chat->tools != NULL];
    if (!dialect->is_learnt) {
        *dialect = dialect_learn(chat->rules, chat->tools != NULL);
    }
    chat->reader = (MessageReader){.dialect = dialect, .tools = chat->tools};
    if (!dialect->wants_bare_tools) {
        tools_wrap_schemas(chat->tools);
    }
}

bool conversation_read(Conversation *chat, Fields *fields, Error *reason) {
    chat->messages = json_array();
    const json_t *usual = chat->rules->chat_variables;
    chat->variables = usual ? json_deep_copy(usual) : json_object();
    if (!chat_context_read_tools(fields, &chat->tools, reason)) {
        return false;
    }
    choose_dialect(chat);
    if (!add_prompt(chat, fields, reason) || !settle_answer(chat, fields, reason) ||
        !settle_ending(chat, fields, reason) || !add_system(chat, fields, reason) ||
        !chat_context_read_variables(fields, chat->reader.dialect, chat->variables, reason)) {
        return false;
    }
    tool_calls_complete(chat->messages, chat->reader.dialect);
    return true;
}

void conversation_free(Conversation *chat) {
    json_decref(chat->messages);
    json_decref(chat->tools);
    json_decref(chat->variables);
    json_decref(chat->prefill);
    *chat = (Conversation){0};
}
