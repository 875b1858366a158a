/* The template engine's bounds, its messages, and its use by several threads. */
#include "../../src/text/template/template.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/text/chat.h"
#include "unit.h"

static const TemplateLimits small_limits = {.steps = 1000000, .memory = 8 * MIB, .output = MIB};

static bool render(Text source, const json_t *variables, TemplateLimits limits, Buffer *text,
                   Error *error) {
    Template *template = template_compile(source, error);
    TemplateInput input = {.fallbacks = {variables}, .limits = limits};
    bool rendered = template && template_render(template, &input, text, NULL, error);
    template_free(template);
    return rendered;
}

static void assert_refused(Text source, const json_t *variables, const char *message) {
    Buffer text = {0};
    Error error;
    ck_assert(!render(source, variables, small_limits, &text, &error));
    assert_contains(error.message, message);
    buffer_free(&text);
}

#define TIMES(count, body) "{% for i in range(" #count ") %}" body "{% endfor %}"
#define GROWING(first, count, next)                                                                \
    "{% set s = namespace(x=" first ") %}" TIMES(count, "{% set s.x = " next " %}")

static const struct {
    const char *source, *message;
} refusals[] = {
    {"{% set r = range(9999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
     "line 1: the template takes more than 1000000 steps"},
    {GROWING("[]", 60, "[s.x, s.x]") "{{ s.x == s.x }}", "steps"},
    {GROWING("()", 60, "(s.x, s.x)") "{{ {s.x: 1} }}", "steps"},
    {"{% set a = 'a' * 200000 %}" TIMES(9999, "{{ 1 if 'b' in a }}"), "steps"},
    {GROWING("'a'", 60, "s.x + s.x"), "needs more than 8 MiB of memory"},
    {"{{ [1] * 2 ** 62 }}", "memory"},
    {"{{ 'ab' * 2 ** 62 }}", "writes more than 1 MiB"},
    {TIMES(99999, "Twenty bytes of text"), "writes more than 1 MiB"},
    {"{{ [[1]] | tojson(indent=600000) }}", "more than 1"},
    {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nests more than 1000 deep"},
    {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "deep"},
    {GROWING("[]", 2000, "[s.x]") "{{ s.x | tojson }}", "deep"},
    {GROWING("0", 1, "s") "{{ s }}", "deep"},
    {"{{ 2 ** 63 }}", "integers beyond 64 bits"},
    {"{{ 9223372036854775808 }}", "integers beyond 64 bits"},
    {"a\r\n{# b\n#}{{ 'c\n' }}\n{{ d.e }}", "line 5: 'd' is undefined"},
    {"{% if 1 %}\n{{ 1 +\n2 | wordwrap }}{% endif %}",
     "line 3: the filter 'wordwrap' is not supported"},
    {"\n{{ 'a'.zfill(3) }}", "line 2: the method 'zfill' is not supported"},
    {"{{ [1] | select }}", "printing a generator is not supported"},
    {"{{ cycler(1) }}", "the function 'cycler' is not supported"},
    {"{% macro m() %}{{ varargs }}{% endmacro %}", "the variable 'varargs' is not supported"},
    {"{{ [].append(1) }}", "no method 'append' here, or it would change a list"},
    {"{% for a in b %}\n\n{% endif %}", "line 3: expected 'endfor', not 'endif'"},
    {"\n{{ 'a\n\n", "line 2: a string is not closed"},
    {"\n\xff", "line 2: the template is not UTF-8 text"},
    {"{{ raise_exception('No \x1b[2J') }}", "line 1: No \\x1b[2J"},
};

START_TEST(refusals_name_line_and_cause) {
    assert_refused(text_of(refusals[_i].source), NULL, refusals[_i].message);
}
END_TEST

static const struct {
    const char *start, *repeated, *closing, *end, *message;
} long_sources[] = {
    {"{{ ", "(", ")", " }}", "more than 200 deep"},
    {"{{ ", "[{1: ", "}]", " }}", "more than 200 deep"},
    {"{{ ", "- ", "", " }}", "more than 200 deep"},
    {"{{ ", "not ", "", " }}", "more than 200 deep"},
    {"{{ ", "1 if 1 else ", "", " }}", "more than 200 deep"},
    {"{{ ", "a is in [", "]", " }}", "more than 200 deep"},
    {"{% set ", "(", ")", " %}", "more than 200 deep"},
    {"", "{% if 1 %}", "", "", "more than 200 deep"},
    {"{{ 1", " + 1", "", " }}", "more than 1000 deep"},
    {"{{ 1", " | abs", "", " }}", "more than 1000 deep"},
    {"", "Fifty thousand of these are too much.", "", "", "larger than 1024 KiB"},
};

START_TEST(a_long_source_cannot_exhaust_the_stack) {
    Buffer source = {0};
    buffer_append_text(&source, text_of(long_sources[_i].start));
    for (int i = 0; i < 50000; i++) {
        buffer_append_text(&source, text_of(long_sources[_i].repeated));
    }
    for (int i = 0; i < 50000; i++) {
        buffer_append_text(&source, text_of(long_sources[_i].closing));
    }
    buffer_append_text(&source, text_of(long_sources[_i].end));
    assert_refused(buffer_text(&source), NULL, long_sources[_i].message);
    buffer_free(&source);
}
END_TEST

START_TEST(deep_data_is_refused) {
    json_t *value = json_null();
    for (int i = 0; i < TEMPLATE_MAX_DEPTH; i++) {
        value = json_pack("{so}", "a", value);
    }
    json_t *variables = json_pack("{so}", "a", value);
    assert_refused(text_of("{{ a }}"), variables, "more than 1000 deep");
    json_decref(variables);
}
END_TEST

START_TEST(a_string_grows_in_linear_memory) {
    Buffer text = {0};
    Error error;
    Text source = text_of(GROWING("''", 50000, "s.x + 'ten bytes '") "{{ s.x | length }}");
    assert_ok(render(source, NULL, small_limits, &text, &error), error);
    ck_assert_str_eq(text.data, "500000");
    buffer_free(&text);
}
END_TEST

/* Any heap of the language's words either renders or is refused with a line. */
START_TEST(random_sources_render_or_name_a_line) {
    static const char *const words[] = {"{{ ",
                                        " }}",
                                        "{{ a",
                                        "{% for a in 'xy' %}",
                                        "{% endfor %}",
                                        "{% set a = ",
                                        " %}",
                                        "{#",
                                        "#}",
                                        "a",
                                        "1",
                                        "'\u00e9'",
                                        "(",
                                        ")",
                                        "[",
                                        "]",
                                        ":",
                                        ",",
                                        "-",
                                        "*",
                                        " | list",
                                        "\n"};
    int rendered = 0;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        Buffer source = {0};
        Buffer text = {0};
        Error error;
        for (uint64_t i = 0; i <= seed % 9; i++) {
            buffer_append_text(&source, text_of(words[random_key(seed, i) % COUNT_OF(words)]));
        }
        bool renders = render(buffer_text(&source), NULL, small_limits, &text, &error);
        assert_that(renders || text_starts_with(text_of(error.message), text_of("line ")));
        rendered += renders;
        buffer_free(&source);
        buffer_free(&text);
    }
    ck_assert_int_gt(rendered, 1000);
}
END_TEST

typedef struct {
    const ChatTemplate *chat;
    ChatRequest request;
    int right;
} Renderer;

static void *render_often(void *argument) {
    Renderer *renderer = argument;
    Buffer text = {0};
    Error error;
    for (int i = 0; i < 2000; i++) {
        renderer->right += chat_render(renderer->chat, &renderer->request, &text, &error) &&
                           strcmp(text.data, "[{\"role\": \"user\"}]</s>") == 0;
    }
    buffer_free(&text);
    return NULL;
}

START_TEST(threads_share_a_template_and_a_chat) {
    free(unit_write_file("chat_template.jinja", text_of("{{ messages | tojson }}{{ eos_token }}")));
    free(unit_write_file("tokenizer_config.json", text_of("{\"eos_token\": \"</s>\"}")));
    ChatTemplate *chat = NULL;
    Error error;
    assert_ok(chat_template_load(unit_folder(), NULL, &chat, &error), error);
    json_t *messages = json_pack("[{ss}]", "role", "user");
    Renderer renderers[4];
    pthread_t threads[COUNT_OF(renderers)];
    for (size_t i = 0; i < COUNT_OF(renderers); i++) {
        renderers[i] = (Renderer){.chat = chat, .request.messages = messages};
        threads[i] = thread_start("renderer", render_often, &renderers[i]);
    }
    for (size_t i = 0; i < COUNT_OF(renderers); i++) {
        thread_join(threads[i]);
        ck_assert_int_eq(renderers[i].right, 2000);
    }
    json_decref(messages);
    chat_template_free(chat);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, refusals_name_line_and_cause, 0, COUNT_OF(refusals));
    tcase_add_loop_test(tests, a_long_source_cannot_exhaust_the_stack, 0, COUNT_OF(long_sources));
    tcase_add_test(tests, deep_data_is_refused);
    tcase_add_test(tests, a_string_grows_in_linear_memory);
    tcase_add_test(tests, random_sources_render_or_name_a_line);
    tcase_add_test(tests, threads_share_a_template_and_a_chat);
    return "template";
}
