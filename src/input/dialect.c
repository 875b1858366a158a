#include "dialect.h"

const char *const reasoning_keys[REASONING_KEY_COUNT] = {"reasoning_content", "reasoning",
                                                         "thinking"};

/* Plain enough for any template to print unchanged, and found in none. */
#define MARK "xq7vkzw"
#define CALLED MARK "_called"
#define ARGUMENT MARK "_argument"
/* No encoder spaces it so. */
#define ARGUMENT_STRING "{\"key\" : \"" ARGUMENT "\"}"
#define SHORT_ID "a1b2c3d4e"
#define OTHER_ID "f5g6h7i8j"
#define LONG_ID "call_" SHORT_ID

typedef enum { FAILS, HIDES, SHOWS } Outcome;

typedef struct {
    const ExampleRules *rules;
    json_t *tools, *variables; /* or NULL */
    Buffer text;               /* the last rendering */
} Probe;

static bool was_printed(const Probe *probe, const char *wanted) {
    return memmem(buffer_text(&probe->text).data, probe->text.size, wanted, strlen(wanted));
}

/* Takes over `messages`. */
static Outcome render(Probe *probe, json_t *messages, const char *wanted) {
    const ExampleRules *rules = probe->rules;
    ChatRequest request = {messages, probe->tools, probe->variables, json_array_size(messages) == 1,
                           rules->date};
    Error ignored;
    bool rendered = chat_render(rules->chat, &request, &probe->text, &ignored);
    json_decref(messages);
    if (!rendered) {
        buffer_truncate(&probe->text, 0);
        return FAILS;
    }
    return was_printed(probe, wanted) ? SHOWS : HIDES;
}

static json_t *question(void) {
    return json_pack("[{ss ss}]", "role", "user", "content", "Hello");
}

/* Takes over `answer`. */
static json_t *answered(json_t *answer) {
    json_t *messages = question();
    json_push(messages, answer);
    return messages;
}

/* Many templates print a list of parts as Python would, or leave it out. */
static bool reads_parts(Probe *probe) {
    if (render(probe, question(), "Hello") == FAILS) {
        return false;
    }
    Buffer plain = probe->text;
    probe->text = (Buffer){0};
    json_t *in_parts =
        json_pack("[{ss s[{ss ss}]}]", "role", "user", "content", "type", "text", "text", "Hello");
    bool same = render(probe, in_parts, "Hello") != FAILS &&
                text_equal(buffer_text(&plain), buffer_text(&probe->text));
    buffer_free(&plain);
    return same;
}

/* Leaves the probe with tools in the form that the template reads. */
static void learn_tools(Probe *probe, Dialect *dialect) {
    json_t *bare = json_pack("[{ss ss s{ss s{s{ss ss}} s[s]}}]", "name", MARK "_tool",
                             "description", "Tries.", "parameters", "type", "object", "properties",
                             "key", "type", "string", "description", "Any.", "required", "key");
    json_t *wrapped =
        json_pack("[{ss sO}]", "type", "function", "function", json_array_get(bare, 0));
    probe->tools = wrapped;
    Outcome outcome = render(probe, question(), MARK "_tool");
    probe->tools = bare;
    dialect->wants_bare_tools =
        outcome != SHOWS && render(probe, question(), MARK "_tool") == SHOWS;
    dialect->hides_tools = outcome == HIDES && !dialect->wants_bare_tools;
    probe->tools = dialect->wants_bare_tools ? bare : wrapped;
    json_decref(dialect->wants_bare_tools ? wrapped : bare);
}

/* A call as `dialect` has it so far, with an id unless that is NULL. */
static json_t *call(const Dialect *dialect, const char *id) {
    json_t *arguments = dialect->arguments == ARGUMENTS_AS_STRING
                            ? json_string(ARGUMENT_STRING)
                            : json_pack("{ss}", "key", ARGUMENT);
    return json_pack("{ss ss? s[{ss* ss s{ss so}}]}", "role", "assistant", "content",
                     dialect->wants_null_content ? NULL : "", "tool_calls", "id", id, "type",
                     "function", "function", "name", CALLED, "arguments", arguments);
}

static Outcome render_call(Probe *probe, Dialect *dialect, ArgumentForm form) {
    dialect->arguments = form;
    return render(probe, answered(call(dialect, SHORT_ID)), CALLED);
}

static Outcome learn_arguments(Probe *probe, Dialect *dialect) {
    Outcome with_string = render_call(probe, dialect, ARGUMENTS_AS_STRING);
    dialect->prints_argument_string = was_printed(probe, ARGUMENT_STRING);
    Outcome with_object = render_call(probe, dialect, ARGUMENTS_AS_OBJECT);
    if (!was_printed(probe, ARGUMENT) && dialect->prints_argument_string) {
        dialect->arguments = ARGUMENTS_AS_STRING;
    } else if (with_object != FAILS &&
               (!was_printed(probe, ARGUMENT) || was_printed(probe, "{'key': "))) {
        dialect->arguments = ARGUMENTS_AS_GIVEN;
    }
    return MAX(with_string, with_object);
}

static json_t *result(const char *id) {
    return json_pack("{ss ss ss*}", "role", "tool", "content", "1", "tool_call_id", id);
}

static bool takes_id(Probe *probe, const Dialect *dialect, const char *id) {
    json_t *messages = answered(call(dialect, id));
    json_push(messages, result(id));
    return render(probe, messages, CALLED) != FAILS;
}

static Outcome render_two_calls(Probe *probe, const Dialect *dialect, bool with_ids) {
    const char *const ids[] = {with_ids ? SHORT_ID : NULL, with_ids ? OTHER_ID : NULL};
    json_t *messages = answered(call(dialect, ids[0]));
    json_t *other = call(dialect, ids[1]);
    json_t *second = json_array_get(json_object_get(other, "tool_calls"), 0);
    json_put(json_object_get(second, "function"), "name", json_string(CALLED "_too"));
    json_push(json_object_get(json_array_get(messages, 1), "tool_calls"), json_incref(second));
    json_decref(other);
    json_push(messages, result(ids[0]));
    json_push(messages, result(ids[1]));
    return render(probe, messages, SHORT_ID);
}

/* Some templates print no id, but need them to tell which call a result belongs to. */
static bool matches_by_id(Probe *probe, const Dialect *dialect) {
    if (render_two_calls(probe, dialect, true) != HIDES) {
        return false;
    }
    Buffer with_ids = probe->text;
    probe->text = (Buffer){0};
    bool differs = render_two_calls(probe, dialect, false) == FAILS ||
                   !text_equal(buffer_text(&with_ids), buffer_text(&probe->text));
    buffer_free(&with_ids);
    return differs;
}

static void learn_calls(Probe *probe, Dialect *dialect) {
    Outcome outcome = learn_arguments(probe, dialect);
    Dialect with_null = *dialect;
    with_null.wants_null_content = true;
    if (outcome != SHOWS && learn_arguments(probe, &with_null) == SHOWS) {
        *dialect = with_null;
        outcome = SHOWS;
    }
    dialect->hides_calls = outcome == HIDES;
    if (takes_id(probe, dialect, SHORT_ID)) {
        dialect->wants_ids = !takes_id(probe, dialect, NULL) || matches_by_id(probe, dialect);
        dialect->wants_short_ids = !takes_id(probe, dialect, LONG_ID);
    }
}

static Outcome render_reasoning(Probe *probe, json_t *answer, const char *key) {
    json_put(answer, key, json_string(MARK "_thought"));
    return render(probe, answered(answer), MARK "_thought");
}

/* Some templates print reasoning only before a call. */
static void learn_reasoning(Probe *probe, Dialect *dialect) {
    Outcome plain = FAILS;
    Outcome calling = FAILS;
    for (size_t i = 0; i < REASONING_KEY_COUNT && !dialect->reasoning_key; i++) {
        const char *key = reasoning_keys[i];
        plain = render_reasoning(probe, json_pack("{ss ss}", "role", "assistant", "content", "Hi"),
                                 key);
        calling = render_reasoning(probe, call(dialect, SHORT_ID), key);
        dialect->reasoning_key = plain == SHOWS || calling == SHOWS ? key : NULL;
    }
    if (!dialect->reasoning_key && dialect->reads_parts) {
        json_t *answer =
            json_pack("{ss s[{ss ss} {ss ss}]}", "role", "assistant", "content", "type", "thinking",
                      "thinking", MARK "_thought", "type", "text", "text", "Hi");
        dialect->wants_thinking_part = render(probe, answered(answer), MARK "_thought") == SHOWS &&
                                       !was_printed(probe, "'thinking'") &&
                                       !was_printed(probe, "\"thinking\"");
    }
    dialect->hides_answer_reasoning = plain == HIDES && !dialect->wants_thinking_part;
    dialect->hides_call_reasoning =
        (calling == FAILS ? plain : calling) == HIDES && !dialect->wants_thinking_part;
}

static bool hides_documents(Probe *probe) {
    json_put(probe->variables, "documents",
             json_pack("[{ss ss ss}]", "title", MARK "_document", "text", MARK "_document",
                       "content", MARK "_document"));
    return render(probe, question(), MARK "_document") == HIDES;
}

Dialect dialect_learn(const ExampleRules *rules, bool with_tools) {
    Dialect dialect = {.is_learnt = true};
    Probe probe = {.rules = rules,
                   .variables = rules->chat_variables ? json_deep_copy(rules->chat_variables)
                                                      : json_object()};
    if (with_tools) {
        learn_tools(&probe, &dialect);
    }
    dialect.reads_parts = reads_parts(&probe);
    learn_calls(&probe, &dialect);
    learn_reasoning(&probe, &dialect);
    dialect.hides_documents = hides_documents(&probe);
    json_decref(probe.tools);
    json_decref(probe.variables);
    buffer_free(&probe.text);
    return dialect;
}
