/* Renders chats for the Python tests: a JSON request on each line of a file, a reply on each line
 * of the standard output.
 *
 *     {"model": FOLDER}    loads its template, and its tokenizer if it has one; replies {"hash"}
 *     {"source": TEXT, "variables": {...}}                              replies {"text"}
 *     {"messages", "tools", "variables", "add_generation_prompt"}       replies {"text"}
 *     the same with "answers": true                                     also {"answers": [[a, b]]}
 *     the same with "repeat": N                                         also {"cpu_seconds"}
 *
 * Any of them may reply {"error"} instead. The date is Thursday, 5 March 2026, 07:08:09. */
#include <stdio.h>

#include "../../../src/text/template/template.h"
#include "llmbatch/base/file.h"
#include "llmbatch/text/chat.h"

static const struct tm now = {.tm_year = 126,
                              .tm_mon = 2,
                              .tm_mday = 5,
                              .tm_hour = 7,
                              .tm_min = 8,
                              .tm_sec = 9,
                              .tm_wday = 4,
                              .tm_yday = 63};

typedef struct {
    ChatTemplate *chat;
    Tokenizer *tokenizer;
    Buffer text;
    ByteRangeList answers;
} Probe;

static bool load(Probe *probe, const json_t *request, json_t *reply, Error *error) {
    const char *folder = json_string_value(json_member(request, "model"));
    char *path = path_join(folder, "tokenizer.json");
    bool has_tokenizer = path_exists(path);
    free(path);
    chat_template_free(probe->chat);
    tokenizer_free(probe->tokenizer);
    probe->chat = NULL;
    probe->tokenizer = has_tokenizer ? tokenizer_load(folder, error) : NULL;
    if ((has_tokenizer && !probe->tokenizer) ||
        !chat_template_load(folder, json_string_value(json_member(request, "override")),
                            &probe->chat, error)) {
        return false;
    }
    json_put(reply, "hash",
             probe->chat ? json_integer((json_int_t)chat_template_hash(probe->chat)) : json_null());
    return true;
}

static bool render_source(Probe *probe, const json_t *request, Error *error) {
    Template *template = template_compile(json_text(json_member(request, "source")), error);
    TemplateInput input = {
        .fallbacks = {json_member(request, "variables")}, .now = now, .limits = TEMPLATE_LIMITS};
    bool rendered = template && template_render(template, &input, &probe->text, NULL, error);
    template_free(template);
    return rendered;
}

static bool render_chat(Probe *probe, const json_t *request, json_t *reply, Error *error) {
    ChatRequest chat = {
        .messages = json_member(request, "messages"),
        .tools = json_member(request, "tools"),
        .variables = json_member(request, "variables"),
        .add_generation_prompt = json_is_true(json_member(request, "add_generation_prompt")),
        .now = now,
    };
    bool wants_answers = json_is_true(json_member(request, "answers"));
    json_int_t repeat = json_integer_value(json_member(request, "repeat"));
    bool rendered = probe->chat || FAIL(error, "no template is loaded");
    clock_t start = clock();
    for (json_int_t i = 0; rendered && i < MAX(repeat, 1); i++) {
        rendered = wants_answers ? chat_render_answers(probe->chat, &chat, probe->tokenizer,
                                                       &probe->text, &probe->answers, error)
                                 : chat_render(probe->chat, &chat, &probe->text, error);
    }
    if (repeat > 0) {
        json_put(reply, "cpu_seconds", json_real((double)(clock() - start) / CLOCKS_PER_SEC));
    }
    if (rendered && wants_answers) {
        json_t *answers = json_array();
        for (size_t i = 0; i < probe->answers.count; i++) {
            ByteRange range = probe->answers.items[i];
            json_push(answers, json_pack("[II]", (json_int_t)range.start, (json_int_t)range.end));
        }
        json_put(reply, "answers", answers);
    }
    return rendered;
}

static json_t *reply_to(Probe *probe, const json_t *request) {
    Error error;
    json_t *reply = json_object();
    bool loads = json_member(request, "model");
    bool done = loads                            ? load(probe, request, reply, &error)
                : json_member(request, "source") ? render_source(probe, request, &error)
                                                 : render_chat(probe, request, reply, &error);
    if (!done) {
        json_put(reply, "error", json_string_lossy(text_of(error.message)));
    } else if (!loads) {
        json_put(reply, "text", json_stringn(probe->text.data, probe->text.size));
    }
    return reply;
}

int main(int count, char **arguments) {
    FILE *requests = count == 2 ? fopen(arguments[1], "r") : NULL;
    if (!requests) {
        die("usage: chat_probe REQUESTS.jsonl");
    }
    Probe probe = {0};
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, requests) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL);
        REQUIRE(request);
        json_t *reply = reply_to(&probe, request);
        REQUIRE(json_dumpf(reply, stdout, JSON_ENSURE_ASCII) == 0 && putchar('\n') != EOF);
        json_decref(reply);
        json_decref(request);
    }
    free(line);
    chat_template_free(probe.chat);
    tokenizer_free(probe.tokenizer);
    buffer_free(&probe.text);
    free(probe.answers.items);
    return fclose(requests) == 0 ? 0 : 1;
}
