/* rope_store() and attend(), over a cache that starts full of NaN. */
#include "rig.h"

typedef struct {
    NumberType type;
    int32_t query_heads, kv_heads, head_size, window;
    bool has_bias, has_norms;
    int32_t longest;
    float cap;
} Case;

static const Case cases[] = {
    {TYPE_BFLOAT16, 4, 1, 128, 0, false, false, 600, 0},
    {TYPE_FLOAT16, 6, 2, 64, 100, true, true, 600, 0},
    {TYPE_FLOAT16, 4, 2, 256, 100, false, true, 600, 2},
    {TYPE_BFLOAT16, 3, 1, 256, 0, true, false, 1300, 0},
    {TYPE_FLOAT16, 4, 2, 128, 0, false, false, 600, 1.5F},
    {TYPE_FLOAT16, 2, 2, 64, 0, false, false, 600, 50},
    {TYPE_FLOAT16, 8, 2, 128, 0, false, true, 1300, 0},
    {TYPE_BFLOAT16, 3, 3, 64, 0, true, false, 1300, 0},
    {TYPE_FLOAT16, 7, 1, 128, 700, true, false, 1700, 0},
    {TYPE_FLOAT16, 16, 1, 64, 1, false, false, 600, 0},
    {TYPE_FLOAT16, 42, 2, 128, 64, false, false, 600, 0},
    {TYPE_FLOAT16, 2, 1, 64, 0, false, false, 8300, 0},
};

/* Each row's last DECODED tokens are generated ones. */
enum { ROWS = 8, DECODED = 3 };
static const int32_t short_lengths[ROWS - 1] = {4, 19, 65, 66, 67, 130, 514};

/* How the rows are put into steps. */
typedef struct {
    int32_t step_tokens, span_tokens;
    bool backwards; /* the order of the rows and of their blocks */
} Schedule;

typedef struct {
    int32_t length, done;
    int64_t first; /* of all rows' tokens */
    int32_t *blocks;
} Row;

typedef struct {
    Rig rig;
    Attention attention;
    Tensor cache, qkv, output;
    Row rows[ROWS];
    int64_t total, qkv_width, width;
    float *inputs, *queries, *outputs; /* of all rows' tokens */
} Run;

static void attend(void *context, const DeviceStep *step) {
    Run *run = context;
    run->rig.backend->rope_store(run->rig.device, step, &run->attention);
    run->rig.backend->attend(run->rig.device, step, &run->attention, run->output.data);
}

static int32_t place_rows(Run *run, const Case *one, Schedule schedule) {
    int32_t next_block = 1;
    for (int i = 0; i < ROWS; i++) {
        Row *row = &run->rows[schedule.backwards ? ROWS - 1 - i : i];
        row->length = i < ROWS - 1 ? short_lengths[i] : one->longest;
        row->first = run->total;
        run->total += row->length;
        int32_t count = (int32_t)divide_up(row->length, BLOCK_TOKENS);
        row->blocks = NEW_ARRAY(int32_t, count);
        for (int32_t block = 0; block < count; block++) {
            row->blocks[schedule.backwards ? count - 1 - block : block] = next_block++;
        }
    }
    return next_block;
}

static void describe_attention(Run *run, const Case *one, int32_t blocks) {
    const Rig *rig = &run->rig;
    float frequencies[128];
    for (int i = 0; i < one->head_size / 2; i++) {
        frequencies[i] = powf(10000, -2.0F * (float)i / (float)one->head_size);
    }
    int64_t block_values = (int64_t)BLOCK_TOKENS * one->kv_heads * one->head_size * 2;
    run->cache = rig_tensor(rig, rig->type, blocks * block_values, NULL);
    run->attention = (Attention){
        .cache = run->cache.data,
        .cache_blocks = blocks,
        .epsilon = 0.125F,
        .rope_frequencies = rig_tensor(rig, TYPE_FLOAT32, one->head_size / 2, frequencies).data,
        .rope_scale = 1.125F,
        .score_scale = 1 / sqrtf((float)one->head_size),
        .window = one->window};
    if (one->has_bias) {
        run->attention.bias = rig_random_tensor(rig, TYPE_FLOAT32, 2, run->qkv_width, 0.25F).data;
    }
    if (one->has_norms) {
        run->attention.query_norm = rig_random_tensor(rig, TYPE_FLOAT32, 3, one->head_size, 1).data;
        run->attention.key_norm = rig_random_tensor(rig, TYPE_FLOAT32, 4, one->head_size, 1).data;
    }
}

/* `origins` gets each token's number among all rows'. */
static void fill_step(Run *run, Schedule schedule, Step *step, int64_t *origins) {
    step_clear(step);
    for (int i = 0; i < 2 * ROWS; i++) {
        Row *row = &run->rows[i % ROWS];
        int32_t given = row->length - DECODED - row->done;
        int32_t count = i < ROWS ? given <= 0 && row->done < row->length
                                 : MIN(MIN(given, schedule.span_tokens),
                                       schedule.step_tokens - step->token_count);
        if (count > 0) {
            int32_t first = step_add_span(step, row->done, count, NULL, row->blocks);
            step->decode_count += i < ROWS;
            for (int32_t token = 0; token < count; token++) {
                origins[first + token] = row->first + row->done++;
            }
        }
    }
}

static void run_step(Run *run, const Step *step, const int64_t *origins) {
    const Rig *rig = &run->rig;
    float *inputs = NEW_ARRAY(float, step->token_count * run->qkv_width);
    for (int64_t i = 0; i < step->token_count; i++) {
        memcpy(inputs + i * run->qkv_width, run->inputs + origins[i] * run->qkv_width,
               (size_t)run->qkv_width * sizeof(float));
    }
    run->qkv = rig_tensor(rig, rig->type, step->token_count * run->qkv_width, inputs);
    run->output = rig_tensor(rig, rig->type, step->token_count * run->width, NULL);
    run->attention.qkv = run->qkv.data;
    rig_run(rig, step, attend, run);
    float *qkv = rig_read(rig, run->qkv);
    float *output = rig_read(rig, run->output);
    size_t bytes = (size_t)run->width * sizeof(float);
    for (int64_t i = 0; i < step->token_count; i++) {
        memcpy(run->queries + origins[i] * run->width, qkv + i * run->qkv_width, bytes);
        memcpy(run->outputs + origins[i] * run->width, output + i * run->width, bytes);
    }
    free(output);
    free(qkv);
    free(inputs);
}

static Run compute(Side side, const Case *one, Schedule schedule) {
    Geometry geometry = {.query_heads = one->query_heads,
                         .kv_heads = one->kv_heads,
                         .head_size = one->head_size,
                         .arithmetic.score_cap = one->cap,
                         .max_tokens = schedule.step_tokens,
                         .max_length = one->longest};
    Run run = {.rig = rig_open(side, one->type, geometry, false),
               .width = (int64_t)one->query_heads * one->head_size,
               .qkv_width = (int64_t)(one->query_heads + 2 * one->kv_heads) * one->head_size};
    describe_attention(&run, one, place_rows(&run, one, schedule));
    run.inputs = rig_random(1, run.total * run.qkv_width, 1);
    run.queries = NEW_ARRAY(float, run.total *run.width);
    run.outputs = NEW_ARRAY(float, run.total *run.width);

    Step step = step_create(&run.rig.geometry);
    int64_t *origins = NEW_ARRAY(int64_t, schedule.step_tokens);
    while (fill_step(&run, schedule, &step, origins), step.token_count > 0) {
        run_step(&run, &step, origins);
    }
    free(rig_read(&run.rig, run.cache));
    free(origins);
    step_free(&step);
    rig_close(&run.rig);
    return run;
}

static void run_free(Run *run) {
    for (int i = 0; i < ROWS; i++) {
        free(run->rows[i].blocks);
    }
    free(run->inputs);
    free(run->queries);
    free(run->outputs);
}

START_TEST(attention_matches_the_cpu_however_it_is_cut) {
    const Case *one = &cases[_i];
    const Schedule whole = {10000, 10000, false};
    Run expected = compute(REFERENCE, one, whole);
    Run found = compute(TESTED, one, whole);
    int64_t heads = found.total * one->query_heads;
    expect_close("queries", found.queries, expected.queries, heads, one->head_size,
                 rounding_of(one->type));
    /* A score errs by a rounding of the query and one of the key, which the softmax magnifies by
     * the score's size; the weights, the values and the output are rounded too. */
    expect_close("outputs", found.outputs, expected.outputs, heads, one->head_size,
                 12 * rounding_of(one->type));

    const Schedule others[] = {{300, 171, true}, {97, one->longest > 2000 ? 90 : 31, false}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        Run cut = compute(TESTED, one, others[i]);
        expect_same_bits("outputs of other cuts", cut.outputs, found.outputs,
                         found.total * found.width);
        run_free(&cut);
    }
    run_free(&found);
    run_free(&expected);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, attention_matches_the_cpu_however_it_is_cut, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 3);
    return "attention";
}
