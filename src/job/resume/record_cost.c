#include "record_cost.h"

#include <malloc.h>
#include <math.h>

#include "llmbatch/base/pulse.h"
#include "llmbatch/store/packed_target.h"

enum { PARSED_AT_FILE_START = 16, PARSED_ONE_IN = 251, MEAN_SPAN = 32 };
enum { LARGE_RECORD_BYTES = MIB };

/* Decoding is bound by memory, and takes about this many times as long a token as a prompt. */
static const double decode_slowdown = 3;
/* Long answers take far longer, since few fit in the cache at once. But most stop well before their
 * limit, so sizing for all of that time would leave a job with crumbs. A part whose answers do run
 * to the limit takes up to twice its plan. */
static const double share_of_longest_time = 0.5;
/* A record whose answers cost this many times the mean may begin a stretch of its kind. The mean
 * would take thousands of records to follow, and meanwhile make parts of hours. */
static const double surprising_cost = 4;
/* Counting time for the output too keeps a small teacher's parts to a few GiB. */
static const double output_bytes_per_second = 32 * MIB;

bool part_sizing_choose(PartSizing *sizing, const Workload *workload, Error *error) {
    JobOutline job = sizing->job;
    job.workload = workload;
    if (!sharding_choose(&job, 0, &sizing->size, error)) {
        return false;
    }
    int64_t budget = sharding_expected_budget(job.request, job.layout);
    sizing->memory = memory_plan_tightest(job.request, sizing->size, budget);
    sizing->takers =
        (int64_t)job.layout->workers.count / replica_workers(sizing->size) * job.shares;
    return true;
}

bool cost_model_init(CostModel *model, const Options *options, const PartSizing *sizing,
                     Error *error) {
    *model = (CostModel){.sizing = sizing, .flops = model_flops(sizing->job.request->config)};
    return input_trial_init(&model->trial, options, sizing->rules, error);
}

void cost_model_free(CostModel *model) {
    input_trial_free(&model->trial);
    free(model->early_sample.items);
    free(model->later_sample.items);
}

static double token_seconds(const CostModel *model, double context) {
    ModelFlops flops = model->flops;
    const PartSizing *sizing = model->sizing;
    double replica_flops = sizing->job.speeds.flops * replica_workers(sizing->size) /
                           sizing->job.layout->workers.items[0].device_sharers;
    return (flops.token + flops.pair * context + flops.target) / replica_flops;
}

RecordCost cost_model_price(const CostModel *model, RowGroup rows, double bytes) {
    const PartSizing *sizing = model->sizing;
    double storing = (double)packed_target_size(&sizing->format) / output_bytes_per_second;
    double prefill = token_seconds(model, rows.given / 2);
    double decode = decode_slowdown * token_seconds(model, rows.given + rows.generated / 2);
    RecordCost cost = {.bytes = bytes,
                       .given_seconds = rows.rows * rows.given * fmax(prefill, storing),
                       .generated_seconds = rows.rows * rows.generated * fmax(decode, storing)};
    if (rows.generated > 0 && sizing->job.request->on_gpu) {
        double longest = time_estimate_answers(&sizing->job, &sizing->memory, rows);
        cost.generated_seconds = fmax(cost.generated_seconds, share_of_longest_time * longest);
    }
    return cost;
}

static void take_into_mean(CostModel *model, const Record *record, const Example *example) {
    model->latest = row_group_of(example);
    RecordCost cost = cost_model_price(model, model->latest, (double)record->json.size);
    int64_t index = record->at.record;
    if (record->is_table_row) {
        workload_add(&model->later_sample, model->latest);
    } else if (index < PARSED_AT_FILE_START) {
        workload_add(&model->early_sample, model->latest);
    } else if (index % PARSED_ONE_IN == 0) {
        workload_add(&model->later_sample, model->latest);
        if (cost.generated_seconds > surprising_cost * model->mean.generated_seconds) {
            model->learnt = 0;
            model->close_look_end = index + PARSED_AT_FILE_START;
        }
    }
    double weight = 1 / fmin((double)++model->learnt, MEAN_SPAN);
    RecordCost *mean = &model->mean;
    mean->bytes += weight * (cost.bytes - mean->bytes);
    mean->given_seconds += weight * (cost.given_seconds - mean->given_seconds);
    mean->generated_seconds += weight * (cost.generated_seconds - mean->generated_seconds);
}

void cost_model_begin_file(CostModel *model, RecordCost guess) {
    model->learnt = model->table_rows_parsed = 0;
    model->mean = guess;
    model->close_look_end = PARSED_AT_FILE_START;
    model->early_sample.count = model->later_sample.count = 0;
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
    int64_t index = record->at.record;
    if (record->is_table_row ? record->guessed_bytes == 0
                             : index < model->close_look_end || index % PARSED_ONE_IN == 0) {
        cost_model_learn(model, record);
        model->table_rows_parsed += record->is_table_row;
    }
    const RecordCost *mean = &model->mean;
    return mean->generated_seconds +
           mean->given_seconds * (double)record_bytes(record) / mean->bytes;
}

/* The early sample stands for the records before the first of the later one. */
void cost_model_end_file(const CostModel *model, int64_t records, Workload *workload) {
    if (model->table_rows_parsed > 0) {
        workload_add_all(workload, &model->later_sample,
                         (double)records / (double)model->table_rows_parsed);
        return;
    }
    int64_t early = MIN(records, PARSED_ONE_IN);
    int64_t later_parsed = divide_up(records - early, PARSED_ONE_IN);
    workload_add_all(workload, &model->early_sample,
                     (double)early / fmax((double)MIN(records, PARSED_AT_FILE_START), 1));
    workload_add_all(workload, &model->later_sample,
                     (double)(records - early) / fmax((double)later_parsed, 1));
}
