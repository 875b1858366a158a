#include "message.h"

#include <strings.h>

#include "content.h"
#include "decode.h"
#include "padding.h"
#include "tools.h"

static const struct {
    const char *name, *role;
} speakers[] = {
    {"user", "user"},        {"human", "user"},        {"assistant", "assistant"},
    {"gpt", "assistant"},    {"chatgpt", "assistant"}, {"model", "assistant"},
    {"bot", "assistant"},    {"bing", "assistant"},    {"bard", "assistant"},
    {"system", "system"},    {"tool", "tool"},         {"function_response", "tool"},
    {"observation", "tool"},
};

json_t *message_create(const char *role, Text content) {
    return json_pack("{ss so}", "role", role, "content",
                     json_stringn_nocheck(content.data, content.size));
}

bool message_has_rare_role(const json_t *message) {
    return !chat_has_role(message, "system") && !chat_has_role(message, "user") &&
           !chat_has_role(message, "assistant") && !chat_has_role(message, "tool");
}

static Weight weight_of(const json_t *mark) {
    if (json_is_boolean(mark)) {
        return json_is_true(mark) ? WEIGHT_ONE : WEIGHT_ZERO;
    }
    if (json_is_number(mark) && (json_number_value(mark) == 0 || json_number_value(mark) == 1)) {
        return json_number_value(mark) == 1 ? WEIGHT_ONE : WEIGHT_ZERO;
    }
    return mark ? WEIGHT_OTHER : WEIGHT_UNSET;
}

Weight message_weight(const json_t *message) {
    /* OpenAI's, ms-swift's two, LLaMA-Factory's and axolotl's two. */
    static const char *const marks[] = {"weight",      "loss",  "loss_scale",
                                        "loss_weight", "train", "training"};
    Weight weight = WEIGHT_UNSET;
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        weight = MAX(weight, weight_of(json_object_get(message, marks[i])));
    }
    return weight;
}

static const char *role_of(Text speaker) {
    for (size_t i = 0; i < COUNT_OF(speakers); i++) {
        if (speaker.size == strlen(speakers[i].name) &&
            strcasecmp(speaker.data, speakers[i].name) == 0) {
            return speakers[i].role;
        }
    }
    return NULL;
}

static bool rename_sharegpt(json_t *message, Error *reason) {
    json_t *from = json_object_get(message, "from");
    json_t *value = json_object_get(message, "value");
    const char *role = role_of(json_text(from));
    if (!role && !text_equal(json_text(from), text_of("function_call"))) {
        return FAIL(reason,
                    "\"from\" must be system, human, gpt, function_call or observation, not %s",
                    record_excerpt(from).text);
    }
    json_put(message, "role", json_string(role ? role : "function_call"));
    if (value) {
        json_put(message, "content", json_incref(value));
    }
    (void)json_object_del(message, "from");
    (void)json_object_del(message, "value"); /* it may be absent */
    return true;
}

static bool is_word(Text text) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    return text.size > 0 && strspn(text.data, letters) == text.size;
}

static bool settle_role(json_t *message, Error *reason) {
    const json_t *role = json_object_get(message, "role");
    if (!role) {
        return json_object_get(message, "from")
                   ? rename_sharegpt(message, reason)
                   : FAIL(reason, "it needs \"role\" and \"content\", or \"from\" and \"value\"");
    }
    if (!is_word(json_text(role))) {
        return FAIL(reason, "\"role\" must be a plain word such as user, not %s",
                    record_excerpt(role).text);
    }
    /* Templates have roles of their own, and some call a tool's result an observation. */
    const char *usual = role_of(json_text(role));
    if (usual && (strcmp(usual, "tool") != 0 || strcasecmp(json_text(role).data, usual) == 0)) {
        json_put(message, "role", json_string(usual));
    }
    return true;
}

static bool is_foreign_result(const json_t *message) {
    return chat_has_role(message, "tool_response") || chat_has_role(message, "observation") ||
           chat_has_role(message, "function") || chat_has_role(message, "function_response");
}

/* A call may be a turn of its own, or stand in the member that OpenAI had before `tool_calls`.
 * The results of such calls have names of their own, which elsewhere are a template's. */
static bool settle_foreign_call(MessageReader *reader, json_t *message, Error *reason) {
    json_t *function = json_object_get(message, "function_call");
    bool ok = true;
    if (chat_has_role(message, "function_call") || chat_has_role(message, "tool_call")) {
        json_put(message, "role", json_string("assistant"));
        ok = content_read_as_call(message, reader->dialect, reader->tools, reason);
        reader->has_foreign_calls = true;
    } else if (json_object_size(function) > 0 && !json_object_get(message, "tool_calls")) {
        ok = tool_calls_add(message, function, reader->tools, reason);
        REQUIRE(json_object_del(message, "function_call") == 0);
        reader->has_foreign_calls = true;
    } else if (reader->has_foreign_calls && is_foreign_result(message)) {
        json_put(message, "role", json_string("tool"));
    }
    return ok;
}

static bool can_go_without_content(const json_t *message) {
    for (size_t i = 0; i < REASONING_KEY_COUNT; i++) {
        if (json_object_get(message, reasoning_keys[i])) {
            return true;
        }
    }
    return json_object_get(message, "tool_calls") != NULL;
}

static bool settle_content(MessageReader *reader, json_t *message, const json_t *turn,
                           Error *reason) {
    json_t *content = json_object_get(message, "content");
    if (json_is_array(content)) {
        for (size_t i = 0; i < json_array_size(content); i++) {
            padding_drop(json_array_get(content, i));
            reader->has_marked_parts |= message_weight(json_array_get(content, i)) >= WEIGHT_OTHER;
        }
        return content_settle_parts(message, reader->dialect, reader->tools, reason);
    }
    if (content) {
        return json_is_string(content) ||
               (json_is_object(content) && chat_has_role(message, "tool")) ||
               FAIL(reason, "\"content\" must be a string, not %s", record_excerpt(content).text);
    }
    json_put(message, "content", json_string("")); /* templates fail on null, or print None */
    return can_go_without_content(message) ||
           FAIL(reason, "it has no \"%s\"", json_member(turn, "role") ? "content" : "value");
}

static json_t *read_turn(MessageReader *reader, const json_t *turn, Error *reason) {
    if (!json_is_object(turn)) {
        error_set(reason, "it must be an object with \"role\" and \"content\", not %s",
                  record_excerpt(turn).text);
        return NULL;
    }
    json_t *message = json_deep_copy(turn);
    REQUIRE(message);
    padding_drop(message);
    if (!tool_calls_read(message, reader->tools, reason) || !settle_role(message, reason) ||
        !settle_foreign_call(reader, message, reason) ||
        !settle_content(reader, message, turn, reason) ||
        !tool_calls_settle_arguments(message, reader->dialect, reason)) {
        json_decref(message);
        return NULL;
    }
    if (chat_has_role(message, "assistant")) {
        content_place_reasoning(message, reader->dialect);
    }
    return message;
}

/* ms-swift gives each call a turn, after the one that has the answer's text. */
static bool join_calls(json_t *previous, const json_t *turn, const json_t *message) {
    json_t *calls = json_object_get(message, "tool_calls");
    if (!chat_has_role(turn, "tool_call") || !chat_has_role(previous, "assistant") || !calls ||
        json_string_length(json_object_get(message, "content")) > 0 ||
        content_find_reasoning(message) ||
        (message_weight(message) != WEIGHT_UNSET &&
         (message_weight(message) == WEIGHT_ZERO) != (message_weight(previous) == WEIGHT_ZERO))) {
        return false;
    }
    if (!json_object_get(previous, "tool_calls")) {
        json_put(previous, "tool_calls", json_array());
    }
    REQUIRE(json_array_extend(json_object_get(previous, "tool_calls"), calls) == 0);
    return true;
}

bool messages_read(MessageReader *reader, const json_t *turns, const char *name, json_t *messages,
                   Error *reason) {
    json_t *previous = NULL;
    for (size_t i = 0; i < json_array_size(turns); i++) {
        const json_t *turn = json_array_get(turns, i);
        json_t *message = read_turn(reader, turn, reason);
        if (!message) {
            return FAIL_WITHIN(reason, "%s[%zu]", name, i);
        }
        if (join_calls(previous, turn, message)) {
            json_decref(message);
        } else {
            json_push(messages, message);
            previous = message;
            reader->last_start = i;
        }
    }
    return true;
}
