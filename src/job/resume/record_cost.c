#include "record_cost.h"

#include <malloc.h>
#include <math.h>

#include "llmbatch/base/pulse.h"
#include "llmbatch/store/packed_target.h"

enum { PARSED_AT_FILE_START = 16, PARSED_ONE_IN = 251, MEAN_SPAN = 32 };
enum { LARGE_RECORD_BYTES = MIB };

/* Decoding is bound by memory, and takes about this many times as long a token as a prompt. */
static const double decode_slowdown = 3;
/* Counting time for the output too keeps a small teacher's parts to a few GiB. */
static const double output_bytes_per_second = 32 * MIB;

bool cost_model_init(CostModel *model, const Options *options, const PartSizing *sizing,
                     Error *error) {
    *model = (CostModel){.sizing = sizing, .flops = model_flops(sizing->config)};
    return input_trial_init(&model->trial, options, sizing->rules, error);
}

void cost_model_free(CostModel *model) {
    input_trial_free(&model->trial);
}

static double token_seconds(const CostModel *model, double context) {
    ModelFlops flops = model->flops;
    return (flops.token + flops.pair * context + flops.target) / model->sizing->replica_flops;
}

static void take_into_mean(CostModel *model, const Record *record, const Example *example) {
    const PartSizing *sizing = model->sizing;
    double given = (double)example->tokens.count;
    double generated = example->task == TASK_GENERATE ? (double)example->generation.max_tokens : 0;
    double copies = (double)example->generation.completions;
    double storing = (double)packed_target_size(&sizing->format) / output_bytes_per_second;
    double given_seconds = copies * given * fmax(token_seconds(model, given / 2), storing);
    double generated_seconds =
        copies * generated *
        fmax(decode_slowdown * token_seconds(model, given + generated / 2), storing);

    double weight = 1 / fmin((double)++model->learnt, MEAN_SPAN);
    RecordCost *mean = &model->mean;
    mean->bytes += weight * ((double)record->json.size - mean->bytes);
    mean->given_seconds += weight * (given_seconds - mean->given_seconds);
    mean->generated_seconds += weight * (generated_seconds - mean->generated_seconds);
}

void cost_model_begin_file(CostModel *model, RecordCost guess) {
    model->learnt = 0;
    model->mean = guess;
}

void cost_model_learn(CostModel *model, const Record *record) {
    Example example;
    Error reason;
    if (input_trial_parse(&model->trial, record, &example, &reason)) {
        take_into_mean(model, record, &example);
        example_clear(&example);
    }
    /* Or each thread's heap would keep the size of the largest tree that it has held. */
    if (record->json.size > LARGE_RECORD_BYTES) {
        (void)malloc_trim(0);
    }
    pulse_beat();
}

double cost_model_estimate(CostModel *model, const Record *record) {
    if (record->at.record < PARSED_AT_FILE_START || record->at.record % PARSED_ONE_IN == 0) {
        cost_model_learn(model, record);
    }
    const RecordCost *mean = &model->mean;
    return mean->generated_seconds + mean->given_seconds * (double)record->json.size / mean->bytes;
}
