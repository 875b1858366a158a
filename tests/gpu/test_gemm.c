/* GEMMs with FP8 weights, and the grouped GEMMs of an MoE: against the CPU's, and in any steps. */
#include "rig.h"

/* What an MoE may have beyond a softmax over its experts. */
typedef struct {
    int32_t shared_width;
    bool has_shared_gate;
    SigmoidRouter sigmoid;
    bool has_biases, is_mxfp4; /* the first comes with the clamped gate */
    int32_t first_dealt, dealt_count;
} Mixture;

static const Mixture gated_shared = {.shared_width = 512, .has_shared_gate = true};
static const Mixture wide_shared = {.shared_width = 1568, .has_shared_gate = true};
static const Mixture sigmoid_alone = {.sigmoid = {1, 1, 1}};
static const Mixture sigmoid_and_shared = {.shared_width = 128, .sigmoid = {1, 1, 2.5F}};
static const Mixture half_the_groups = {.shared_width = 96, .sigmoid = {8, 4, 2.5F}};
static const Mixture small_groups = {.sigmoid = {MAX_EXPERT_GROUPS, 2, 0.5F}};
static const Mixture biased = {.has_biases = true};
static const Mixture packed = {.has_biases = true, .is_mxfp4 = true};
static const Mixture dealt = {
    .shared_width = 128, .sigmoid = {8, 4, 2.5F}, .first_dealt = 40, .dealt_count = 8};

typedef struct {
    NumberType type;
    int32_t tokens, hidden_size, width; /* of the MLP, or of each expert */
    int32_t experts, per_token;
    int32_t tile_rows, tile_columns; /* FP8 unless both are 0; without columns, whole rows */
    bool has_input_scale;
    const Mixture *mixture; /* or NULL */
} Case;

static const Case cases[] = {
    {TYPE_BFLOAT16, 150, 80, 96, 0, 0, 1, 0, false, NULL},
    {TYPE_FLOAT16, 150, 272, 160, 5, 2, 128, 64, false, NULL},
    {TYPE_FLOAT16, 150, 72, 48, 3, 3, 0, 0, false, NULL},
    {TYPE_FLOAT16, 150, 72, 48, 6, 2, 0, 0, false, &gated_shared},
    {TYPE_FLOAT16, 150, 72, 48, 24, 5, 0, 0, false, &half_the_groups},
    {TYPE_BFLOAT16, 150, 128, 64, 5, 2, 0, 0, false, &packed},
    /* With rows enough for the widest tiles and several of them a block, on an H100. */
    {TYPE_FLOAT16, 2803, 1552, 1568, 0, 0, 1, 0, false, NULL},
    {TYPE_FLOAT16, 2803, 1552, 1568, 0, 0, 128, 128, false, NULL},
    {TYPE_BFLOAT16, 700, 1040, 2080, 0, 0, 32, 32, true, NULL},
    {TYPE_FLOAT16, 333, 400, 224, 0, 0, 64, 64, false, NULL},
    {TYPE_FLOAT16, 333, 400, 224, 0, 0, 1, 0, true, NULL},
    /* No tensor core scales these. */
    {TYPE_FLOAT16, 333, 400, 224, 0, 0, 1, 128, false, NULL},
    {TYPE_FLOAT16, 70, 208, 96, 4, 2, 12, 20, false, NULL},
    {TYPE_BFLOAT16, 2803, 520, 528, 8, 2, 0, 0, false, NULL},
    {TYPE_FLOAT16, 2100, 328, 208, 130, 8, 0, 0, false, NULL},
    {TYPE_BFLOAT16, 1000, 528, 416, 40, 4, 1, 0, false, NULL},
    {TYPE_BFLOAT16, 2803, 512, 384, 8, 2, 128, 128, false, NULL},
    /* Rows of whole 128 bytes, as Hopper's skinny kernel wants, in widths for each of its tiles. */
    {TYPE_BFLOAT16, 2100, 640, 1152, 0, 0, 1, 0, false, NULL},
    {TYPE_FLOAT16, 700, 4224, 256, 0, 0, 128, 128, false, NULL},
    {TYPE_BFLOAT16, 400, 384, 4096, 0, 0, 32, 32, true, NULL},
    {TYPE_FLOAT16, 400, 128, 17024, 0, 0, 1, 0, false, NULL},
    {TYPE_BFLOAT16, 400, 8320, 128, 0, 0, 64, 64, false, NULL},
    {TYPE_FLOAT16, 400, 10240, 128, 0, 0, 128, 128, false, NULL},
    {TYPE_BFLOAT16, 400, 128, 5120, 0, 0, 1, 0, false, NULL},
    {TYPE_BFLOAT16, 400, 5120, 128, 0, 0, 0, 0, false, NULL},
    {TYPE_BFLOAT16, 400, 128, 5120, 0, 0, 0, 0, false, NULL},
    {TYPE_FLOAT16, 700, 1088, 2112, 0, 0, 0, 0, false, NULL},
    {TYPE_BFLOAT16, 2100, 576, 192, 130, 8, 0, 0, false, NULL},
    {TYPE_FLOAT16, 700, 256, 384, 40, 4, 1, 0, false, NULL},
    /* Shared experts and sigmoid routers, with as many experts as any model has. */
    {TYPE_BFLOAT16, 700, 2112, 512, 16, 8, 0, 0, false, &gated_shared},
    {TYPE_FLOAT16, 2100, 128, 64, 512, 10, 0, 0, false, &gated_shared},
    {TYPE_FLOAT16, 400, 256, 96, 60, 4, 1, 0, false, &wide_shared},
    {TYPE_BFLOAT16, 700, 384, 128, 160, 8, 128, 128, false, &sigmoid_and_shared},
    {TYPE_FLOAT16, 333, 128, 32, 13, 4, 0, 0, false, &sigmoid_alone},
    {TYPE_FLOAT16, 700, 128, 64, 256, 8, 0, 0, false, &half_the_groups},
    {TYPE_FLOAT16, 333, 128, 32, 96, 6, 0, 0, false, &small_groups},
    /* gpt-oss: tiles of every height, several a block, and bands past an expert's end. */
    {TYPE_FLOAT16, 333, 72, 48, 5, 2, 0, 0, false, &biased},
    {TYPE_BFLOAT16, 2100, 320, 192, 12, 4, 0, 0, false, &biased},
    {TYPE_FLOAT16, 2803, 448, 320, 40, 4, 0, 0, false, &packed},
    {TYPE_BFLOAT16, 2100, 256, 768, 130, 4, 0, 0, false, &packed},
    {TYPE_BFLOAT16, 400, 2880, 1472, 4, 2, 0, 0, false, &packed},
    /* Some experts whole, so that a step may have no pair at all. */
    {TYPE_FLOAT16, 700, 128, 64, 64, 4, 0, 0, false, &dealt},
    {TYPE_BFLOAT16, 2100, 384, 256, 64, 8, 128, 128, false, &dealt},
};

/* On both sides of each number of rows at which a GPU changes kernels. */
static const int32_t step_sizes[] = {1, 7, 16, 33, 64, 32, 65, 128, 129, 256, 257, 512, 513};

enum { LINEAR_WIDTH = 200, POISONED_TOKEN = 1 };
enum { LINEAR, GATED, ADDED, OUTPUTS };
static const float input_unit = 0x1p-7F;

typedef struct {
    Rig rig;
    const Case *one;
    Matrix *linear, *gate_up, *down, *router;
    Matrix *shared_gate_up, *shared_down, *shared_router;
    Tensor input, wide_input, normed, norm_weight, bias;
    Tensor router_bias, gate_up_bias, down_bias;
    Tensor outputs[OUTPUTS];
    int64_t first; /* of the step's tokens */
} Run;

static int64_t output_width(const Case *one, int output) {
    return output == ADDED    ? one->hidden_size
           : one->experts     ? 0
           : output == LINEAR ? LINEAR_WIDTH
                              : one->width;
}

static int32_t deepest_gemm(const Case *one) {
    int32_t depth = MAX(one->hidden_size, one->width);
    return one->mixture ? MAX(depth, one->mixture->shared_width) : depth;
}

static SublayerShape shape_of(const Case *one) {
    MlpShape mlp = {one->width, GATE_SILU};
    MoeShape moe = {mlp, one->experts, one->per_token, .renormalises = one->experts % 8 == 0};
    if (one->mixture) {
        moe.shared_width = one->mixture->shared_width;
        moe.sigmoid = one->mixture->sigmoid;
        moe.is_mxfp4 = one->mixture->is_mxfp4;
        moe.expert.gate = one->mixture->has_biases ? GATE_CLAMPED : GATE_SILU;
        moe.first_dealt = one->mixture->first_dealt;
        moe.dealt_count = one->mixture->dealt_count;
    }
    SublayerShape shape = one->experts ? (SublayerShape){SUBLAYER_MOE, .moe = moe}
                                       : (SublayerShape){SUBLAYER_MLP, .mlp = mlp};
    shape.fp8_columns = one->tile_rows > 0 ? deepest_gemm(one) : 0;
    return shape;
}

static void *rows_of(const Run *run, Tensor tensor) {
    return (char *)tensor.data +
           run->first * (tensor.count / run->one->tokens) * number_type_size(tensor.type);
}

static void run_operations(void *context, const DeviceStep *step) {
    const Run *run = context;
    const Backend *backend = run->rig.backend;
    Device *device = run->rig.device;
    ResidualNorm stream = {rows_of(run, run->outputs[ADDED]), rows_of(run, run->normed),
                           run->norm_weight.data, .epsilon = 1e-5F};
    if (run->router) {
        Moe moe = {.shape = shape_of(run->one).moe,
                   .router = run->router,
                   .gate_up = run->gate_up,
                   .down = run->down,
                   .shared_router = run->shared_router,
                   .shared_gate_up = run->shared_gate_up,
                   .shared_down = run->shared_down,
                   .correction_bias = run->bias.data,
                   .router_bias = run->router_bias.data,
                   .gate_up_bias = run->gate_up_bias.data,
                   .down_bias = run->down_bias.data};
        backend->moe_add_norm(device, step, &moe, &stream);
        return;
    }
    const void *input = rows_of(run, run->input);
    backend->linear(device, step, input, run->linear, rows_of(run, run->outputs[LINEAR]));
    GatedLinear gated = {shape_of(run->one).mlp, run->gate_up, run->bias.data};
    backend->gated_linear(device, step, input, &gated, rows_of(run, run->outputs[GATED]));
    backend->linear_add_norm(device, step, rows_of(run, run->wide_input), run->down, NULL, &stream);
}

/* Values that rounding to FP8 leaves as they are, so that a fault cannot hide behind it. */
static Tensor exact_input(const Run *run, uint64_t key, int64_t width, float poison) {
    int64_t count = run->one->tokens * width;
    float *values = rig_random(key, count, 100);
    uint8_t *bytes = NEW_ARRAY(uint8_t, count);
    numbers_from_float(bytes, TYPE_FLOAT8, values, (size_t)count);
    numbers_to_float(values, bytes, TYPE_FLOAT8, (size_t)count);
    for (int64_t i = 0; i < count; i++) {
        int64_t row = i / width;
        float unit = run->one->has_input_scale ? input_unit : ldexpf(input_unit, -(int)(row % 3));
        values[i] = row == 2 ? 0 : unit * (i % width == row % width ? -FLOAT8_MAX : values[i]);
    }
    values[POISONED_TOKEN * width + 5] += poison;
    Tensor tensor = rig_tensor(&run->rig, run->rig.type, count, values);
    free(bytes);
    free(values);
    return tensor;
}

/* The upper half is a rectangle of a wider tensor, with a scale of its own for each block. It
 * leaves the last block of its rows at zero. The device makes the lower half. */
static Matrix *packed_weights(const Run *run, MatrixUse use, uint64_t key, int64_t rows,
                              int64_t columns) {
    const Rig *rig = &run->rig;
    MatrixSpec spec = {rows, columns, use, .is_mxfp4 = true, .experts = run->one->experts};
    Matrix *matrix = rig->backend->matrix_create(rig->device, &spec);
    WeightSlice slice = {.rows = rows / 2,
                         .columns = columns - MXFP4_BLOCK,
                         .row_stride = columns + MXFP4_BLOCK,
                         .random_key = key};
    int64_t blocks = slice.rows * slice.row_stride / MXFP4_BLOCK;
    uint8_t *codes = NEW_ARRAY(uint8_t, blocks * MXFP4_CODE_BYTES);
    uint8_t *exponents = NEW_ARRAY(uint8_t, blocks);
    for (int64_t i = 0; i < blocks; i++) {
        Mxfp4Block block = mxfp4_random_block(~key, (uint64_t)i);
        memcpy(codes + i * MXFP4_CODE_BYTES, block.codes, sizeof block.codes);
        /* A few exceed 2, which one bfloat16 multiplier could not bring a code up to. */
        exponents[i] = i % 101 == 0 && use == USE_EXPERT_DOWN ? 131 : 118 + block.codes[0] % 5;
    }
    rig->backend->matrix_write(rig->device, matrix, slice.rows, &slice);
    slice.data = codes;
    slice.exponents = exponents;
    rig->backend->matrix_write(rig->device, matrix, 0, &slice);
    free(codes);
    free(exponents);
    return matrix;
}

/* The upper half of an FP8 matrix comes as bytes, and the device narrows the lower. */
static Matrix *weights_of(const Run *run, MatrixUse use, uint64_t key, int64_t rows,
                          int64_t columns) {
    const Rig *rig = &run->rig;
    const Case *one = run->one;
    if (one->mixture && one->mixture->is_mxfp4) {
        return packed_weights(run, use, random_key(key, (uint64_t)rig_shard()), rows, columns);
    }
    if (one->tile_rows == 0) {
        return rig_random_matrix(rig, use, key, rows, columns);
    }
    key = random_key(key, (uint64_t)rig_shard());
    Fp8Scales grid = {one->tile_rows, one->tile_columns ? one->tile_columns : columns, NULL,
                      one->has_input_scale ? input_unit : 0};
    int64_t count = divide_up(rows, grid.tile_rows) * divide_up(columns, grid.tile_columns);
    float *scales = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        scales[i] = (1 + 3 * random_uniform(key, (uint32_t)i)) * 2e-4F;
    }
    int64_t half = rows / 2;
    /* A checkpoint's block may have a scale of 0, but nothing is narrowed by one: 0 / 0 is NaN. */
    if (count > 8 && grid.tile_rows <= half) {
        scales[1] = 0;
    }
    grid.scales = scales;
    MatrixSpec spec = {rows, columns, use, TYPE_FLOAT8, .scales = grid};
    Matrix *matrix = rig->backend->matrix_create(rig->device, &spec);
    float *values = rig_random(key, half * columns, 60);
    uint8_t *bytes = NEW_ARRAY(uint8_t, half * columns);
    numbers_from_float(bytes, TYPE_FLOAT8, values, (size_t)(half * columns));
    rig->backend->matrix_write(
        rig->device, matrix, 0,
        &(WeightSlice){bytes, TYPE_FLOAT8, half, columns, .row_stride = columns});
    rig->backend->matrix_write(
        rig->device, matrix, half,
        &(WeightSlice){NULL, TYPE_BFLOAT16, half, columns, columns, .random_key = ~key});
    free(bytes);
    free(values);
    free(scales);
    return matrix;
}

/* The last expert ties with the first. The second has no weights, so few tokens or none take it. */
static Matrix *router_of(const Run *run) {
    int64_t hidden = run->one->hidden_size;
    float *values = rig_random(1, run->one->experts * hidden, 0.1F);
    memcpy(values + (run->one->experts - 1) * hidden, values, (size_t)hidden * sizeof *values);
    memset(values + hidden, 0, (size_t)hidden * sizeof *values);
    Matrix *router = rig_matrix(&run->rig, USE_ROUTER, run->one->experts, hidden, values);
    free(values);
    return router;
}

/* The cases have the same type, tokens and hidden size. */
static Blueprint blueprint_of(const Case *first, int32_t count) {
    Blueprint blueprint = {.hidden_size = first->hidden_size,
                           .shape_count = count,
                           .limits.max_tokens = first->tokens};
    for (int32_t i = 0; i < count; i++) {
        blueprint.shapes[i] = shape_of(first + i);
    }
    return blueprint;
}

static Rig open_tested(const Case *first, int32_t count) {
    return rig_open(TESTED, first->type, blueprint_of(first, count), false);
}

/* The bias lies below -1, so that no expert would beat a 0 that stood for one of another group. */
static void load_mixture(Run *run, const Mixture *mixture) {
    const int64_t hidden = run->one->hidden_size;
    const int64_t width = mixture->shared_width;
    if (width > 0) {
        run->shared_gate_up = weights_of(run, USE_EXPERT_GATE_UP, 9, 2 * width, hidden);
        run->shared_down = weights_of(run, USE_EXPERT_DOWN, 10, hidden, width);
    }
    if (mixture->has_shared_gate) {
        run->shared_router = rig_random_matrix(&run->rig, USE_ROUTER, 11, 1, hidden);
    }
    if (mixture->has_biases) { /* the limit cuts one gate or up in ten */
        const Rig *rig = &run->rig;
        const int64_t experts = run->one->experts;
        run->router_bias = rig_random_tensor(rig, TYPE_FLOAT32, 13, experts, 0.5F);
        run->gate_up_bias =
            rig_random_tensor(rig, TYPE_FLOAT32, 14, experts * 2 * run->one->width, 5);
        run->down_bias = rig_random_tensor(rig, TYPE_FLOAT32, 15,
                                           experts * round_up(hidden, EXPERT_ROW_ALIGNMENT), 1);
    }
    float *bias = rig_random(12, run->one->experts, 0.1F);
    for (int32_t expert = 0; expert < run->one->experts; expert++) {
        bias[expert] -= 1.5F;
    }
    run->bias = rig_tensor(&run->rig, TYPE_FLOAT32, run->one->experts, bias);
    free(bias);
}

static Run load_run(Rig rig, const Case *one) {
    Run run = {.rig = rig, .one = one};
    int64_t hidden = one->hidden_size;
    int64_t width = one->width;
    if (one->experts) {
        const MoeShape shape = shape_of(one).moe;
        int64_t held = moe_held_experts(&shape);
        int64_t down_rows = held * round_up(hidden, EXPERT_ROW_ALIGNMENT);
        run.router = router_of(&run);
        run.gate_up = weights_of(&run, USE_EXPERT_GATE_UP, 4, 2 * width * held, hidden);
        run.down = weights_of(&run, USE_EXPERT_DOWN, 5, down_rows, width);
        if (one->mixture) {
            load_mixture(&run, one->mixture);
        }
    } else {
        run.linear = weights_of(&run, USE_LINEAR, 2, LINEAR_WIDTH, hidden);
        run.bias = rig_random_tensor(&run.rig, TYPE_FLOAT32, 3, 2 * width, 0.015625F);
        run.gate_up = weights_of(&run, USE_GATED, 4, 2 * width, hidden);
        run.down = weights_of(&run, USE_ADDEND, 5, hidden, width);
    }
    run.norm_weight = rig_random_tensor(&run.rig, TYPE_FLOAT32, 6, hidden, 1);
    return run;
}

/* In one step, or in steps of step_sizes and then one of the rest. One input value gains `poison`.
 */
static void compute(Run *run, bool is_one_step, float poison, float *values[OUTPUTS]) {
    const Rig *rig = &run->rig;
    const Case *one = run->one;
    run->input = exact_input(run, 7, one->hidden_size, poison);
    run->normed = exact_input(run, 7, one->hidden_size, poison);
    run->wide_input = exact_input(run, 8, one->width, poison);
    for (int i = 0; i < OUTPUTS; i++) {
        int64_t count = one->tokens * output_width(one, i);
        run->outputs[i] = i == ADDED ? rig_random_tensor(rig, TYPE_FLOAT32, 0, count, 0)
                                     : rig_tensor(rig, rig->type, count, NULL);
    }
    Step step = step_create(&rig->blueprint);
    run->first = 0;
    for (size_t i = 0; run->first < one->tokens; i++) {
        int32_t count = is_one_step || i == COUNT_OF(step_sizes) ? one->tokens : step_sizes[i];
        step_clear(&step);
        step_add_span(&step, 0, (int32_t)MIN(count, one->tokens - run->first), NULL, NULL);
        rig_run(rig, &step, run_operations, run);
        run->first += step.token_count;
    }
    for (int i = 0; i < OUTPUTS; i++) {
        values[i] = rig_read(rig, run->outputs[i]);
    }
    step_free(&step);
}

/* Over the shards, in place. Returns the sums of their sizes, which the caller frees. */
static float *sum_addends(float *addends, const Case *one) {
    int64_t count = one->tokens * output_width(one, ADDED);
    float *sizes = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        sizes[i] = fabsf(addends[i]);
    }
    group_sum_floats(rig_group(), addends, (size_t)count);
    group_sum_floats(rig_group(), sizes, (size_t)count);
    return sizes;
}

static bool may_round_between_gemms(const Case *one) {
    return one->experts && one->tile_rows > 0 && one->tile_columns % FP8_ALIGNMENT == 0;
}

/* The output is rounded, and so are widened weights, whose errors add up to 2.5 roundings at 6
 * deviations. Each instruction of FP8 tensor cores cuts the sum to 14 bits. A gate may double its
 * error, and multiplies it by another. Between an expert's GEMMs, FP8 rounds by up to 2^-4.
 * The shards' sum is rounded once more, however many they are. */
static double tolerance_of(const Case *one, int output) {
    double rounding = rounding_of(one->type);
    double instructions = one->tile_rows ? deepest_gemm(one) / 32.0 : 0;
    double gemm = (one->tile_rows ? 3.5 : 1) * rounding + instructions * 0x1p-13;
    if (one->experts) {
        return 8 * gemm + rounding + (may_round_between_gemms(one) ? 2.5 * 0x1p-4 : 0);
    }
    return output == GATED ? 4 * gemm : gemm + rounding;
}

/* That rounding leaves a single value so much room that a wrong scale or routing weight could hide
 * in it. A reference that rounded too would not help, since the least difference before the
 * rounding flips it. But over a token's outputs, errors of up to 2^-4 each come to less than that,
 * and having no sign of their own, they hardly change the outputs' scale. */
static void expect_tokens_close(const float *values, const float *expected, const Case *one) {
    int64_t wrong = 0;
    double worst_error = 0;
    double worst_scale = 0;
    for (int64_t token = 0; token < one->tokens; token++) {
        double squares = 0;
        double error_squares = 0;
        double error_along = 0;
        for (int64_t i = token * one->hidden_size; i < (token + 1) * one->hidden_size; i++) {
            double error = (double)values[i] - expected[i];
            squares += (double)expected[i] * expected[i];
            error_squares += error * error;
            error_along += error * expected[i];
        }
        if (squares > 0) {
            double error = sqrt(error_squares / squares);
            double scale = fabs(error_along) / squares;
            wrong += !(error <= 0x1p-4 && scale <= 0x1p-5);
            worst_error = fmax(worst_error, error);
            worst_scale = fmax(worst_scale, scale);
        }
    }
    expect(wrong == 0, "%ld tokens are off, by up to %.3g of their norm and %.3g in scale", wrong,
           worst_error, worst_scale);
}

static void expect_poison_kept_apart(float *values, const float *clean, int64_t width) {
    bool is_spoilt = false;
    for (int64_t i = POISONED_TOKEN * width; i < (POISONED_TOKEN + 1) * width; i++) {
        is_spoilt |= !isfinite(values[i]);
        values[i] = clean[i];
    }
    expect(is_spoilt, "a value that is not finite left no trace");
}

START_TEST(gemms_match_the_cpu_in_any_steps) {
    static const char *const names[OUTPUTS] = {"linear", "gated", "added"};
    const Case *one = &cases[_i];
    float *expected[OUTPUTS];
    float *found[OUTPUTS];
    float *in_steps[OUTPUTS];
    Run run = load_run(rig_open_alone(blueprint_of(one, 1)), one);
    compute(&run, true, 0, expected);
    rig_close(&run.rig);
    float *addend_sizes = sum_addends(expected[ADDED], one);
    run = load_run(open_tested(one, 1), one);
    compute(&run, true, 0, found);
    compute(&run, false, _i % 2 ? INFINITY : NAN, in_steps);
    rig_close(&run.rig);
    if (one->experts) {
        expect_tokens_close(found[ADDED], expected[ADDED], one);
    }
    for (int i = 0; i < OUTPUTS; i++) {
        int64_t width = output_width(one, i);
        if (width > 0) {
            expect_sums_close(names[i], found[i], expected[i],
                              i == ADDED ? addend_sizes : expected[i], one->tokens, width,
                              tolerance_of(one, i));
            expect_poison_kept_apart(in_steps[i], found[i], width);
            expect_same_bits(names[i], in_steps[i], found[i], one->tokens * width);
        }
        free(expected[i]);
        free(found[i]);
        free(in_steps[i]);
    }
    free(addend_sizes);
}
END_TEST

/* They share one scratch, in which each finds what the last one left. */
START_TEST(sublayers_of_many_shapes_give_the_bits_of_each_alone) {
    static const Case shapes[] = {
        {TYPE_FLOAT16, 150, 272, 160, 5, 2, 128, 64, false, NULL},
        {TYPE_FLOAT16, 150, 272, 608, 0, 0, 0, 0, false, NULL},
        {TYPE_FLOAT16, 150, 272, 48, 40, 3, 0, 0, false, NULL},
        {TYPE_FLOAT16, 150, 272, 96, 0, 0, 1, 0, false, NULL},
        {TYPE_FLOAT16, 150, 272, 32, 3, 1, 0, 0, false, NULL},
    };
    float *together[COUNT_OF(shapes)][OUTPUTS];
    Rig rig = open_tested(shapes, COUNT_OF(shapes));
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        Run run = load_run(rig, &shapes[i]);
        compute(&run, true, 0, together[i]);
    }
    rig_close(&rig);
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        const Case *one = &shapes[i];
        float *alone[OUTPUTS];
        Run run = load_run(open_tested(one, 1), one);
        compute(&run, true, 0, alone);
        rig_close(&run.rig);
        for (int output = 0; output < OUTPUTS; output++) {
            expect_same_bits("outputs beside other shapes", together[i][output], alone[output],
                             one->tokens * output_width(one, output));
            free(together[i][output]);
            free(alone[output]);
        }
    }
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, gemms_match_the_cpu_in_any_steps, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 6);
    if (rig_runs_all()) {
        tcase_add_test(tests, sublayers_of_many_shapes_give_the_bits_of_each_alone);
    }
    return "gemm";
}
