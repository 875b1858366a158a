/* rope_store and attend together, since the order within the KV cache is the back end's own. */
#include "cpu_rig.h"

enum { LENGTH = 150, ROW_BLOCKS = 3, CACHE_BLOCKS = 1 + 2 * ROW_BLOCKS };

typedef struct {
    int32_t query_heads, kv_heads, head_size, rotary_size, window;
    bool has_bias, has_norms;
    float cap;
    bool has_fp8_cache;
} Heads;

static const Heads cases[] = {
    {1, 1, 2, 2, 0, false, false, .cap = 0},
    {6, 2, 64, 64, 0, false, true, .cap = 0},
    {7, 1, 10, 10, 1, true, false, .cap = 0},
    {2, 2, 38, 38, 70, true, true, .cap = 0},
    {4, 2, 16, 16, 5, false, false, .cap = 0},
    {1, 1, 262, 262, 64, false, false, .cap = 0},
    {2, 1, 16, 16, 0, false, false, .cap = 50},
    {2, 1, 32, 32, 21, false, true, .cap = 1.5F},
    {3, 1, 24, 6, 0, true, true, .cap = 0},
    {2, 2, 9, 0, 30, false, false, .cap = 0},
    /* Nothing is computed before these are rounded, so no tie can fall either way. */
    {4, 2, 64, 0, 0, false, false, .has_fp8_cache = true},
    {2, 2, 9, 0, 70, false, false, 1.5F, true},
};

typedef struct {
    Heads heads;
    int64_t qkv_size, output_size;
    float *qkv; /* [LENGTH, qkv_size] */
    float *bias, *norms, *frequencies;
    Attention attention;
} Row;

static Row row_create(Heads heads) {
    Row row = {.heads = heads,
               .qkv_size = (heads.query_heads + 2 * heads.kv_heads) * heads.head_size,
               .output_size = heads.query_heads * heads.head_size};
    row.qkv = rig_random(1, LENGTH * row.qkv_size, 2, TYPE_FLOAT32);
    for (int64_t at = 0; heads.has_fp8_cache && at < LENGTH * row.qkv_size; at++) {
        /* Keys far above FLOAT8_MAX, and scales that differ by token. */
        int64_t head = at % row.qkv_size / heads.head_size;
        int exponent = head < heads.query_heads                    ? -12
                       : head < heads.query_heads + heads.kv_heads ? 12
                                                                   : 0;
        row.qkv[at] = ldexpf(row.qkv[at], exponent - (int)(at / row.qkv_size % 3));
    }
    row.bias = rig_random(2, row.qkv_size, 1, TYPE_FLOAT32);
    row.norms = rig_random(3, 2 * heads.head_size, 2, TYPE_FLOAT32);
    row.frequencies = rig_random(4, heads.head_size / 2, 1, TYPE_FLOAT32);
    AttentionShape shape = {.query_heads = heads.query_heads,
                            .kv_heads = heads.kv_heads,
                            .head_size = heads.head_size,
                            .rotary_size = heads.rotary_size,
                            .window = heads.window,
                            .score_scale = 1 / sqrtf((float)heads.head_size),
                            .score_cap = heads.cap,
                            .has_fp8_cache = heads.has_fp8_cache};
    row.attention = (Attention){.shape = shape,
                                .cache_blocks = CACHE_BLOCKS,
                                .bias = heads.has_bias ? row.bias : NULL,
                                .query_norm = heads.has_norms ? row.norms : NULL,
                                .key_norm = heads.has_norms ? row.norms + heads.head_size : NULL,
                                .epsilon = 0.01F,
                                .rope_frequencies = row.frequencies,
                                .rope_scale = 1.125F};
    return row;
}

static void row_free(Row *row) {
    free(row->qkv), free(row->bias), free(row->norms), free(row->frequencies);
}

/* E4M3 has four significant bits, and no step under 2^-9. */
static void round_to_fp8(double *head, int size) {
    double scale = 0x1p-15;
    for (int i = 0; i < size; i++) {
        while (fabs(head[i]) > 448 * scale) {
            scale *= 2;
        }
    }
    for (int i = 0; i < size; i++) {
        double step = fmax(exp2(logb(head[i]) - 3), scale * 0x1p-9);
        head[i] = rint(head[i] / step) * step;
    }
}

/* q, k and v as attention must see them. */
static double *expected_qkv(const Row *row) {
    const Attention *attention = &row->attention;
    int size = row->heads.head_size;
    int half = row->heads.rotary_size / 2;
    double *qkv = NEW_ARRAY(double, LENGTH * row->qkv_size);
    for (int64_t at = 0; at < LENGTH * row->qkv_size; at++) {
        qkv[at] = (double)row->qkv[at] + (attention->bias ? row->bias[at % row->qkv_size] : 0);
    }
    for (int position = 0; position < LENGTH; position++) {
        for (int h = 0; h < row->heads.query_heads + row->heads.kv_heads; h++) {
            double *head = qkv + position * row->qkv_size + h * size;
            const float *norm =
                h < row->heads.query_heads ? attention->query_norm : attention->key_norm;
            if (norm) {
                rig_norm(head, norm, size, attention->epsilon);
            }
            for (int i = 0; i < half; i++) {
                double angle = (float)position * row->frequencies[i];
                double x = head[i] * attention->rope_scale;
                double y = head[i + half] * attention->rope_scale;
                head[i] = x * cos(angle) - y * sin(angle);
                head[i + half] = x * sin(angle) + y * cos(angle);
            }
        }
        for (int64_t at = row->output_size; row->heads.has_fp8_cache && at < row->qkv_size;
             at += size) {
            round_to_fp8(qkv + position * row->qkv_size + at, size);
        }
    }
    return qkv;
}

static void check_head(const Row *row, const double *qkv, int position, int head,
                       const float *output) {
    Heads heads = row->heads;
    const double *query = qkv + position * row->qkv_size + head * heads.head_size;
    const double *keys =
        qkv + row->output_size + head / (heads.query_heads / heads.kv_heads) * heads.head_size;
    const double *values = keys + heads.kv_heads * heads.head_size;
    double *expected = NEW_ARRAY(double, heads.head_size);
    double total = 0;
    for (int seen = position; seen >= 0 && (!heads.window || seen > position - heads.window);
         seen--) {
        double score = 0;
        for (int i = 0; i < heads.head_size; i++) {
            score += query[i] * keys[seen * row->qkv_size + i];
        }
        score *= row->attention.shape.score_scale;
        double weight = exp(heads.cap > 0 ? heads.cap * tanh(score / heads.cap) : score);
        total += weight;
        for (int i = 0; i < heads.head_size; i++) {
            expected[i] += weight * values[seen * row->qkv_size + i];
        }
    }
    for (int i = 0; i < heads.head_size; i++) {
        assert_near(output[i], expected[i] / total, 1e-5);
    }
    free(expected);
}

enum { MOST_LAYERS = 2 };

/* Each step takes `cut` tokens of the row. The last third of them are a second prefill span, or
 * with `decodes` a decode span each. */
typedef struct {
    int set, threads;
    int32_t cut;
    bool decodes;
} Schedule;

/* Layers of any shapes, each with a block table of its own. */
typedef struct {
    Device *device;
    int32_t layers;
    Attention attention[MOST_LAYERS];
    float *outputs[MOST_LAYERS];
} Call;

static void call_attention(void *context, const DeviceStep *step) {
    const Call *call = context;
    for (int32_t i = 0; i < call->layers; i++) {
        cpu_backend()->rope_store(call->device, step, &call->attention[i]);
        cpu_backend()->attend(call->device, step, &call->attention[i], call->outputs[i]);
    }
}

/* The KV cache starts as NaN, and NO_BLOCK stays so. */
static Call call_create(const Row *rows, int32_t layers, Schedule schedule) {
    int32_t tokens = 1 + schedule.cut;
    Blueprint blueprint = {.shape_count = layers,
                           .limits = {.max_tokens = tokens,
                                      .max_spans = tokens,
                                      .max_blocks = tokens * ROW_BLOCKS,
                                      .block_tables = layers}};
    Call call = {.layers = layers};
    for (int32_t i = 0; i < layers; i++) {
        Attention *attention = &call.attention[i];
        *attention = rows[i].attention;
        size_t bytes =
            sizeof(float) * CACHE_BLOCKS * (size_t)attention_block_values(&attention->shape);
        attention->kv_cache = memset(allocate(bytes, 1), 0xff, bytes);
        attention->qkv = NEW_ARRAY(float, (tokens * rows[i].qkv_size));
        attention->block_table = i;
        call.outputs[i] = NEW_ARRAY(float, (tokens * rows[i].output_size));
        blueprint.shapes[i] = (SublayerShape){SUBLAYER_ATTENTION, .attention = attention->shape};
    }
    call.device = rig_open(schedule.set, schedule.threads, NULL, blueprint);
    return call;
}

static void call_free(Call *call) {
    cpu_backend()->close(call->device);
    for (int32_t i = 0; i < call->layers; i++) {
        free(call->attention[i].kv_cache), free(call->attention[i].qkv), free(call->outputs[i]);
    }
}

/* Each table and each cut deals the blocks to the two rows in another order. */
static void add_span(Step *step, const Call *call, int32_t cut, int32_t row, int32_t position,
                     int32_t count) {
    if (count == 0) {
        return;
    }
    step->spans[step->span_count++] =
        (StepSpan){step->token_count, count, position, step->block_count, .slot = row};
    step->token_count += count;
    for (int32_t i = 0; i * BLOCK_TOKENS < position + count; i++, step->block_count++) {
        for (int32_t table = 0; table < call->layers; table++) {
            int32_t window = call->attention[table].shape.window;
            bool is_hidden = window > 0 && (i + 1) * BLOCK_TOKENS - 1 <= position - window;
            int32_t block = 1 + ((row * ROW_BLOCKS + i) * 5 + cut + table) % (2 * ROW_BLOCKS);
            step->blocks[step->block_count * call->layers + table] = is_hidden ? NO_BLOCK : block;
        }
    }
}

/* The step's first token is another row's, and all NaN. */
static void fill_step(Step *step, const Call *call, Schedule schedule, int32_t done) {
    int32_t count = MIN(schedule.cut, LENGTH - done);
    int32_t late = count / 3 + (schedule.decodes && count == 1);
    int32_t first_late = done + count - late;
    step->token_count = step->span_count = step->block_count = 0;
    add_span(step, call, schedule.cut, 0, done / schedule.cut, 1);
    for (int32_t i = 0; schedule.decodes && i < late; i++) {
        add_span(step, call, schedule.cut, 1, first_late + i, 1);
    }
    step->decode_count = step->span_count;
    add_span(step, call, schedule.cut, 1, done, count - late);
    add_span(step, call, schedule.cut, 1, first_late, schedule.decodes ? 0 : late);
}

/* Between the row's values, by position, and the step's, by token. */
static void copy_tokens(const Step *step, float *of_row, float *of_step, int64_t width,
                        bool to_step) {
    for (const StepSpan *span = step->spans + 1; span < step->spans + step->span_count; span++) {
        float *in_row = of_row + span->first_position * width;
        float *in_step = of_step + span->first_token * width;
        memcpy(to_step ? in_step : in_row, to_step ? in_row : in_step,
               (size_t)(span->token_count * width) * sizeof(float));
    }
}

/* The caller frees each layer's output. */
static void attend_layers(const Row *rows, int32_t layers, Schedule schedule, float **outputs) {
    Call call = call_create(rows, layers, schedule);
    int32_t tokens[1 + LENGTH] = {0};
    StepSpan spans[1 + LENGTH];
    int32_t blocks[(1 + LENGTH) * ROW_BLOCKS * MOST_LAYERS];
    Step step = {.tokens = tokens, .spans = spans, .blocks = blocks};
    for (int32_t i = 0; i < layers; i++) {
        outputs[i] = NEW_ARRAY(float, (LENGTH * rows[i].output_size));
    }
    for (int32_t done = 0; done < LENGTH; done += schedule.cut) {
        fill_step(&step, &call, schedule, done);
        for (int32_t i = 0; i < layers; i++) {
            memset(call.attention[i].qkv, 0xff, (size_t)rows[i].qkv_size * sizeof(float));
            copy_tokens(&step, rows[i].qkv, call.attention[i].qkv, rows[i].qkv_size, true);
        }
        (void)rig_run(call.device, &step, call_attention, &call);
        for (int32_t i = 0; i < layers; i++) {
            copy_tokens(&step, outputs[i], call.outputs[i], rows[i].output_size, false);
        }
    }
    call_free(&call);
}

static float *attend_row(const Row *row, int set, int threads, int32_t cut) {
    float *output = NULL;
    attend_layers(row, 1, (Schedule){set, threads, cut, false}, &output);
    return output;
}

START_TEST(attention_matches_double_precision) {
    Row row = row_create(cases[_i]);
    double *qkv = expected_qkv(&row);
    for (int set = 0; set < rig_set_count(); set++) {
        float *output = attend_row(&row, set, 2, LENGTH);
        for (int at = 0; at < LENGTH * row.heads.query_heads; at++) {
            check_head(&row, qkv, at / row.heads.query_heads, at % row.heads.query_heads,
                       output + at * row.heads.head_size);
        }
        free(output);
    }
    free(qkv);
    row_free(&row);
}
END_TEST

START_TEST(bits_do_not_depend_on_cuts_blocks_threads_or_instruction_set) {
    static const int32_t cuts[] = {1, 7, 65};
    Row row = row_create(cases[_i]);
    for (int set = 0; set < rig_set_count(); set++) {
        float *expected = attend_row(&row, rig_set_is_fused(set) ? 0 : set, 1, LENGTH);
        for (size_t i = 0; i < COUNT_OF(cuts); i++) {
            float *output = attend_row(&row, set, 1 + (int)i, cuts[i]);
            ck_assert(same_bits(output, expected, LENGTH * row.output_size));
            free(output);
        }
        free(expected);
    }
    row_free(&row);
}
END_TEST

START_TEST(many_decode_spans_of_a_row_give_the_bits_of_one_a_step) {
    Row row = row_create(cases[_i]);
    float *expected = NULL;
    float *output = NULL;
    attend_layers(&row, 1, (Schedule){0, 1, 1, true}, &expected);
    attend_layers(&row, 1, (Schedule){0, 2, 80, true}, &output);
    ck_assert(same_bits(output, expected, LENGTH * row.output_size));
    free(output), free(expected);
    row_free(&row);
}
END_TEST

START_TEST(two_shapes_with_two_block_tables_share_a_step) {
    Row rows[] = {row_create(cases[_i]), row_create(cases[_i + 1])};
    float *outputs[MOST_LAYERS];
    attend_layers(rows, MOST_LAYERS, (Schedule){0, 2, 40, true}, outputs);
    for (int i = 0; i < MOST_LAYERS; i++) {
        float *alone = attend_row(&rows[i], 0, 1, LENGTH);
        ck_assert(same_bits(outputs[i], alone, LENGTH * rows[i].output_size));
        free(alone), free(outputs[i]);
        row_free(&rows[i]);
    }
}
END_TEST

START_TEST(a_broken_token_reaches_exactly_those_that_see_it) {
    const int broken = 70;
    Row row = row_create(cases[_i]);
    float *clean = attend_row(&row, 0, 1, LENGTH);
    /* Only its keys and values: a NaN score must not pass for a weight of 0. */
    for (int64_t i = row.output_size; i < row.qkv_size; i++) {
        bool is_key = i < row.output_size + row.heads.kv_heads * row.heads.head_size;
        float *value = &row.qkv[broken * row.qkv_size + i];
        float fault = row.heads.has_fp8_cache && _i % 2 ? 1e5F : NAN;
        *value = is_key || _i % 2 ? fault : *value;
    }
    float *output = attend_row(&row, 0, 1, LENGTH);
    for (int64_t at = 0; at < LENGTH * row.output_size; at++) {
        int64_t distance = at / row.output_size - broken;
        bool sees = distance >= 0 && (!row.heads.window || distance < row.heads.window);
        assert_that(sees ? isnan(output[at]) : output[at] == clean[at]);
    }
    free(output), free(clean);
    row_free(&row);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, attention_matches_double_precision, 0, COUNT_OF(cases));
    tcase_add_loop_test(tests, bits_do_not_depend_on_cuts_blocks_threads_or_instruction_set, 0,
                        COUNT_OF(cases));
    tcase_add_loop_test(tests, a_broken_token_reaches_exactly_those_that_see_it, 0,
                        COUNT_OF(cases));
    tcase_add_loop_test(tests, many_decode_spans_of_a_row_give_the_bits_of_one_a_step, 0,
                        COUNT_OF(cases));
    tcase_add_loop_test(tests, two_shapes_with_two_block_tables_share_a_step, 0,
                        COUNT_OF(cases) - 1);
    return "cpu attention";
}
