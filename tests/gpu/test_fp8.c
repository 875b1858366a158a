/* What a GEMM with FP8 weights does to its input, and how well it keeps long sums. */
#include <stdio.h>

#include "rig.h"

enum { TOKENS = 80, OUTPUTS = 256, VALUES = TOKENS * OUTPUTS, BLOCK = 128 };

static float *through_fp8(float *values, int64_t count) {
    uint8_t *bytes = NEW_ARRAY(uint8_t, count);
    numbers_from_float(bytes, TYPE_FLOAT8, values, (size_t)count);
    numbers_to_float(values, bytes, TYPE_FLOAT8, (size_t)count);
    free(bytes);
    return values;
}

typedef struct {
    int32_t depth;
    bool has_blocks; /* or a scale for each row */
    InputRounding rounding;
} Weights;

static Matrix *create_matrix(const Rig *rig, Weights weights) {
    const int64_t count = (int64_t)OUTPUTS * weights.depth;
    float *scales = NEW_ARRAY(float, count / BLOCK);
    for (int64_t i = 0; i < count / BLOCK; i++) {
        scales[i] = (1 + random_uniform(1, (uint32_t)i)) * 1e-6F;
    }
    Fp8Scales grid = weights.has_blocks ? (Fp8Scales){BLOCK, BLOCK, scales, 0}
                                        : (Fp8Scales){1, weights.depth, scales, 0};
    MatrixSpec spec = {OUTPUTS,     weights.depth,  USE_LINEAR,
                       TYPE_FLOAT8, .scales = grid, .input_rounding = weights.rounding};
    Matrix *matrix = rig->backend->matrix_create(rig->device, &spec);
    float *values = rig_random(2, count, 100);
    uint8_t *bytes = NEW_ARRAY(uint8_t, count);
    numbers_from_float(bytes, TYPE_FLOAT8, values, (size_t)count);
    WeightSlice slice = {bytes, TYPE_FLOAT8, OUTPUTS, weights.depth, .row_stride = weights.depth};
    rig->backend->matrix_write(rig->device, matrix, 0, &slice);
    free(bytes);
    free(values);
    free(scales);
    return matrix;
}

typedef struct {
    Rig rig;
    Matrix *matrix;
    Tensor input, output;
} Run;

static void forward(void *context, const DeviceStep *step) {
    const Run *run = context;
    run->rig.backend->linear(run->rig.device, step, run->input.data, run->matrix, run->output.data);
}

/* The caller frees the VALUES. */
static float *multiply(Side side, Weights weights, const float *input) {
    const Blueprint blueprint = {
        .hidden_size = weights.depth,
        .shapes = {{SUBLAYER_MLP, .fp8_columns = weights.depth, .mlp = {OUTPUTS, GATE_SILU}}},
        .shape_count = 1,
        .limits.max_tokens = TOKENS};
    Run run = {.rig = rig_open(side, TYPE_FLOAT16, blueprint, false)};
    run.matrix = create_matrix(&run.rig, weights);
    run.input = rig_tensor(&run.rig, run.rig.type, (int64_t)TOKENS * weights.depth, input);
    run.output = rig_tensor(&run.rig, run.rig.type, VALUES, NULL);
    Step step = step_create(&run.rig.blueprint);
    step_add_span(&step, 0, TOKENS, NULL, NULL);
    rig_run(&run.rig, &step, forward, &run);
    float *output = rig_read(&run.rig, run.output);
    step_free(&step);
    rig_close(&run.rig);
    return output;
}

/* The root mean square of the difference from the CPU's product, as a share of that product's. */
static double error_of(Weights weights, const float *input, const float *cpu_input) {
    float *found = multiply(TESTED, weights, input);
    float *expected = multiply(REFERENCE, weights, cpu_input);
    double errors = 0;
    double squares = 0;
    for (int i = 0; i < VALUES; i++) {
        errors += pow(found[i] - expected[i], 2);
        squares += pow(expected[i], 2);
    }
    free(found);
    free(expected);
    return sqrt(errors / squares);
}

/* Rounding to E4M3 costs 0.027, and to float16 under 0.001. */
static const double unrounded_error = 0.002;

START_TEST(a_weight_only_scheme_leaves_the_input_as_it_is) {
    const Weights weights = {512, .has_blocks = _i, .rounding.is_forbidden = true};
    float *input = rig_random(3, (int64_t)TOKENS * weights.depth, 100);
    double error = error_of(weights, input, input);
    expect(error < unrounded_error, "the product is off by %.3g", error);
    free(input);
}
END_TEST

/* Under the limit, the input has FP8's values. A device that rounds no input needs no limit. */
START_TEST(values_beyond_the_limit_saturate_and_cost_the_others_no_precision) {
    enum { DEPTH = 512, COUNT = TOKENS * DEPTH };
    float *input = rig_random(3, COUNT, 100);
    const bool rounds = error_of((Weights){.depth = DEPTH}, input, input) > unrounded_error;
    float *limited =
        memcpy(NEW_ARRAY(float, COUNT), through_fp8(input, COUNT), sizeof(float[COUNT]));
    for (int i = 0; i < COUNT; i += DEPTH / 2 + 1) {
        input[i] = copysignf(3000, input[i]);
        limited[i] = copysignf(FLOAT8_MAX, input[i]);
    }
    const Weights weights = {DEPTH, .rounding.limit = FLOAT8_MAX};
    double error = error_of(weights, input, rounds ? limited : input);
    expect(error < unrounded_error, "the product is off by %.3g, where inputs are %s", error,
           rounds ? "rounded" : "not rounded");
    free(limited);
    free(input);
}
END_TEST

/* Of Llama 3's down projections: 8B, 70B and 405B. */
static const int32_t depths[] = {14336, 28672, 53248};

START_TEST(a_long_sum_loses_less_than_the_rounding_of_its_input) {
    const Weights weights = {depths[_i / 2], .has_blocks = _i % 2};
    const int64_t count = (int64_t)TOKENS * weights.depth;
    float *input = rig_random(3, count, 100);
    for (int64_t i = 0; i < count; i += weights.depth) {
        input[i] = FLOAT8_MAX; /* so that a token's scale is 1 */
    }
    float *exact = memcpy(NEW_ARRAY(float, count), input, (size_t)count * sizeof *input);
    through_fp8(exact, count);
    double of_sums = error_of(weights, exact, exact);
    double of_both = error_of(weights, exact, input);
    printf("%d terms, scaled by %s: the sums are off by %.2e, and with the input's rounding %.2e\n",
           weights.depth, weights.has_blocks ? "blocks" : "rows", of_sums, of_both);
    expect(2 * of_sums * of_sums < of_both * of_both, "the sums' error is the greater part");
    free(exact);
    free(input);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, a_weight_only_scheme_leaves_the_input_as_it_is, 0, 2);
    tcase_add_test(tests, values_beyond_the_limit_saturate_and_cost_the_others_no_precision);
    tcase_add_loop_test(tests, a_long_sum_loses_less_than_the_rounding_of_its_input, 0,
                        2 * COUNT_OF(depths));
    return "fp8";
}
