/* Hands a chat to its template, as apply_chat_template() does. */
#include "chat_private.h"

static bool has_tools(const ChatRequest *request) {
    return request->tools && !json_is_null(request->tools);
}

const NamedTemplate *chat_pick_template(const ChatTemplate *chat, const ChatRequest *request,
                                        Error *error) {
    const NamedTemplate *picked =
        has_tools(request) && chat->tool_use.name ? &chat->tool_use : &chat->standard;
    if (!picked->name) {
        error_set(error, "the model has a chat template only for chats with tools: give one with "
                         "--chat-template");
    } else if (!picked->template) {
        error_set(error, "%s: %s", picked->name, picked->failure);
    }
    return picked->template ? picked : NULL;
}

static bool is_list_of_objects(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!json_is_object(json_array_get(list, i))) {
            return false;
        }
    }
    return json_is_array(list);
}

static bool check_request(const ChatRequest *request, Error *error) {
    static const char *const reserved[] = {"messages", "tools", "add_generation_prompt",
                                           "continue_final_message", "chat_template"};
    if (!is_list_of_objects(request->messages) || json_array_size(request->messages) == 0) {
        return FAIL(error, "a chat must be a list of one or more message objects");
    }
    if (has_tools(request) && !is_list_of_objects(request->tools)) {
        return FAIL(error, "'tools' must be a list of objects");
    }
    const json_t *documents = json_member(request->variables, "documents");
    if (documents && !is_list_of_objects(documents)) {
        return FAIL(error, "'documents' must be a list of objects");
    }
    for (size_t i = 0; i < COUNT_OF(reserved); i++) {
        if (json_member(request->variables, reserved[i])) {
            return FAIL(error, "'%s' cannot be set among a chat template's variables", reserved[i]);
        }
    }
    return true;
}

bool chat_render_traced(const ChatTemplate *chat, const NamedTemplate *picked,
                        const ChatRequest *request, Buffer *text, TemplateTrace *trace,
                        Error *error) {
    const TemplateVariable variables[] = {
        {"messages", request->messages},
        {"tools", request->tools},
        {"documents", json_member(request->variables, "documents")},
        {"add_generation_prompt", json_boolean(request->add_generation_prompt)},
    };
    TemplateInput input = {
        .variables = variables,
        .variable_count = COUNT_OF(variables),
        .fallbacks = {request->variables, chat->special_tokens},
        .now = request->now,
        .limits = chat->limits,
    };
    return check_request(request, error) &&
           (template_render(picked->template, &input, text, trace, error) ||
            FAIL_WITHIN(error, "%s", picked->name));
}

bool chat_render(const ChatTemplate *chat, const ChatRequest *request, Buffer *text, Error *error) {
    const NamedTemplate *picked = chat_pick_template(chat, request, error);
    return picked && chat_render_traced(chat, picked, request, text, NULL, error);
}
