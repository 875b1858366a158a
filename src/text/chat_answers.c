/* Finds the assistant's turns in a rendered chat.
 *
 * The trace tells which bytes were printed for which message, whatever the messages hold. What is
 * left is to trim each of the assistant's passages at both ends, as a stand-in chat shows. */
#include <ctype.h>

#include "chat_stand_in.h"
#include "template/unicode.h"

/* Longer than any special token. */
enum { TOKEN_WINDOW = 96 };

/* What an answer's passage starts with. The texts lie in the stand-in. */
typedef struct {
    StandIn stand_in;
    bool is_known;
    Text prompt; /* all that the model is given, which may open or close its reasoning */
    Text header; /* what an earlier answer has in its place */
    Text shared; /* the whole tokens that both start with */
} Opening;

typedef struct {
    const ChatTemplate *chat;
    const NamedTemplate *picked;
    const ChatRequest *request;
    const Tokenizer *tokenizer;
    Encoder *encoder;
    TokenList ids;
    ByteRangeList sources;
    Opening after_user, after_tool;
    Text closing;       /* from what closes an answer to the end of its passage, or empty */
    size_t closer_size; /* the part of it that belongs to the answer */
} Search;

static size_t skip_spaces(Text text, size_t at) {
    while (at < text.size && isspace((uint8_t)text.data[at])) {
        at++;
    }
    return at;
}

static size_t skip_spaces_back(Text text, size_t start, size_t end) {
    while (end > start && isspace((uint8_t)text.data[end - 1])) {
        end--;
    }
    return end;
}

static size_t character_start(Text text, size_t at) {
    while (at > 0 && at < text.size && (text.data[at] & 0xc0) == 0x80) {
        at--;
    }
    return at;
}

static size_t find(Text text, size_t start, Text wanted) {
    const char *found = memmem(text.data + start, text.size - start, wanted.data, wanted.size);
    return found ? (size_t)(found - text.data) : NOT_FOUND;
}

static bool encode(Search *search, Text text, Error *error) {
    return encoder_encode(search->encoder, text, false, &search->ids, &search->sources, error);
}

static bool is_special(const Search *search, size_t index) {
    return index < search->ids.count &&
           tokenizer_is_special(search->tokenizer, search->ids.items[index]);
}

/* Some templates give even earlier answers an empty block of reasoning. */
static Text before_reasoning(Text text) {
    size_t reasoning = MIN(find(text, 0, text_of("<think>")), find(text, 0, text_of("</think>")));
    return jinja_part(text, 0, MIN(text.size, reasoning));
}

/* Where `start` ends in a text that begins with it, or NOT_FOUND. A template may space its
 * generation prompt from the turn before in another way than it spaces an answer. */
static size_t end_of_start(Text text, Text start) {
    if (text_starts_with(text, start)) {
        return start.size;
    }
    Text words = jinja_part(start, skip_spaces(start, 0), start.size);
    size_t at = skip_spaces(text, 0);
    return words.size > 0 && text_starts_with(jinja_part(text, at, text.size), words)
               ? at + words.size
               : NOT_FOUND;
}

static bool learn_shared_start(Search *search, Text prompt, Opening *opening, Error *error) {
    if (!encode(search, prompt, error)) {
        return false;
    }
    size_t count = search->sources.count;
    while (!text_starts_with(opening->stand_in.lead, prompt)) {
        prompt.size = count > 0 ? search->sources.items[--count].start : 0;
    }
    opening->shared = prompt;
    return true;
}

/* What follows the prompt in an earlier answer's lead is the model's to write. With no such prompt
 * to go by, all the lead is header, but a space starts the next token. */
static bool learn_opening(Search *search, Opening *opening, Error *error) {
    Text lead = opening->stand_in.lead;
    Text prompt = opening->stand_in.prompt;
    size_t end = prompt.size > 0 ? end_of_start(lead, before_reasoning(prompt)) : NOT_FOUND;
    opening->header = end != NOT_FOUND
                          ? jinja_part(lead, 0, end)
                          : before_reasoning(jinja_part(
                                lead, 0, lead.size - jinja_ends_with(lead, text_of(" "))));
    opening->prompt = prompt.size > 0 ? prompt : opening->header;
    opening->is_known = true;
    return end != NOT_FOUND || prompt.size == 0 ||
           learn_shared_start(search, before_reasoning(prompt), opening, error);
}

/* The closer is the trailer's last special token or, if it has none, all but its last spaces. */
static bool learn_closing(Search *search, Text trailer, Error *error) {
    /* Without its spaces it is mostly one special token, which costs a new encoder no set-up. */
    ByteRange closer = {0, skip_spaces_back(trailer, 0, trailer.size)};
    if (!encode(search, jinja_part(trailer, 0, closer.end), error)) {
        return false;
    }
    for (size_t i = 0; i < search->ids.count; i++) {
        closer = is_special(search, i) ? search->sources.items[i] : closer;
    }
    search->closing = jinja_part(trailer, closer.start, trailer.size);
    search->closer_size = skip_spaces_back(trailer, closer.start, closer.end) - closer.start;
    return true;
}

static bool render_stand_in(Search *search, Opening *opening, Error *error) {
    return chat_render_stand_in(search->chat, search->picked, search->request,
                                opening == &search->after_tool, &opening->stand_in, error);
}

static bool learn(Search *search, Error *error) {
    if (!render_stand_in(search, &search->after_user, error) ||
        !learn_opening(search, &search->after_user, error) ||
        !learn_closing(search, search->after_user.stand_in.trailer, error)) {
        return false;
    }
    const json_t *messages = search->request->messages;
    if (chat_find_role(messages, 1, "tool") == json_array_size(messages)) {
        return true;
    }
    /* Most templates open an answer the same way after a tool, so this one need not succeed. */
    return render_stand_in(search, &search->after_tool, error)
               ? learn_opening(search, &search->after_tool, error)
               : !search->after_tool.stand_in.mixes_turns;
}

static bool skip_opening(const Opening *opening, Text text, ByteRange *answer) {
    Text turn = jinja_part(text, answer->start, answer->end);
    size_t skipped = end_of_start(turn, opening->prompt);
    if (skipped == NOT_FOUND && text_starts_with(turn, opening->header)) {
        skipped = opening->header.size;
    } else if (skipped == NOT_FOUND && opening->shared.size > 0) {
        skipped = end_of_start(turn, opening->shared);
    }
    answer->start += skipped != NOT_FOUND ? skipped : 0;
    return skipped != NOT_FOUND;
}

/* `asker` is the last passage that was not the assistant's, or NULL. */
static bool find_start(const Search *search, Text text, const Passage *asker, ByteRange *answer,
                       Error *error) {
    if (!asker) {
        /* A loop's first round may also print the BOS token or a system prompt. */
        Text turn = jinja_part(text, 0, answer->end);
        Text header = search->after_user.header;
        answer->start = find(turn, answer->start, header);
        if (answer->start == NOT_FOUND || find(turn, answer->start + 1, header) != NOT_FOUND) {
            return FAIL(error, "the chat starts with an assistant turn that has no single header");
        }
    }
    bool follows_tool = asker && asker->speaker == SPEAKER_TOOL && search->after_tool.is_known;
    return skip_opening(&search->after_user, text, answer) ||
           (follows_tool && skip_opening(&search->after_tool, text, answer)) ||
           FAIL(error, "an assistant turn does not start as the generation prompt does");
}

/* The answer cannot reach past `limit`. */
static bool find_end(Search *search, Text text, size_t limit, ByteRange *answer, Error *error) {
    if (search->closer_size > 0) {
        if (jinja_ends_with(jinja_part(text, answer->start, answer->end), search->closing)) {
            answer->end -= search->closing.size - search->closer_size;
            return true;
        }
        /* A call of a tool, or the chat's last turn, may have another closer. */
        size_t end = skip_spaces_back(text, answer->start, answer->end);
        size_t start = character_start(text, end - MIN(end - answer->start, (size_t)TOKEN_WINDOW));
        if (!encode(search, jinja_part(text, start, end), error)) {
            return false;
        }
        if (is_special(search, search->ids.count - 1)) {
            answer->end = end;
            return true;
        }
    }
    /* Some templates leave it to the next turn's first token, or to the end of the chat. */
    text.size = limit;
    size_t start = skip_spaces(text, answer->end);
    size_t end = character_start(text, MIN(start + TOKEN_WINDOW, limit));
    if (!encode(search, jinja_part(text, start, end), error)) {
        return false;
    }
    if (is_special(search, 0)) {
        answer->end = skip_spaces_back(text, start, start + search->sources.items[0].end);
    }
    return true;
}

/* Templates may merge the assistant's messages that follow each other. */
static size_t count_assistant_turns(const json_t *messages) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        count += chat_has_role(json_array_get(messages, i), "assistant") &&
                 !chat_has_role(json_array_get(messages, i + 1), "assistant");
    }
    return count;
}

static size_t count_printed_turns(const TemplateTrace *trace) {
    size_t count = 0;
    int64_t last_turn = 0;
    for (size_t i = 0; i < trace->passages.count; i++) {
        const Passage *passage = &trace->passages.items[i];
        if (passage->speaker == SPEAKER_ASSISTANT && passage->turn != last_turn) {
            last_turn = passage->turn;
            count++;
        }
    }
    return count;
}

/* Where the next passage starts if it is the assistant's too, and else where that one ends. */
static size_t limit_after(const TemplateTrace *trace, size_t index, Text text) {
    if (index + 1 == trace->passages.count) {
        return text.size;
    }
    const Passage *next = &trace->passages.items[index + 1];
    return next->speaker == SPEAKER_ASSISTANT ? next->range.start : next->range.end;
}

static bool infer_answers(Search *search, Text text, const TemplateTrace *trace,
                          ByteRangeList *answers, Error *error) {
    size_t expected = count_assistant_turns(search->request->messages);
    if (expected == 0) {
        return true;
    }
    if (!learn(search, error)) {
        return false;
    }
    if (count_printed_turns(trace) < expected) {
        return FAIL(error, "the template's loops print nothing for one of them");
    }
    const Passage *asker = NULL;
    int64_t last_turn = 0;
    for (size_t i = 0; i < trace->passages.count; i++) {
        const Passage *passage = &trace->passages.items[i];
        ByteRange answer = passage->range;
        if (passage->speaker != SPEAKER_ASSISTANT) {
            asker = passage;
            continue;
        }
        /* A message that goes on after the results of its calls needs no second header. */
        bool has_start =
            find_start(search, text, asker, &answer, error) || passage->turn == last_turn;
        last_turn = passage->turn;
        if (!has_start || !find_end(search, text, limit_after(trace, i, text), &answer, error)) {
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
    buffer_free(&search->after_user.stand_in.rendering);
    buffer_free(&search->after_tool.stand_in.rendering);
}

/* Marks that touch are one turn. */
static bool take_marks(const NamedTemplate *picked, const TemplateTrace *trace,
                       ByteRangeList *answers, Error *error) {
    for (size_t i = 0; i < trace->marks.count; i++) {
        ByteRange mark = trace->marks.items[i];
        if (i > 0 && answers->items[answers->count - 1].end == mark.start) {
            answers->items[answers->count - 1].end = mark.end;
        } else {
            ARRAY_PUSH(answers, mark);
        }
    }
    return trace->stray_mark_line == 0 || FAIL(error,
                                               "%s: line %d: a generation block's text goes into a "
                                               "variable, so its place in the chat is not known",
                                               picked->name, trace->stray_mark_line);
}

/* Some templates mark a whole turn. Where the stand-in shows no header, the marks stay. */
static void unmark_headers(Search *search, Text text, const TemplateTrace *trace,
                           ByteRangeList *answers) {
    Opening *opening = &search->after_user;
    Error ignored;
    if (answers->count == 0 || !render_stand_in(search, opening, &ignored) ||
        !learn_opening(search, opening, &ignored)) {
        return;
    }
    ByteRangeList kept = {0};
    size_t next = 0;
    for (size_t i = 0; i < answers->count; i++) {
        ByteRange answer = answers->items[i];
        for (; next < trace->passages.count && trace->passages.items[next].range.start < answer.end;
             next++) {
            const Passage *passage = &trace->passages.items[next];
            ByteRange header = {passage->range.start, passage->range.start + opening->header.size};
            if (passage->speaker != SPEAKER_ASSISTANT || header.end <= answer.start ||
                !text_starts_with(jinja_part(text, header.start, text.size), opening->header)) {
                continue;
            }
            if (answer.start < header.start) {
                ARRAY_PUSH(&kept, (ByteRange){answer.start, header.start});
            }
            answer.start = MIN(header.end, answer.end);
        }
        ARRAY_PUSH(&kept, answer);
    }
    free(answers->items);
    *answers = kept;
}

bool chat_render_answers(const ChatTemplate *chat, const ChatRequest *request,
                         const Tokenizer *tokenizer, Buffer *text, ByteRangeList *answers,
                         Error *error) {
    const NamedTemplate *picked = chat_pick_template(chat, request, error);
    TemplateTrace trace = {0};
    answers->count = 0;
    bool found = picked && chat_render_traced(chat, picked, request, text, &trace, error);
    Search search = {.chat = chat,
                     .picked = picked,
                     .request = request,
                     .tokenizer = tokenizer,
                     .encoder = encoder_create(tokenizer)};
    if (found && template_has_marks(picked->template)) {
        found = take_marks(picked, &trace, answers, error);
        unmark_headers(&search, buffer_text(text), &trace, answers);
    } else if (found) {
        found = infer_answers(&search, buffer_text(text), &trace, answers, error) ||
                FAIL_WITHIN(error, "cannot tell where the assistant's turns are without "
                                   "{%% generation %%} marks");
    }
    free_search(&search);
    template_trace_free(&trace);
    return found;
}
