/* Row shapes, with the bundled teacher's tokenizer and a template that shows all it is given. */
#include "unit.h"

#include "example_cases.h"
#include "llmbatch/base/random.h"

static const char teacher[] = "jobs/demo/teacher";

static const char chat_source[] =
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{{ tone }}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if 'reasoning_content' in turn %}({{ turn.reasoning_content }}){% endif %}"
    "{{ turn.content }}{% if 'tool_calls' in turn %}{{ turn.tool_calls | tojson }}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

static char *with_quotes(const char *text) {
    char *copy = string_copy(text);
    for (char *quote = strchr(copy, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    return copy;
}

static json_t *json_of(const char *text) {
    if (!text) {
        return NULL;
    }
    char *json = with_quotes(text);
    json_t *value = json_loads(json, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    ck_assert_msg(value, "not JSON: %s", json);
    free(json);
    return value;
}

static void expect_json(const json_t *value, const char *wanted) {
    json_t *expected = json_of(wanted);
    Buffer found = {0};
    json_write(&found, value ? value : json_null(), 0);
    ck_assert_msg(value == expected || json_equal(value, expected), "%s, not %s", found.data,
                  wanted ? wanted : "absent");
    buffer_free(&found);
    json_decref(expected);
}

static struct {
    Tokenizer *tokenizer;
    ChatTemplate *chat;
    json_t *fields;
    ExampleRules rules;
    ExampleParser *parser;
    Example example;
    Error error;
} bench;

static void load_template(const char *source) {
    chat_template_free(bench.chat);
    char *path = unit_write_file("chat.jinja", text_of(source));
    assert_ok(chat_template_load(teacher, path, &bench.chat, &bench.error), bench.error);
    bench.rules.chat = bench.chat;
    free(path);
}

static void set_up(ExampleRules rules, const char *fields) {
    bench.rules = rules;
    bench.rules.tokenizer = bench.tokenizer = tokenizer_load(teacher, &bench.error);
    assert_ok(bench.tokenizer, bench.error);
    load_template(chat_source);
    bench.rules.fields = bench.fields = json_of(fields);
    bench.rules.vocab_size = tokenizer_size(bench.tokenizer);
    bench.rules.max_length = rules.max_length > 0 ? rules.max_length : 1000;
    bench.rules.generation = (GenerationSettings){.max_tokens = 16,
                                                  .temperature = 1,
                                                  .top_p = 1,
                                                  .seed = 7,
                                                  .completions = 2,
                                                  .repetition_penalty = 1,
                                                  .thinking_budget = NO_THINKING_BUDGET};
}

static void tear_down(void) {
    example_clear(&bench.example);
    example_parser_free(bench.parser);
    chat_template_free(bench.chat);
    tokenizer_free(bench.tokenizer);
    json_decref(bench.fields);
    memset(&bench, 0, sizeof bench);
}

static bool parse(const char *text) {
    if (!bench.parser) {
        bench.parser = example_parser_create(&bench.rules, &bench.error);
        assert_ok(bench.parser, bench.error);
    }
    example_clear(&bench.example);
    char *json = with_quotes(text);
    Record record = {.json = text_of(json)};
    bool ok = example_parse(bench.parser, &record, &bench.example, &bench.error);
    free(json);
    return ok;
}

static void expect_reject(const char *record, const char *reason) {
    ck_assert_msg(!parse(record), "accepted, though: %s", reason);
    char *part = with_quotes(reason);
    assert_contains(bench.error.message, part);
    ck_assert(!bench.example.tokens.items && !bench.example.extra);
    free(part);
}

static void expect_row(const char *record, const char *wanted) {
    assert_ok(parse(record), bench.error);
    const Example *example = &bench.example;
    bool as_numbers = wanted[0] == '#';
    Buffer row = {0};
    for (size_t i = 0; i < example->tokens.count; i++) {
        bool is_target = example->is_target[i];
        bool opens = is_target && (i == 0 || !example->is_target[i - 1]);
        bool closes = is_target && (i + 1 == example->tokens.count || !example->is_target[i + 1]);
        buffer_append_text(&row, text_of(opens ? "[" : ""));
        if (as_numbers) {
            buffer_printf(&row, "#%d", example->tokens.items[i]);
        } else {
            Text bytes = tokenizer_token_bytes(bench.tokenizer, example->tokens.items[i]);
            buffer_append_text(&row, bytes.size == 1 && !bytes.data[0] ? text_of("NUL") : bytes);
        }
        buffer_append_text(&row, text_of(closes ? "]" : ""));
    }
    buffer_printf(&row, "%s%s", example->truncated ? "/" : "",
                  example->task == TASK_GENERATE ? "..." : "");
    char *expected = with_quotes(wanted);
    ck_assert_str_eq(row.data, expected);
    free(expected);
    buffer_free(&row);
}

START_TEST(reads_each_shape) {
    const Case *given = &cases[_i];
    set_up(given->rules, given->fields);
    if (given->row) {
        expect_row(given->record, given->row);
        expect_json(bench.example.extra, given->extra ? given->extra : "{}");
        expect_json(bench.example.id, given->id);
    } else {
        expect_reject(given->record, given->reason);
    }
    tear_down();
}
END_TEST

START_TEST(a_row_sets_its_own_sampling) {
    set_up((ExampleRules){.max_length = 100}, NULL);
    json_t *usual_stop = bench.rules.generation.stop = json_of("['x']");
    const GenerationSettings *got = &bench.example.generation;

    assert_ok(parse("{'prompt':'Q','seed':null}"), bench.error);
    ck_assert(got->max_tokens == 16 && got->seed == 7 && got->completions == 2);
    ck_assert(json_equal(got->stop, usual_stop) && got->stop != usual_stop);

    assert_ok(parse("{'prompt':'Q','max_tokens':3.0,'temperature':0,'top_p':0.5,'top_k':9,"
                    "'min_p':0.25,'seed':-9223372036854775808,'n':4,'stop':'END'}"),
              bench.error);
    ck_assert(got->max_tokens == 3 && got->temperature == 0 && got->top_p == 0.5);
    ck_assert(got->top_k == 9 && got->min_p == 0.25);
    ck_assert(got->seed == INT64_MIN && got->completions == 4);
    expect_json(got->stop, "['END']");
    expect_json(bench.example.extra, "{}");

    assert_ok(parse("{'body':{'prompt':[5,6],'max_completion_tokens':999,'top_k':-1,'stop':[]}}"),
              bench.error);
    ck_assert(got->max_tokens == 98 && got->top_k == 0 && !got->stop);

    assert_ok(parse("{'input_ids':[5,6]}"), bench.error);
    ck_assert(got->completions == 1 && !got->stop);
    json_decref(usual_stop);
    tear_down();
}
END_TEST

START_TEST(a_rows_template_variables_go_over_the_jobs) {
    json_t *usual = json_of("{'mood':'calm','tone':'low'}");
    set_up((ExampleRules){.chat_variables = usual}, NULL);
    expect_row("{'messages':[" Q "],'chat_template_kwargs':{'mood':null,'tone':'high'}}",
               "calmhigh" USER("Q") HEADER "...");
    expect_row("{'messages':[" Q "]}", "calmlow" USER("Q") HEADER "...");
    expect_json(bench.example.messages, "[" Q "]");
    tear_down();
    json_decref(usual);
}
END_TEST

START_TEST(a_template_that_reads_parts_gets_them) {
    set_up((ExampleRules){0}, NULL);
    load_template("{% for turn in messages %}{% if turn.content is string %}{{ turn.content }}"
                  "{% else %}{{ turn.content | map(attribute='text') | join('+') }}{% endif %}"
                  "{% endfor %}");
    expect_row("{'messages':[{'role':'user','content':[{'type':'text','text':'a'},"
               "{'type':'text','text':'b'}]}]}",
               "a+b...");
    tear_down();
}
END_TEST

START_TEST(a_turn_that_the_template_passes_over_is_a_reject) {
    const char *record = "{'messages':[{'role':'developer','content':'D'}," Q "]}";
    set_up((ExampleRules){0}, NULL);
    expect_row(record, "<|im_start|>developer\nD<|im_end|>" USER("Q") HEADER "...");
    load_template(
        "{% for turn in messages if turn.role == 'user' %}{{ turn.content }}{% endfor %}");
    expect_reject(record, "leaves out turns whose role is 'developer'");
    expect_reject("{'messages':[{'role':'prompter','content':'Q'}]}", "role is 'prompter'");
    tear_down();
}
END_TEST

START_TEST(a_printed_turn_hides_none_that_is_passed_over) {
    set_up((ExampleRules){0}, NULL);
    load_template("{% for turn in messages %}{% if turn.role == 'user' or loop.first %}"
                  "{{ turn.content if turn.content is string else turn.content[0].text }}"
                  "{% endif %}{% endfor %}");
    expect_row("{'messages':[{'role':'developer','content':[{'text':'D'}]}," Q "]}", "DQ...");
    expect_row("{'messages':[{'role':'developer','content':''}," Q "]}", "Q...");
    expect_reject("{'messages':[{'role':'developer','content':'D'}," Q
                  ",{'role':'function','content':'F'}]}",
                  "role is 'function'");
    expect_reject("{'messages':[{'role':'developer','content':'D'}," Q
                  ",{'role':'developer','content':'E'}]}",
                  "role is 'developer'");
    tear_down();
}
END_TEST

#define EACH_CALL(text)                                                                            \
    "{% for turn in messages %}{{ turn.content }}{{ turn.tool_call_id }}"                          \
    "{% for call in turn.tool_calls or [] %}" text "{% endfor %};{% endfor %}"
#define CALLING(calls) "{'messages':[" Q ",{'role':'assistant','tool_calls':[" calls "]}"
#define RESULT(more) ",{'role':'tool','content':'T'" more "}"

static const struct {
    const char *template, *record, *row;
} dialects[] = {
    {EACH_CALL("{{ call.function.name + call.function.arguments }}"),
     CALLING("{'function':{'name':'f','arguments':{'é':[0.1,0.5]}}}") RESULT("") "]}",
     "Q;f{'é': [0.1, 0.5]};T;..."},
    {EACH_CALL("{{ call.function.name }}{{ call.function.arguments }}"),
     CALLING("{'function':{'name':'f','arguments':'{\\'x\\':1}'}}") RESULT("") "]}",
     "Q;f{'x':1};T;..."},
    {EACH_CALL("{% set given = call.function.arguments %}"
               "{{ call.function.name }}{{ given if given is string else given | tojson }}"),
     CALLING("{'function':{'name':'f','arguments':'{cut'}}") RESULT("") "]}", "Q;f{cut;T;..."},
    {EACH_CALL("{{ call.id if call.id | length == 9 else raise_exception('id') }}"),
     CALLING(CALL "," CALL) RESULT("") RESULT("") "]}",
     "Q;call00000call00001;Tcall00000;Tcall00001;..."},
    {EACH_CALL("{{ call.id if call.id | length == 9 else raise_exception('id') }}"),
     CALLING("{'id':'call_0123456789','function':{'name':'f'}}")
         RESULT(",'tool_call_id':'call_0123456789'") "]}",
     "Q;123456789;T123456789;..."},
    {EACH_CALL("{{ call.id }}"), CALLING(CALL) RESULT("") "]}", "Q;;T;..."},
    {"{% for tool in tools or [] %}{{ tool.name }}{% endfor %}" EACH_CALL(""),
     "{'messages':[" Q "],'tools':[{'name':'f'}]}", "fQ;..."},
    {"{% for turn in messages %}{% for part in turn.content if turn.content is not string %}"
     "{{ '(' + part.thinking + ')' if part.type == 'thinking' else part.text }}{% endfor %}"
     "{{ turn.content if turn.content is string }}{% endfor %}",
     "{'messages':[" Q ",{'role':'assistant','content':'A','reasoning':'R'}," Q "]}", "Q(R)AQ..."},
    {EACH_CALL("{{ call.function.name }}"),
     "{'conversations':[{'from':'function_call','value':'<think>R</think> {\\'name\\':\\'f\\'}'}," Q
     "]}",
     "<think>R</think> f;Q;..."},
};

START_TEST(a_template_gets_a_chat_in_its_own_spelling) {
    set_up((ExampleRules){0}, NULL);
    load_template(dialects[_i].template);
    expect_row(dialects[_i].record, dialects[_i].row);
    tear_down();
}
END_TEST

START_TEST(a_turn_that_the_template_changes_is_not_continued) {
    set_up((ExampleRules){0}, NULL);
    load_template("{% for turn in messages %}{{ turn.content | upper }};{% endfor %}");
    expect_reject("{'prompt':[" Q "," A "]}", "cannot be continued");
    load_template("{% for turn in messages %}{{ turn.content | trim }};{% endfor %}");
    expect_row("{'prompt':[" Q ",{'role':'assistant','content':' A\\u00a0'}]}", "Q;A...");
    tear_down();
}
END_TEST

START_TEST(a_mark_on_turns_that_the_template_joins_is_a_reject) {
    set_up((ExampleRules){0}, NULL);
    load_template("{% for turn in messages %}{{ turn.content }}{% endfor %}"
                  "{% generation %}.{% endgeneration %}");
    expect_reject("{'messages':[" Q "," A ",{'role':'assistant','content':'B','weight':0}]}",
                  "joins or drops assistant turns");
    tear_down();
}
END_TEST

/* The position of the first target in the run of them that has this index. */
static int32_t start_of_run(int run) {
    for (int32_t i = 1; i < (int32_t)bench.example.tokens.count; i++) {
        if (bench.example.is_target[i] && !bench.example.is_target[i - 1] && run-- == 0) {
            return i;
        }
    }
    return -1;
}

START_TEST(prompt_length_ends_at_the_completion_or_the_last_answer) {
    set_up((ExampleRules){0}, NULL);
    const Example *example = &bench.example;
    ck_assert(parse("{'messages':[" Q "," A "," Q "," A "]}"));
    ck_assert_int_eq(example->prompt_length, start_of_run(1));
    ck_assert(parse("{'prompt':[" Q "],'completion':[" A "," Q "," A "]}"));
    ck_assert_int_eq(example->prompt_length, start_of_run(0));
    ck_assert(parse("{'prompt':'One, two,','completion':' three'}") && !example->raw_prompt);
    ck_assert_int_eq(example->prompt_length, start_of_run(0));
    ck_assert(parse("{'prompt':'One, two,'}") && example->raw_prompt && !example->messages);
    ck_assert_int_eq(example->prompt_length, (int32_t)example->tokens.count);
    ck_assert(parse("{'text':'One, two'}") && example->prompt_length == 0);
    tear_down();
}
END_TEST

START_TEST(says_what_the_model_lacks) {
    set_up((ExampleRules){0}, NULL);
    bench.rules.chat = NULL;
    bench.rules.vocab_size = 10;
    expect_reject("{'messages':[" Q "]}", "--chat-template FILE");
    expect_reject("{'text':'One, two'}", "the model has only 10 tokens");
    tear_down();
    set_up((ExampleRules){0}, NULL);
    bench.rules.tokenizer = NULL;
    expect_reject("{'prompt':'Q'}", "no tokenizer.json");
    expect_row("{'input_ids':[5,6]}", "#5[#6]");
    tear_down();
}
END_TEST

START_TEST(refuses_rules_that_no_record_could_meet) {
    json_t *swapped = json_of("{'question':'prompt'}");
    const Case refused[] = {
        {.rules = {.fields = swapped, .max_length = 9},
         .reason = "question is not one of the keys"},
        {.rules = {.regenerate = true, .task = TASK_SCORE}, .reason = "--regenerate"},
        {.rules = {.prompts_are_chat = true}, .reason = "--chat needs a chat template"},
        {.rules = {.max_length = 1}, .reason = "at least 2"},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        Error error;
        ck_assert_ptr_null(example_parser_create(&refused[i].rules, &error));
        assert_contains(error.message, refused[i].reason);
    }
    json_decref(swapped);
}
END_TEST

static void append_repeated(Buffer *buffer, const char *piece, size_t count) {
    for (size_t i = 0; i < count; i++) {
        buffer_append_text(buffer, text_of(piece));
    }
}

START_TEST(holds_records_to_the_limits) {
    set_up((ExampleRules){0}, NULL);
    Buffer record = {0};
    for (size_t depth = MAX_RECORD_DEPTH; depth <= MAX_RECORD_DEPTH + 1; depth++) {
        buffer_truncate(&record, 0);
        buffer_printf(&record, "{'prompt':'[[[','deep':");
        append_repeated(&record, "[", depth - 1);
        append_repeated(&record, "]", depth - 1);
        buffer_printf(&record, "}");
        ck_assert(parse(record.data) == (depth == MAX_RECORD_DEPTH));
    }
    assert_contains(bench.error.message, "nested more than 128 deep");

    buffer_truncate(&record, 0);
    append_repeated(&record, "[],[],[],[],[],", MAX_RECORD_VALUES / 10 + 1);
    expect_reject(record.data, "more than 8,000,000 values");

    Record large = {.too_large = true};
    ck_assert(!example_parse(bench.parser, &large, &bench.example, &bench.error));
    assert_contains(bench.error.message, "larger than 64.0 MiB");
    buffer_free(&record);
    tear_down();
}
END_TEST

static void append_words(Buffer *text, uint64_t key) {
    static const char *const pieces[] = {"the", " the", "re",   " ",  "  ",
                                         "é",   "語",   "🙂", "12", "."};
    for (uint64_t i = 0; i <= key % 6; i++) {
        buffer_append_text(text, text_of(pieces[random_key(key, i) % COUNT_OF(pieces)]));
    }
}

START_TEST(targets_start_at_the_token_that_reaches_into_the_completion) {
    set_up((ExampleRules){0}, NULL);
    for (uint64_t seed = 0; seed < 500; seed++) {
        Buffer prompt = {0};
        Buffer completion = {0};
        buffer_printf(&prompt, "<|im_start|>");
        append_words(&prompt, random_key(1, seed));
        append_words(&completion, random_key(2, seed));
        char *record =
            string_format("{'prompt':'%s','response':'%s'}", prompt.data, completion.data);
        assert_ok(parse(record), bench.error);
        size_t end = 0;
        for (size_t i = 0; i < bench.example.tokens.count; i++) {
            end += tokenizer_token_bytes(bench.tokenizer, bench.example.tokens.items[i]).size;
            ck_assert_msg(bench.example.is_target[i] == (end > prompt.size), "%s", record);
        }
        ck_assert_uint_eq(end, prompt.size + completion.size);
        free(record);
        buffer_free(&prompt);
        buffer_free(&completion);
    }
    tear_down();
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, reads_each_shape, 0, COUNT_OF(cases));
    tcase_add_test(tests, a_row_sets_its_own_sampling);
    tcase_add_test(tests, a_rows_template_variables_go_over_the_jobs);
    tcase_add_test(tests, a_template_that_reads_parts_gets_them);
    tcase_add_test(tests, prompt_length_ends_at_the_completion_or_the_last_answer);
    tcase_add_test(tests, a_turn_that_the_template_passes_over_is_a_reject);
    tcase_add_test(tests, a_printed_turn_hides_none_that_is_passed_over);
    tcase_add_loop_test(tests, a_template_gets_a_chat_in_its_own_spelling, 0, COUNT_OF(dialects));
    tcase_add_test(tests, a_turn_that_the_template_changes_is_not_continued);
    tcase_add_test(tests, a_mark_on_turns_that_the_template_joins_is_a_reject);
    tcase_add_test(tests, says_what_the_model_lacks);
    tcase_add_test(tests, refuses_rules_that_no_record_could_meet);
    tcase_add_test(tests, holds_records_to_the_limits);
    tcase_add_test(tests, targets_start_at_the_token_that_reaches_into_the_completion);
    return "example";
}
