#include "chat_stand_in.h"

#include "template/unicode.h"

enum { FIRST_QUESTION, ANSWER, LAST_QUESTION, PLACES };

/* Plain enough for any template to print unchanged, and odd enough to be found once. */
static const char *const placeholders[PLACES] = {"Xq1v7kzw", "Xq2v7kzw", "Xq3v7kzw"};

bool chat_has_role(const json_t *message, const char *role) {
    return text_equal(json_text(json_object_get(message, "role")), text_of(role));
}

size_t chat_find_role(const json_t *messages, size_t start, const char *role) {
    while (start < json_array_size(messages) &&
           !chat_has_role(json_array_get(messages, start), role)) {
        start++;
    }
    return start;
}

/* A list of parts where the example's content is one, since some templates take nothing else. */
static json_t *content_like(const json_t *example, const char *text) {
    return json_is_array(json_object_get(example, "content"))
               ? json_pack("[{ssss}]", "type", "text", "text", text)
               : json_string(text);
}

static void add_message(json_t *made, const json_t *messages, const char *role, const char *text) {
    const json_t *example = json_array_get(messages, chat_find_role(messages, 0, role));
    json_push(made, json_pack("{ssso}", "role", role, "content", content_like(example, text)));
}

/* jansson's deep copy marks the objects that it visits, and other threads may be reading them. */
static json_t *copy_of(const json_t *value) {
    json_t *original = (json_t *)value;
    if (!json_is_object(value) && !json_is_array(value)) {
        return json_copy(original);
    }
    json_t *copy = json_is_object(value) ? json_object() : json_array();
    for (size_t i = 0; i < json_array_size(value); i++) {
        json_push(copy, copy_of(json_array_get(value, i)));
    }
    for (void *at = json_object_iter(original); at; at = json_object_iter_next(original, at)) {
        REQUIRE(json_object_setn_new(copy, json_object_iter_key(at), json_object_iter_key_len(at),
                                     copy_of(json_object_iter_value(at))) == 0);
    }
    return copy;
}

/* The call is copied, because templates differ in the shapes of calls that they take. */
static void add_question(json_t *made, const json_t *messages, bool after_tool, const char *text) {
    add_message(made, messages, "user", after_tool ? "?" : text);
    if (!after_tool) {
        return;
    }
    size_t at = chat_find_role(messages, 1, "tool");
    json_push(made, copy_of(json_array_get(messages, at - 1)));
    for (; chat_has_role(json_array_get(messages, at), "tool"); at++) {
        bool is_last = !chat_has_role(json_array_get(messages, at + 1), "tool");
        json_t *result = copy_of(json_array_get(messages, at));
        json_put(result, "content", content_like(result, is_last ? text : "?"));
        json_push(made, result);
    }
}

static bool locate_placeholders(Text text, ByteRange *places) {
    size_t from = 0;
    for (int i = 0; i < PLACES; i++) {
        size_t size = strlen(placeholders[i]);
        const char *found = memmem(text.data + from, text.size - from, placeholders[i], size);
        if (!found) {
            return false;
        }
        from = (size_t)(found - text.data) + size;
        places[i] = (ByteRange){from - size, from};
    }
    return true;
}

static const ByteRange *assistant_passage_at(const TemplateTrace *trace, ByteRange place) {
    for (size_t i = 0; i < trace->passages.count; i++) {
        const Passage *passage = &trace->passages.items[i];
        if (passage->speaker == SPEAKER_ASSISTANT && passage->range.start <= place.start &&
            place.end <= passage->range.end) {
            return &passage->range;
        }
    }
    return NULL;
}

static bool take_apart(StandIn *stand_in, const TemplateTrace *trace, Error *error) {
    Text text = buffer_text(&stand_in->rendering);
    ByteRange places[PLACES];
    if (!locate_placeholders(text, places)) {
        return FAIL(error, "the template leaves out or changes the text of messages; it may need "
                           "content as a list of parts, or as a string");
    }
    stand_in->mixes_turns = assistant_passage_at(trace, places[FIRST_QUESTION]) ||
                            assistant_passage_at(trace, places[LAST_QUESTION]);
    const ByteRange *passage = assistant_passage_at(trace, places[ANSWER]);
    if (!passage || stand_in->mixes_turns) {
        return FAIL(error, "the template does not print each message in its own round of a loop");
    }
    Text after_question = jinja_part(text, places[FIRST_QUESTION].end, passage->start);
    Text tail = jinja_part(text, places[LAST_QUESTION].end, text.size);
    size_t printed = text_starts_with(tail, after_question) ? after_question.size : tail.size;
    stand_in->prompt = jinja_part(tail, printed, tail.size);
    stand_in->lead = jinja_part(text, passage->start, places[ANSWER].start);
    stand_in->trailer = jinja_part(text, places[ANSWER].end, passage->end);
    return true;
}

bool chat_render_stand_in(const ChatTemplate *chat, const NamedTemplate *picked,
                          const ChatRequest *request, bool after_tool, StandIn *stand_in,
                          Error *error) {
    json_t *messages = json_array();
    add_question(messages, request->messages, after_tool, placeholders[FIRST_QUESTION]);
    add_message(messages, request->messages, "assistant", placeholders[ANSWER]);
    add_question(messages, request->messages, after_tool, placeholders[LAST_QUESTION]);
    ChatRequest changed = *request;
    changed.messages = messages;
    changed.add_generation_prompt = true;
    TemplateTrace trace = {0};
    bool learned =
        (chat_render_traced(chat, picked, &changed, &stand_in->rendering, &trace, error) ||
         FAIL_WITHIN(error, "the template refuses a plain chat")) &&
        take_apart(stand_in, &trace, error);
    template_trace_free(&trace);
    json_decref(messages);
    return learned;
}
