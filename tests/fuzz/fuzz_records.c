/* The record reader and the row shapes. An input is a file, such as those in jobs/examples, and its
 * size chooses the options. Run it from the repository's root, where it finds the bundled teacher.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/input/example.h"

enum { OPTION_SETS = 256, MOST_RECORDS = 64 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static ExampleRules rules[OPTION_SETS];
static int descriptor;
static char *path;

static void set_up(void) {
    const char *teacher = "jobs/demo/teacher";
    Error error;
    ChatTemplate *chat = NULL;
    Tokenizer *tokenizer = tokenizer_load(teacher, &error);
    if (!tokenizer || !chat_template_load(teacher, NULL, &chat, &error)) {
        die("%s", error.message);
    }
    json_t *fields = json_pack("{s:s, s:s}", "prompt", "text", "system", "id");
    for (int bits = 0; bits < OPTION_SETS; bits++) {
        rules[bits] = (ExampleRules){
            .tokenizer = tokenizer,
            .chat = chat,
            .fields = bits & 64 ? fields : NULL,
            .task = (bits & 3) == 3 ? TASK_AUTO : (Task)(bits & 3),
            .regenerate = (bits & 3) == 3,
            .target_all = bits & 4,
            .prompts_are_chat = bits & 8,
            .truncate = bits & 16,
            .split_long = bits & 128,
            .split_overlap = bits & 128 ? 3 : 0,
            .split_packed = bits & 128,
            .preference = bits & 128 && (bits & 3) <= TASK_SCORE,
            .max_length = bits & 32 ? 8 : 512,
            .vocab_size = tokenizer_size(tokenizer),
            .generation = {.max_tokens = 16,
                           .temperature = 1,
                           .top_p = 1,
                           .completions = 1,
                           .repetition_penalty = 1,
                           .thinking_budget = NO_THINKING_BUDGET},
        };
    }
    descriptor = memfd_create("input", 0);
    REQUIRE(descriptor >= 0);
    path = string_format("/proc/self/fd/%d", descriptor);
}

/* What example.h promises. */
static void check_row(const Example *example, const ExampleRow *row, const ExampleRules *given) {
    int64_t length = row->length;
    REQUIRE(length >= 1 && length <= given->max_length && !example->is_target[row->start]);
    REQUIRE(row->prompt_length >= 0 && row->prompt_length <= length);
    REQUIRE(row->start + length <= (int64_t)example->tokens.count);
    for (int64_t i = row->start; i < row->start + length; i++) {
        REQUIRE(example->tokens.items[i] >= 0 && example->tokens.items[i] < given->vocab_size);
    }
    const GenerationSettings *settings = &example->generation;
    if (example->task == TASK_SCORE) {
        REQUIRE(example_given_targets(example, row) > 0 && settings->completions == 1);
    } else {
        REQUIRE(settings->max_tokens >= 1 && length + settings->max_tokens <= given->max_length);
    }
}

static void check_example(const Example *example, const ExampleRules *given) {
    REQUIRE(example->rows.count > 0);
    for (size_t i = 0; i < example->rows.count; i++) {
        check_row(example, &example->rows.items[i], given);
    }
    json_t *kept = json_pack("[O?, O?, O]", example->id, example->messages, example->extra);
    Buffer text = {0};
    json_write(&text, kept, 0);
    json_t *read_back = json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL);
    REQUIRE(json_equal(kept, read_back));
    json_decref(read_back);
    json_decref(kept);
    buffer_free(&text);
}

static void check_seek(RecordReader *reader, InputPosition at, Text json) {
    Error error;
    Record again;
    REQUIRE(record_reader_seek(reader, at, &error));
    REQUIRE(record_reader_next(reader, &again, &error) == READ_RECORD);
    REQUIRE(memcmp(&again.at, &at, sizeof at) == 0 && text_equal(again.json, json));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static ExampleParser *parsers[OPTION_SETS];

    if (!path) {
        set_up();
    }
    Error error;
    size_t choice = size % OPTION_SETS;
    if (!parsers[choice]) {
        parsers[choice] = example_parser_create(&rules[choice], &error);
    }
    REQUIRE(ftruncate(descriptor, 0) == 0 && file_write_at(descriptor, data, size, 0));
    RecordReader *reader = record_reader_open(&path, 1, &error);
    REQUIRE(parsers[choice] && reader);

    Record record;
    InputPosition last = {.record = -1};
    Buffer last_json = {0};
    while (last.record < MOST_RECORDS &&
           record_reader_next(reader, &record, &error) == READ_RECORD) {
        REQUIRE(record.at.record == last.record + 1 && record.at.line >= last.line);
        last = record.at;
        buffer_truncate(&last_json, 0);
        buffer_append_text(&last_json, record.json);
        Example example;
        if (example_parse(parsers[choice], &record, &example, &error)) {
            check_example(&example, &rules[choice]);
            example_clear(&example);
        }
    }
    if (last.record >= 0) {
        check_seek(reader, last, buffer_text(&last_json));
    }
    buffer_free(&last_json);
    record_reader_close(reader);
    return 0;
}
