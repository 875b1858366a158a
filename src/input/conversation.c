#include "conversation.h"

#include "decode.h"
#include "llmbatch/base/memory.h"
#include "message.h"

Field conversation_completion_field(const Fields *fields) {
    bool prefer_response =
        fields->names->chosen[FIELD_RESPONSE] || !fields_peek(fields, FIELD_COMPLETION);
    return prefer_response && fields_peek(fields, FIELD_RESPONSE) ? FIELD_RESPONSE
                                                                  : FIELD_COMPLETION;
}

size_t conversation_count_answers(const Conversation *chat, size_t count) {
    size_t answers = 0;
    for (size_t i = 0; i < count; i++) {
        answers += message_is_from(json_array_get(chat->messages, i), "assistant");
    }
    return answers;
}

/* With a turn's index after it, this is plain enough for any template to print unchanged. */
static const char turn_mark[] = "xq7vkzw";

static json_t *marked_turn(json_t *message, size_t index) {
    json_t *copy = json_copy(message);
    json_t *mark = json_sprintf("%s%zuq", turn_mark, index);
    bool has_parts = json_is_array(json_object_get(message, "content"));
    json_put(copy, "content",
             has_parts ? json_pack("[{s:s, s:o}]", "type", "text", "text", mark) : mark);
    return copy;
}

static void clear_printed_turns(Text rendering, bool *missing, size_t count) {
    const char *end = rendering.data + rendering.size;
    const char *at = rendering.data;
    while ((at = memmem(at, (size_t)(end - at), turn_mark, strlen(turn_mark)))) {
        at += strlen(turn_mark);
        size_t index = strtoull(at, NULL, 10);
        if (index < count) {
            missing[index] = false;
        }
    }
}

/* Renders the chat with a mark for the text of each such turn, and looks for the marks. */
bool conversation_check_roles(const ChatTemplate *template, ChatRequest request, Error *reason) {
    size_t count = json_array_size(request.messages);
    bool *missing = NEW_ARRAY(bool, count);
    json_t *marked = json_array();
    for (size_t i = 0; i < count; i++) {
        json_t *message = json_array_get(request.messages, i);
        missing[i] = message_has_rare_role(message);
        json_push(marked, missing[i] ? marked_turn(message, i) : json_incref(message));
    }
    request.messages = marked;
    Buffer rendering = {0};
    Error ignored;
    bool ok = true;
    if (memchr(missing, true, count) && chat_render(template, &request, &rendering, &ignored)) {
        clear_printed_turns(buffer_text(&rendering), missing, count);
        for (size_t i = 0; ok && i < count; i++) {
            ok = !missing[i] ||
                 FAIL(reason,
                      "the chat template leaves out turns whose role is %s: make it system, user, "
                      "assistant or tool",
                      record_excerpt(json_object_get(json_array_get(marked, i), "role")).text);
        }
    }
    buffer_free(&rendering);
    json_decref(marked);
    free(missing);
    return ok;
}

static bool add_list(Conversation *chat, Fields *fields, Field field, Error *reason) {
    const json_t *turns = fields_take(fields, field);
    if (json_array_size(turns) == 0) {
        return fields_refuse(fields, field, "a list of one or more messages", reason);
    }
    for (size_t i = 0; i < json_array_size(turns); i++) {
        json_t *message = message_read(json_array_get(turns, i), chat->keep_parts, reason);
        if (!message) {
            return FAIL_WITHIN(reason, "%s[%zu]", fields_name(fields, field), i);
        }
        json_push(chat->messages, message);
    }
    return true;
}

/* A field that is a list of messages, or a string that `role` says. */
static bool add_turns(Conversation *chat, Fields *fields, Field field, const char *role,
                      Error *reason) {
    const json_t *value = fields_take(fields, field);
    if (json_is_string(value)) {
        json_push(chat->messages, message_create(role, json_text(value)));
        return true;
    }
    return json_is_array(value)
               ? add_list(chat, fields, field, reason)
               : fields_refuse(fields, field, "a string or a list of messages", reason);
}

static bool add_answer(Conversation *chat, Fields *fields, Field field, Error *reason) {
    chat->has_answer = !chat->regenerate && !fields->body && fields_peek(fields, field);
    return !chat->has_answer || add_turns(chat, fields, field, "assistant", reason);
}

static bool read_messages(Conversation *chat, Fields *fields, Error *reason) {
    if (!add_list(chat, fields, fields->shape, reason)) {
        return false;
    }
    size_t last = json_array_size(chat->messages) - 1;
    bool ends_in_answer = message_is_from(json_array_get(chat->messages, last), "assistant");
    chat->has_answer = ends_in_answer && !chat->regenerate && !fields->body;
    if (!ends_in_answer || !chat->regenerate) {
        return true;
    }
    json_t *answer = json_array_get(fields_peek(fields, fields->shape), last);
    fields->set_aside = json_pack("[O]", answer);
    REQUIRE(json_array_remove(chat->messages, last) == 0);
    return last > 0 || FAIL(reason, "the chat is only an answer, so --regenerate leaves no prompt");
}

static bool read_prompt(Conversation *chat, Fields *fields, Error *reason) {
    if (!add_turns(chat, fields, FIELD_PROMPT, "user", reason)) {
        return false;
    }
    size_t prompt_turns = json_array_size(chat->messages);
    bool ok = add_answer(chat, fields, conversation_completion_field(fields), reason);
    chat->completion_turn = chat->has_answer ? prompt_turns : 0;
    return ok;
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

static bool read_alpaca(Conversation *chat, Fields *fields, Error *reason) {
    Text instruction;
    Text input;
    if (!add_history(chat, fields, reason) ||
        !fields_take_text(fields, FIELD_INSTRUCTION, &instruction, reason) ||
        !fields_take_text(fields, FIELD_INPUT, &input, reason)) {
        return false;
    }
    Buffer question = {0};
    buffer_append_text(&question, instruction);
    buffer_append_text(&question, text_of(instruction.size > 0 && input.size > 0 ? "\n\n" : ""));
    buffer_append_text(&question, input);
    json_push(chat->messages, message_create("user", buffer_text(&question)));
    buffer_free(&question);
    return add_answer(chat, fields, FIELD_OUTPUT, reason);
}

/* ShareGPT and Alpaca have this field by convention. Elsewhere it could mean anything. */
static bool add_system(Conversation *chat, Fields *fields, Error *reason) {
    bool is_meant = fields->names->chosen[FIELD_SYSTEM] || fields->shape == FIELD_CONVERSATIONS ||
                    fields->shape == FIELD_INSTRUCTION;
    if (!is_meant || message_is_from(json_array_get(chat->messages, 0), "system")) {
        return true;
    }
    Text system;
    if (!fields_take_text(fields, FIELD_SYSTEM, &system, reason)) {
        return false;
    }
    if (system.size > 0) {
        REQUIRE(json_array_insert_new(chat->messages, 0, message_create("system", system)) == 0);
        chat->completion_turn += chat->completion_turn > 0;
    }
    return true;
}

/* Arrow has no type for free-form JSON, so datasets often hold it inside a string. Sets `*value` to
 * a new reference, or to NULL where the field is absent or an empty string. */
static bool take_json(Fields *fields, Field field, json_t **value, Error *reason) {
    json_t *given = fields_take(fields, field);
    if (!json_is_string(given)) {
        *value = json_incref(given);
        return true;
    }
    if (json_string_length(given) == 0) {
        return true;
    }
    *value = record_decode_nested(json_text(given), reason);
    if (json_is_null(*value)) {
        *value = NULL;
        return true;
    }
    return *value || FAIL_WITHIN(reason, "the string in \"%s\"", fields_name(fields, field));
}

static bool read_tools(Conversation *chat, Fields *fields, Error *reason) {
    if (!take_json(fields, FIELD_TOOLS, &chat->tools, reason)) {
        return false;
    }
    bool ok = !chat->tools || json_is_array(chat->tools);
    for (size_t i = 0; i < json_array_size(chat->tools); i++) {
        ok = ok && json_is_object(json_array_get(chat->tools, i));
    }
    return ok || fields_refuse(fields, FIELD_TOOLS, "a list of JSON schemas", reason);
}

static bool read_variables(Conversation *chat, Fields *fields, const json_t *usual, Error *reason) {
    json_t *own = NULL;
    bool ok = take_json(fields, FIELD_CHAT_TEMPLATE_KWARGS, &own, reason) &&
              (!own || json_is_object(own) ||
               fields_refuse(fields, FIELD_CHAT_TEMPLATE_KWARGS, "an object", reason));
    chat->variables = json_deep_copy(usual);
    if (ok && own) {
        message_drop_nulls(own);
        chat->variables = chat->variables ? chat->variables : json_object();
        REQUIRE(json_object_update(chat->variables, own) == 0);
    }
    json_decref(own);
    return ok;
}

static bool read_turns(Conversation *chat, Fields *fields, Error *reason) {
    switch (fields->shape) {
    case FIELD_PROMPT:
        return read_prompt(chat, fields, reason);
    case FIELD_INSTRUCTION:
        return read_alpaca(chat, fields, reason);
    default:
        return read_messages(chat, fields, reason);
    }
}

bool conversation_read(Conversation *chat, Fields *fields, const json_t *variables, Error *reason) {
    chat->messages = json_array();
    return read_turns(chat, fields, reason) && add_system(chat, fields, reason) &&
           read_tools(chat, fields, reason) && read_variables(chat, fields, variables, reason);
}

void conversation_free(Conversation *chat) {
    json_decref(chat->messages);
    json_decref(chat->tools);
    json_decref(chat->variables);
    *chat = (Conversation){0};
}
