#include "rendering.h"

#include "content.h"
#include "decode.h"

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
static bool check_roles(const ChatTemplate *template, ChatRequest request, Error *reason) {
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

static ChatRequest request_for(const Conversation *chat, bool add_generation_prompt) {
    return (ChatRequest){chat->messages, chat->tools, chat->variables, add_generation_prompt,
                         chat->rules->date};
}

bool rendering_of_prompt(const Conversation *chat, Buffer *text, Error *reason) {
    const ChatTemplate *template = chat->rules->chat;
    ChatRequest request = request_for(chat, chat->ending == ENDING_NEW_TURN);
    bool rendered = chat->ending == ENDING_OPEN_TURN
                        ? chat_render_open(template, &request, text, reason)
                        : chat_render(template, &request, text, reason);
    return rendered && check_roles(template, request, reason);
}

/* The answers within a prompt are context only, like those that are marked so. */
static bool is_scored(const Conversation *chat, size_t index) {
    return index >= chat->completion_turn &&
           message_weight(json_array_get(chat->messages, index)) != WEIGHT_ZERO;
}

static bool drop_unscored(const Conversation *chat, ByteRangeList *answers, Error *reason) {
    size_t turns = 0;
    size_t kept = 0;
    for (size_t i = 0; i < json_array_size(chat->messages); i++) {
        if (chat_has_role(json_array_get(chat->messages, i), "assistant")) {
            if (is_scored(chat, i) && turns < answers->count) {
                answers->items[kept] = answers->items[turns];
            }
            kept += is_scored(chat, i);
            turns++;
        }
    }
    if (kept == turns) {
        return true;
    }
    bool has_one_for_each = answers->count == turns;
    answers->count = has_one_for_each ? kept : 0;
    return has_one_for_each || kept == 0 ||
           FAIL(reason,
                "the chat template joins or drops assistant turns, so those to score cannot "
                "be told from the others: give the whole chat as \"messages\", without "
                "marks such as \"weight\"");
}

/* The first answer starts after the text that the prompt began it with. */
static bool skip_prefill(const Conversation *chat, Text whole, ByteRangeList *answers,
                         Error *reason) {
    json_t *begun = json_array();
    for (size_t i = 0; i < chat->completion_turn; i++) {
        json_push(begun, json_incref(json_array_get(chat->messages, i)));
    }
    json_push(begun, json_incref(chat->prefill));
    ChatRequest request = request_for(chat, false);
    request.messages = begun;
    Buffer prompt = {0};
    bool ok = chat_render_open(chat->rules->chat, &request, &prompt, reason) &&
              (text_starts_with(whole, buffer_text(&prompt)) ||
               FAIL(reason, "the chat template changes the prompt when its last turn goes on, so "
                            "the completion cannot be told from it"));
    if (ok && answers->count > 0) {
        answers->items[0].start = MAX(answers->items[0].start, prompt.size);
    }
    buffer_free(&prompt);
    json_decref(begun);
    return ok;
}

bool rendering_with_answers(const Conversation *chat, Buffer *text, ByteRangeList *answers,
                            Error *reason) {
    const ExampleRules *rules = chat->rules;
    ChatRequest request = request_for(chat, false);
    return chat_render_answers(rules->chat, &request, rules->tokenizer, text, answers, reason) &&
           check_roles(rules->chat, request, reason) && drop_unscored(chat, answers, reason) &&
           (!chat->prefill || skip_prefill(chat, buffer_text(text), answers, reason));
}

static bool has_idle_weight(const Conversation *chat, const json_t *message) {
    Weight weight = message_weight(message);
    if (chat->rules->target_all) {
        return weight >= WEIGHT_OTHER;
    }
    return weight == WEIGHT_OTHER || (weight == WEIGHT_ONE && !chat_has_role(message, "assistant"));
}

void rendering_note_omissions(const Conversation *chat, Task task, RecordNotes *notes) {
    const Dialect *dialect = chat->reader.dialect;
    if (chat->tools && dialect->hides_tools) {
        record_notes_ignore(notes, "tools");
    }
    for (size_t i = 0; i < json_array_size(chat->messages); i++) {
        const json_t *message = json_array_get(chat->messages, i);
        if (dialect->hides_calls && json_object_get(message, "tool_calls")) {
            record_notes_ignore(notes, "tool_calls");
        }
        bool has_calls = json_array_size(json_object_get(message, "tool_calls")) > 0;
        if ((has_calls ? dialect->hides_call_reasoning : dialect->hides_answer_reasoning) &&
            content_find_reasoning(message)) {
            record_notes_ignore(notes, "reasoning");
        }
        if (task == TASK_SCORE &&
            (chat->reader.has_marked_parts || has_idle_weight(chat, message))) {
            record_notes_ignore(notes, "weight");
        }
    }
}
