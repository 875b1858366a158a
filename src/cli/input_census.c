#include "input_census.h"

#include <math.h>

#include "llmbatch/backend/step.h"
#include "llmbatch/engine/sequence.h"

enum { REJECTS_KEPT = 10 };

typedef struct {
    const Options *options;
    Census *census;
} Counter;

static void count_shape(json_t *tasks, const Example *example) {
    const char *task = example->task == TASK_SCORE ? "score" : "generate";
    if (!json_object_get(tasks, task)) {
        json_put(tasks, task, json_object());
    }
    json_t *shapes = json_object_get(tasks, task);
    json_put(shapes, example->shape,
             json_integer(json_integer_value(json_object_get(shapes, example->shape)) + 1));
}

static void count_rows(Census *census, const Example *example, const ExampleRow *like,
                       int64_t copies) {
    int64_t given = like->length;
    RowGroup group = row_group_of_one(example, like);
    group.rows = (double)copies;
    int64_t generated = (int64_t)group.generated;
    int64_t targets = generated + (int64_t)group.scored;
    workload_add(&census->workload, group);
    census->rows += copies;
    census->given_tokens += copies * given;
    census->generated_tokens += copies * generated;
    census->targets += copies * targets;
    census->longest_row = MAX(census->longest_row, given + generated);
    Sequence row = {.is_target = example->is_target + like->start,
                    .token_count = (int32_t)given,
                    .max_new_tokens = (int32_t)generated};
    census->most_fed_tokens = MAX(census->most_fed_tokens, sequence_fed_tokens(&row));
    census->cache_blocks += copies * divide_up(given + generated - 1, BLOCK_TOKENS);
}

static void count_example(Census *census, const Example *example) {
    size_t copies = example->task == TASK_GENERATE ? example->rows.count : 1;
    for (size_t i = 0; i < example->rows.count; i += copies) {
        count_rows(census, example, &example->rows.items[i], (int64_t)copies);
    }
    census->truncated += example->truncated;
    input_notes_count(&census->notes, &example->notes);
    count_shape(census->shapes, example);
}

static bool count(void *context, InputPosition at, const Example *example, const char *reason) {
    const Counter *counter = context;
    if (example && example->rows.count > 0) {
        count_example(counter->census, example);
    } else if (!example && json_array_size(counter->census->first_rejects) < REJECTS_KEPT) {
        json_t *reject = json_object();
        json_put(reject, "record", json_integer(at.record));
        json_put(reject, "file",
                 json_string_lossy(text_of(counter->options->operands.items[at.file])));
        json_put(reject, "line", json_integer(at.line));
        json_put(reject, "reason", json_string_lossy(text_of(reason)));
        json_push(counter->census->first_rejects, reject);
    }
    return true;
}

static void scale_up(int64_t *count, double factor) {
    *count = llround((double)*count * factor);
}

/* From a sample's sums to the whole input's. Maxima stay the sample's. */
static void extrapolate(Census *census) {
    double factor = (double)census->counts.input_records / (double)census->counts.records;
    census->counts.records = census->counts.input_records;
    int64_t *sums[] = {
        &census->counts.rejects,   &census->counts.detail_bytes, &census->rows,
        &census->truncated,        &census->given_tokens,        &census->generated_tokens,
        &census->targets,          &census->cache_blocks,        &census->notes.cut_tokens,
        &census->notes.cut_records};
    for (size_t i = 0; i < COUNT_OF(sums); i++) {
        scale_up(sums[i], factor);
    }
    for (size_t i = 0; i < COUNT_OF(census->notes.ignored); i++) {
        scale_up(&census->notes.ignored[i], factor);
    }
    for (size_t i = 0; i < census->workload.count; i++) {
        census->workload.items[i].rows *= factor;
    }
    const char *task = NULL;
    json_t *shapes = NULL;
    json_object_foreach (census->shapes, task, shapes) {
        const char *shape = NULL;
        json_t *records = NULL;
        json_object_foreach (shapes, shape, records) {
            REQUIRE(json_integer_set(records, llround(json_number_value(records) * factor)) == 0);
        }
    }
}

bool census_take(const Options *options, const Teacher *teacher, Census *census, Error *error) {
    *census = (Census){.shapes = json_object(), .first_rejects = json_array()};
    Counter counter = {options, census};
    if (!input_walk(options, teacher, count, &counter, &census->counts, error)) {
        return false;
    }
    census->tokenized_records = census->counts.records;
    if (census->counts.input_records > census->counts.records) {
        extrapolate(census);
    }
    return true;
}

void census_free(Census *census) {
    free(census->workload.items);
    json_decref(census->shapes);
    json_decref(census->first_rejects);
}

void census_describe_reject(const json_t *reject, Buffer *line) {
    buffer_append_visible(line, json_text(json_object_get(reject, "file")));
    buffer_printf(line, ", line %" JSON_INTEGER_FORMAT ": ",
                  json_integer_value(json_object_get(reject, "line")));
    buffer_append_visible(line, json_text(json_object_get(reject, "reason")));
}
