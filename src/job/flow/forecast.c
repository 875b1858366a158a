#include "forecast.h"

#include <math.h>

#include "llmbatch/engine/answer_lengths.h"
#include "llmbatch/model/cost.h"

/* The rows of a step whose arithmetic takes as long as reading the weights does. */
static const double gpu_balance = 220;
static const double cpu_balance = 8;

/* The steps to come are summed over this many stretches, the near ones shorter. */
enum { STRETCHES = 32 };

struct Forecast {
    SchedulerOptions options;
    /* In flops, or the flops that would take as long. A pair is a token and one before it. */
    double weight_work, token_work, target_work, given_pair_work, generated_pair_work;

    ARRAY(Row *) rows; /* under way */
    AnswerLengths ended;
    double planned_work; /* of the rows begun, in their tickets' units */
    double work_done;
    double given_tokens_left, given_token_work; /* the second is of the newest row */
    bool is_decoding;
};

Forecast *forecast_create(const ModelConfig *config, bool on_gpu, const SchedulerOptions *options) {
    ModelFlops flops = model_flops(config);
    double balance = on_gpu ? gpu_balance : cpu_balance;
    /* A decoding row reads its whole cache, for the few query heads that share each key. */
    double cache_slowdown = fmax(balance * 2 * flops.pair_values / flops.pair, 1);
    Forecast *forecast = NEW(Forecast);
    *forecast = (Forecast){.options = *options,
                           .weight_work = balance * (flops.token + flops.target),
                           .token_work = flops.token,
                           .target_work = flops.target,
                           .given_pair_work = flops.pair,
                           .generated_pair_work = flops.pair * cache_slowdown};
    return forecast;
}

void forecast_free(Forecast *forecast) {
    free(forecast->rows.items);
    free(forecast);
}

void forecast_begin_row(Forecast *forecast, Row *row) {
    const Sequence *sequence = &row->sequence;
    row->forecast_index = forecast->rows.count;
    ARRAY_PUSH(&forecast->rows, row);
    forecast->planned_work += row->ticket->work / row->ticket->row_count;
    double given = MIN(sequence->token_count, sequence_fed_tokens(sequence));
    double targets = row->target_count - sequence->max_new_tokens;
    forecast->given_tokens_left += given;
    forecast->given_token_work = forecast->token_work + forecast->given_pair_work * given / 2 +
                                 forecast->target_work * targets / given;
}

void forecast_end_row(Forecast *forecast, Row *row) {
    answer_lengths_add(&forecast->ended, (int32_t)row->generated.count,
                       row->sequence.state == SEQUENCE_STOPPED);
    Row *last = forecast->rows.items[--forecast->rows.count];
    last->forecast_index = row->forecast_index;
    forecast->rows.items[row->forecast_index] = last;
    if (forecast->rows.count == 0) {
        forecast->given_tokens_left = 0; /* a row that failed was not fed to its end */
    }
}

/* A step reads the weights while it computes, and takes a little more than the longer of the two.
 */
static double overlap(const Forecast *forecast, double arithmetic) {
    return hypot(forecast->weight_work, arithmetic);
}

void forecast_count_step(Forecast *forecast, const ScheduledStep *scheduled) {
    const Step *step = &scheduled->step;
    forecast->work_done += overlap(forecast, forecast->token_work * step->token_count +
                                                 forecast->target_work * step->target_count);
    for (int32_t i = 0; i < step->span_count; i++) {
        const StepSpan *span = &step->spans[i];
        double pairs = span->token_count * (span->first_position + span->token_count / 2.0);
        forecast->work_done += pairs * (i < step->decode_count ? forecast->generated_pair_work
                                                               : forecast->given_pair_work);
    }
    forecast->given_tokens_left -= step->token_count - step->decode_count -
                                   scheduled->rebuilt_given + scheduled->shared_tokens;
    forecast->is_decoding = step->decode_count > 0;
}

static Survival estimate_survival(const Forecast *forecast) {
    AnswerLengths lengths = forecast->ended;
    for (size_t i = 0; i < forecast->rows.count; i++) {
        answer_lengths_add(&lengths, (int32_t)forecast->rows.items[i]->generated.count, false);
    }
    return answer_lengths_survival(&lengths);
}

/* What the answers under way are expected still to take. */
typedef struct {
    double rows; /* now */
    double tokens, pairs;
    double stretch_ends[STRETCHES + 1];
    /* Within each stretch: the rows that go on, and the chance that none does. */
    double going[STRETCHES], all_ended[STRETCHES];
} Outlook;

static double tokens_allowed(const Row *row) {
    return row->sequence.max_new_tokens - (double)row->generated.count;
}

static void foresee_row(const Survival *survival, const Row *row, Outlook *outlook) {
    double length = (double)row->generated.count;
    double allowed = tokens_allowed(row);
    int bin = 0;
    double reached = survival_at(survival, length, &bin);
    for (int i = 0; i < STRETCHES && outlook->stretch_ends[i] < allowed; i++) {
        double from = outlook->stretch_ends[i];
        double to = fmin(outlook->stretch_ends[i + 1], allowed);
        double middle = length + (from + to) / 2;
        double tokens = (to - from) * survival_at(survival, middle, &bin) / reached;
        outlook->tokens += tokens;
        outlook->pairs += tokens * (row->sequence.token_count + middle);
        double goes_on = tokens / (outlook->stretch_ends[i + 1] - from);
        outlook->going[i] += goes_on;
        outlook->all_ended[i] *= 1 - goes_on;
    }
    outlook->rows++;
}

static Outlook foresee(const Forecast *forecast) {
    double horizon = 0;
    for (size_t i = 0; i < forecast->rows.count; i++) {
        horizon = fmax(horizon, tokens_allowed(forecast->rows.items[i]));
    }
    Outlook outlook = {0};
    for (int i = 0; i < STRETCHES; i++) {
        outlook.stretch_ends[i + 1] = horizon * pow((i + 1.0) / STRETCHES, 2);
        outlook.all_ended[i] = 1;
    }
    Survival survival = estimate_survival(forecast);
    for (size_t i = 0; i < forecast->rows.count; i++) {
        if (tokens_allowed(forecast->rows.items[i]) > 0) {
            foresee_row(&survival, forecast->rows.items[i], &outlook);
        }
    }
    return outlook;
}

static double decode_step(const Forecast *forecast, double rows) {
    return overlap(forecast, rows * (forecast->token_work + forecast->target_work));
}

/* Of the steps until the last answer ends, if they are shared with `copies` times as many rows. */
static double draining_work(const Forecast *forecast, const Outlook *outlook, double copies) {
    double work = 0;
    for (int i = 0; i < STRETCHES && outlook->all_ended[i] < 1; i++) {
        double chance = 1 - outlook->all_ended[i];
        double steps = chance * (outlook->stretch_ends[i + 1] - outlook->stretch_ends[i]);
        work += steps * decode_step(forecast, copies * outlook->going[i] / chance);
    }
    return work / copies;
}

/* How many rows like those under way would run at once. */
static double full_batch(const Forecast *forecast, const Outlook *outlook) {
    const SchedulerOptions *options = &forecast->options;
    int64_t mean_length = llround(outlook->pairs / fmax(outlook->tokens, 1)) + 1;
    double rows_in_cache =
        options->cache_blocks / (double)state_row_blocks(&options->state, mean_length);
    return fmax(fmin(options->limits.slots, rows_in_cache), outlook->rows);
}

Standing forecast_standing(const Forecast *forecast, bool input_has_ended) {
    Outlook outlook = foresee(forecast);
    double decoding = draining_work(forecast, &outlook, 1);
    double ending = 0;
    if (outlook.rows > 0 && !input_has_ended) {
        double batch = full_batch(forecast, &outlook);
        if (forecast->options.refill) {
            double in_full_steps = outlook.tokens / batch * decode_step(forecast, batch);
            ending = fmax(decoding - in_full_steps, 0);
            decoding = in_full_steps;
        } else if (!forecast->is_decoding) {
            decoding = draining_work(forecast, &outlook, batch / outlook.rows);
        }
    }
    double work_left = fmax(forecast->given_tokens_left, 0) * forecast->given_token_work +
                       outlook.pairs * forecast->generated_pair_work + decoding;
    double unit = forecast->planned_work / fmax(forecast->work_done + work_left, 1);
    return (Standing){.done = forecast->work_done * unit, .ending = ending * unit};
}
