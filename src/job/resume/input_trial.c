#include "llmbatch/job/input_trial.h"

#include <inttypes.h>

#include "llmbatch/base/log.h"

/* A user who allows rejects may have them all at the start, as in a file sorted by length. */
enum { HOPELESS_AFTER = 1000, HOPELESS_WITH_REJECTS_ALLOWED = 1000000 };

bool input_trial_init(InputTrial *trial, const Options *options, const ExampleRules *rules,
                      Error *error) {
    *trial =
        (InputTrial){.parser = example_parser_create(rules, error),
                     .patience = options->max_reject_fraction > 0 ? HOPELESS_WITH_REJECTS_ALLOWED
                                                                  : HOPELESS_AFTER,
                     .has_chat_template = rules->chat != NULL};
    return trial->parser != NULL;
}

void input_trial_free(InputTrial *trial) {
    example_parser_free(trial->parser);
}

void input_trial_count(InputTrial *trial, InputPosition at, const Example *example,
                       const char *reason) {
    if (!example && trial->tried == 0) {
        trial->first_reject = at;
        error_set(&trial->first_reason, "%s", reason);
    }
    trial->tried++;
    trial->usable += example != NULL;
    trial->has_raw_prompt = trial->has_raw_prompt || (example && example->raw_prompt);
}

bool input_trial_parse(InputTrial *trial, const Record *record, Example *example, Error *reason) {
    bool usable = example_parse(trial->parser, record, example, reason);
    input_trial_count(trial, record->at, usable ? example : NULL, usable ? "" : reason->message);
    return usable;
}

bool input_trial_is_hopeless(const InputTrial *trial) {
    return trial->usable == 0 && trial->tried >= trial->patience;
}

bool input_trial_check(const InputTrial *trial, const Options *options, Error *error) {
    if (trial->tried == 0) {
        return FAIL(error, "%s %s no record", options->operands.items[0],
                    options->operands.count > 1 ? "and the other inputs have" : "has");
    }
    return trial->usable > 0 ||
           FAIL(
               error, "the input has no usable record among its first %s. %s, line %" PRId64 ": %s",
               readable_count(trial->tried).text, options->operands.items[trial->first_reject.file],
               trial->first_reject.line, trial->first_reason.message);
}

void input_trial_warn(const InputTrial *trial) {
    if (trial->has_raw_prompt && trial->has_chat_template) {
        log_warning("prompts are taken as raw text, though the model has a chat template: --chat "
                    "makes each a user's turn");
    }
}
