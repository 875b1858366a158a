/* select() against the CPU's. A target's input picks one column of the head, and 1/256 of the next,
 * so the logits are the same exact numbers on both back ends and every id must agree. What
 * rounding may move is checked against float64: stored draws, normalisers and capped logits. */
#include "rig.h"

typedef enum {
    NORMAL,
    COARSE, /* many ties */
    FLAT,
    TWO_LEVELS,
    RISING,
    FALLING,
    PEAKED, /* its tail is below float32's range */
    NEGATIVE,
    CLUMPED,   /* the best ids are all alike modulo 64 */
    ISLANDS,   /* only the first id, a middle one and the last have any weight */
    INFINITE,  /* in one logit */
    UNDEFINED, /* NaN in all */
    PATTERNS,
} Pattern;

static const Sampling samplings[] = {
    {0, 0, 1, 0},        {1, 0, 1, 0},          {0.3F, 0, 1, 0},    {50, 0, 1, 0},
    {1, 1, 1, 0},        {5, 7, 1, 0},          {1, 1 << 30, 1, 0}, {1, 0, 0.9F, 0},
    {2, 0, 0.05F, 0},    {1, 0, 1e-9F, 0},      {3, 0, 1, 0.4F},    {1, 0, 1, 1},
    {4, 40, 0.5F, 0.1F}, {1e-30F, 0, 0.99F, 0}, {0, 3, 0.5F, 0.5F},
};

enum { WIDTH = 64, KINDS = COUNT_OF(samplings) + 1 }; /* the last kind has a given token */

typedef struct {
    int32_t vocab_size, top_count, repeats;
} Case;

/* What a job may add to a Case. It takes the first of all_temperatures. */
typedef struct {
    int32_t draw_count, temperature_count;
    float logit_cap;
} Extras;

static const Temperatures all_temperatures = {
    MAX_TEMPERATURES, {2, 0.01, 100, 1, 0.7, 0.05, 0.1, 0.3, 0.5, 0.9, 1.1, 1.5, 3, 4, 8, 25}};

static const Case cases[] = {
    {9001, 20, 1},   {101, 0, 1},   {101, 101, 1},     {101, 64, 15}, /* two chunks */
    {128256, 64, 1}, {50257, 1, 2}, {151936, 1024, 1}, {2500, 1024, 1}, {32003, 0, 1},
};

static const struct {
    Case sizes;
    Extras extras;
} extended_cases[] = {
    {{9001, 20, 1}, {50, 3, 0}},
    {{101, 0, 1}, {1, 0, 0}},
    {{2503, 0, 1}, {33, 2, 30}},
    {{101, 64, 15}, {7, 2, 0}}, /* two chunks */
    {{151936, 64, 1}, {MAX_DRAW_COUNT, MAX_TEMPERATURES, 0}},
    {{50257, 1, 1}, {0, 1, 0}},
    {{32768, 5, 1}, {513, 0, 0}}, /* no partial run */
    {{32003, 0, 1}, {MAX_DRAW_COUNT, 4, 0}},
    {{262147, 8, 1}, {100, 1, 30}},
    {{20011, 0, 1}, {0, 0, 2.5F}},
};

static float coarse_logit(Pattern pattern, int32_t id, int32_t vocab_size) {
    float normal = 100 * random_weight(pattern, (uint64_t)id);
    switch (pattern) {
    case COARSE:
        return roundf(normal * 2) / 2;
    case FLAT:
        return id % 2 ? 0.0F : -0.0F;
    case TWO_LEVELS:
        return id % 3 == 2 ? 1.0F : -1.0F;
    case RISING:
    case FALLING:
        return floorf((float)(pattern == RISING ? id : vocab_size - id) / 1024) / 8;
    case PEAKED:
        return id == vocab_size - 2 ? 224 : roundf(normal * 8) / 8;
    case NEGATIVE:
        return roundf(normal) - 100;
    case CLUMPED:
        return roundf(normal * 4) / 8 + (id % 64 == 5 ? 16.0F : 0);
    case ISLANDS:
        return id == 0 || id == vocab_size / 3 || id == vocab_size - 1 ? 0 : -64;
    case INFINITE:
        return id == vocab_size / 2 ? 0x1p100F : 0;
    default:
        return roundf(normal * 16) / 16;
    }
}

static float fine_logit(Pattern pattern, int32_t id, int32_t vocab_size) {
    if (pattern == RISING || pattern == FALLING) {
        return floorf((float)((pattern == RISING ? id : vocab_size - id) % 1024) / 4) / 8;
    }
    bool has_ties = pattern == COARSE || pattern == FLAT || pattern == TWO_LEVELS;
    return has_ties ? 0 : (float)(random_key(pattern, (uint64_t)id) % 256) / 16;
}

typedef struct {
    Rig rig;
    Matrix *head;
    Tensor normed;
    int64_t count, width; /* targets, and logprobs of each */
    TargetSummary *summaries;
    int32_t *ids;
    float *logprobs;
    int32_t *draw_ids;
    float *draw_logprobs, *log_normalizers;
} Selection;

static void run_select(void *context, const DeviceStep *step) {
    const Selection *selection = context;
    selection->rig.backend->select(selection->rig.device, step, selection->normed.data,
                                   selection->head);
}

static void make_operands(Selection *selection) {
    const Rig *rig = &selection->rig;
    float *head = NEW_ARRAY(float, (int64_t)rig_id_count(rig) * WIDTH);
    float normed[PATTERNS][WIDTH] = {0};
    for (int64_t pattern = 0; pattern < PATTERNS; pattern++) {
        normed[pattern][2 * pattern] = pattern == INFINITE ? 0x1p100F : 1;
        normed[pattern][2 * pattern + 1] = pattern == UNDEFINED ? NAN : 0x1p-8F;
        for (int64_t i = 0; i < rig_id_count(rig); i++) {
            int32_t id = rig_first_id(rig) + (int32_t)i;
            float *pair = head + i * WIDTH + 2 * pattern;
            pair[0] = coarse_logit((Pattern)pattern, id, rig->blueprint.head.vocab_size);
            pair[1] = fine_logit((Pattern)pattern, id, rig->blueprint.head.vocab_size);
        }
    }
    selection->head = rig_matrix(rig, USE_HEAD, rig_id_count(rig), WIDTH, head);
    selection->normed = rig_tensor(rig, rig->type, PATTERNS * WIDTH, &normed[0][0]);
    free(head);
}

static uint64_t target_key(int64_t target) {
    return random_key(7, (uint64_t)target);
}

/* Of `count` ids or floats. */
static void *new_words(int64_t count) {
    return count ? allocate((size_t)count, 4) : NULL;
}

static void copy_rows(void *to, const void *from, int64_t first, int64_t count, int64_t words) {
    if (to) {
        memcpy((char *)to + first * words * 4, from, (size_t)(count * words * 4));
    }
}

static void run_targets(Selection *selection, Step step, int32_t first, int32_t count) {
    const Report *report = &selection->rig.blueprint.report;
    step.targets += first;
    step.target_count = count;
    StepResults results = rig_run(&selection->rig, &step, run_select, selection);
    copy_rows(selection->summaries, results.summaries, first, count, sizeof(TargetSummary) / 4);
    copy_rows(selection->ids, results.top_ids, first, count, report->top_count);
    copy_rows(selection->logprobs, results.logprobs, first, count, selection->width);
    copy_rows(selection->draw_ids, results.draw_ids, first, count, report->draw_count);
    copy_rows(selection->draw_logprobs, results.draw_logprobs, first, count, report->draw_count);
    copy_rows(selection->log_normalizers, results.log_normalizers, first, count,
              report->temperatures.count);
}

static Selection compute_in_steps(Side side, Case one, Extras extras, int32_t step_targets) {
    int32_t per_pattern = KINDS * one.repeats;
    int32_t count = PATTERNS * per_pattern;
    Blueprint blueprint = {.hidden_size = WIDTH,
                           .head = {.vocab_size = one.vocab_size, .logit_cap = extras.logit_cap},
                           .report = {.top_count = one.top_count,
                                      .draw_count = extras.draw_count,
                                      .temperatures = all_temperatures},
                           .limits = {.max_targets = count, .slots = count}};
    blueprint.report.temperatures.count = extras.temperature_count;
    Selection selection = {.rig = rig_open(side, TYPE_BFLOAT16, blueprint, false),
                           .count = rig_shard() == 0 ? count : 0,
                           .width = one.top_count ? one.top_count : one.vocab_size};
    make_operands(&selection);
    Step step = step_create(&selection.rig.blueprint);
    step_add_span(&step, 0, PATTERNS, NULL, NULL);
    for (int32_t i = 0; i < count; i++) {
        uint64_t key = target_key(i);
        bool is_given = i % KINDS == KINDS - 1;
        step.targets[step.target_count++] =
            (StepTarget){.key = key,
                         .source = i / per_pattern,
                         .token = is_given ? (int32_t)(key % (uint64_t)one.vocab_size) : NO_TOKEN,
                         .slot = i,
                         .sampling = samplings[is_given ? 12 : i % KINDS]};
    }
    selection.summaries = new_words(selection.count * (int64_t)sizeof(TargetSummary) / 4);
    selection.ids = new_words(selection.count * one.top_count);
    selection.logprobs = new_words(selection.count * selection.width);
    selection.draw_ids = new_words(selection.count * extras.draw_count);
    selection.draw_logprobs = new_words(selection.count * extras.draw_count);
    selection.log_normalizers = new_words(selection.count * extras.temperature_count);
    for (int32_t first = 0; first < count; first += MIN(step_targets, count)) {
        run_targets(&selection, step, first, MIN(step_targets, count - first));
    }
    step_free(&step);
    rig_close(&selection.rig);
    return selection;
}

static Selection compute(Side side, Case one, Extras extras) {
    return compute_in_steps(side, one, extras, INT32_MAX);
}

static void selection_free(Selection *selection) {
    free(selection->summaries);
    free(selection->ids);
    free(selection->logprobs);
    free(selection->draw_ids);
    free(selection->draw_logprobs);
    free(selection->log_normalizers);
}

static void expect_near(const char *name, int64_t target, double value, double expected,
                        double allowed) {
    expect(value == expected || fabs(value - expected) <= allowed,
           "target %ld: %s is %.9g, not %.9g", target, name, value, expected);
}

static double logprob_error(double logprob) {
    return 2e-5 + 3e-7 * fabs(logprob);
}

static void expect_logprob(const char *name, int64_t target, float value, float expected) {
    expect_near(name, target, value, expected, logprob_error(expected));
}

START_TEST(selection_matches_the_cpu) {
    Selection expected = compute(REFERENCE, cases[_i], (Extras){0});
    Selection found = compute(TESTED, cases[_i], (Extras){0});
    for (int64_t i = 0; i < found.count; i++) {
        TargetSummary summary = found.summaries[i];
        TargetSummary wanted = expected.summaries[i];
        expect(summary.token == wanted.token, "target %ld: token %d, not %d", i, summary.token,
               wanted.token);
        bool is_infinite = i / (found.count / PATTERNS) >= INFINITE;
        expect((summary.token == NO_TOKEN) == is_infinite, "target %ld: finite or not", i);
        if (is_infinite) {
            continue;
        }
        expect_logprob("the logprob", i, summary.logprob, wanted.logprob);
        expect_logprob("the entropy", i, summary.entropy, wanted.entropy);
        int64_t first = i * found.width;
        if (found.ids) {
            expect_logprob("the tail", i, summary.tail_logprob, wanted.tail_logprob);
            expect_same_bits("ids", found.ids + first, expected.ids + first, found.width);
        }
        for (int64_t at = first; at < first + found.width; at++) {
            expect_logprob("an entry", i, found.logprobs[at], expected.logprobs[at]);
        }
    }
    selection_free(&found);
    selection_free(&expected);
}
END_TEST

START_TEST(bits_depend_on_neither_top_count_nor_sampling) {
    Selection few = compute(TESTED, (Case){20011, 4, 1}, (Extras){0});
    Selection many = compute(TESTED, (Case){20011, 700, 1}, (Extras){0});
    for (int64_t i = 0; i < few.count / PATTERNS * INFINITE; i++) {
        expect_same_bits("token, logprob and entropy", &few.summaries[i], &many.summaries[i], 3);
        expect_same_bits("ids", few.ids + i * 4, many.ids + i * 700, 4);
        expect_same_bits("logprobs", few.logprobs + i * 4, many.logprobs + i * 700, 4);
        int64_t greedy = i / KINDS * KINDS;
        expect_same_bits("logprobs under sampling", many.logprobs + i * 700,
                         many.logprobs + greedy * 700, 700);
        expect_same_bits("the tail under sampling", &many.summaries[i].tail_logprob,
                         &many.summaries[greedy].tail_logprob, 1);
    }
    selection_free(&many);
    selection_free(&few);
}
END_TEST

/* Half of a float32's last place, as a share of it at most. */
#define ROUNDING 0x1p-24

/* A sum of weights as a multiple of the best token's, and the most that a back end's may differ. */
typedef struct {
    double value, error;
} Weight;

/* A pattern in float64. */
typedef struct {
    int32_t vocab_size;
    double *gaps;     /* each logit less the best */
    double gap_error; /* from the cap */
    double *before;   /* [vocab_size + 1]: the weight of all lower ids */
    Weight total, tempered[MAX_TEMPERATURES];
} Exact;

/* The exponential is within 2 ulp, its argument is rounded up to four times, and the integer drops
 * less than a unit. The best logit's weight is exact, so a flat row has no margin at all. */
static Weight total_weight(const Exact *exact, double temperature) {
    Weight total = {0};
    for (int32_t id = 0; id < exact->vocab_size; id++) {
        double exponent = exact->gaps[id] / temperature;
        double weight = exp(exponent);
        total.value += weight;
        total.error += weight * expm1(exact->gap_error / temperature);
        if (exponent < 0) {
            total.error += weight * (4 - 4 * exponent) * ROUNDING + 1 / BEST_TOKEN_WEIGHT;
        }
    }
    return total;
}

static Exact exact_create(Pattern pattern, const Blueprint *blueprint) {
    const int32_t size = blueprint->head.vocab_size;
    const double cap = blueprint->head.logit_cap;
    /* Each of a gap's two logits has a quotient, a tanh within 2 ulp and a product. */
    Exact exact = {.vocab_size = size,
                   .gaps = NEW_ARRAY(double, size),
                   .gap_error = 2 * 6 * ROUNDING * cap,
                   .before = NEW_ARRAY(double, size + 1)};
    double best = -INFINITY;
    for (int32_t id = 0; id < size; id++) {
        double logit = coarse_logit(pattern, id, size) + fine_logit(pattern, id, size) * 0x1p-8;
        exact.gaps[id] = cap != 0 ? cap * tanh(logit / cap) : logit;
        best = fmax(best, exact.gaps[id]);
    }
    for (int32_t id = 0; id < size; id++) {
        exact.gaps[id] -= best;
        exact.before[id + 1] = exact.before[id] + exp(exact.gaps[id]);
    }
    exact.total = total_weight(&exact, 1);
    for (int32_t i = 0; i < blueprint->report.temperatures.count; i++) {
        exact.tempered[i] = total_weight(&exact, blueprint->report.temperatures.values[i]);
    }
    return exact;
}

static bool expect_token(const Exact *exact, const char *name, int64_t target, int32_t id,
                         float logprob) {
    if (id < 0 || id >= exact->vocab_size) {
        expect(false, "target %ld: %s has id %d", target, name, id);
        return false;
    }
    double expected = exact->gaps[id] - log(exact->total.value);
    expect_near(name, target, logprob, expected, logprob_error(expected) + exact->gap_error);
    return true;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static void expect_draws(const Exact *exact, const Selection *found, int64_t target) {
    const int32_t count = found->rig.blueprint.report.draw_count;
    double points[MAX_DRAW_COUNT];
    for (int32_t i = 0; i < count; i++) {
        points[i] =
            (double)random_key(target_key(target), (uint64_t)i) * 0x1p-64 * exact->total.value;
    }
    qsort(points, (size_t)count, sizeof *points, compare_doubles);
    /* The point and a boundary each move by at most the total's error, and the point is floored. */
    const double margin = 2 * exact->total.error + 1 / BEST_TOKEN_WEIGHT;
    for (int32_t i = 0; i < count; i++) {
        const int64_t at = target * count + i;
        const int32_t id = found->draw_ids[at];
        if (!expect_token(exact, "a draw", target, id, found->draw_logprobs[at])) {
            continue;
        }
        expect(i == 0 || found->draw_ids[at - 1] <= id, "target %ld: draw %d is out of order",
               target, i);
        expect(points[i] >= exact->before[id] - margin &&
                   points[i] <= exact->before[id + 1] + margin,
               "target %ld: draw %d is id %d, from %.12g to %.12g, but its point is %.12g", target,
               i, id, exact->before[id], exact->before[id + 1], points[i]);
    }
}

/* A normaliser belongs to the logprobs as they are reported, so it starts from their best. */
static void expect_normalizers(const Exact *exact, const Selection *found, int64_t target) {
    const Temperatures *temperatures = &found->rig.blueprint.report.temperatures;
    double best = -INFINITY;
    for (int64_t i = 0; i < found->width; i++) {
        best = fmax(best, found->logprobs[target * found->width + i]);
    }
    for (int32_t i = 0; i < temperatures->count; i++) {
        Weight total = exact->tempered[i];
        double shift = best / temperatures->values[i];
        double expected = log(total.value) + shift;
        expect_near("a normaliser", target,
                    found->log_normalizers[target * temperatures->count + i], expected,
                    -log1p(-total.error / total.value) + ROUNDING * (fabs(shift) + fabs(expected)));
    }
}

static void expect_exact(const Exact *exact, const Selection *found, int64_t target) {
    const TargetSummary *summary = &found->summaries[target];
    expect_token(exact, "the token", target, summary->token, summary->logprob);
    for (int64_t i = 0; i < found->width; i++) {
        int64_t at = target * found->width + i;
        expect_token(exact, "an entry", target, found->ids ? found->ids[at] : (int32_t)i,
                     found->logprobs[at]);
    }
    expect_draws(exact, found, target);
    expect_normalizers(exact, found, target);
}

START_TEST(draws_normalizers_and_caps_match_float64) {
    Selection found = compute(TESTED, extended_cases[_i].sizes, extended_cases[_i].extras);
    const int64_t per_pattern = found.count / PATTERNS;
    for (int64_t first = 0; first < per_pattern * INFINITE; first += per_pattern) {
        Exact exact = exact_create((Pattern)(first / per_pattern), &found.rig.blueprint);
        for (int64_t target = first; target < first + per_pattern; target++) {
            expect_exact(&exact, &found, target);
        }
        free(exact.gaps);
        free(exact.before);
    }
    for (int64_t target = per_pattern * INFINITE; target < found.count; target++) {
        expect(found.summaries[target].token == NO_TOKEN, "target %ld passed for finite", target);
    }
    selection_free(&found);
}
END_TEST

START_TEST(draws_and_normalizers_change_no_other_bits) {
    enum { TOP = 20, DRAWS = 40, TEMPERATURES = 5 };
    const Case sizes = {20011, TOP, 1};
    Selection plain = compute(TESTED, sizes, (Extras){0});
    Selection drawn = compute(TESTED, sizes, (Extras){DRAWS, 0, 0});
    Selection tempered = compute(TESTED, sizes, (Extras){0, TEMPERATURES, 0});
    Selection both = compute(TESTED, sizes, (Extras){DRAWS, TEMPERATURES, 0});
    const int64_t finite = both.count / PATTERNS * INFINITE;
    expect_same_bits("summaries", both.summaries, plain.summaries,
                     finite * (int64_t)sizeof(TargetSummary) / 4);
    expect_same_bits("ids", both.ids, plain.ids, finite * TOP);
    expect_same_bits("logprobs", both.logprobs, plain.logprobs, finite * TOP);
    expect_same_bits("draws", both.draw_ids, drawn.draw_ids, finite * DRAWS);
    expect_same_bits("their logprobs", both.draw_logprobs, drawn.draw_logprobs, finite * DRAWS);
    expect_same_bits("normalisers", both.log_normalizers, tempered.log_normalizers,
                     finite * TEMPERATURES);
    selection_free(&both);
    selection_free(&tempered);
    selection_free(&drawn);
    selection_free(&plain);
}
END_TEST

/* A step of few targets takes each row in pieces, and the more of them the fewer it has. */
START_TEST(bits_do_not_depend_on_the_targets_in_a_step) {
    enum { TOP = 64, DRAWS = 8 };
    static const int32_t vocab_sizes[] = {128256, 8193, 73735};
    static const int32_t step_targets[] = {16, 41};
    const Case sizes = {vocab_sizes[_i], TOP, 1};
    const Extras extras = {_i == 2 ? DRAWS : 0, 0, 0};
    Selection all = compute(TESTED, sizes, extras);
    const int64_t finite = all.count / PATTERNS * INFINITE;
    for (size_t i = 0; i < COUNT_OF(step_targets); i++) {
        Selection few = compute_in_steps(TESTED, sizes, extras, step_targets[i]);
        expect_same_bits("summaries", few.summaries, all.summaries,
                         all.count * (int64_t)sizeof(TargetSummary) / 4);
        expect_same_bits("ids", few.ids, all.ids, finite * TOP);
        expect_same_bits("logprobs", few.logprobs, all.logprobs, finite * TOP);
        expect_same_bits("draws", few.draw_ids, all.draw_ids, finite * extras.draw_count);
        selection_free(&few);
    }
    selection_free(&all);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, selection_matches_the_cpu, 0, rig_runs_all() ? COUNT_OF(cases) : 3);
    tcase_add_loop_test(tests, draws_normalizers_and_caps_match_float64, 0,
                        rig_runs_all() ? COUNT_OF(extended_cases) : 3);
    if (rig_runs_all()) {
        tcase_add_test(tests, draws_and_normalizers_change_no_other_bits);
        tcase_add_test(tests, bits_depend_on_neither_top_count_nor_sampling);
        tcase_add_loop_test(tests, bits_do_not_depend_on_the_targets_in_a_step, 0, 3);
    }
    return "select";
}
