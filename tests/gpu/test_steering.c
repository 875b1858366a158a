/* Steered draws and query ids against the CPU's, over decode steps that follow each other, so that
 * a draw meets the token which the last one left in its slot. A row's input picks one column of the
 * head, so the logits are the same exact numbers on both back ends and every id must agree. */
#include "rig.h"

enum { WIDTH = 64, ROWS = 61, STEPS = 4, TOP = 5, QUERIES = 150, FAVOURITES = 6 };

typedef struct {
    int32_t vocab_size, most_edits;
    bool use_graphs;
} Case;

static const Case cases[] = {{101, 101, true}, {9001, 700, false}, {128256, 5000, true}};

static const Sampling samplings[] = {
    {0, 0, 1, 0},    {1, 0, 1, 0},       {0.5F, 4, 1, 0},        {1, 0, 0.7F, 0},
    {2, 0, 1, 0.3F}, {1, 1 << 30, 1, 0}, {1.5F, 40, 0.8F, 0.1F},
};

static const Penalties penalties[] = {
    {1, 0, 0}, {1.7F, 0, 0}, {1, 0.6F, -0.4F}, {0.8F, -0.1F, 2}, {3, 2, 2},
};

typedef struct {
    TargetSummary summary;
    int32_t ids[TOP];
    float logprobs[TOP], query_logprobs[QUERIES];
} Result;

typedef struct {
    Rig rig;
    Matrix *head;
    Tensor normed;
    Case sizes;
    Step step;
    Result results[STEPS][ROWS];
} Trial;

static void run_select(void *context, const DeviceStep *step) {
    const Trial *trial = context;
    trial->rig.backend->select(trial->rig.device, step, trial->normed.data, trial->head);
}

/* A few ids, spread over the shards, are far ahead of the rest, so they are drawn again. */
static int32_t favourite(const Trial *trial, int64_t number) {
    return (int32_t)(number % FAVOURITES * (trial->sizes.vocab_size - 1) / (FAVOURITES - 1));
}

static float logit_of(const Trial *trial, int32_t row, int32_t id) {
    float logit = roundf(100 * random_weight((uint64_t)row, (uint64_t)id) * 16) / 16;
    for (int32_t i = 0; i < FAVOURITES; i++) {
        logit = id == favourite(trial, i) ? 13 + (float)((row + i) % 4) / 2 : logit;
    }
    return row % 2 ? logit : logit - 15; /* the repetition penalty goes by the sign */
}

static void make_operands(Trial *trial) {
    const Rig *rig = &trial->rig;
    float *head = NEW_ARRAY(float, (int64_t)rig_id_count(rig) * WIDTH);
    float normed[WIDTH][WIDTH] = {0};
    for (int32_t row = 0; row < WIDTH; row++) {
        normed[row][row] = 1;
        for (int32_t i = 0; i < rig_id_count(rig); i++) {
            float logit = logit_of(trial, row, rig_first_id(rig) + i);
            head[(int64_t)i * WIDTH + row] = bfloat16_to_float(bfloat16_from_float(logit));
        }
    }
    trial->head = rig_matrix(rig, USE_HEAD, rig_id_count(rig), WIDTH, head);
    trial->normed = rig_tensor(rig, rig->type, WIDTH * WIDTH, &normed[0][0]);
    free(head);
}

static void add_edit(Step *step, int32_t id, uint64_t key) {
    static const float biases[] = {0, 0, 0, 1.25F, -2, 9, -INFINITY};
    step->edits[step->edit_count++] = (LogitEdit){
        .id = id, .count = (int32_t)(key % 5) - 1, .bias = biases[key / 5 % COUNT_OF(biases)]};
}

static bool is_favourite(const Trial *trial, int32_t id) {
    bool is_found = false;
    for (int32_t i = 0; i < FAVOURITES; i++) {
        is_found |= id == favourite(trial, i);
    }
    return is_found;
}

/* About half of the favourites have an edit, so a last token is as often listed as not. */
static int32_t add_steering(Trial *trial, int32_t row, int32_t number) {
    Step *step = &trial->step;
    uint64_t key = random_key((uint64_t)row, (uint64_t)number);
    int32_t first = step->edit_count;
    int32_t stride = (int32_t)divide_up(trial->sizes.vocab_size,
                                        1 + (int64_t)(key % (uint64_t)trial->sizes.most_edits));
    for (int32_t id = 0; id < trial->sizes.vocab_size; id += stride) {
        if (!is_favourite(trial, id)) {
            add_edit(step, id, random_key(key, (uint64_t)id));
        }
    }
    for (int32_t i = 0; i < FAVOURITES; i++) {
        if (key >> (32 + i) & 1) {
            add_edit(step, favourite(trial, i), random_key(key, (uint64_t)i));
        }
    }
    bool has_trigger = number > 0 && row % 4 == 1;
    step->steerings[step->steering_count++] =
        (TargetSteering){.penalties = penalties[(size_t)row % COUNT_OF(penalties)],
                         .first_edit = first,
                         .edit_count = step->edit_count - first,
                         .counts_last = number > 0 && row % 9 > 0,
                         .forced = row % 8 == 1 ? favourite(trial, row / 8) : NO_TOKEN,
                         .forced_by_trigger = row % 8 == 5 ? trial->sizes.vocab_size - 2 : NO_TOKEN,
                         .trigger = has_trigger ? favourite(trial, row / 8) : NO_TOKEN};
    return step->steering_count;
}

static int32_t query_id(const Trial *trial, int32_t row, int32_t number, int32_t i) {
    uint64_t key = random_key((uint64_t)row * STEPS + (uint64_t)number, (uint64_t)i);
    if (i < FAVOURITES) {
        return favourite(trial, i);
    }
    return key % 7 == 0 ? NO_TOKEN : (int32_t)(key / 7 % (uint64_t)trial->sizes.vocab_size);
}

static void run_step(Trial *trial, int32_t number, bool steers) {
    Step *step = &trial->step;
    step_clear(step);
    step->steering_count = step->edit_count = 0;
    for (int32_t row = 0; row < ROWS; row++) {
        step->targets[step->target_count++] = (StepTarget){
            .key = random_key(3, (uint64_t)row * STEPS + (uint64_t)number),
            .source = step_add_span(step, number, 1, NULL, NULL),
            .token = NO_TOKEN,
            .slot = ROWS - 1 - row,
            .sampling = samplings[(size_t)row % COUNT_OF(samplings)],
            .steering = steers && row % 11 != 3 ? add_steering(trial, row, number) : NO_STEERING};
        for (int32_t i = 0; i < QUERIES; i++) {
            step->query_ids[row * QUERIES + i] = query_id(trial, row, number, i);
        }
    }
    step->decode_count = ROWS;
    StepResults results = rig_run(&trial->rig, step, run_select, trial);
    for (int64_t row = 0; rig_shard() == 0 && row < ROWS; row++) {
        Result *result = &trial->results[number][row];
        result->summary = results.summaries[row];
        memcpy(result->ids, results.top_ids + row * TOP, sizeof result->ids);
        memcpy(result->logprobs, results.logprobs + row * TOP, sizeof result->logprobs);
        memcpy(result->query_logprobs, results.query_logprobs + row * QUERIES,
               sizeof result->query_logprobs);
    }
}

/* The caller frees it. Only shard 0 has results. */
static Trial *run_trial(Side side, Case sizes, bool steers) {
    Blueprint blueprint = {.hidden_size = WIDTH,
                           .head = {.vocab_size = sizes.vocab_size},
                           .report = {.top_count = TOP, .query_count = QUERIES},
                           .limits = {.max_tokens = WIDTH,
                                      .max_spans = WIDTH,
                                      .max_targets = WIDTH,
                                      .max_edits = ROWS * (sizes.most_edits + FAVOURITES)}};
    Trial *trial = NEW(Trial);
    trial->sizes = sizes;
    trial->rig = rig_open(side, TYPE_BFLOAT16, blueprint, sizes.use_graphs);
    make_operands(trial);
    trial->step = step_create(&trial->rig.blueprint);
    trial->step.steerings = NEW_ARRAY(TargetSteering, ROWS);
    trial->step.edits = NEW_ARRAY(LogitEdit, blueprint.limits.max_edits);
    trial->step.query_ids = NEW_ARRAY(int32_t, ROWS * QUERIES);
    for (int32_t number = 0; number < STEPS; number++) {
        run_step(trial, number, steers);
    }
    free(trial->step.steerings);
    free(trial->step.edits);
    free(trial->step.query_ids);
    step_free(&trial->step);
    rig_close(&trial->rig);
    return trial;
}

static void expect_logprob(const char *name, int32_t target, float value, float expected) {
    expect(value == expected || fabsf(value - expected) <= 2e-5 + 3e-7 * fabsf(expected),
           "target %d: %s is %.9g, not %.9g", target, name, value, expected);
}

START_TEST(steered_draws_and_queries_match_the_cpu) {
    Trial *expected = run_trial(REFERENCE, cases[_i], true);
    Trial *found = run_trial(TESTED, cases[_i], true);
    Trial *plain = run_trial(TESTED, cases[_i], false);
    int32_t changed = 0;
    for (int32_t i = 0; rig_shard() == 0 && i < STEPS * ROWS; i++) {
        const Result *ours = &found->results[i / ROWS][i % ROWS];
        const Result *wanted = &expected->results[i / ROWS][i % ROWS];
        const Result *unsteered = &plain->results[i / ROWS][i % ROWS];
        expect(ours->summary.token == wanted->summary.token, "step %d, row %d: token %d, not %d",
               i / ROWS, i % ROWS, ours->summary.token, wanted->summary.token);
        expect_logprob("the logprob", i, ours->summary.logprob, wanted->summary.logprob);
        for (int32_t query = 0; query < QUERIES; query++) {
            expect_logprob("a query", i, ours->query_logprobs[query],
                           wanted->query_logprobs[query]);
        }
        expect_same_bits("the entropy", &ours->summary.entropy, &unsteered->summary.entropy, 1);
        expect_same_bits("the tail", &ours->summary.tail_logprob, &unsteered->summary.tail_logprob,
                         1);
        expect_same_bits("ids", ours->ids, unsteered->ids, TOP);
        expect_same_bits("logprobs", ours->logprobs, unsteered->logprobs, TOP);
        expect_same_bits("queries", ours->query_logprobs, unsteered->query_logprobs, QUERIES);
        changed += ours->summary.token != unsteered->summary.token;
    }
    expect(rig_shard() > 0 || changed > ROWS, "steering changed only %d tokens", changed);
    free(plain);
    free(found);
    free(expected);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, steered_draws_and_queries_match_the_cpu, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 2);
    return "steering";
}
