/* An input's rows and tokens, counted by tokenising all of it, or estimated from --sample. */
#ifndef LLMBATCH_CLI_INPUT_CENSUS_H
#define LLMBATCH_CLI_INPUT_CENSUS_H

#include "llmbatch/job/input_walk.h"
#include "llmbatch/replica/workload.h"

/* Generated tokens, and what follows from them, count as if no answer stopped early. */
typedef struct {
    WalkCounts counts;
    int64_t tokenized_records;
    InputNotes notes;
    int64_t rows, truncated;
    int64_t given_tokens, generated_tokens, targets, longest_row, cache_blocks;
    int64_t most_fed_tokens; /* the cache that one row needs */
    Workload workload;
    json_t *shapes;        /* records, as {task: {shape: count}} */
    json_t *first_rejects; /* a few objects with record, file, line and reason */
} Census;

static inline bool census_is_sampled(const Census *census) {
    return census->tokenized_records < census->counts.records;
}

/* The caller frees it after a failure too. */
MUST_CHECK bool census_take(const Options *options, const Teacher *teacher, Census *census,
                            Error *error);
void census_free(Census *census);

/* Appends one of `first_rejects`, safe for a terminal. */
void census_describe_reject(const json_t *reject, Buffer *line);

#endif
