#include "content.h"

#include <ctype.h>

#include "decode.h"
#include "tools.h"

static json_t *string_of(Text valid) {
    return json_stringn_nocheck(valid.data, valid.size);
}

json_t *content_find_reasoning(const json_t *message) {
    for (size_t i = 0; i < REASONING_KEY_COUNT; i++) {
        json_t *reasoning = json_object_get(message, reasoning_keys[i]);
        if (json_string_length(reasoning) > 0) {
            return reasoning;
        }
    }
    return NULL;
}

static json_t *text_part(Text text) {
    return json_pack("{ss so}", "type", "text", "text", string_of(text));
}

void content_place_reasoning(json_t *message, const Dialect *dialect) {
    json_t *reasoning = content_find_reasoning(message);
    const char *key = dialect->reasoning_key ? dialect->reasoning_key : reasoning_keys[0];
    if (reasoning && dialect->wants_thinking_part) {
        json_t *content = json_object_get(message, "content");
        json_t *parts = json_pack("[{ss sO}]", "type", "thinking", "thinking", reasoning);
        if (json_is_array(content)) {
            REQUIRE(json_array_extend(parts, content) == 0);
        } else {
            json_push(parts, text_part(json_text(content)));
        }
        json_put(message, "content", parts);
    } else if (reasoning && json_string_length(json_object_get(message, key)) == 0) {
        json_put(message, key, json_incref(reasoning));
    }
}

typedef enum { PART_TEXT, PART_REASONING, PART_CALL, PART_OTHER } PartKind;

static PartKind kind_of(const json_t *part) {
    static const struct {
        const char *type;
        PartKind kind;
    } types[] = {{"", PART_TEXT},
                 {"text", PART_TEXT},
                 {"input_text", PART_TEXT},
                 {"output_text", PART_TEXT},
                 {"refusal", PART_TEXT},
                 {"reasoning", PART_REASONING},
                 {"reasoning_text", PART_REASONING},
                 {"thinking", PART_REASONING},
                 {"tool_call", PART_CALL}};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (text_equal(json_text(json_object_get(part, "type")), text_of(types[i].type))) {
            return types[i].kind;
        }
    }
    return PART_OTHER;
}

/* OpenAI has it in `text`, LLaMA-Factory in `value`, and others under the name of the type. */
static json_t *payload_of(json_t *part) {
    const char *keys[] = {"text", "value", json_text(json_object_get(part, "type")).data};
    json_t *payload = json_is_string(part) ? part : NULL;
    for (size_t i = 0; !payload && i < COUNT_OF(keys); i++) {
        payload = json_object_get(part, keys[i]);
    }
    return payload;
}

/* By line feeds, as vLLM joins them. */
static json_t *join_parts(const json_t *parts) {
    Buffer joined = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        buffer_append_text(&joined, text_of(i > 0 ? "\n" : ""));
        buffer_append_text(&joined, json_text(json_object_get(json_array_get(parts, i), "text")));
    }
    json_t *string = string_of(buffer_text(&joined));
    buffer_free(&joined);
    return string;
}

bool content_settle_parts(json_t *message, const Dialect *dialect, const json_t *tools,
                          Error *reason) {
    const json_t *parts = json_object_get(message, "content");
    json_t *texts = json_array();
    json_t *thoughts = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i);
        PartKind kind = kind_of(part);
        json_t *payload = payload_of(part);
        bool is_allowed = kind == PART_TEXT || chat_has_role(message, "assistant");
        if (is_allowed && kind == PART_CALL) {
            ok = tool_calls_add(message, payload, tools, reason);
        } else if (is_allowed && kind != PART_OTHER && json_is_string(payload)) {
            json_push(kind == PART_TEXT ? texts : thoughts, text_part(json_text(payload)));
        } else {
            ok = FAIL(reason, "only text can be used, but a part of \"content\" is %s",
                      record_excerpt(part).text);
        }
    }
    if (json_array_size(thoughts) > 0 && !content_find_reasoning(message)) {
        json_put(message, dialect->reasoning_key ? dialect->reasoning_key : reasoning_keys[0],
                 join_parts(thoughts));
    }
    bool keeps_parts = dialect->reads_parts && json_array_size(texts) > 0;
    json_put(message, "content", keeps_parts ? json_incref(texts) : join_parts(texts));
    json_decref(texts);
    json_decref(thoughts);
    return ok;
}

static Text trim(Text text) {
    while (text.size > 0 && isspace((uint8_t)text.data[0])) {
        text = (Text){text.data + 1, text.size - 1};
    }
    while (text.size > 0 && isspace((uint8_t)text.data[text.size - 1])) {
        text.size--;
    }
    return text;
}

/* If `*rest` starts with a block between these tags, moves it past the block. */
static bool take_block(Text *rest, const char *opening, const char *closing, Text *inner) {
    Text text = trim(*rest);
    const char *end = memmem(text.data, text.size, closing, strlen(closing));
    if (!end || !text_starts_with(text, text_of(opening))) {
        return false;
    }
    const char *start = text.data + strlen(opening);
    *inner = trim((Text){start, (size_t)(end - start)});
    end += strlen(closing);
    *rest = trim((Text){end, (size_t)(text.data + text.size - end)});
    return true;
}

static bool add_written_calls(json_t *message, Text json, const json_t *tools, Error *reason) {
    json_t *string = string_of(json);
    bool ok = tool_calls_add(message, string, tools, reason);
    json_decref(string);
    return ok;
}

static bool read_written_calls(json_t *message, Text written, const Dialect *dialect,
                               const json_t *tools, Error *reason) {
    Text rest = written;
    Text block;
    if (take_block(&rest, "<think>", "</think>", &block)) {
        /* A template with no place for reasoning has it in the content, as for any other answer. */
        bool has_place = dialect->reasoning_key != NULL;
        json_put(message, has_place ? dialect->reasoning_key : "content",
                 string_of(has_place ? block
                                     : (Text){written.data, (size_t)(rest.data - written.data)}));
    }
    bool is_tagged = false;
    while (take_block(&rest, "<tool_call>", "</tool_call>", &block)) {
        if (!add_written_calls(message, block, tools, reason)) {
            return false;
        }
        is_tagged = true;
    }
    return (is_tagged && rest.size == 0) || add_written_calls(message, rest, tools, reason);
}

bool content_read_as_call(json_t *message, const Dialect *dialect, const json_t *tools,
                          Error *reason) {
    json_t *content = json_incref(json_object_get(message, "content"));
    json_put(message, "content", json_string(""));
    bool ok = json_is_string(content)
                  ? read_written_calls(message, json_text(content), dialect, tools, reason)
                  : tool_calls_add(message, content, tools, reason);
    json_decref(content);
    return ok;
}
