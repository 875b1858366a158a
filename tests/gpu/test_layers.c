/* The operations around attention, and the loading of weights, against the CPU's. */
#include "outputs.h"

typedef struct {
    NumberType type;
    int32_t tokens, hidden_size, mlp_size;
    bool has_bias, is_gemma;
} Case;

static const Case cases[] = {
    {TYPE_BFLOAT16, 1, 72, 16, true, false},
    {TYPE_BFLOAT16, 333, 576, 1552, false, false},
    {TYPE_FLOAT16, 70, 4360, 2064, true, false},
    {TYPE_FLOAT16, 70, 1160, 272, true, true},
    /* These fill an H100 with whole tiles but for their edges, so it fuses the gate. */
    {TYPE_FLOAT16, 2803, 328, 1520, true, false},
    {TYPE_BFLOAT16, 1021, 136, 8432, false, false},
    {TYPE_BFLOAT16, 1021, 136, 8432, false, true},
};

enum { EMBEDDED, EMBEDDED_NORM, LINEAR, GATED, ADDED, ADDED_NORM, OUTPUTS };

typedef struct {
    Rig rig;
    MlpShape mlp;
    float embedding_scale;
    Matrix *table, *qkv, *gate_up, *down;
    Tensor input, wide_input, norm_weight, addend_weight, gate_bias, down_bias;
    Tensor outputs[OUTPUTS];
} Layers;

/* Each operation has inputs of its own, so that no error is passed on. */
static void run_operations(void *context, const DeviceStep *step) {
    const Layers *layers = context;
    const Backend *backend = layers->rig.backend;
    Device *device = layers->rig.device;
    const Tensor *outputs = layers->outputs;
    ResidualNorm embedded = {outputs[EMBEDDED].data, outputs[EMBEDDED_NORM].data,
                             layers->norm_weight.data, 1e-5F,
                             .addend_weight = layers->addend_weight.data};
    ResidualNorm added = {outputs[ADDED].data, outputs[ADDED_NORM].data, layers->norm_weight.data,
                          0.25F, .addend_weight = layers->addend_weight.data};
    backend->embed_norm(device, step, layers->table, layers->embedding_scale, &embedded);
    backend->linear(device, step, layers->input.data, layers->qkv, outputs[LINEAR].data);
    GatedLinear gated = {layers->mlp, layers->gate_up, layers->gate_bias.data};
    backend->gated_linear(device, step, layers->input.data, &gated, outputs[GATED].data);
    backend->linear_add_norm(device, step, layers->wide_input.data, layers->down,
                             layers->down_bias.data, &added);
}

static void compute(Side side, const Case *one, float *values[OUTPUTS]) {
    int64_t tokens = one->tokens;
    int64_t hidden = one->hidden_size;
    int64_t mlp = one->mlp_size;
    MlpShape shape = {one->mlp_size, one->is_gemma ? GATE_GELU_TANH : GATE_SILU};
    Blueprint blueprint = {.hidden_size = one->hidden_size,
                           .shapes = {{SUBLAYER_MLP, .mlp = shape}},
                           .shape_count = 1,
                           .head.vocab_size = 101,
                           .limits.max_tokens = one->tokens};
    Layers layers = {.rig = rig_open(side, one->type, blueprint, false),
                     .mlp = shape,
                     .embedding_scale = one->is_gemma ? 33.94F : 1};
    Rig *rig = &layers.rig;
    layers.table = rig_random_matrix(rig, USE_EMBEDDING, 1, rig_id_count(rig), hidden);
    layers.qkv = rig_random_matrix(rig, USE_LINEAR, 2, 3 * 64, hidden);
    layers.gate_up = rig_random_matrix(rig, USE_GATED, 3, 2 * mlp, hidden);
    layers.down =
        rig_random_matrix(rig, one->is_gemma ? USE_NORMED_ADDEND : USE_ADDEND, 4, hidden, mlp);
    layers.input = rig_random_tensor(rig, rig->type, 5, tokens * hidden, 1);
    layers.wide_input = rig_random_tensor(rig, rig->type, 6, tokens * mlp, 1);
    layers.norm_weight = rig_random_tensor(rig, TYPE_FLOAT32, 7, hidden, 1);
    if (one->is_gemma) {
        layers.addend_weight = rig_random_tensor(rig, TYPE_FLOAT32, 11, hidden, 0.25F);
    }
    if (one->has_bias) {
        /* Small: it meets sums that are already rounded, and must not cancel a large one. */
        layers.gate_bias = rig_random_tensor(rig, TYPE_FLOAT32, 8, 2 * mlp, 0.0625F);
        layers.down_bias = rig_random_tensor(rig, TYPE_FLOAT32, 9, hidden, 0.25F);
    }
    layers.outputs[EMBEDDED] = rig_tensor(rig, TYPE_FLOAT32, tokens * hidden, NULL);
    layers.outputs[EMBEDDED_NORM] = rig_tensor(rig, rig->type, tokens * hidden, NULL);
    layers.outputs[LINEAR] = rig_tensor(rig, rig->type, tokens * 3 * 64, NULL);
    layers.outputs[GATED] = rig_tensor(rig, rig->type, tokens * mlp, NULL);
    layers.outputs[ADDED] = rig_random_tensor(rig, TYPE_FLOAT32, 10, tokens * hidden, 1);
    layers.outputs[ADDED_NORM] = rig_tensor(rig, rig->type, tokens * hidden, NULL);

    int32_t *ids = NEW_ARRAY(int32_t, tokens);
    for (int32_t i = 0; i < one->tokens; i++) {
        ids[i] = 100 - i * 7 % 101;
    }
    outputs_compute(rig, ids, run_operations, &layers, layers.outputs, OUTPUTS, values);
    free(ids);
    rig_close(rig);
}

START_TEST(operations_match_the_cpu) {
    const Case *one = &cases[_i];
    float *values[SIDES][OUTPUTS];
    compute(REFERENCE, one, values[REFERENCE]);
    compute(TESTED, one, values[TESTED]);
    /* A single shard adds in float32, unless it norms the addend; several round each and the sum.
     * The gate is rounded before its function, whose slope may double that error. The norm's
     * weights reach 3.5. */
    double sum_roundings = rig_shards() == 1 && !one->is_gemma ? 0.05 : 1 + rig_shards();
    const OutputCheck checks[OUTPUTS] = {
        {"embedded", one->hidden_size, 0.01},
        {"embedded and normed", one->hidden_size, 1},
        {"linear", 3 * 64, 1},
        {"gated", one->mlp_size, 4},
        {"added", one->hidden_size, sum_roundings},
        {"added and normed", one->hidden_size, 1 + 3.5 * sum_roundings},
    };
    outputs_expect_close(checks, OUTPUTS, values[TESTED], values[REFERENCE], one->tokens,
                         one->type);
}
END_TEST

typedef struct {
    Rig rig;
    Matrix *table;
    ResidualNorm stream;
} Lookup;

static void look_up(void *context, const DeviceStep *step) {
    const Lookup *lookup = context;
    lookup->rig.backend->embed_norm(lookup->rig.device, step, lookup->table, 1, &lookup->stream);
}

/* An unaligned rectangle of many pieces, with a row and some columns left at zero. */
START_TEST(weights_arrive_exactly) {
    enum { ROWS = 2500, WIDTH = 2048, COLUMNS = 2041, STRIDE = 2051 };
    NumberType stored = (NumberType)(_i % 3);
    Blueprint blueprint = {
        .hidden_size = WIDTH,
        .head = {.vocab_size = (ROWS + 4) * rig_shards(), .vocab_stride = ROWS + 4},
        .limits.max_tokens = ROWS + 1};
    Lookup lookup = {
        rig_open(TESTED, _i < 3 ? TYPE_BFLOAT16 : TYPE_FLOAT16, blueprint, false), 0, {0}};
    Rig *rig = &lookup.rig;
    float *values = rig_random(1, ROWS * STRIDE, 1);
    char *bytes = NEW_ARRAY(char, 1 + ROWS * STRIDE * sizeof(float));
    numbers_from_float(bytes + 1, stored, values, ROWS * STRIDE);
    MatrixSpec spec = {ROWS + 4, WIDTH, USE_EMBEDDING, .type = stored};
    lookup.table = rig->backend->matrix_create(rig->device, &spec);
    rig->backend->matrix_write(
        rig->device, lookup.table, 1,
        &(WeightSlice){bytes + 1, stored, ROWS, COLUMNS, .row_stride = STRIDE});
    free(bytes);

    Tensor residual = rig_tensor(rig, TYPE_FLOAT32, (ROWS + 1) * WIDTH, NULL);
    lookup.stream =
        (ResidualNorm){residual.data, rig_tensor(rig, rig->type, residual.count, NULL).data,
                       rig_tensor(rig, TYPE_FLOAT32, WIDTH, values).data, .epsilon = 1};
    Step step = step_create(&rig->blueprint);
    step_add_span(&step, 0, ROWS + 1, NULL, NULL);
    float *expected = NEW_ARRAY(float, residual.count);
    for (int64_t row = 1; row <= ROWS; row++) {
        step.tokens[row] = (int32_t)row;
        memcpy(expected + row * WIDTH, values + (row - 1) * STRIDE, COLUMNS * sizeof(float));
    }
    rig_run(rig, &step, look_up, &lookup);
    float *found = rig_read(rig, residual);
    expect_same_bits("weights", found, expected, residual.count);
    free(found);
    free(expected);
    free(values);
    step_free(&step);
    rig_close(rig);
}
END_TEST

static void multiply_by_qkv(void *context, const DeviceStep *step) {
    const Layers *layers = context;
    layers->rig.backend->linear(layers->rig.device, step, layers->input.data, layers->qkv,
                                layers->outputs[LINEAR].data);
}

/* The second time, another matrix has registered the same shape. */
START_TEST(a_gemm_that_its_matrix_did_not_register_fails) {
    enum { SIDE = 64 };
    Layers layers = {.rig = rig_open(TESTED, TYPE_BFLOAT16, (Blueprint){0}, false)};
    Rig *rig = &layers.rig;
    (void)rig_random_matrix(rig, _i ? USE_LINEAR : USE_EMBEDDING, 1, SIDE, SIDE);
    layers.qkv = rig_random_matrix(rig, USE_EMBEDDING, 2, SIDE, SIDE);
    layers.input = rig_random_tensor(rig, rig->type, 3, SIDE, 1);
    layers.outputs[LINEAR] = rig_tensor(rig, rig->type, SIDE, NULL);
    Step step = step_create(&rig->blueprint);
    step_add_span(&step, 0, 1, NULL, NULL);
    rig->backend->submit(rig->device, &step, multiply_by_qkv, &layers);
    StepResults results;
    Error error;
    bool has_run = rig->backend->wait(rig->device, &results, &error);
    expect(!has_run && strstr(error.message, "64 by 64 meet a GEMM that they did not register"),
           "the step gave '%s'", has_run ? "success" : error.message);
    step_free(&step);
    rig->backend->close(rig->device);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, operations_match_the_cpu, 0, COUNT_OF(cases));
    tcase_add_loop_test(tests, weights_arrive_exactly, 0,
                        rig_runs_all() && rig_shards() == 1 ? 6 : 1);
    /* The CPU ends the process instead, which its unit tests see. */
    if (rig_has_gpu() && rig_shards() == 1) {
        tcase_add_loop_test(tests, a_gemm_that_its_matrix_did_not_register_fails, 0, 2);
    }
    return "layers";
}
