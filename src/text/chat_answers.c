/* Finds the assistant's turns in a rendered chat.
 *
 * The trace tells which bytes were printed for which message, whatever the messages hold, so no
 * search ever runs through users' text. What is left is to trim each assistant passage: a small
 * stand-in chat, the probe, shows what the template puts before and after an answer. */
#include <ctype.h>

#include "chat_private.h"

/* Longer than any special token. */
enum { TOKEN_WINDOW = 96 };

static const char first_question[] = "Xq1v", stand_in_answer[] = "Xq2v", last_question[] = "Xq3v";

typedef struct {
    const ChatTemplate *chat;
    const NamedTemplate *picked;
    const ChatRequest *request;
    const Tokenizer *tokenizer;
    Encoder *encoder;
    TokenList ids;
    ByteRangeList sources;
    Buffer probe, tool_probe;
    TemplateTrace probe_trace;
    /* These lie in the probes. */
    Text prompt;        /* what a model is given before it answers a user */
    Text tool_prompt;   /* the same after a tool's result; its data is NULL until it is needed */
    Text header;        /* the part of `prompt` that every answer has */
    Text closing;       /* from the special token that closes an answer to the end of its passage */
    size_t closer_size; /* of that token, or 0 where there is none */
} Search;

static Text part(Text text, size_t start, size_t end) {
    return (Text){text.data + start, end - start};
}

static size_t skip_spaces_back(Text text, size_t start, size_t end) {
    while (end > start && isspace((uint8_t)text.data[end - 1])) {
        end--;
    }
    return end;
}

static size_t skip_spaces(Text text, size_t at) {
    while (at < text.size && isspace((uint8_t)text.data[at])) {
        at++;
    }
    return at;
}

static size_t character_start(Text text, size_t at) {
    while (at > 0 && at < text.size && (text.data[at] & 0xc0) == 0x80) {
        at--;
    }
    return at;
}

static size_t common_prefix(Text a, Text b) {
    size_t size = 0;
    while (size < MIN(a.size, b.size) && a.data[size] == b.data[size]) {
        size++;
    }
    return size;
}

static bool encode(Search *search, Text text, Error *error) {
    return encoder_encode(search->encoder, text, false, &search->ids, &search->sources, error);
}

static bool is_special(const Search *search, size_t index) {
    return index < search->ids.count &&
           tokenizer_is_special(search->tokenizer, search->ids.items[index]);
}

static bool has_role(const json_t *message, const char *role) {
    return text_equal(json_text(json_object_get(message, "role")), text_of(role));
}

/* Its content is a list of parts where the chat's is, since some templates take nothing else. */
static json_t *stand_in(const json_t *messages, const char *role, const char *text) {
    size_t i = 0;
    while (i < json_array_size(messages) && !has_role(json_array_get(messages, i), role)) {
        i++;
    }
    return json_is_array(json_object_get(json_array_get(messages, i), "content"))
               ? json_pack("{sss[{ssss}]}", "role", role, "content", "type", "text", "text", text)
               : json_pack("{ssss}", "role", role, "content", text);
}

/* Takes over `messages`. */
static bool render_probe(Search *search, json_t *messages, Buffer *text, Error *error) {
    ChatRequest request = *search->request;
    request.messages = messages;
    request.add_generation_prompt = true;
    bool rendered = chat_render_traced(search->chat, search->picked, &request, text,
                                       &search->probe_trace, error);
    json_decref(messages);
    return rendered || FAIL_WITHIN(error, "the template refuses a plain chat");
}

static bool locate(Text text, size_t from, const char *wanted, ByteRange *range) {
    const char *found = memmem(text.data + from, text.size - from, wanted, strlen(wanted));
    if (found) {
        range->start = (size_t)(found - text.data);
        range->end = range->start + strlen(wanted);
    }
    return found != NULL;
}

/* `lead` is what the template put before the stand-in answer, in that answer's passage. */
static bool learn_header(Search *search, Text lead, Error *error) {
    Text prompt = search->prompt;
    if (prompt.size == 0) {
        search->header = lead;
        /* A last space is the start of the answer's first token. */
        search->header.size -= lead.size > 0 && lead.data[lead.size - 1] == ' ';
        search->prompt = search->header;
        return true;
    }
    size_t common = common_prefix(prompt, lead);
    search->header = part(prompt, 0, common);
    if (common == prompt.size || common == lead.size) {
        return true;
    }
    /* Whole tokens only: <think> and </think> have nothing in common. */
    if (!encode(search, prompt, error)) {
        return false;
    }
    search->header.size = 0;
    for (size_t i = 0; i < search->sources.count && search->sources.items[i].end <= common; i++) {
        search->header.size = search->sources.items[i].end;
    }
    return true;
}

static bool learn_closing(Search *search, Text trailer, Error *error) {
    if (!encode(search, trailer, error)) {
        return false;
    }
    for (size_t i = 0; i < search->ids.count; i++) {
        if (is_special(search, i)) {
            ByteRange token = search->sources.items[i];
            search->closing = part(trailer, token.start, trailer.size);
            search->closer_size = skip_spaces_back(trailer, token.start, token.end) - token.start;
        }
    }
    return true;
}

static const Passage *passage_holding(const TemplateTrace *trace, ByteRange range) {
    for (size_t i = 0; i < trace->passages.count; i++) {
        const Passage *passage = &trace->passages.items[i];
        if (passage->range.start <= range.start && range.end <= passage->range.end) {
            return passage;
        }
    }
    return NULL;
}

/* The probe is a question, an answer and a second question with the generation prompt. The same
 * text closes both questions, and what follows it is the answer's lead, or the prompt. */
static bool learn_from_probe(Search *search, Error *error) {
    const json_t *messages = search->request->messages;
    json_t *probe = json_pack("[ooo]", stand_in(messages, "user", first_question),
                              stand_in(messages, "assistant", stand_in_answer),
                              stand_in(messages, "user", last_question));
    if (!render_probe(search, probe, &search->probe, error)) {
        return false;
    }
    Text text = buffer_text(&search->probe);
    ByteRange first;
    ByteRange answer;
    ByteRange last;
    if (!locate(text, 0, first_question, &first) ||
        !locate(text, first.end, stand_in_answer, &answer) ||
        !locate(text, answer.end, last_question, &last)) {
        return FAIL(error, "the template does not print a plain chat's messages in order");
    }
    const Passage *passage = passage_holding(&search->probe_trace, answer);
    if (!passage || !passage->by_assistant || passage->range.start < first.end ||
        passage->range.end > last.start) {
        return FAIL(error, "the template does not print each message in its own round of a loop");
    }
    Text after_question = part(text, first.end, passage->range.start);
    Text tail = part(text, last.end, text.size);
    search->prompt = part(
        tail, text_starts_with(tail, after_question) ? after_question.size : tail.size, tail.size);
    return learn_header(search, part(text, passage->range.start, answer.start), error) &&
           learn_closing(search, part(text, answer.end, passage->range.end), error);
}

/* Renders the chat's first call of a tool with its results, and takes what follows them. */
static bool learn_tool_prompt(Search *search, Error *error) {
    const json_t *messages = search->request->messages;
    size_t at = 1;
    while (at < json_array_size(messages) && !has_role(json_array_get(messages, at), "tool")) {
        at++;
    }
    search->tool_prompt = search->header;
    if (at == json_array_size(messages)) {
        return true;
    }
    json_t *probe = json_pack("[o]", stand_in(messages, "user", first_question));
    /* Copies, as the originals' reference counts are not ours to change. */
    for (at--; json_array_size(probe) == 1 || has_role(json_array_get(messages, at), "tool");
         at++) {
        json_push(probe, json_deep_copy(json_array_get(messages, at)));
    }
    if (!render_probe(search, probe, &search->tool_probe, error)) {
        return false;
    }
    const TemplateTrace *trace = &search->probe_trace;
    if (trace->passages.count > 0) {
        size_t end = trace->passages.items[trace->passages.count - 1].range.end;
        search->tool_prompt = part(buffer_text(&search->tool_probe), end, search->tool_probe.size);
    }
    return true;
}

static bool skip_header(Search *search, Text text, ByteRange *answer, Error *error) {
    Text turn = part(text, answer->start, answer->end);
    const Text *header = text_starts_with(turn, search->prompt) ? &search->prompt : &search->header;
    if (!text_starts_with(turn, *header)) {
        if (!search->tool_prompt.data && !learn_tool_prompt(search, error)) {
            return false;
        }
        header = &search->tool_prompt;
    }
    answer->start += header->size;
    return text_starts_with(turn, *header) ||
           FAIL(error, "an assistant turn does not start with the template's generation prompt");
}

/* Moves the end of `answer` to that of its closing token, where it has one. */
static bool find_end(Search *search, Text text, ByteRange *answer, Error *error) {
    Text closing = search->closing;
    if (search->closer_size > 0 && closing.size <= answer->end - answer->start &&
        text_equal(part(text, answer->end - closing.size, answer->end), closing)) {
        answer->end -= closing.size - search->closer_size;
        return true;
    }
    if (search->closer_size > 0) {
        size_t end = skip_spaces_back(text, answer->start, answer->end);
        size_t start = character_start(text, end - MIN(end - answer->start, (size_t)TOKEN_WINDOW));
        if (!encode(search, part(text, start, end), error)) {
            return false;
        }
        if (is_special(search, search->ids.count - 1)) {
            answer->end = end;
            return true;
        }
    }
    /* Some templates leave it to the next turn's first token, or to the end of the chat. */
    size_t start = skip_spaces(text, answer->end);
    size_t end = character_start(text, MIN(start + TOKEN_WINDOW, text.size));
    if (!encode(search, part(text, start, end), error)) {
        return false;
    }
    if (is_special(search, 0)) {
        answer->end = skip_spaces_back(text, start, start + search->sources.items[0].end);
    }
    return true;
}

static bool infer_answers(Search *search, Text text, const TemplateTrace *trace,
                          ByteRangeList *answers, Error *error) {
    if (!learn_from_probe(search, error)) {
        return false;
    }
    for (size_t i = 0; i < trace->passages.count; i++) {
        const Passage *passage = &trace->passages.items[i];
        ByteRange answer = passage->range;
        if (!passage->by_assistant) {
            continue;
        }
        if (!skip_header(search, text, &answer, error) || !find_end(search, text, &answer, error)) {
            return false;
        }
        if (answer.start < answer.end) {
            ARRAY_PUSH(answers, answer);
        }
    }
    return true;
}

static void free_search(Search *search) {
    encoder_free(search->encoder);
    free(search->ids.items);
    free(search->sources.items);
    buffer_free(&search->probe);
    buffer_free(&search->tool_probe);
    template_trace_free(&search->probe_trace);
}

static bool take_marks(const NamedTemplate *picked, const TemplateTrace *trace,
                       ByteRangeList *answers, Error *error) {
    for (size_t i = 0; i < trace->marks.count; i++) {
        ARRAY_PUSH(answers, trace->marks.items[i]);
    }
    return trace->stray_mark_line == 0 ||
           FAIL(error, "%s: line %d: a generation block must be printed where it stands",
                picked->name, trace->stray_mark_line);
}

bool chat_render_answers(const ChatTemplate *chat, const ChatRequest *request,
                         const Tokenizer *tokenizer, Buffer *text, ByteRangeList *answers,
                         Error *error) {
    const NamedTemplate *picked = chat_pick_template(chat, request, error);
    TemplateTrace trace = {0};
    answers->count = 0;
    bool found = picked && chat_render_traced(chat, picked, request, text, &trace, error);
    if (found && template_has_marks(picked->template)) {
        found = take_marks(picked, &trace, answers, error);
    } else if (found) {
        Search search = {.chat = chat,
                         .picked = picked,
                         .request = request,
                         .tokenizer = tokenizer,
                         .encoder = encoder_create(tokenizer)};
        found = infer_answers(&search, buffer_text(text), &trace, answers, error) ||
                FAIL_WITHIN(error, "cannot tell where the assistant's turns are without "
                                   "{%% generation %%} marks");
        free_search(&search);
    }
    template_trace_free(&trace);
    return found;
}
