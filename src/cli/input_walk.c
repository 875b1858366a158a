#include "input_walk.h"

#include "llmbatch/job/input_trial.h"

bool input_walk(const Options *options, const Teacher *teacher, RecordVisitor *visit, void *context,
                WalkCounts *counts, Error *error) {
    ExampleRules rules = teacher_rules(teacher, options, time(NULL));
    InputTrial trial;
    RecordReader *reader =
        input_trial_init(&trial, options, &rules, error)
            ? record_reader_open(options->operands.items, options->operands.count, error)
            : NULL;
    ReadStatus status = reader ? READ_RECORD : READ_FAILED;
    bool goes_on = true;
    while (goes_on && status == READ_RECORD && !input_trial_is_hopeless(&trial) &&
           (options->limit == 0 || trial.tried < options->limit)) {
        Record record;
        status = record_reader_next(reader, &record, error);
        if (status == READ_RECORD) {
            Example example;
            Error reason;
            bool usable = input_trial_parse(&trial, &record, &example, &reason);
            goes_on =
                visit(context, record.at, usable ? &example : NULL, usable ? "" : reason.message);
            if (usable) {
                example_clear(&example);
            }
        }
    }
    record_reader_close(reader);
    *counts = (WalkCounts){.records = trial.tried, .rejects = trial.tried - trial.usable};
    bool ok = status != READ_FAILED && input_trial_check(&trial, options, error);
    if (ok) {
        input_trial_warn(&trial);
    }
    input_trial_free(&trial);
    return ok;
}
