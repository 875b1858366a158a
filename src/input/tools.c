#include "tools.h"

#include "decode.h"
#include "padding.h"

/* Of a schema or a call, which may be bare. */
static json_t *function_of(json_t *entry) {
    json_t *function = json_object_get(entry, "function");
    return json_is_object(function) ? function : entry;
}

static bool is_bare(const json_t *entry) {
    const json_t *type = json_object_get(entry, "type");
    return json_is_string(json_object_get(entry, "name")) && !json_object_get(entry, "function") &&
           (!type || text_equal(json_text(type), text_of("function")));
}

/* Returns a new reference. An id belongs to the call, not to its function. */
static json_t *wrap(json_t *function) {
    json_t *entry = json_pack("{sO* ss sO}", "id", json_object_get(function, "id"), "type",
                              "function", "function", function);
    (void)json_object_del(function, "type"); /* these may be absent */
    (void)json_object_del(function, "id");
    return entry;
}

void tools_wrap_schemas(json_t *tools) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        REQUIRE(!is_bare(tool) || json_array_set_new(tools, i, wrap(tool)) == 0);
    }
}

static const json_t *parameters_of(const json_t *tools, const json_t *name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = function_of(json_array_get(tools, i));
        if (json_equal(json_object_get(function, "name"), name)) {
            return json_object_get(function, "parameters");
        }
    }
    return NULL;
}

static void drop_padding(json_t *call, const json_t *tools, bool was_in_string) {
    json_t *function = function_of(call);
    padding_drop(call);
    padding_drop(function);
    if (!was_in_string) {
        padding_drop_from_value(json_object_get(function, "arguments"),
                                parameters_of(tools, json_object_get(function, "name")));
    }
}

bool tool_calls_read(json_t *message, const json_t *tools, Error *reason) {
    json_t *calls = json_object_get(message, "tool_calls");
    bool is_in_string = json_is_string(calls);
    if (is_in_string) {
        calls = json_string_length(calls) > 0 ? record_decode_nested(json_text(calls), reason)
                                              : json_null();
        if (!calls) {
            return FAIL_WITHIN(reason, "the string in \"tool_calls\"");
        }
        json_put(message, "tool_calls", calls);
    }
    if (calls && !json_is_array(calls) && !json_is_null(calls)) {
        return FAIL(reason, "\"tool_calls\" must be a list, not %s", record_excerpt(calls).text);
    }
    for (size_t i = 0; i < json_array_size(calls); i++) {
        drop_padding(json_array_get(calls, i), tools, is_in_string);
    }
    /* API clients write an empty list on every turn, which some templates take for a call. */
    if (json_array_size(calls) == 0) {
        (void)json_object_del(message, "tool_calls"); /* it may be absent */
    }
    return true;
}

bool tool_calls_add(json_t *message, json_t *functions, const json_t *tools, Error *reason) {
    bool is_in_string = json_is_string(functions);
    json_t *list =
        is_in_string ? record_decode_nested(json_text(functions), reason) : json_incref(functions);
    if (is_in_string && !list) {
        return FAIL_WITHIN(reason, "the call");
    }
    list = json_is_array(list) ? list : json_pack("[o?]", list);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        json_t *call = json_array_get(list, i);
        drop_padding(call, tools, is_in_string);
        ok = json_is_string(json_object_get(function_of(call), "name")) ||
             FAIL(reason, "a call must be an object with \"name\" and \"arguments\", not %s",
                  record_excerpt(call).text);
        if (ok && !json_object_get(message, "tool_calls")) {
            json_put(message, "tool_calls", json_array());
        }
        if (ok) {
            json_push(json_object_get(message, "tool_calls"),
                      function_of(call) == call ? wrap(call) : json_incref(call));
        }
    }
    json_decref(list);
    return ok;
}

/* As Python writes them, whose spacing jansson shares. */
static json_t *encode_arguments(const json_t *arguments) {
    Buffer text = {0};
    json_write(&text, arguments, JSON_REAL_PRECISION(15));
    json_t *rounded = json_loadb(text.data, text.size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!json_equal(rounded, arguments)) {
        buffer_truncate(&text, 0);
        json_write(&text, arguments, JSON_REAL_PRECISION(17));
    }
    json_t *string = json_stringn_nocheck(text.data, text.size);
    json_decref(rounded);
    buffer_free(&text);
    return string;
}

/* A string that holds no object is what a model wrote, and some templates can print that. */
static bool decode_arguments(json_t *function, Text text, const Dialect *dialect, Error *reason) {
    json_t *decoded = record_decode_nested(text, reason);
    if (json_is_object(decoded) || json_is_null(decoded)) {
        json_put(function, "arguments", json_is_null(decoded) ? json_object() : decoded);
        return true;
    }
    if (decoded) {
        error_set(reason, "it must hold an object, not %s", record_excerpt(decoded).text);
        json_decref(decoded);
    }
    return dialect->prints_argument_string || FAIL_WITHIN(reason, "the string in \"arguments\"");
}

bool tool_calls_settle_arguments(json_t *message, const Dialect *dialect, Error *reason) {
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = function_of(json_array_get(calls, i));
        const json_t *arguments = json_object_get(function, "arguments");
        if (!json_object_get(function, "name") || dialect->arguments == ARGUMENTS_AS_GIVEN) {
            continue;
        }
        if (!arguments || (json_is_string(arguments) && json_string_length(arguments) == 0)) {
            json_put(function, "arguments", json_object());
            arguments = json_object_get(function, "arguments");
        }
        if (dialect->arguments == ARGUMENTS_AS_STRING && !json_is_string(arguments)) {
            json_put(function, "arguments", encode_arguments(arguments));
        } else if (dialect->arguments == ARGUMENTS_AS_OBJECT && json_is_string(arguments) &&
                   !decode_arguments(function, json_text(arguments), dialect, reason)) {
            return false;
        }
    }
    return true;
}

/* Its end, as vLLM shortens it, so that a call and its result still match. */
static void shorten_id(json_t *holder, const char *key) {
    Text id = json_text(json_object_get(holder, key));
    if (id.size > 0) {
        char shortened[CALL_ID_LENGTH];
        size_t size = MIN(id.size, sizeof shortened);
        memset(shortened, '0', sizeof shortened);
        memcpy(shortened + sizeof shortened - size, id.data + id.size - size, size);
        json_put(holder, key, json_string_lossy((Text){shortened, sizeof shortened}));
    }
}

static void complete_calls(json_t *message, const Dialect *dialect, size_t *made_ids) {
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        if (dialect->wants_ids && json_is_object(call) && !json_object_get(call, "id")) {
            json_put(call, "id", json_sprintf("call%05zu", (*made_ids)++));
        } else if (dialect->wants_short_ids) {
            shorten_id(call, "id");
        }
    }
    const json_t *content = json_object_get(message, "content");
    if (dialect->wants_null_content &&
        json_string_length(content) + json_array_size(content) == 0) {
        json_put(message, "content", json_null());
    }
}

/* Results without ids answer the calls before them in order. */
void tool_calls_complete(json_t *messages, const Dialect *dialect) {
    const json_t *calls = NULL;
    size_t results = 0;
    size_t made_ids = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (json_object_get(message, "tool_calls")) {
            complete_calls(message, dialect, &made_ids);
            calls = json_object_get(message, "tool_calls");
            results = 0;
        } else if (calls && chat_has_role(message, "tool")) {
            const json_t *call = json_array_get(calls, MIN(results, json_array_size(calls) - 1));
            json_t *id = json_object_get(call, "id");
            if (dialect->wants_ids && id && !json_object_get(message, "tool_call_id")) {
                json_put(message, "tool_call_id", json_incref(id));
            } else if (dialect->wants_short_ids) {
                shorten_id(message, "tool_call_id");
            }
            results++;
        }
    }
}
