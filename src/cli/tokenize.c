/* llmbatch tokenize: each record as a job would see it. */
#include <inttypes.h>
#include <stdio.h>

#include "llmbatch/base/log.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/job/input_walk.h"

#define TARGETS_OPEN "⟦"
#define TARGETS_CLOSE "⟧"

typedef struct {
    const Options *options;
    const Teacher *teacher;
    InputNotes notes;
    Buffer line;
} Listing;

/* Such a row is not all that its record has to score. */
static bool shows_sample(const ExampleRow *row) {
    return row->is_piece || row->answer;
}

static void append_ids(Buffer *line, int64_t record, const Example *example,
                       const ExampleRow *row) {
    json_t *ids = json_array();
    json_t *targets = json_array();
    for (int32_t i = 0; i < row->length; i++) {
        json_push(ids, json_integer(example->tokens.items[row->start + i]));
        if (example->is_target[row->start + i]) {
            json_push(targets, json_integer((json_int_t)i));
        }
    }
    json_t *sample = shows_sample(row) ? json_integer(row->sample) : NULL;
    json_t *object = json_pack("{s:I, s:o*, s:o, s:o}", "record", (json_int_t)record, "sample",
                               sample, "input_ids", ids, "targets", targets);
    json_write(line, object, JSON_COMPACT);
    json_decref(object);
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
                               const ExampleRow *row, const Tokenizer *tokenizer) {
    buffer_printf(line, "%" PRId64, record);
    if (shows_sample(row)) {
        buffer_printf(line, ".%d", row->sample);
    }
    buffer_append_text(line, text_of("\t"));
    int64_t end = row->start + row->length;
    Buffer run = {0}; /* whole, since a character may be several tokens */
    for (int64_t i = row->start; i < end; i++) {
        buffer_append_text(&run, tokenizer_token_bytes(tokenizer, example->tokens.items[i]));
        bool is_target = example->is_target[i];
        if (i + 1 == end || example->is_target[i + 1] != is_target) {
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

/* A failed write ends the walk, and cli_main() reports it. */
static bool list_record(void *context, InputPosition at, const Example *example,
                        const char *reason) {
    Listing *listing = context;
    if (!example) {
        log_warning("%s, line %" PRId64 ": record %" PRId64 " is rejected: %s",
                    listing->options->operands.items[at.file], at.line, at.record, reason);
        return true;
    }
    if (example->rows.count == 0) {
        return true;
    }
    input_notes_count(&listing->notes, &example->notes);
    Buffer *line = &listing->line;
    buffer_truncate(line, 0);
    size_t lines = example->task == TASK_GENERATE ? 1 : example->rows.count;
    for (size_t i = 0; i < lines; i++) {
        const ExampleRow *row = &example->rows.items[i];
        if (listing->options->text) {
            append_marked_text(line, at.record, example, row, listing->teacher->tokenizer);
        } else {
            append_ids(line, at.record, example, row);
        }
        buffer_append(line, "\n", 1);
    }
    return fwrite(line->data, 1, line->size, stdout) == line->size;
}

ExitCode command_tokenize(const Options *options) {
    Error error;
    WalkCounts counts;
    Teacher *teacher = teacher_load(options, NEED_TOKENIZER, &error);
    Listing listing = {.options = options, .teacher = teacher};
    bool ok = teacher && input_walk(options, teacher, list_record, &listing, &counts, &error);
    buffer_free(&listing.line);
    teacher_free(teacher);
    if (!ok) {
        log_error("%s", error.message);
        return EXIT_REFUSED;
    }
    input_notes_warn(&listing.notes);
    if (counts.rejects > 0) {
        log_info("%s of %s records rejected", readable_count(counts.rejects).text,
                 readable_count(counts.records).text);
    }
    return rejects_are_allowed(options, counts.rejects, counts.records) ? EXIT_DONE : EXIT_REJECTS;
}
