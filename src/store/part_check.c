#include "llmbatch/store/part_check.h"

#include <inttypes.h>

#include "target_check.h"

enum { REJECTED = -1 };

/* What became of a record: one of its rows, or its reject. */
typedef struct {
    int64_t record;
    int32_t sample; /* or REJECTED */
    bool is_generated;
} Outcome;

typedef struct {
    const Manifest *manifest;
    int64_t part;
    PartReader *reader;
    PartRow row;
    int32_t *entry_of;
    ARRAY(Outcome) outcomes;
    PartCounts found;
    int64_t job_samples; /* the job's -n */
    int64_t short_records, first_short_record;
} Check;

static bool expect_member(bool is_valid, const char *key, Error *error) {
    return is_valid || FAIL(error, "its JSON has no valid \"%s\"", key);
}

static bool check_source(const Check *check, int64_t record, const json_t *object, Error *error) {
    const Manifest *manifest = check->manifest;
    const json_t *input =
        json_array_get(manifest->inputs, (size_t)manifest_input_of(manifest, record));
    const InputPosition *start = &manifest->parts[check->part].start;
    int64_t line = json_integer_value(json_object_get(object, "line"));
    return expect_member(
               json_equal(json_object_get(object, "file"), json_object_get(input, "path")), "file",
               error) &&
           expect_member(line >= 1, "line", error) &&
           (record != start->record || line == start->line ||
            FAIL(error, "it is from line %" PRId64 ", and the manifest says %" PRId64, line,
                 start->line));
}

static bool check_details(const Check *check, const json_t *details, Finish *finish, Error *error) {
    Text name = json_text(json_object_get(details, "finish"));
    *finish = 0;
    while (*finish < FINISH_COUNT && !text_equal(name, text_of(finish_name(*finish)))) {
        ++*finish;
    }
    const json_t *text = json_member(details, "text");
    const json_t *raw_text = json_member(details, "raw_text");
    const json_t *forced = json_member(details, "forced_tokens");
    const json_t *messages = json_member(details, "messages");
    const json_t *tools = json_member(details, "tools");
    const json_t *variables = json_member(details, "chat_template_kwargs");
    const json_t *offset = json_member(details, "token_offset");
    const json_t *answer = json_member(details, "answer");
    return expect_member(*finish < FINISH_COUNT, "finish", error) &&
           expect_member(!offset || json_is_integer(offset), "token_offset", error) &&
           expect_member(!answer || json_is_string(answer), "answer", error) &&
           expect_member(json_object_get(details, "id"), "id", error) &&
           check_source(check, check->row.record, details, error) &&
           expect_member(!text || json_is_string(text), "text", error) &&
           expect_member(!raw_text || (text && json_is_string(raw_text)), "raw_text", error) &&
           expect_member(!forced || json_integer_value(forced) > 0, "forced_tokens", error) &&
           expect_member(!messages || json_is_array(messages), "messages", error) &&
           expect_member(!tools || json_is_array(tools), "tools", error) &&
           expect_member(!variables || json_is_object(variables), "chat_template_kwargs", error) &&
           expect_member(json_is_object(json_object_get(details, "extra")), "extra", error);
}

static bool check_targets(Check *check, Finish finish, int64_t forced, Error *error) {
    const PartRow *row = &check->row;
    int32_t previous = 0;
    int64_t past_prompt = 0;
    for (int64_t i = 0; i < row->target_count; i++) {
        PartTarget target;
        if (!part_reader_target(check->reader, row, i, &target, error)) {
            return false;
        }
        if (target.position <= previous) {
            return FAIL(error, "position %d follows %d; they must ascend", target.position,
                        previous);
        }
        if (!target_check(&target, &check->manifest->format, check->entry_of, error)) {
            return FAIL_WITHIN(error, "position %d", target.position);
        }
        previous = target.position;
        past_prompt += target.position >= row->prompt_length;
    }
    /* A truncated row may be of either task. */
    bool is_generated = finish == FINISH_STOP || finish == FINISH_LENGTH;
    if (is_generated && (int64_t)row->tokens.count - row->prompt_length - past_prompt != forced) {
        return FAIL(error, "a generated token is not a target%s",
                    forced > 0 ? ", or a forced one is" : "");
    }
    return row->target_count > 0 || FAIL(error, "it has no targets");
}

/* A row of a job with --after replaces either none, or one in a folder that the manifest lists. */
static bool check_origin(const Check *check, int64_t index, Finish finish, Error *error) {
    int64_t origin = 0;
    int64_t replaced[2] = {0};
    if (!part_reader_read(check->reader, COLUMN_ORIGIN, index, 1, &origin, error) ||
        !part_reader_read(check->reader, COLUMN_REPLACES, index, 1, replaced, error)) {
        return false;
    }
    bool replaces_none = replaced[0] == -1 && replaced[1] == -1;
    bool replaces_one = finish != FINISH_SCORED && replaced[0] >= 0 && replaced[1] >= 0 &&
                        (size_t)replaced[0] < json_array_size(check->manifest->forerunners);
    return (origin >= 0 || FAIL(error, "its origin is %" PRId64, origin)) &&
           (replaces_none || replaces_one ||
            FAIL(error, "it cannot replace record %" PRId64 " of folder %" PRId64, replaced[1],
                 replaced[0]));
}

static bool check_row(Check *check, const json_t *details, Error *error) {
    const PartRow *row = &check->row;
    Finish finish = FINISH_COUNT;
    if (!check_details(check, details, &finish, error)) {
        return false;
    }
    bool has_siblings = json_member(details, "token_offset") || json_member(details, "answer");
    if (row->sample < 0 || (row->sample > 0 && finish == FINISH_SCORED && !has_siblings)) {
        return FAIL(error, "its sample is %d, and its finish %s", row->sample, finish_name(finish));
    }
    if (row->prompt_length < 0 || (size_t)row->prompt_length > row->tokens.count) {
        return FAIL(error, "its prompt_length is %d, of %zu tokens", row->prompt_length,
                    row->tokens.count);
    }
    bool is_generated =
        finish == FINISH_STOP || finish == FINISH_LENGTH || json_member(details, "text");
    ARRAY_PUSH(&check->outcomes, (Outcome){row->record, row->sample, is_generated});
    check->found.tokens += (int64_t)row->tokens.count;
    check->found.targets += row->target_count;
    check->found.finishes[finish]++;
    int64_t forced = json_integer_value(json_object_get(details, "forced_tokens"));
    return (!check->manifest->forerunners ||
            check_origin(check, check->found.rows - 1, finish, error)) &&
           check_targets(check, finish, forced, error);
}

static bool check_next_row(Check *check, const json_t *details, Error *error) {
    int64_t index = check->found.rows++;
    if (index == part_reader_counts(check->reader)->rows) {
        return FAIL(error, "rows/json has more lines than there are rows");
    }
    return part_reader_row(check->reader, index, &check->row, error) &&
           (check_row(check, details, error) ||
            FAIL_WITHIN(error, "row %" PRId64 " (record %" PRId64 ")", index, check->row.record));
}

static bool check_next_reject(Check *check, const json_t *reject, Error *error) {
    const json_t *record = json_object_get(reject, "record");
    ARRAY_PUSH(&check->outcomes, (Outcome){json_integer_value(record), REJECTED, false});
    check->found.rejects++;
    return (expect_member(json_is_integer(record), "record", error) &&
            check_source(check, json_integer_value(record), reject, error) &&
            expect_member(json_is_string(json_object_get(reject, "reason")), "reason", error)) ||
           FAIL_WITHIN(error, "rejects/json, line %" PRId64, check->found.rejects);
}

static bool check_lines(Check *check, ColumnId id,
                        bool (*check_line)(Check *, const json_t *, Error *), Error *error) {
    for (;;) {
        json_t *object = NULL;
        bool ok = part_reader_next_json(check->reader, id, &object, NULL, error);
        if (!object) {
            return ok;
        }
        ok = check_line(check, object, error);
        json_decref(object);
        if (!ok) {
            return false;
        }
    }
}

static bool expect_count(const char *what, int64_t found, int64_t stated, Error *error) {
    return found == stated || FAIL(error, "it has %" PRId64 " %s, but its attributes say %" PRId64,
                                   found, what, stated);
}

/* Rows follow each other without gaps, so with these sums they start at 0 and own everything. */
static bool check_counts(const Check *check, Error *error) {
    const PartCounts *found = &check->found;
    const PartCounts *stated = part_reader_counts(check->reader);
    bool ok = expect_count("lines in rows/json", found->rows, stated->rows, error) &&
              expect_count("tokens in its rows", found->tokens, stated->tokens, error) &&
              expect_count("targets in its rows", found->targets, stated->targets, error) &&
              expect_count("rejects", found->rejects, stated->rejects, error);
    for (Finish finish = 0; ok && finish < FINISH_COUNT; finish++) {
        ok = expect_count("rows", found->finishes[finish], stated->finishes[finish], error) ||
             FAIL_WITHIN(error, "finish \"%s\"", finish_name(finish));
    }
    return ok;
}

/* Without rows, nothing else reads these two. */
static bool check_first_edges(const Check *check, Error *error) {
    int64_t token = 0;
    int64_t target = 0;
    return part_reader_read(check->reader, COLUMN_TOKEN_START, 0, 1, &token, error) &&
           part_reader_read(check->reader, COLUMN_TARGET_START, 0, 1, &target, error) &&
           ((token == 0 && target == 0) ||
            FAIL(error, "rows/token_start and rows/target_start must start at 0"));
}

static int compare_outcomes(const void *left, const void *right) {
    const Outcome *a = left;
    const Outcome *b = right;
    if (a->record != b->record) {
        return a->record < b->record ? -1 : 1;
    }
    return (a->sample > b->sample) - (a->sample < b->sample);
}

/* The outcomes of one record, sorted, must be one reject or the samples from 0 on. After other
 * folders, any of them may be lacking. */
static bool check_record(const Outcome *outcomes, size_t count, bool is_whole, Error *error) {
    if (count == 0) {
        return !is_whole || FAIL(error, "has neither a row nor a reject");
    }
    if (outcomes[0].sample == REJECTED) {
        return count == 1 || FAIL(error, "is a reject, and is there again");
    }
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && outcomes[i].sample == outcomes[i - 1].sample) {
            return FAIL(error, "has sample %d twice", outcomes[i].sample);
        }
        if (is_whole && (size_t)outcomes[i].sample != i) {
            return FAIL(error, "lacks sample %zu", i);
        }
    }
    return true;
}

static bool check_each_record_once(Check *check, Error *error) {
    const PartEdges *edges = &check->manifest->parts[check->part];
    ARRAY_RESERVE(&check->outcomes, 1);
    Outcome *outcomes = check->outcomes.items;
    size_t count = check->outcomes.count;
    for (size_t i = 0; i < count; i++) {
        if (outcomes[i].record < edges->start.record || outcomes[i].record >= edges->record_end) {
            return FAIL(error, "record %" PRId64 " belongs in another part", outcomes[i].record);
        }
    }
    qsort(outcomes, count, sizeof *outcomes, compare_outcomes);
    bool is_whole = !check->manifest->forerunners;
    size_t end = 0;
    for (int64_t record = edges->start.record; record < edges->record_end; record++) {
        size_t first = end;
        while (end < count && outcomes[end].record == record) {
            end++;
        }
        if (!check_record(outcomes + first, end - first, is_whole, error)) {
            return FAIL(error, "record %" PRId64 " %s", record, error->message);
        }
        check->found.skipped += end == first;
        if (is_whole && outcomes[first].is_generated &&
            (int64_t)(end - first) < check->job_samples && check->short_records++ == 0) {
            check->first_short_record = record;
        }
    }
    return expect_count("records without a row or a reject", check->found.skipped,
                        part_reader_counts(check->reader)->skipped, error);
}

/* Samples without a gap may still lack their last ones. */
static bool check_rows_asked_for(const Check *check, PartFindings *findings, Error *error) {
    int64_t asked = part_reader_asked_rows(check->reader);
    if (asked == ASKED_ROWS_UNKNOWN) {
        findings->doubtful_records = check->short_records;
        findings->first_doubtful_record = check->first_short_record;
        return true;
    }
    if (asked == check->found.rows) {
        return true;
    }
    error_set(error, "its records asked for %" PRId64 " rows, and it has %" PRId64, asked,
              check->found.rows);
    if (check->short_records > 0) {
        error_set(error,
                  "%s; record %" PRId64 " is the first with fewer completions than -n %" PRId64,
                  error->message, check->first_short_record, check->job_samples);
    }
    return false;
}

bool part_check(const char *folder, const Manifest *manifest, int64_t part, PartFindings *findings,
                Error *error) {
    *findings = (PartFindings){0};
    char *path = part_path(folder, part);
    Check check = {.manifest = manifest,
                   .part = part,
                   .job_samples = json_integer_value(json_object_get(manifest->settings, "n")),
                   .reader = part_reader_open(path, manifest, part, error),
                   .entry_of = NEW_ARRAY(int32_t, manifest->format.vocab_size)};
    bool ok = check.reader && part_reader_check_schema(check.reader, error) &&
              check_first_edges(&check, error) &&
              check_lines(&check, COLUMN_ROW_JSON, check_next_row, error) &&
              check_lines(&check, COLUMN_REJECT_JSON, check_next_reject, error) &&
              check_counts(&check, error) && check_each_record_once(&check, error) &&
              check_rows_asked_for(&check, findings, error);
    if (ok) {
        findings->counts = *part_reader_counts(check.reader);
    } else {
        error_add_context(error, "%s", path);
    }
    part_reader_close(check.reader);
    free(check.row.tokens.items);
    free(check.outcomes.items);
    free(check.entry_of);
    free(path);
    return ok;
}
