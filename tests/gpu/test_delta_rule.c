/* delta_rule(), over states that start full of NaN. */
#include "llmbatch/backend/delta_state.h"
#include "rows.h"

typedef struct {
    NumberType type;
    int32_t key_heads, value_heads;
    int32_t longest;
    float log_decay_rate; /* of the first head; each next one's is greater by 2, in turns of six */
    bool repeats;         /* one token, so that keys are all but parallel */
} Case;

static const Case cases[] = {
    {TYPE_BFLOAT16, 2, 6, 600, .log_decay_rate = -6},
    {TYPE_FLOAT16, 3, 3, 600, .log_decay_rate = -4},
    {TYPE_FLOAT16, 1, 8, 600, .log_decay_rate = -5},
    {TYPE_FLOAT16, 1, 2, 600, -6, .repeats = true},
    {TYPE_BFLOAT16, 1, 2, 600, -6, .repeats = true},
    {TYPE_FLOAT16, 1, 1, 16384, .log_decay_rate = -12},
    {TYPE_BFLOAT16, 1, 1, 16384, .log_decay_rate = -12},
};

/* Each row's last DECODED tokens are generated ones. */
enum { HEAD = 128, TAPS = 4, ROWS = 9, DECODED = 11, SNAPSHOTS = 2 * ROWS, SLAB_BLOCKS = 3 };
static const int32_t given_lengths[ROWS - 1] = {1, 2, 17, 63, 64, 65, 130, 320};

/* How the rows are put into steps. */
typedef struct {
    const char *name;
    int32_t span_tokens; /* a multiple of BLOCK_TOKENS */
    int32_t waves;       /* a row's spans in one step, which meet in snapshots */
    int32_t decodes;     /* a row's decode spans in one step */
    bool use_graphs;
} Schedule;

static const Schedule whole = {"whole", 16384, 1, 1, false};

typedef struct {
    int32_t given, done;
    int64_t first; /* of all rows' tokens */
} Row;

/* An array of the step, and its values for all rows' tokens. */
typedef struct {
    Tensor tensor;
    int64_t width;
    float *values;
} Column;

typedef struct {
    Rig rig;
    DeltaNet layer;
    Column qkvz, gates, output;
    Row rows[ROWS];
    int64_t total;
    Step step;
    int64_t *origins; /* each token's number among all rows' */
} Run;

static void forward(void *context, const DeviceStep *step) {
    const Run *run = context;
    run->rig.backend->delta_rule(run->rig.device, step, &run->layer, run->output.tensor.data);
}

static Column column_create(const Run *run, int64_t width, uint64_t key, float deviation) {
    int64_t count = run->rig.blueprint.limits.max_tokens * width;
    return (Column){rig_tensor(&run->rig, run->rig.type, count, NULL), width,
                    rig_random(key, run->total * width, deviation)};
}

static const float *random_weights(const Run *run, uint64_t key, int64_t count, float deviation) {
    return rig_random_tensor(&run->rig, TYPE_FLOAT32, key, count, deviation).data;
}

/* Returns the states. */
static Tensor create_layer(Run *run, const Case *one) {
    const DeltaNetShape *shape = &run->rig.blueprint.shapes[0].delta_net;
    /* The token that repeats has a usual q . k, 0.08. With one near 0, every read would cancel. */
    run->qkvz = column_create(run, delta_net_input_width(shape), one->repeats ? 10 : 1, 1);
    run->gates = column_create(run, 2 * delta_net_gate_width(shape), 2, 2);
    run->output = column_create(run, delta_net_output_width(shape), 3, 1);
    for (int64_t i = run->qkvz.width; one->repeats && i < run->total * run->qkvz.width; i++) {
        float value = run->qkvz.values[i % run->qkvz.width] + run->qkvz.values[i] / 8;
        run->qkvz.values[i] =
            fabsf(value) < 0x1p-14F ? 0 : bfloat16_to_float(bfloat16_from_float(value));
    }
    float *rates = NEW_ARRAY(float, shape->value_heads);
    for (int32_t head = 0; head < shape->value_heads; head++) {
        rates[head] = one->log_decay_rate + (float)(head % 6 * 2);
    }
    const int64_t block_stride = round_up(divide_up(delta_net_state_room(shape), SLAB_BLOCKS), 64);
    Tensor states =
        rig_tensor(&run->rig, TYPE_FLOAT32, block_stride * SLAB_BLOCKS * (ROWS + SNAPSHOTS), NULL);
    run->layer = (DeltaNet){.shape = *shape,
                            .qkvz = run->qkvz.tensor.data,
                            .gates = run->gates.tensor.data,
                            .conv = random_weights(run, 4, delta_net_channels(shape) * TAPS, 0.5F),
                            .log_decay_rates =
                                rig_tensor(&run->rig, TYPE_FLOAT32, shape->value_heads, rates).data,
                            .step_bias = random_weights(run, 5, shape->value_heads, 1),
                            .norm_weight = random_weights(run, 6, HEAD, 1),
                            .epsilon = 1e-4F, /* about the mean square of a read */
                            .state = states.data,
                            .block_stride = block_stride};
    free(rates);
    return states;
}

static StepSpan *add_span(Run *run, int32_t slot, int32_t count) {
    Row *row = &run->rows[slot];
    int32_t first = step_add_span(&run->step, row->done, count, NULL, NULL);
    for (int32_t token = 0; token < count; token++) {
        run->origins[first + token] = row->first + row->done++;
    }
    StepSpan *span = &run->step.spans[run->step.span_count - 1];
    span->slot = slot;
    span->from_state = span->to_state = slot * SLAB_BLOCKS;
    return span;
}

static void add_decode_spans(Run *run, int32_t slot, int32_t most) {
    const Row *row = &run->rows[slot];
    for (int32_t i = 0; i < most && row->done >= row->given && row->done < row->given + DECODED;
         i++) {
        /* Only a step with a target for each token becomes a graph. */
        int32_t source = add_span(run, slot, 1)->first_token;
        run->step.targets[run->step.target_count++] = (StepTarget){.source = source};
    }
}

/* A row has two snapshots, so a third wave overwrites what the second read. */
static void add_prefill_spans(Run *run, int32_t slot, Schedule schedule) {
    const Row *row = &run->rows[slot];
    StepSpan *before = NULL;
    for (int32_t wave = 0; wave < schedule.waves && row->done < row->given; wave++) {
        StepSpan *span = add_span(run, slot, MIN(row->given - row->done, schedule.span_tokens));
        span->wave = wave;
        if (before) {
            before->to_state = span->from_state = (ROWS + 2 * slot + wave % 2) * SLAB_BLOCKS;
        }
        before = span;
    }
}

static void fill_step(Run *run, Schedule schedule) {
    step_clear(&run->step);
    for (int32_t slot = 0; slot < ROWS; slot++) {
        add_decode_spans(run, slot, schedule.decodes);
    }
    run->step.decode_count = run->step.span_count;
    for (int32_t slot = 0; slot < ROWS; slot++) {
        add_prefill_spans(run, slot, schedule);
    }
}

/* The arrays have the same address in every step, as a graph needs. */
static void run_step(Run *run) {
    const Rig *rig = &run->rig;
    const int64_t tokens = run->step.token_count;
    rows_upload(rig, run->qkvz.tensor, run->qkvz.values, run->qkvz.width, run->origins, tokens);
    rows_upload(rig, run->gates.tensor, run->gates.values, run->gates.width, run->origins, tokens);
    rig_run(rig, &run->step, forward, run);
    rows_download(rig, run->output.tensor, run->output.values, run->output.width, run->origins,
                  tokens);
}

/* Leaves the rows and their outputs. Unless it is negative, that token of the longest row is NaN.
 */
static Run compute(Side side, const Case *one, Schedule schedule, int32_t faulty) {
    Run run = {0};
    int32_t max_tokens = ROWS * DECODED;
    for (int i = 0; i < ROWS; i++) {
        run.rows[i] =
            (Row){.given = i < ROWS - 1 ? given_lengths[i] : one->longest, .first = run.total};
        run.total += run.rows[i].given + DECODED;
        max_tokens += MIN(run.rows[i].given, schedule.span_tokens * schedule.waves);
    }
    const DeltaNetShape shape = {one->key_heads, one->value_heads, HEAD, HEAD, TAPS};
    const Blueprint blueprint = {.shapes = {{SUBLAYER_DELTA_NET, .delta_net = shape}},
                                 .shape_count = 1,
                                 .limits = {.max_tokens = max_tokens,
                                            .max_spans = ROWS * MAX_WAVES,
                                            .max_blocks = 4096,
                                            .max_targets = ROWS * DECODED,
                                            .max_length = one->longest + DECODED,
                                            .slots = ROWS}};
    run.rig = rig_open(side, one->type, blueprint, schedule.use_graphs);
    Tensor states = create_layer(&run, one);
    if (faulty >= 0) {
        run.qkvz.values[(run.rows[ROWS - 1].first + faulty) * run.qkvz.width + HEAD] = NAN;
    }
    run.step = step_create(&run.rig.blueprint);
    run.origins = NEW_ARRAY(int64_t, max_tokens);
    for (fill_step(&run, schedule); run.step.token_count > 0; fill_step(&run, schedule)) {
        run_step(&run);
    }
    free(rig_read(&run.rig, states)); /* for its guards */
    free(run.origins);
    free(run.qkvz.values);
    free(run.gates.values);
    step_free(&run.step);
    rig_close(&run.rig);
    return run;
}

/* Over one head's outputs for the given tokens or for the generated ones. */
typedef struct {
    double squares, error_squares, worst_error_squares;
    int64_t tokens, worst_token;
} HeadErrors;

static HeadErrors head_errors(const Run *found, const Run *expected, int32_t head, bool of_given) {
    HeadErrors errors = {0};
    for (const Row *row = found->rows; row < found->rows + ROWS; row++) {
        const int64_t first = row->first + (of_given ? 0 : row->given);
        const int64_t end = first + (of_given ? row->given : DECODED);
        for (int64_t token = first; token < end; token++, errors.tokens++) {
            const int64_t start = token * found->output.width + (int64_t)head * HEAD;
            double own = 0;
            for (int64_t i = start; i < start + HEAD; i++) {
                errors.squares += pow(expected->output.values[i], 2);
                own += pow(found->output.values[i] - expected->output.values[i], 2);
            }
            errors.error_squares += own;
            if (own > errors.worst_error_squares) {
                errors.worst_error_squares = own;
                errors.worst_token = token;
            }
        }
    }
    return errors;
}

/* q, k, v, the state, both mixers, the update, the read and the output are each rounded, by 0.4 of
 * a rounding in the root mean square. Nine such come to 1.25, and a head may be off by twice that.
 * Where a read's terms cancel, the norm magnifies their errors, to 10 roundings in these cases. So
 * a token is judged against the head's typical output, not its own. */
static void expect_close_heads(const Run *found, const Run *expected, const Case *one) {
    for (int32_t i = 0; i < 2 * one->value_heads; i++) {
        const HeadErrors errors = head_errors(found, expected, i / 2, i % 2);
        const double unit = rounding_of(one->type) * sqrt(errors.squares / (double)errors.tokens);
        const double mean = sqrt(errors.error_squares / (double)errors.tokens) / unit;
        const double worst = sqrt(errors.worst_error_squares) / unit;
        expect(mean <= 2.5 && worst <= 24,
               "head %d of %s tokens is off by %.3g roundings, and by %.3g at token %ld", i / 2,
               i % 2 ? "given" : "generated", mean, worst, errors.worst_token);
    }
}

START_TEST(the_delta_rule_matches_the_cpu_however_it_is_cut) {
    const Case *one = &cases[_i];
    Run expected = compute(REFERENCE, one, whole, -1);
    Run found = compute(TESTED, one, whole, -1);
    expect_close_heads(&found, &expected, one);
    const int32_t unit = one->longest > 2000 ? 16 * BLOCK_TOKENS : BLOCK_TOKENS;
    const Schedule others[] = {{"in short spans and graphs", unit, 1, 1, true},
                               {"with many decode spans a row", 3 * unit, 1, 5, true},
                               {"through snapshots", unit, MAX_WAVES, 2, false}};
    for (const Schedule *other = others; other < others + COUNT_OF(others); other++) {
        Run cut = compute(TESTED, one, *other, -1);
        expect_same_bits(other->name, cut.output.values, found.output.values,
                         found.total * found.output.width);
        free(cut.output.values);
    }
    free(found.output.values);
    free(expected.output.values);
}
END_TEST

START_TEST(a_nan_reaches_later_tokens_and_no_earlier_block) {
    enum { FAULTY = 2 * BLOCK_TOKENS + 5 };
    const Case one = {TYPE_BFLOAT16, 1, 2, 300, .log_decay_rate = -2};
    Run clean = compute(TESTED, &one, whole, -1);
    Run broken = compute(TESTED, &one, whole, FAULTY);
    const int64_t first = broken.rows[ROWS - 1].first;
    const int64_t width = broken.output.width;
    expect_same_bits("outputs before the fault's block", broken.output.values, clean.output.values,
                     (first + FAULTY - FAULTY % BLOCK_TOKENS) * width);
    int64_t numbers = 0;
    for (int64_t i = (first + FAULTY) * width; i < broken.total * width; i++) {
        numbers += !isnan(broken.output.values[i]);
    }
    expect(numbers == 0, "%ld outputs after the fault are not NaN", numbers);
    free(broken.output.values);
    free(clean.output.values);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, the_delta_rule_matches_the_cpu_however_it_is_cut, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 2);
    tcase_add_test(tests, a_nan_reaches_later_tokens_and_no_earlier_block);
    return "delta_rule";
}
