/* Leaves a chat's last message open: it is rendered with a tag at its end, and cut there. */
#include "chat_private.h"
#include "template/unicode.h"

/* It ends in a space, which shows whether the template trims. */
static const char tag[] = "Xq4v7kzw ";

static json_t *with_tag(Text text) {
    Buffer tagged = {0};
    buffer_append_text(&tagged, text);
    buffer_append_text(&tagged, text_of(tag));
    json_t *string = json_stringn_nocheck(tagged.data, tagged.size);
    buffer_free(&tagged);
    return string;
}

/* A copy of the chat with the tag after `*begun`, the last of its text. */
static json_t *tag_last_message(const json_t *messages, Text *begun) {
    json_t *copy = json_deep_copy(messages);
    size_t last = json_array_size(messages) - 1;
    const json_t *content = json_object_get(json_array_get(messages, last), "content");
    json_t *holder = json_array_get(copy, last);
    const char *key = "content";
    if (json_is_array(content)) {
        size_t last_part = json_array_size(content) - 1;
        key = "text";
        holder = json_array_get(json_object_get(holder, "content"), last_part);
        content = json_object_get(json_array_get(content, last_part), key);
    }
    *begun = json_text(content);
    if (json_is_string(content)) {
        json_put(holder, key, with_tag(*begun));
    }
    return copy;
}

static Text strip_start(Text text) {
    size_t start = 0;
    for (size_t at = 0; at < text.size && jinja_is_space(jinja_next_character(text, &at));) {
        start = at;
    }
    return jinja_part(text, start, text.size);
}

static Text strip_end(Text text) {
    for (size_t at = text.size; at > 0 && jinja_is_space(jinja_previous_character(text, &at));) {
        text.size = at;
    }
    return text;
}

static bool cut_at_tag(Buffer *rendering, Text begun) {
    Text text = buffer_text(rendering);
    Text word = {tag, strlen(tag) - 1};
    size_t end = text.size;
    while (end > 0 && !text_starts_with(jinja_part(text, end, text.size), word)) {
        end--;
    }
    Text rest = jinja_part(text, end, text.size);
    Text kept = jinja_part(text, 0, end);
    if (!text_starts_with(rest, text_of(tag))) {
        kept = strip_end(kept);
    }
    begun = strip_start(strip_end(begun));
    bool is_whole =
        text_starts_with(rest, word) && memmem(kept.data, kept.size, begun.data, begun.size);
    buffer_truncate(rendering, kept.size);
    return is_whole;
}

bool chat_render_open(const ChatTemplate *chat, const ChatRequest *request, Buffer *text,
                      Error *error) {
    Text begun;
    json_t *messages = tag_last_message(request->messages, &begun);
    ChatRequest tagged = *request;
    tagged.messages = messages;
    bool ok = chat_render(chat, &tagged, text, error) &&
              (cut_at_tag(text, begun) ||
               FAIL(error, "the chat template leaves out or changes the text of the last message, "
                           "so it cannot be continued"));
    json_decref(messages);
    return ok;
}
