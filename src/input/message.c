#include "message.h"

#include <strings.h>

#include "decode.h"

static const struct {
    const char *name, *role;
} speakers[] = {
    {"user", "user"},        {"human", "user"},        {"assistant", "assistant"},
    {"gpt", "assistant"},    {"chatgpt", "assistant"}, {"model", "assistant"},
    {"bot", "assistant"},    {"bing", "assistant"},    {"bard", "assistant"},
    {"system", "system"},    {"tool", "tool"},         {"function_response", "tool"},
    {"observation", "tool"},
};

/* Any of these lets an assistant's turn go without content. */
static const char *const other_contents[] = {"tool_calls", "reasoning_content", "reasoning",
                                             "thinking"};

static json_t *string_of(Text valid) {
    return json_stringn_nocheck(valid.data, valid.size);
}

json_t *message_create(const char *role, Text content) {
    json_t *message = json_object();
    json_put(message, "role", json_string(role));
    json_put(message, "content", string_of(content));
    return message;
}

bool message_is_from(const json_t *message, const char *role) {
    return text_equal(json_text(json_object_get(message, "role")), text_of(role));
}

bool message_has_rare_role(const json_t *message) {
    return !message_is_from(message, "system") && !message_is_from(message, "user") &&
           !message_is_from(message, "assistant") && !message_is_from(message, "tool");
}

void message_drop_nulls(json_t *object) {
    for (void *member = json_object_iter(object); member;) {
        void *next = json_object_iter_next(object, member);
        if (json_is_null(json_object_iter_value(member))) {
            REQUIRE(json_object_del(object, json_object_iter_key(member)) == 0);
        }
        member = next;
    }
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

/* ShareGPT writes a call, or a list of them, as JSON inside a string. */
static bool set_function_calls(json_t *message, Text value, Error *reason) {
    json_t *functions = record_decode_nested(value, reason);
    if (!functions) {
        return FAIL_WITHIN(reason, "the function_call");
    }
    json_t *calls = json_array();
    bool is_list = json_is_array(functions);
    bool ok = true;
    for (size_t i = 0; ok && i < (is_list ? json_array_size(functions) : 1); i++) {
        json_t *function = is_list ? json_array_get(functions, i) : functions;
        ok = json_is_string(json_object_get(function, "name")) ||
             FAIL(reason, "a function_call must be an object with \"name\" and \"arguments\"");
        json_push(calls, json_pack("{s:s, s:O}", "type", "function", "function", function));
    }
    json_decref(functions);
    json_put(message, "role", json_string("assistant"));
    json_put(message, "content", json_string(""));
    json_put(message, "tool_calls", calls);
    return ok;
}

static bool rename_sharegpt(json_t *message, Error *reason) {
    json_t *from = json_object_get(message, "from");
    json_t *value = json_object_get(message, "value");
    const char *role = role_of(json_text(from));
    if (role) {
        json_put(message, "role", json_string(role));
        if (value) {
            json_put(message, "content", json_incref(value));
        }
    } else if (!text_equal(json_text(from), text_of("function_call"))) {
        return FAIL(reason,
                    "\"from\" must be system, human, gpt, function_call or observation, not %s",
                    record_excerpt(from).text);
    } else if (!set_function_calls(message, json_text(value), reason)) {
        return false;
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

/* Templates that read parts pass over any type but "text" in silence. */
static bool settle_part_type(json_t *part) {
    Text type = json_text(json_object_get(part, "type"));
    if (type.size == 0 || text_equal(type, text_of("input_text")) ||
        text_equal(type, text_of("output_text"))) {
        json_put(part, "type", json_string("text"));
        return true;
    }
    return text_equal(type, text_of("text"));
}

/* The parts are joined by line feeds, as vLLM joins them. */
static bool settle_parts(json_t *message, json_t *parts, bool keep_parts, Error *reason) {
    Buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i);
        message_drop_nulls(part);
        const json_t *text = json_object_get(part, "text");
        ok = (json_is_string(text) && settle_part_type(part)) ||
             FAIL(reason, "only text can be used, but a part of \"content\" is %s",
                  record_excerpt(part).text);
        buffer_append_text(&joined, text_of(i > 0 ? "\n" : ""));
        buffer_append_text(&joined, json_text(text));
    }
    if (ok && !keep_parts) {
        json_put(message, "content", string_of(buffer_text(&joined)));
    }
    buffer_free(&joined);
    return ok;
}

static bool settle_content(json_t *message, const json_t *turn, bool keep_parts, Error *reason) {
    json_t *content = json_object_get(message, "content");
    if (json_is_array(content)) {
        return settle_parts(message, content, keep_parts, reason);
    }
    if (content) {
        return json_is_string(content) ||
               (json_is_object(content) && message_is_from(message, "tool")) ||
               FAIL(reason, "\"content\" must be a string, not %s", record_excerpt(content).text);
    }
    for (size_t i = 0; i < COUNT_OF(other_contents); i++) {
        if (json_object_get(message, other_contents[i])) {
            json_put(message, "content",
                     json_string("")); /* templates fail on null, or print None */
            return true;
        }
    }
    if (json_object_get(message, "function_call")) {
        return FAIL(reason, "templates do not read \"function_call\": write it as \"tool_calls\"");
    }
    return FAIL(reason, "it has no \"%s\"", json_member(turn, "role") ? "content" : "value");
}

/* API clients write an empty list on every turn, which some templates take for a call. A null among
 * a call's arguments may be meant, so it stays. */
static bool settle_calls(json_t *message, Error *reason) {
    json_t *calls = json_object_get(message, "tool_calls");
    if (json_string_length(calls) > 0) {
        calls = record_decode_nested(json_text(calls), reason);
        if (!calls) {
            return FAIL_WITHIN(reason, "the string in \"tool_calls\"");
        }
        json_put(message, "tool_calls", calls);
    }
    if (calls && !json_is_array(calls) && !json_is_null(calls) &&
        !(json_is_string(calls) && json_string_length(calls) == 0)) {
        return FAIL(reason, "\"tool_calls\" must be a list, not %s", record_excerpt(calls).text);
    }
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        message_drop_nulls(call);
        message_drop_nulls(json_object_get(call, "function"));
    }
    if (json_array_size(calls) == 0) {
        (void)json_object_del(message, "tool_calls"); /* it may be absent */
    }
    return true;
}

json_t *message_read(const json_t *turn, bool keep_parts, Error *reason) {
    if (!json_is_object(turn)) {
        error_set(reason, "it must be an object with \"role\" and \"content\", not %s",
                  record_excerpt(turn).text);
        return NULL;
    }
    json_t *message = json_deep_copy(turn);
    REQUIRE(message);
    message_drop_nulls(message);
    if (!settle_calls(message, reason) || !settle_role(message, reason) ||
        !settle_content(message, turn, keep_parts, reason)) {
        json_decref(message);
        return NULL;
    }
    return message;
}
