/* select() against the CPU's. A target's input picks one column of the head, and 1/256 of the next,
 * so the logits are the same exact numbers on both back ends and every id must agree. */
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
    CLUMPED,  /* the best ids are all alike modulo 64 */
    INFINITE, /* in one logit */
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

static const Case cases[] = {
    {9001, 20, 1},   {101, 0, 1},   {101, 101, 1},     {101, 64, 15}, /* two chunks */
    {128256, 64, 1}, {50257, 1, 2}, {151936, 1024, 1}, {2500, 1024, 1}, {32003, 0, 1},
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
        normed[pattern][2 * pattern + 1] = 0x1p-8F;
        for (int64_t i = 0; i < rig_id_count(rig); i++) {
            int32_t id = rig_first_id(rig) + (int32_t)i;
            float *pair = head + i * WIDTH + 2 * pattern;
            pair[0] = coarse_logit((Pattern)pattern, id, rig->geometry.vocab_size);
            pair[1] = fine_logit((Pattern)pattern, id, rig->geometry.vocab_size);
        }
    }
    selection->head = rig_matrix(rig, rig_id_count(rig), WIDTH, head);
    selection->normed = rig_tensor(rig, rig->type, PATTERNS * WIDTH, &normed[0][0]);
    free(head);
}

static Selection compute(Side side, Case one) {
    int32_t per_pattern = KINDS * one.repeats;
    int32_t count = PATTERNS * per_pattern;
    Geometry geometry = {.hidden_size = WIDTH,
                         .vocab_size = one.vocab_size,
                         .top_count = one.top_count,
                         .max_targets = count,
                         .slots = count};
    Selection selection = {.rig = rig_open(side, TYPE_BFLOAT16, geometry, false),
                           .count = rig_shard() == 0 ? count : 0,
                           .width = one.top_count ? one.top_count : one.vocab_size};
    make_operands(&selection);
    Step step = step_create(&selection.rig.geometry);
    step_add_span(&step, 0, PATTERNS, NULL, NULL);
    for (int32_t i = 0; i < count; i++) {
        uint64_t key = random_key(7, (uint64_t)i);
        bool is_given = i % KINDS == KINDS - 1;
        step.targets[step.target_count++] =
            (StepTarget){.key = key,
                         .source = i / per_pattern,
                         .token = is_given ? (int32_t)(key % (uint64_t)one.vocab_size) : NO_TOKEN,
                         .slot = i,
                         .sampling = samplings[is_given ? 12 : i % KINDS]};
    }
    StepResults results = rig_run(&selection.rig, &step, run_select, &selection);
    if (selection.count) {
        size_t values = (size_t)(count * selection.width);
        selection.summaries = duplicate(results.summaries, (size_t)count * sizeof(TargetSummary));
        selection.ids = one.top_count ? duplicate(results.top_ids, values * sizeof(int32_t)) : NULL;
        selection.logprobs = duplicate(results.logprobs, values * sizeof(float));
    }
    step_free(&step);
    rig_close(&selection.rig);
    return selection;
}

static void selection_free(Selection *selection) {
    free(selection->summaries);
    free(selection->ids);
    free(selection->logprobs);
}

static void expect_logprob(const char *name, int64_t target, float value, float expected) {
    expect(value == expected || fabsf(value - expected) <= 2e-5F + 3e-7F * fabsf(expected),
           "target %ld: %s is %.9g, not %.9g", target, name, value, expected);
}

START_TEST(selection_matches_the_cpu) {
    Selection expected = compute(REFERENCE, cases[_i]);
    Selection found = compute(TESTED, cases[_i]);
    for (int64_t i = 0; i < found.count; i++) {
        TargetSummary summary = found.summaries[i];
        TargetSummary wanted = expected.summaries[i];
        expect(summary.token == wanted.token, "target %ld: token %d, not %d", i, summary.token,
               wanted.token);
        bool is_infinite = i / (found.count / PATTERNS) == INFINITE;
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
    Selection few = compute(TESTED, (Case){20011, 4, 1});
    Selection many = compute(TESTED, (Case){20011, 700, 1});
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

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, selection_matches_the_cpu, 0, rig_runs_all() ? COUNT_OF(cases) : 3);
    if (rig_runs_all()) {
        tcase_add_test(tests, bits_depend_on_neither_top_count_nor_sampling);
    }
    return "select";
}
