#include "revision.h"

#include <inttypes.h>

#include "claim.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/input/field_check.h"
#include "llmbatch/input/revised_forms.h"
#include "llmbatch/store/folder.h"
#include "llmbatch/store/part_reader.h"

/* Of records and stored tokens. It takes a few seconds, during which the devices wait. */
static const int64_t most_reviewed_bytes = 32 * MIB;

typedef struct {
    int64_t count;
    InputPosition first;
} Findings;

typedef struct {
    const Teacher *teacher;
    const ExampleRules *rules;
    ExampleParser *parser;
    RecordReader *input;
    PartRow row;
    TokenList positions; /* of the row's targets */
    int64_t bytes, records, compared;
    Findings finished;  /* records that give other rows than are stored */
    Findings remaining; /* records of a revised form, with no stored row to compare */
} Review;

static void adopt_embedding_scale(ModelConfig *config, const Manifest *manifest, bool warns) {
    if (!config->rounds_embedding_scale || json_member(manifest->model, ROUNDS_EMBEDDING_SCALE)) {
        return;
    }
    config->rounds_embedding_scale = false;
    if (warns) {
        log_warning("this job adds to rows of an earlier llmbatch, which did not round the model's "
                    "embedding scale to 16 bits on a GPU. So that all rows agree, neither does it");
    }
}

static void adopt_input_rounding(ModelConfig *config, const Manifest *manifest, bool warns) {
    if (manifest->input_revision > 0 || (!config->is_weight_only && config->input_limit == 0)) {
        return;
    }
    if (warns) {
        log_warning(
            "an earlier llmbatch began this folder, and on Hopper rounded the inputs of FP8 "
            "weights %s. So that all rows agree, this job does too",
            config->is_weight_only ? "though the checkpoint is weight-only"
                                   : "without the bound of activation_scale_ub");
    }
    config->is_weight_only = false;
    config->input_limit = 0;
}

void revision_adopt_arithmetic(Teacher *teacher, const Manifest *manifest, bool warns) {
    adopt_embedding_scale(teacher->config, manifest, warns);
    adopt_input_rounding(teacher->config, manifest, warns);
}

ExampleRules revision_rules(const Teacher *teacher, const Options *options,
                            const Manifest *manifest) {
    ExampleRules rules = teacher_rules(teacher, options, claim_date(manifest));
    rules.is_lenient = manifest->input_revision < INPUT_REVISION;
    return rules;
}

bool revision_check_new_job(const Teacher *teacher, const Options *options, Error *error) {
    return teacher_check_adapter(teacher, error) &&
           field_check_input(options_reading(options, READ_TEXT), options->operands.items,
                             options->operands.count, error);
}

static void add_finding(Findings *findings, const Record *record) {
    if (findings->count++ == 0) {
        findings->first = record->at;
    }
}

static bool has_same_targets(const Review *review, const Example *example) {
    size_t next = 0;
    for (size_t at = 0; at < review->row.tokens.count; at++) {
        bool was_target =
            next < review->positions.count && review->positions.items[next] == (int32_t)at;
        next += was_target;
        if (was_target != (at >= example->tokens.count || example->is_target[at])) {
            return false;
        }
    }
    return true;
}

static bool is_same_row(const Review *review, const Example *example) {
    const TokenList *stored = &review->row.tokens;
    size_t given = example->tokens.count;
    bool has_same_length =
        example->task == TASK_SCORE
            ? stored->count == given
            : stored->count > given && review->row.prompt_length == (int64_t)given;
    for (size_t at = given; at + 1 < stored->count; at++) {
        if (stored->items[at] == review->teacher->tokenizer_stop) {
            return false;
        }
    }
    return has_same_length &&
           memcmp(stored->items, example->tokens.items, given * sizeof(int32_t)) == 0 &&
           has_same_targets(review, example);
}

/* Reads the part's row at `index` if there is one and it is that record's. */
static bool read_row_of(Review *review, PartReader *part, int64_t index, int64_t record,
                        bool *is_found, Error *error) {
    int64_t owner = -1;
    bool ok = index == part_reader_counts(part)->rows ||
              part_reader_read(part, COLUMN_RECORD, index, 1, &owner, error);
    *is_found = ok && owner == record && part_reader_row(part, index, &review->row, error);
    if (!*is_found) {
        return ok && owner != record;
    }
    const PartRow *row = &review->row;
    review->bytes += (int64_t)(row->tokens.count * sizeof(int32_t));
    ARRAY_RESERVE(&review->positions, (size_t)row->target_count);
    review->positions.count = (size_t)row->target_count;
    return part_reader_read(part, COLUMN_POSITION, row->target_start, row->target_count,
                            review->positions.items, error);
}

/* llmbatch has always written a part's rows in the order of their records. */
static bool compare_record(Review *review, const Record *record, PartReader *part,
                           int64_t *next_row, Error *error) {
    Example example;
    Error reason;
    bool is_usable = example_parse(review->parser, record, &example, &reason);
    int64_t first_row = *next_row;
    bool is_same = true;
    bool is_found = true;
    bool ok = true;
    while (ok && is_found) {
        ok = read_row_of(review, part, *next_row, record->at.record, &is_found, error);
        is_same = is_same && (!ok || !is_found || (is_usable && is_same_row(review, &example)));
        *next_row += is_found;
    }
    is_same = is_same && is_usable == (*next_row > first_row);
    if (ok && !is_same) {
        add_finding(&review->finished, record);
    }
    review->compared += ok;
    example_clear(&example);
    return ok;
}

/* `part` is NULL for a record whose part is still to be made. */
static bool review_next_record(Review *review, PartReader *part, int64_t *next_row, Error *error) {
    Record record;
    ReadStatus status = record_reader_next(review->input, &record, error);
    if (status != READ_RECORD) {
        return status != READ_FAILED && FAIL(error, "the input ends before its records do");
    }
    review->records++;
    review->bytes += (int64_t)record.json.size;
    pulse_beat();
    if (!part && record_has_revised_form(review->rules, &record)) {
        add_finding(&review->remaining, &record);
    }
    return !part || compare_record(review, &record, part, next_row, error);
}

static bool review_part(Review *review, const char *folder, const Manifest *manifest, int64_t index,
                        bool is_finished, Error *error) {
    char *path = part_path(folder, index);
    PartReader *part = is_finished ? part_reader_open(path, manifest, index, error) : NULL;
    bool ok = part || !is_finished;
    int64_t next_row = 0;
    while (ok && review->records < manifest->parts[index].record_end &&
           review->bytes < most_reviewed_bytes) {
        ok = review_next_record(review, part, &next_row, error);
    }
    ok = ok || FAIL_WITHIN(error, "%s", path);
    part_reader_close(part);
    free(path);
    return ok;
}

/* From the input's start and with no gap, since a seek in an archive reads all before it. */
static bool review_folder(Review *review, const char *folder, const Manifest *manifest,
                          Error *error) {
    bool *done = NEW_ARRAY(bool, manifest->part_count);
    bool ok = folder_list_parts(folder, manifest, done, error);
    for (int64_t part = 0; ok && part < manifest->part_count && review->bytes < most_reviewed_bytes;
         part++) {
        ok = review_part(review, folder, manifest, part, done[part], error);
    }
    free(done);
    return ok;
}

static void append_first(Buffer *text, const Findings *findings, const Options *options) {
    buffer_printf(text, ", first %s, line %" PRId64 ". ",
                  options->operands.items[findings->first.file], findings->first.line);
}

static void report(const Review *review, const Options *options, const Manifest *manifest,
                   const Error *failure) {
    Buffer found = {0};
    if (review->finished.count > 0) {
        buffer_printf(&found,
                      "Of %s finished records that were read again, %s would give other tokens or "
                      "targets",
                      readable_count(review->compared).text,
                      readable_count(review->finished.count).text);
        append_first(&found, &review->finished, options);
    }
    if (review->remaining.count > 0) {
        buffer_printf(&found, "The remaining parts have %s record%s that it may have misread",
                      readable_count(review->remaining.count).text,
                      plural(review->remaining.count));
        append_first(&found, &review->remaining, options);
    }
    if (failure) {
        buffer_printf(&found, "Not all records could be examined: %s. ", failure->message);
    } else if (review->records < manifest_record_count(manifest)) {
        buffer_printf(&found, "Only the first %s records were examined. ",
                      readable_count(review->records).text);
    }
    if (found.size == 0) {
        log_info("%s was begun by an earlier llmbatch, which read some records differently. None "
                 "of its own is among them",
                 options->output);
    } else {
        log_warning("%s was begun by an earlier llmbatch, which read some records differently. "
                    "%sFinished parts stay as they are, and the remaining ones are read the "
                    "corrected way%s",
                    options->output, found.data,
                    review->finished.count > 0
                        ? ". Remove the finished parts to have them made again"
                        : "");
    }
    buffer_free(&found);
}

void revision_review(const Teacher *teacher, const Options *options, const Manifest *manifest) {
    ExampleRules rules = revision_rules(teacher, options, manifest);
    if (!rules.is_lenient) {
        return;
    }
    Error error;
    if (!revision_check_new_job(teacher, options, &error)) {
        log_warning("%s goes on as it was begun, though a new job would be refused: %s",
                    options->output, error.message);
    }
    if (teacher->tokenizer_stop >= 0 && options->task != TASK_SCORE) {
        log_warning("%s was begun by an earlier llmbatch, whose answers ran past the tokenizer's "
                    "eos_token (id %d). Those in the remaining parts end there",
                    options->output, teacher->tokenizer_stop);
    }
    Review review = {
        .teacher = teacher, .rules = &rules, .parser = example_parser_create(&rules, &error)};
    if (review.parser) {
        review.input = record_reader_open(options->operands.items, options->operands.count, &error);
    }
    bool ok = review.input && review_folder(&review, options->output, manifest, &error);
    report(&review, options, manifest, ok ? NULL : &error);
    record_reader_close(review.input);
    example_parser_free(review.parser);
    free(review.row.tokens.items);
    free(review.positions.items);
}
