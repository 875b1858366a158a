/* rope_store and attend together, since the cache between them has no public layout. */
#include "cpu_rig.h"

enum { LENGTH = 150, ROW_BLOCKS = 3, CACHE_BLOCKS = 1 + 2 * ROW_BLOCKS };

typedef struct {
    int32_t query_heads, kv_heads, head_size, window;
    bool has_bias, has_norms;
    float cap;
} Heads;

static const Heads cases[] = {
    {1, 1, 2, 0, false, false, 0},   {6, 2, 64, 0, false, true, 0},
    {7, 1, 10, 1, true, false, 0},   {2, 2, 38, 70, true, true, 0},
    {4, 2, 16, 5, false, false, 0},  {1, 1, 262, 64, false, false, 0},
    {2, 1, 16, 0, false, false, 50}, {2, 1, 32, 21, false, true, 1.5F},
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
    row.bias = rig_random(2, row.qkv_size, 1, TYPE_FLOAT32);
    row.norms = rig_random(3, 2 * heads.head_size, 2, TYPE_FLOAT32);
    row.frequencies = rig_random(4, heads.head_size / 2, 1, TYPE_FLOAT32);
    row.attention = (Attention){.cache_blocks = CACHE_BLOCKS,
                                .bias = heads.has_bias ? row.bias : NULL,
                                .query_norm = heads.has_norms ? row.norms : NULL,
                                .key_norm = heads.has_norms ? row.norms + heads.head_size : NULL,
                                .epsilon = 0.01F,
                                .rope_frequencies = row.frequencies,
                                .rope_scale = 1.125F,
                                .score_scale = 1 / sqrtf((float)heads.head_size),
                                .window = heads.window};
    return row;
}

static void row_free(Row *row) {
    free(row->qkv), free(row->bias), free(row->norms), free(row->frequencies);
}

/* q, k and v as attention must see them. */
static double *expected_qkv(const Row *row) {
    const Attention *attention = &row->attention;
    int size = row->heads.head_size;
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
            for (int i = 0; i < size / 2; i++) {
                double angle = (float)position * row->frequencies[i];
                double x = head[i] * attention->rope_scale;
                double y = head[i + size / 2] * attention->rope_scale;
                head[i] = x * cos(angle) - y * sin(angle);
                head[i + size / 2] = x * sin(angle) + y * cos(angle);
            }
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
        score *= row->attention.score_scale;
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

typedef struct {
    Device *device;
    Attention attention;
    float *output;
} Call;

static void call_attention(void *context, const DeviceStep *step) {
    const Call *call = context;
    cpu_backend()->rope_store(call->device, step, &call->attention);
    cpu_backend()->attend(call->device, step, &call->attention, call->output);
}

/* Feeds the row `cut` tokens a step, as two spans where it can. Each step starts with a token of
 * another row that is all NaN, as the cache is at first. */
static float *attend_row(const Row *row, int set, int threads, int32_t cut) {
    Geometry geometry = {.query_heads = row->heads.query_heads,
                         .kv_heads = row->heads.kv_heads,
                         .head_size = row->heads.head_size,
                         .arithmetic.score_cap = row->heads.cap,
                         .max_tokens = 1 + cut,
                         .max_spans = 3};
    Call call = {rig_open(set, threads, NULL, geometry), row->attention,
                 NEW_ARRAY(float, (1 + cut) * row->output_size)};
    size_t cache_bytes = sizeof(float) * CACHE_BLOCKS * BLOCK_TOKENS * 2 *
                         (size_t)(geometry.kv_heads * geometry.head_size);
    call.attention.cache = memset(allocate(cache_bytes, 1), 0xff, cache_bytes);
    float *qkv = call.attention.qkv = NEW_ARRAY(float, (1 + cut) * row->qkv_size);
    float *output = NEW_ARRAY(float, LENGTH * row->output_size);
    int32_t tokens[1 + LENGTH] = {0};
    int32_t blocks[2 * ROW_BLOCKS];
    for (int i = 0; i < 2 * ROW_BLOCKS; i++) {
        blocks[i] = 1 + (i * 5 + cut) % (2 * ROW_BLOCKS);
    }
    for (int32_t done = 0; done < LENGTH; done += cut) {
        int32_t count = MIN(cut, LENGTH - done);
        int32_t early = count - count / 3;
        StepSpan spans[] = {{0, 1, done / cut, 0},
                            {1, early, done, ROW_BLOCKS},
                            {1 + early, count - early, done + early, ROW_BLOCKS}};
        Step step = {1 + count, early < count ? 3 : 2, 1, 2 * ROW_BLOCKS, 0, tokens, spans, blocks,
                     NULL};
        memset(qkv, 0xff, (size_t)row->qkv_size * sizeof *qkv);
        memcpy(qkv + row->qkv_size, row->qkv + done * row->qkv_size,
               (size_t)(count * row->qkv_size) * sizeof *qkv);
        (void)rig_run(call.device, &step, call_attention, &call);
        memcpy(output + done * row->output_size, call.output + row->output_size,
               (size_t)(count * row->output_size) * sizeof *output);
    }
    cpu_backend()->close(call.device);
    free(call.attention.cache), free(call.output), free(qkv);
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

START_TEST(a_broken_token_reaches_exactly_those_that_see_it) {
    const int broken = 70;
    Row row = row_create(cases[_i]);
    float *clean = attend_row(&row, 0, 1, LENGTH);
    /* Only its keys and values: a NaN score must not pass for a weight of 0. */
    for (int64_t i = row.output_size; i < row.qkv_size; i++) {
        bool is_key = i < row.output_size + row.heads.kv_heads * row.heads.head_size;
        float *value = &row.qkv[broken * row.qkv_size + i];
        *value = is_key || _i % 2 ? NAN : *value;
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
    return "cpu attention";
}
