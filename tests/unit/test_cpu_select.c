/* select on logits that the tests choose, against a sort and sums in double precision. */
#include <float.h>

#include "cpu_rig.h"
#include "llmbatch/base/random.h"
#include "members.h"

static const Sampling unfiltered = {.temperature = 1, .top_p = 1};

/* A target's `source` is its row of `logits`. */
typedef struct {
    int set, threads, shards;
    int32_t vocab_size, top_count, rows, target_count;
    int32_t draw_count;
    Temperatures temperatures;
    const float *logits;
    StepTarget *targets;
    ResultArrays results; /* filled by run_select() */
} Trial;

typedef struct {
    Device *device;
    float *normed;
    Matrix *head;
} Call;

static void call_select(void *context, const DeviceStep *step) {
    const Call *call = context;
    cpu_backend()->select(call->device, step, call->normed, call->head);
}

/* Twice the identity times half the logits. An infinity comes from overflow and a NaN from the
 * input, since either among the weights would spoil every row. */
static Call make_logits(const Trial *trial, Device *device) {
    Call call = {.device = device, .normed = NEW_ARRAY(float, trial->rows * trial->rows)};
    float *head = NEW_ARRAY(float, device->id_count * trial->rows);
    for (int row = 0; row < trial->rows; row++) {
        call.normed[row * trial->rows + row] = 2;
        for (int i = 0; i < device->id_count; i++) {
            float logit = trial->logits[row * trial->vocab_size + device->first_id + i];
            head[i * trial->rows + row] = isfinite(logit) ? logit / 2 : copysignf(FLT_MAX, logit);
            call.normed[row * trial->rows + row] *= isnan(logit) ? NAN : 1;
        }
    }
    call.head = rig_matrix(device, USE_HEAD, head, device->id_count, trial->rows, TYPE_FLOAT32);
    free(head);
    return call;
}

static int64_t logprob_count(const Trial *trial) {
    return trial->top_count > 0 ? trial->top_count : trial->vocab_size;
}

static void select_as_member(Group *group, void *context) {
    Trial *trial = context;
    size_t targets = (size_t)trial->target_count;
    Device *device = rig_open(trial->set, trial->threads, group,
                              (Blueprint){.hidden_size = trial->rows,
                                          .head.vocab_size = trial->vocab_size,
                                          .report = {.top_count = trial->top_count,
                                                     .draw_count = trial->draw_count,
                                                     .temperatures = trial->temperatures},
                                          .limits = {.max_tokens = trial->rows,
                                                     .max_targets = trial->target_count,
                                                     .slots = trial->target_count}});
    Call call = make_logits(trial, device);
    StepSpan span = {.token_count = trial->rows};
    Step step = {.token_count = trial->rows,
                 .span_count = 1,
                 .target_count = trial->target_count,
                 .tokens = NEW_ARRAY(int32_t, trial->rows),
                 .spans = &span,
                 .targets = trial->targets};
    memset(device->work.slots, 0xff, targets * sizeof(int32_t));
    StepResults results = rig_run(device, &step, call_select, &call);
    if (group_index(group) == 0) {
        trial->results = (ResultArrays){
            duplicate(results.summaries, targets * sizeof(TargetSummary)),
            duplicate(results.top_ids, targets * (size_t)trial->top_count * sizeof(int32_t)),
            duplicate(results.logprobs, targets * (size_t)logprob_count(trial) * sizeof(float)),
            duplicate(results.draw_ids, targets * (size_t)trial->draw_count * sizeof(int32_t)),
            duplicate(results.draw_logprobs, targets * (size_t)trial->draw_count * sizeof(float)),
            duplicate(results.log_normalizers,
                      targets * (size_t)trial->temperatures.count * sizeof(float)),
            NULL};
    }
    (void)group_minimum(group, 0); /* waits for member 0's results */
    for (size_t i = 0; i < targets; i++) {
        int32_t drawn = MAX(trial->results.summaries[i].token, 0);
        assert_that(device->work.slots[i] == (trial->targets[i].token == NO_TOKEN ? drawn : -1));
    }
    cpu_backend()->close(device);
    free(step.tokens), free(call.normed);
}

static void free_results(Trial *trial) {
    free(trial->results.summaries), free(trial->results.top_ids), free(trial->results.logprobs);
    free(trial->results.draw_ids), free(trial->results.draw_logprobs);
    free(trial->results.log_normalizers);
}

static void run_select(Trial *trial) {
    free_results(trial);
    members_run(MAX(trial->shards, 1), select_as_member, trial);
}

/* Draws spread evenly over the rows. */
static StepTarget *make_targets(const Trial *trial, Sampling sampling) {
    StepTarget *targets = NEW_ARRAY(StepTarget, trial->target_count);
    for (int32_t i = 0; i < trial->target_count; i++) {
        targets[i] = (StepTarget){.key = random_key(5, (uint64_t)i),
                                  .source = i * trial->rows / trial->target_count,
                                  .token = NO_TOKEN,
                                  .slot = i,
                                  .sampling = sampling};
    }
    return targets;
}

typedef struct {
    float logit;
    int32_t id;
} Token;

static int compare_tokens(const void *first, const void *second) {
    const Token *a = first;
    const Token *b = second;
    return a->logit == b->logit ? a->id - b->id : a->logit > b->logit ? -1 : 1;
}

static double log_mass(const Token *sorted, int32_t count, double temperature) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        sum += exp(((double)sorted[i].logit - sorted[0].logit) / temperature);
    }
    return count > 0 ? sorted[0].logit / temperature + log(sum) : -INFINITY;
}

/* Whether top-p leaves a token depends on the mass strictly above it. */
static int32_t count_kept(const Token *sorted, int32_t count, Sampling sampling) {
    int32_t kept = sampling.top_k > 0 ? MIN(sampling.top_k, count) : count;
    while (kept < count && sorted[kept].logit == sorted[kept - 1].logit) {
        kept++;
    }
    double total = log_mass(sorted, kept, sampling.temperature);
    double above = 0;
    for (int32_t i = 1; i < kept; i++) {
        above += exp((double)sorted[i - 1].logit / sampling.temperature - total);
        double ratio = exp(((double)sorted[i].logit - sorted[0].logit) / sampling.temperature);
        bool crossed = sampling.top_p < 1 && above >= sampling.top_p;
        if (sorted[i].logit < sorted[i - 1].logit && (crossed || ratio < sampling.min_p)) {
            return i;
        }
    }
    return kept;
}

static int32_t expected_token(const Token *sorted, int32_t count, const StepTarget *target) {
    if (target->token != NO_TOKEN || target->sampling.temperature == 0) {
        return target->token != NO_TOKEN ? target->token : sorted[0].id;
    }
    Token winner = {-INFINITY, 0};
    for (int32_t i = count_kept(sorted, count, target->sampling); i-- > 0;) {
        float noise = gumbel_noise(random_uniform(target->key, (uint32_t)sorted[i].id));
        Token noisy = {sorted[i].logit / target->sampling.temperature + noise, sorted[i].id};
        winner = compare_tokens(&noisy, &winner) < 0 ? noisy : winner;
    }
    return winner.id;
}

#define assert_logprob(value, expected)                                                            \
    assert_near(value, expected, 3e-7 + FLT_EPSILON * fmin(fabs(expected), FLT_MAX))

static int compare_doubles(const void *first, const void *second) {
    return (*(const double *)first > *(const double *)second) -
           (*(const double *)first < *(const double *)second);
}

/* Each draw's point lies in its token's stretch of the cumulative distribution. */
static void check_draws(const Trial *trial, int32_t index, const float *logits, double total) {
    double points[MAX_DRAW_COUNT];
    for (int32_t i = 0; i < trial->draw_count; i++) {
        points[i] = (double)random_key(trial->targets[index].key, (uint64_t)i) * 0x1p-64;
    }
    qsort(points, (size_t)trial->draw_count, sizeof *points, compare_doubles);
    double below = 0;
    for (int32_t i = 0, id = 0; i < trial->draw_count; i++) {
        int32_t drawn = trial->results.draw_ids[index * trial->draw_count + i];
        assert_that(drawn >= id && drawn < trial->vocab_size);
        for (; id < drawn; id++) {
            below += exp(logits[id] - total);
        }
        assert_that(points[i] > below - 1e-6 && points[i] < below + exp(logits[id] - total) + 1e-6);
        assert_logprob(trial->results.draw_logprobs[index * trial->draw_count + i],
                       logits[id] - total);
    }
}

static void check_normalizers(const Trial *trial, int32_t index, const Token *sorted) {
    for (int32_t i = 0; i < trial->temperatures.count; i++) {
        double temperature = trial->temperatures.values[i];
        double sum = 0;
        double plain = 0;
        for (int32_t at = 0; at < trial->vocab_size; at++) {
            sum += exp(((double)sorted[at].logit - sorted[0].logit) / temperature);
            plain += exp((double)sorted[at].logit - sorted[0].logit);
        }
        assert_near(trial->results.log_normalizers[index * trial->temperatures.count + i],
                    log(sum) - log(plain) / temperature, 2e-6);
    }
}

static void check_target(const Trial *trial, int32_t index, const Token *sorted) {
    const float *logits = trial->logits + trial->targets[index].source * trial->vocab_size;
    const TargetSummary *summary = &trial->results.summaries[index];
    const float *logprobs = trial->results.logprobs + index * logprob_count(trial);
    double total = log_mass(sorted, trial->vocab_size, 1);
    double entropy = 0;
    for (int32_t id = 0; id < trial->vocab_size; id++) {
        entropy -= exp(logits[id] - total) * (logits[id] - total);
        if (trial->top_count == 0) {
            assert_logprob(logprobs[id], logits[id] - total);
        }
    }
    assert_that(summary->token ==
                expected_token(sorted, trial->vocab_size, &trial->targets[index]));
    assert_logprob(summary->logprob, logits[summary->token] - total);
    assert_near(summary->entropy, entropy, 1e-6);
    check_draws(trial, index, logits, total);
    check_normalizers(trial, index, sorted);
    for (int32_t i = 0; i < trial->top_count; i++) {
        assert_that(trial->results.top_ids[index * trial->top_count + i] == sorted[i].id);
        assert_logprob(logprobs[i], sorted[i].logit - total);
    }
    if (trial->top_count > 0) {
        double tail = log_mass(sorted + trial->top_count, trial->vocab_size - trial->top_count, 1);
        assert_logprob(summary->tail_logprob, tail - total);
    }
}

static void run_and_check(Trial *trial) {
    run_select(trial);
    Token *sorted = NEW_ARRAY(Token, trial->vocab_size);
    for (int32_t row = 0, index = 0; row < trial->rows; row++) {
        bool finite = true;
        for (int32_t id = 0; id < trial->vocab_size; id++) {
            sorted[id] = (Token){trial->logits[row * trial->vocab_size + id], id};
            finite = finite && isfinite(sorted[id].logit);
        }
        qsort(sorted, finite ? (size_t)trial->vocab_size : 0, sizeof *sorted, compare_tokens);
        for (; index < trial->target_count && trial->targets[index].source == row; index++) {
            if (finite) {
                check_target(trial, index, sorted);
            } else {
                assert_that(trial->results.summaries[index].token == NO_TOKEN);
            }
        }
    }
    free(sorted);
}

enum { HARD_ROWS = 11 };

static float *hard_logits(int32_t size) {
    float *logits = rig_random(1, HARD_ROWS * size, 8, TYPE_FLOAT32);
    for (int32_t id = 0; id < size; id++) {
        float *column = logits + id;
        column[1 * size] = roundf(column[1 * size] / 4); /* many ties, and zeros of both signs */
        column[2 * size] = -3;                           /* nothing but ties */
        column[3 * size] += id == size - 1 ? 300 : 0;    /* a tail below float32's range */
        column[4 * size] = (float)id / 100 - 1000;       /* rising and negative */
        column[5 * size] = 5 + column[5 * size] * 1e-6F; /* a few ulp apart */
        column[6 * size] = id == 0 ? 20 : column[6 * size] / 8; /* each lost beside the best */
    }
    logits[7 * size + size - 1] = INFINITY;
    logits[8 * size] = -INFINITY;
    logits[9 * size + size / 2] = NAN;
    return logits;
}

/* Every setting on every hard row, over more than one chunk. */
static void check_hard_rows(Trial trial) {
    static const Sampling settings[] = {
        {0, 5, 0.5F, 0.5F}, {1, 0, 1, 0},     {0.7F, 1, 1, 0},      {1.5F, 7, 1, 0},
        {1, 100000, 1, 0},  {1, 0, 0.93F, 0}, {2, 0, 1e-9F, 0},     {3, 20, 0.61F, 0},
        {1, 0, 1, 1},       {2, 0, 1, 0.3F},  {4, 25, 0.81F, 0.4F}, {1e-4F, 0, 0.93F, 0},
    };
    enum { GIVEN = 2, PER_ROW = COUNT_OF(settings) + GIVEN };
    float *logits = hard_logits(trial.vocab_size);
    trial.logits = logits;
    trial.draw_count = trial.top_count == 1 ? 0 : 40;
    trial.temperatures = (Temperatures){trial.top_count == 12 ? 0 : 3, {0.5, 1, 4}};
    trial.rows = HARD_ROWS;
    trial.target_count = HARD_ROWS * PER_ROW;
    trial.targets = make_targets(&trial, unfiltered);
    for (int32_t i = 0; i < trial.target_count; i++) {
        if (i % PER_ROW < GIVEN) {
            trial.targets[i].token = i % PER_ROW * (trial.vocab_size - 1);
        } else {
            trial.targets[i].sampling = settings[i % PER_ROW - GIVEN];
        }
    }
    run_and_check(&trial);
    free_results(&trial);
    free(trial.targets), free(logits);
}

static const int32_t sizes[][2] = {{1, 1}, {27, 27}, {27, 12}, {531, 0}, {531, 1}, {1100, 1024}};

START_TEST(select_matches_double_precision) {
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        check_hard_rows(
            (Trial){.set = _i, .threads = 2, .vocab_size = sizes[i][0], .top_count = sizes[i][1]});
    }
}
END_TEST

START_TEST(sharded_select_matches_double_precision) {
    for (size_t i = 1; i < COUNT_OF(sizes); i++) {
        for (int shards = 2; shards <= 4; shards += 2) {
            check_hard_rows(
                (Trial){.shards = shards, .vocab_size = sizes[i][0], .top_count = sizes[i][1]});
        }
    }
}
END_TEST

START_TEST(a_large_vocabulary_loses_no_mass) {
    Trial trial = {.vocab_size = 150001, .top_count = 64, .rows = 1, .target_count = 2};
    trial.draw_count = MAX_DRAW_COUNT;
    trial.temperatures = (Temperatures){2, {1, 3}};
    float *logits = rig_random(1, trial.vocab_size, 0.5F, TYPE_FLOAT32);
    logits[3] = 17.5F; /* each of the others is under half an ulp of it */
    trial.logits = logits;
    trial.targets = make_targets(&trial, (Sampling){.temperature = 3, .top_p = 0.9F});
    run_and_check(&trial);
    free_results(&trial);
    free(trial.targets), free(logits);
}
END_TEST

START_TEST(bits_do_not_depend_on_top_count_sampling_threads_or_instruction_set) {
    enum { SIZE = 777, ROWS = 7 };
    float *logits = hard_logits(SIZE);
    Trial all = {rig_set_is_fused(_i) ? 0 : _i, 1, 1, SIZE, 0, ROWS, ROWS, .logits = logits};
    all.targets = make_targets(&all, (Sampling){.top_p = 1});
    run_select(&all);
    for (int32_t top_count = 1; top_count < SIZE; top_count *= 9) {
        Trial top = {_i, 3, 1, SIZE, top_count, ROWS, 3 * ROWS, .logits = logits};
        top.targets = make_targets(&top, (Sampling){0.6F, 50, 0.9F, 0.01F});
        run_select(&top);
        for (int32_t i = 0; i < top.target_count; i++) {
            const TargetSummary *summary = &top.results.summaries[i];
            const float *expected = all.results.logprobs + i / 3 * SIZE;
            assert_that(same_bits(&summary->logprob, &expected[summary->token], 1));
            assert_that(same_bits(&summary->entropy, &all.results.summaries[i / 3].entropy, 1));
            for (int32_t at = i * top_count; at < (i + 1) * top_count; at++) {
                assert_that(
                    same_bits(&top.results.logprobs[at], &expected[top.results.top_ids[at]], 1));
            }
        }
        free_results(&top);
        free(top.targets);
    }
    free_results(&all);
    free(all.targets), free(logits);
}
END_TEST

/* Probabilities in twentieths, and the weights that the filters must leave. */
static const float twentieths[] = {2, 8, 1, 4, 2, 3};
static const struct {
    Sampling sampling;
    double weights[COUNT_OF(twentieths)];
} frequency_cases[] = {
    {{1, 0, 1, 0}, {2, 8, 1, 4, 2, 3}},
    {{0.5F, 0, 1, 0}, {4, 64, 1, 16, 4, 9}},
    {{1, 3, 1, 0}, {0, 8, 0, 4, 0, 3}},
    {{1, 4, 1, 0}, {2, 8, 0, 4, 2, 3}}, /* the fourth ties with the fifth */
    {{1, 0, 0.5999F, 0}, {0, 8, 0, 4, 0, 0}},
    {{1, 0, 0.6001F, 0}, {0, 8, 0, 4, 0, 3}},
    {{1, 3, 0.79F, 0}, {0, 8, 0, 4, 0, 0}}, /* of the 15 that top-k left */
    {{1, 0, 1, 0.3749F}, {0, 8, 0, 4, 0, 3}},
    {{1, 0, 1, 0.3751F}, {0, 8, 0, 4, 0, 0}},
    {{0.5F, 0, 1, 0.2F}, {0, 64, 0, 16, 0, 0}}, /* after the temperature */
};

START_TEST(draws_follow_the_filtered_distribution) {
    enum { SIZE = COUNT_OF(twentieths), DRAWS = 4000 };
    float logits[SIZE];
    double total = 0;
    for (int id = 0; id < SIZE; id++) {
        logits[id] = logf(twentieths[id]) - 1;
        total += frequency_cases[_i].weights[id];
    }
    Trial trial = {0, 1, 1, SIZE, 1, 1, DRAWS, .logits = logits};
    trial.targets = make_targets(&trial, frequency_cases[_i].sampling);
    run_select(&trial);
    int counts[SIZE] = {0};
    for (int i = 0; i < DRAWS; i++) {
        counts[trial.results.summaries[i].token]++;
    }
    for (int id = 0; id < SIZE; id++) {
        double share = frequency_cases[_i].weights[id] / total;
        assert_near(counts[id], DRAWS * share, 4 * sqrt(DRAWS * share * (1 - share)));
    }
    free_results(&trial);
    free(trial.targets);
}
END_TEST

START_TEST(exp_is_within_two_ulp) {
    enum { RUN = 256 };
    for (uint32_t bits = 0; bits < float_to_bits(87); bits += RUN * 1021) {
        float values[RUN];
        for (uint32_t i = 0; i < RUN; i++) {
            values[i] = -float_from_bits(MIN(bits + i * 1021, float_to_bits(87)));
        }
        float *powers = duplicate(values, sizeof values);
        cpu_kernels(_i)->exponentiate(powers, RUN, 0, 1);
        for (int i = 0; i < RUN; i++) {
            double expected = exp((double)values[i]);
            assert_near(powers[i], expected, ldexp(2 * FLT_EPSILON, ilogb(expected)));
        }
        free(powers);
    }
    float edges[SUM_LANES] = {0, -88, -FLT_MAX, -INFINITY, NAN};
    cpu_kernels(_i)->exponentiate(edges, SUM_LANES, 0, 1);
    ck_assert(edges[0] == 1 && edges[1] == 0 && edges[2] == 0 && edges[3] == 0 && isnan(edges[4]));
}
END_TEST

START_TEST(a_total_weight_is_the_sum_of_the_weights) {
    enum { MOST = 4096 };
    float logits[MOST];
    for (int32_t i = 0; i < MOST; i++) {
        logits[i] = i % 7 == 0 ? -INFINITY : 3 - (float)(i % 5 * i) / 256;
    }
    const float temperatures[] = {0.01F, 1, 100};
    for (size_t t = 0; t < COUNT_OF(temperatures); t++) {
        float *powers = duplicate(logits, sizeof logits);
        cpu_kernels(_i)->exponentiate(powers, MOST, 3, temperatures[t]);
        uint64_t sum = 0;
        for (int32_t i = 0; i < MOST; i++) {
            sum += (uint64_t)(powers[i] * BEST_TOKEN_WEIGHT);
        }
        ck_assert_uint_eq(cpu_kernels(_i)->total_weight(logits, MOST, 3, temperatures[t]), sum);
        free(powers);
    }
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, select_matches_double_precision, 0, rig_set_count());
    tcase_add_test(tests, sharded_select_matches_double_precision);
    tcase_add_test(tests, a_large_vocabulary_loses_no_mass);
    tcase_add_loop_test(tests, bits_do_not_depend_on_top_count_sampling_threads_or_instruction_set,
                        0, rig_set_count());
    tcase_add_loop_test(tests, draws_follow_the_filtered_distribution, 0,
                        COUNT_OF(frequency_cases));
    tcase_add_loop_test(tests, exp_is_within_two_ulp, 0, rig_set_count());
    tcase_add_loop_test(tests, a_total_weight_is_the_sum_of_the_weights, 0, rig_set_count());
    return "cpu select";
}
