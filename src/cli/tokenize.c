/* llmbatch tokenize: each record as a job would see it. */
#include <inttypes.h>
#include <stdio.h>

#include "llmbatch/base/log.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/job/input_trial.h"
#include "llmbatch/job/teacher.h"

#define TARGETS_OPEN "⟦"
#define TARGETS_CLOSE "⟧"

typedef struct {
    const Options *options;
    const Teacher *teacher;
    InputTrial trial;
    Buffer line;
} Listing;

static void append_ids(Buffer *line, int64_t record, const Example *example) {
    json_t *ids = json_array();
    json_t *targets = json_array();
    for (size_t i = 0; i < example->tokens.count; i++) {
        json_push(ids, json_integer(example->tokens.items[i]));
        if (example->is_target[i]) {
            json_push(targets, json_integer((json_int_t)i));
        }
    }
    json_t *row = json_pack("{s:I, s:o, s:o}", "record", (json_int_t)record, "input_ids", ids,
                            "targets", targets);
    json_write(line, row, JSON_COMPACT);
    json_decref(row);
}

/* Backslashes and our marks are escaped too, so that no text can pass for an escape or a mark. */
static void append_escaped(Buffer *line, Text text) {
    static const char *const escapes[][2] = {
        {"\\", "\\\\"}, {TARGETS_OPEN, "\\u27e6"}, {TARGETS_CLOSE, "\\u27e7"}};
    size_t done = 0;
    for (size_t at = 0; at < text.size; at++) {
        for (size_t i = 0; i < COUNT_OF(escapes); i++) {
            Text special = text_of(escapes[i][0]);
            if (text_starts_with((Text){text.data + at, text.size - at}, special)) {
                buffer_append_visible(line, (Text){text.data + done, at - done});
                buffer_append_text(line, text_of(escapes[i][1]));
                done = at + special.size;
            }
        }
    }
    buffer_append_visible(line, (Text){text.data + done, text.size - done});
}

static void append_marked_text(Buffer *line, int64_t record, const Example *example,
                               const Tokenizer *tokenizer) {
    buffer_printf(line, "%" PRId64 "\t", record);
    Buffer run = {0}; /* whole, since a character may be several tokens */
    for (size_t i = 0; i < example->tokens.count; i++) {
        buffer_append_text(&run, tokenizer_token_bytes(tokenizer, example->tokens.items[i]));
        bool is_target = example->is_target[i];
        if (i + 1 == example->tokens.count || example->is_target[i + 1] != is_target) {
            buffer_append_text(line, text_of(is_target ? TARGETS_OPEN : ""));
            append_escaped(line, buffer_text(&run));
            buffer_append_text(line, text_of(is_target ? TARGETS_CLOSE : ""));
            buffer_truncate(&run, 0);
        }
    }
    buffer_free(&run);
    if (example->task == TASK_GENERATE) {
        buffer_append_text(line, text_of(TARGETS_OPEN "…" TARGETS_CLOSE));
    }
}

/* A failed write shows in ferror(stdout). */
static void list_record(Listing *listing, const Record *record) {

    Example example;
    Error reason;
    if (!input_trial_parse(&listing->trial, record, &example, &reason)) {
        log_warning("%s, line %" PRId64 ": record %" PRId64 " is rejected: %s",
                    listing->options->operands.items[record->at.file], record->at.line,
                    record->at.record, reason.message);
        return;
    }
    Buffer *line = &listing->line;
    buffer_truncate(line, 0);
    if (listing->options->text) {
        append_marked_text(line, record->at.record, &example, listing->teacher->tokenizer);
    } else {
        append_ids(line, record->at.record, &example);
    }
    buffer_append(line, "\n", 1);
    (void)fwrite(line->data, 1, line->size, stdout);
    example_clear(&example);
}

static ExitCode conclude(const Listing *listing, Error *error) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        error_set_errno(error, "cannot write to standard output");
        return EXIT_FAILED;
    }
    const InputTrial *trial = &listing->trial;
    if (!input_trial_check(trial, listing->options, error)) {
        return EXIT_REFUSED;
    }
    input_trial_warn(trial);
    int64_t rejects = trial->tried - trial->usable;
    if (rejects > 0) {
        log_info("%s of %s records rejected", readable_count(rejects).text,
                 readable_count(trial->tried).text);
    }
    double share = (double)rejects / (double)trial->tried;
    return share > listing->options->max_reject_fraction ? EXIT_REJECTS : EXIT_DONE;
}

static ExitCode list_records(Listing *listing, Error *error) {
    const Options *options = listing->options;
    RecordReader *reader =
        record_reader_open(options->operands.items, options->operands.count, error);
    ReadStatus status = reader ? READ_RECORD : READ_FAILED;
    int64_t limit = options->limit > 0 ? options->limit : INT64_MAX;
    while (status == READ_RECORD && listing->trial.tried < limit &&
           !input_trial_is_hopeless(&listing->trial) && !ferror(stdout)) {
        Record record;
        status = record_reader_next(reader, &record, error);
        if (status == READ_RECORD) {
            list_record(listing, &record);
        }
    }
    record_reader_close(reader);
    return status == READ_FAILED ? EXIT_REFUSED : conclude(listing, error);
}

ExitCode command_tokenize(const Options *options) {
    Error error;
    ExitCode code = EXIT_REFUSED;
    Teacher *teacher = teacher_load(options, NEED_TOKENIZER, &error);
    if (teacher) {
        ExampleRules rules = teacher_rules(teacher, options, time(NULL));
        Listing listing = {.options = options, .teacher = teacher};
        if (input_trial_init(&listing.trial, &rules, &error)) {
            code = list_records(&listing, &error);
        }
        input_trial_free(&listing.trial);
        buffer_free(&listing.line);
    }
    teacher_free(teacher);
    if (code == EXIT_REFUSED || code == EXIT_FAILED) {
        log_error("%s", error.message);
    }
    return code;
}
