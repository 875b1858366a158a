/* An input is a template, which renders a fixed chat or, after a NUL, the given list of messages.
 * Whatever renders must be UTF-8, and its answers must lie in it, in order, on whole characters. */
#include <unistd.h>

#include "../../src/text/chat_private.h"
#include "llmbatch/base/file.h"

static const char fixed_chat[] =
    "[{\"role\": \"system\", \"content\": \" \\u00df\\u03a3 \\n\"},"
    " {\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"a,b\"}]},"
    " {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"function\":"
    "  {\"name\": \"f\", \"arguments\": {\"n\": -1, \"x\": [0.5, null, true]}}}]},"
    " {\"role\": \"tool\", \"content\": \"1\"},"
    " {\"role\": \"assistant\", \"content\": \"<think>\\u6f6e</think><|im_end|>\"}]";

static const char tokenizer_file[] =
    "{\"added_tokens\": [{\"content\": \"<|im_end|>\", \"special\": true, \"rstrip\": true},"
    "  {\"content\": \"</s>\", \"special\": true, \"lstrip\": true}],"
    " \"pre_tokenizer\": {\"type\": \"ByteLevel\"}, \"decoder\": {\"type\": \"ByteLevel\"},"
    " \"model\": {\"type\": \"BPE\", \"unk_token\": \"?\", \"vocab\": {\"?\": 0}, \"merges\": []}}";

static Tokenizer *load_tokenizer(void) {
    char folder[] = P_tmpdir "/fuzz_template.XXXXXX";
    REQUIRE(mkdtemp(folder));
    char *path = path_join(folder, "tokenizer.json");
    FILE *file = fopen(path, "w");
    REQUIRE(file && fputs(tokenizer_file, file) >= 0 && fclose(file) == 0);
    Error error;
    Tokenizer *tokenizer = tokenizer_load(folder, &error);
    REQUIRE(unlink(path) == 0 && rmdir(folder) == 0);
    free(path);
    if (!tokenizer) {
        die("%s", error.message);
    }
    return tokenizer;
}

static void require_utf8(const char *bytes, size_t size) {
    json_t *string = json_stringn(bytes, size);
    REQUIRE(string);
    json_decref(string);
}

static void render(const ChatTemplate *chat, const json_t *messages) {
    static Tokenizer *tokenizer;
    tokenizer = tokenizer ? tokenizer : load_tokenizer();
    ChatRequest request = {.messages = messages, .now = {.tm_year = 126, .tm_mday = 1}};
    Buffer text = {0};
    ByteRangeList answers = {0};
    Error error;
    if (chat_render(chat, &request, &text, &error)) {
        require_utf8(text.data, text.size);
        bool found = chat_render_answers(chat, &request, tokenizer, &text, &answers, &error);
        for (size_t i = 0; found && i < answers.count; i++) {
            ByteRange answer = answers.items[i];
            REQUIRE(answer.start < answer.end && answer.end <= text.size);
            REQUIRE(i == 0 || answers.items[i - 1].end <= answer.start);
            require_utf8(text.data + answer.start, answer.end - answer.start);
        }
    }
    buffer_free(&text);
    free(answers.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Text source = {(const char *)data, strnlen((const char *)data, size)};
    Text given = source.size < size ? (Text){source.data + source.size + 1, size - source.size - 1}
                                    : text_of(fixed_chat);
    Error error;
    ChatTemplate chat = {
        .standard = {.name = "template", .template = template_compile(source, &error)},
        .special_tokens = json_pack("{ssss}", "bos_token", "<s>", "eos_token", "</s>"),
        .limits = {.steps = 50000, .memory = MIB, .output = 64 * KIB},
    };
    if (chat.standard.template) {
        json_t *messages = json_loadb(given.data, given.size, JSON_ALLOW_NUL, NULL);
        render(&chat, messages);
        json_decref(messages);
    }
    template_free(chat.standard.template);
    json_decref(chat.special_tokens);
    return 0;
}
