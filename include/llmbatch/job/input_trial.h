/* Parses records from the input's start on, and judges whether the input is of any use: a wrong
 * field name should fail a job at once, not reject a night's records. Belongs to one thread. */
#ifndef LLMBATCH_JOB_INPUT_TRIAL_H
#define LLMBATCH_JOB_INPUT_TRIAL_H

#include "llmbatch/job/options.h"

typedef struct {
    ExampleParser *parser;
    int64_t tried, usable, patience;
    bool has_chat_template, has_raw_prompt;
    InputPosition first_reject;
    Error first_reason;
} InputTrial;

/* The rules must outlive it. The caller frees it after a failure too. */
MUST_CHECK bool input_trial_init(InputTrial *trial, const Options *options,
                                 const ExampleRules *rules, Error *error);
void input_trial_free(InputTrial *trial);

/* As example_parse(). */
MUST_CHECK bool input_trial_parse(InputTrial *trial, const Record *record, Example *example,
                                  Error *reason);

/* Takes in a record that another parser has read. `example` is NULL for a reject. */
void input_trial_count(InputTrial *trial, InputPosition at, const Example *example,
                       const char *reason);

/* Whether so many were tried, all of them rejects, that the rest need not be. */
bool input_trial_is_hopeless(const InputTrial *trial);

/* Fails unless a record was usable, and says why the first was not. */
MUST_CHECK bool input_trial_check(const InputTrial *trial, const Options *options, Error *error);

/* Logs what in the records seen is probably a mistake. */
void input_trial_warn(const InputTrial *trial);

#endif
