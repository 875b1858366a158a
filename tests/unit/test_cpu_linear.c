/* The operations that multiply by a matrix or read one, against sums in double precision. */
#include <float.h>

#include "cpu_rig.h"
#include "llmbatch/base/random.h"
#include "members.h"

static const NumberType types[] = {TYPE_FLOAT32, TYPE_FLOAT16, TYPE_BFLOAT16};

typedef struct {
    Device *device;
    const float *input, *bias;
    const Matrix *weights;
    float *output;
    ResidualNorm stream;
    MlpShape mlp;
    float embedding_scale;
} Call;

static void call_linear(void *context, const DeviceStep *step) {
    const Call *call = context;
    cpu_backend()->linear(call->device, step, call->input, call->weights, call->output);
}

static void call_gated_linear(void *context, const DeviceStep *step) {
    const Call *call = context;
    cpu_backend()->gated_linear(call->device, step, call->input,
                                &(GatedLinear){call->mlp, call->weights, call->bias}, call->output);
}

static void call_embed_then_add(void *context, const DeviceStep *step) {
    const Call *call = context;
    if (call->input) {
        cpu_backend()->linear_add_norm(call->device, step, call->input, call->weights, call->bias,
                                       &call->stream);
    } else {
        cpu_backend()->embed_norm(call->device, step, call->weights, call->embedding_scale,
                                  &call->stream);
    }
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += (double)a[i] * b[i];
    }
    return sum;
}

typedef struct {
    int32_t rows, outputs, depth;
} Shape;

static float *multiply(int set, int threads, Shape shape, const float *input, const float *weights,
                       NumberType type) {
    Blueprint blueprint = {.hidden_size = shape.depth, .limits.max_tokens = shape.rows};
    Call call = {.device = rig_open(set, threads, NULL, blueprint), .input = input};
    call.weights = rig_matrix(call.device, USE_LINEAR, weights, shape.outputs, shape.depth, type);
    call.output = NEW_ARRAY(float, shape.rows *shape.outputs);
    rig_run_tokens(call.device, NULL, shape.rows, call_linear, &call);
    cpu_backend()->close(call.device);
    return call.output;
}

START_TEST(linear_matches_double_precision) {
    static const Shape shapes[] = {{1, 1, 1},    {2, 31, 7},    {23, 33, 257},
                                   {5, 64, 256}, {97, 70, 130}, {CHUNK_ROWS + 7, 37, 19},
                                   {3, 600, 40}, {10, 32, 1031}};
    for (size_t i = 0; i < COUNT_OF(shapes) * COUNT_OF(types); i++) {
        Shape shape = shapes[i / COUNT_OF(types)];
        NumberType type = types[i % COUNT_OF(types)];
        float *input = rig_random(1, shape.rows * shape.depth, 1, TYPE_FLOAT32);
        float *weights = rig_random(2, shape.outputs * shape.depth, 1, type);
        float *output = multiply(_i, 2, shape, input, weights, type);
        for (int64_t at = 0; at < shape.rows * shape.outputs; at++) {
            double expected = dot(input + at / shape.outputs * shape.depth,
                                  weights + at % shape.outputs * shape.depth, shape.depth);
            assert_near(output[at], expected, 8 * FLT_EPSILON * sqrt(shape.depth));
        }
        free(output), free(weights), free(input);
    }
}
END_TEST

START_TEST(linear_gives_a_row_the_same_bits_in_any_company) {
    const Shape whole = {110, 45, 300};
    float *input = rig_random(1, whole.rows * whole.depth, 1, TYPE_FLOAT32);
    for (size_t t = 0; t < COUNT_OF(types); t++) {
        float *weights = rig_random(2, whole.outputs * whole.depth, 1, types[t]);
        float *expected =
            multiply(rig_set_is_fused(_i) ? 0 : _i, 1, whole, input, weights, types[t]);
        for (int32_t rows = 1; rows <= 14; rows++) {
            int32_t first = rows * 7 - 2;
            float *output = multiply(_i, 1 + rows % 3, (Shape){rows, whole.outputs, whole.depth},
                                     input + first * whole.depth, weights, types[t]);
            ck_assert(same_bits(output, expected + first * whole.outputs, rows * whole.outputs));
            free(output);
        }
        free(expected), free(weights);
    }
    free(input);
}
END_TEST

START_TEST(linear_widens_every_16_bit_weight_exactly) {
    enum { COUNT = 65536 };
    static uint16_t stored[COUNT];
    static float weights[COUNT];
    for (int bits = 0; bits < COUNT; bits++) {
        stored[bits] = (uint16_t)bits;
    }
    for (NumberType type = TYPE_FLOAT16; type <= TYPE_BFLOAT16; type++) {
        numbers_to_float(weights, stored, type, COUNT);
        float *output = multiply(_i, 1, (Shape){1, COUNT, 1}, &(float){1}, weights, type);
        for (int i = 0; i < COUNT; i++) {
            assert_that(isnan(weights[i]) ? isnan(output[i]) : output[i] == weights[i]);
        }
        free(output);
    }
}
END_TEST

/* Rows 3 to 37 come from a tensor at an odd address, 38 to 47 are random, and the rest stay 0. */
START_TEST(matrix_write_takes_rectangles_of_any_type) {
    enum { ROWS = 70, COLUMNS = 150, WRITTEN = 140, STRIDE = 163 };
    NumberType source_type = types[_i / 3];
    float *tensor = rig_random(1, 35 * STRIDE, 1, TYPE_BFLOAT16);
    for (int i = 0; i < 35 * STRIDE; i++) {
        tensor[i] += 2; /* within reach of float16's normal numbers */
        tensor[i] = bfloat16_to_float(bfloat16_from_float(tensor[i]));
    }
    char *stored = allocate(35 * STRIDE + 1, sizeof(float));
    numbers_from_float(stored + 1, source_type, tensor, 35 * STRIDE);
    float *identity = NEW_ARRAY(float, COLUMNS *COLUMNS);
    for (int i = 0; i < COLUMNS; i++) {
        identity[i * COLUMNS + i] = 1;
    }
    const Backend *cpu = cpu_backend();
    Device *device =
        rig_open(0, 3, NULL, (Blueprint){.hidden_size = COLUMNS, .limits.max_tokens = COLUMNS});
    Matrix *matrix =
        cpu->matrix_create(device, &(MatrixSpec){ROWS, COLUMNS, USE_LINEAR, .type = types[_i % 3]});
    cpu->matrix_write(device, matrix, 3,
                      &(WeightSlice){stored + 1, source_type, 35, WRITTEN, .row_stride = STRIDE});
    cpu->matrix_write(device, matrix, 38,
                      &(WeightSlice){NULL, source_type, 10, WRITTEN, STRIDE, .random_key = 77,
                                     .random_start = 1000});
    Call call = {device, identity, .weights = matrix, .output = NEW_ARRAY(float, COLUMNS *ROWS)};
    rig_run_tokens(device, NULL, COLUMNS, call_linear, &call);
    for (int at = 0; at < COLUMNS * ROWS; at++) {
        int row = at % ROWS;
        int column = at / ROWS;
        float expected = 0;
        if (column < WRITTEN && row >= 3 && row < 48) {
            expected =
                row < 38
                    ? tensor[(row - 3) * STRIDE + column]
                    : random_weight(77, (uint64_t)1000 + (uint64_t)((row - 38) * STRIDE + column));
        }
        assert_near(call.output[at], expected, types[_i % 3] == TYPE_FLOAT16 ? 0x1p-25 : 0);
    }
    cpu->close(device);
    free(call.output), free(identity), free(stored), free(tensor);
}
END_TEST

/* The first rows are bytes of every value, and the others are narrowed from floats. Tiles divide
 * neither the matrix, nor its panels, nor a GEMM's packed depth. */
START_TEST(fp8_weights_give_the_bits_of_the_floats_that_they_stand_for) {
    enum { ROWS = 70, COLUMNS = 300, BYTE_ROWS = 37, TOKENS = 5 };
    static const int64_t tiles[][2] = {{1, COLUMNS}, {24, 96}, {128, 128}, {1, 1}};
    float *input = rig_random(1, TOKENS * COLUMNS, 1, TYPE_FLOAT32);
    float *scales = rig_random(2, ROWS * COLUMNS, 0.01F, TYPE_FLOAT32);
    float *floats = rig_random(3, ROWS * COLUMNS, 1, TYPE_FLOAT32);
    float *meant = NEW_ARRAY(float, ROWS *COLUMNS);
    uint8_t *bytes = NEW_ARRAY(uint8_t, ROWS * COLUMNS);
    for (size_t t = 0; t < COUNT_OF(tiles); t++) {
        Fp8Scales fp8 = {.tile_rows = tiles[t][0], .tile_columns = tiles[t][1], .scales = scales};
        for (int64_t at = 0; at < ROWS * COLUMNS; at++) {
            float scale =
                scales[at / COLUMNS / fp8.tile_rows * divide_up(COLUMNS, fp8.tile_columns) +
                       at % COLUMNS / fp8.tile_columns];
            bytes[at] = at >= COLUMNS && at % 128 == 127 ? 0 : (uint8_t)at; /* NaN in row 0 alone */
            if (at >= BYTE_ROWS * COLUMNS) {
                numbers_from_float(&bytes[at], TYPE_FLOAT8, &(float){floats[at] / scale}, 1);
            }
            numbers_to_float(&meant[at], &bytes[at], TYPE_FLOAT8, 1);
            meant[at] *= scale;
        }
        const Backend *cpu = cpu_backend();
        Device *device =
            rig_open(_i, 2, NULL, (Blueprint){.hidden_size = COLUMNS, .limits.max_tokens = TOKENS});
        Matrix *matrix = cpu->matrix_create(
            device, &(MatrixSpec){ROWS, COLUMNS, USE_LINEAR, TYPE_FLOAT8, .scales = fp8});
        cpu->matrix_write(
            device, matrix, 0,
            &(WeightSlice){bytes, TYPE_FLOAT8, BYTE_ROWS, COLUMNS, .row_stride = COLUMNS});
        cpu->matrix_write(device, matrix, BYTE_ROWS,
                          &(WeightSlice){floats + BYTE_ROWS * COLUMNS, TYPE_FLOAT32,
                                         ROWS - BYTE_ROWS, COLUMNS, .row_stride = COLUMNS});
        Call call = {device, input, .weights = matrix, .output = NEW_ARRAY(float, TOKENS *ROWS)};
        rig_run_tokens(device, NULL, TOKENS, call_linear, &call);
        float *expected =
            multiply(_i, 1, (Shape){TOKENS, ROWS, COLUMNS}, input, meant, TYPE_FLOAT32);
        for (int at = 0; at < TOKENS * ROWS; at++) {
            assert_that(at % ROWS == 0 ? isnan(call.output[at]) : call.output[at] == expected[at]);
        }
        cpu->close(device);
        free(expected), free(call.output);
    }
    free(bytes), free(meant), free(floats), free(scales), free(input);
}
END_TEST

START_TEST(soft_caps_match_double_precision_and_hide_no_overflow) {
    enum { COUNT = 4096 };
    float *values = rig_random(1, COUNT, 8, TYPE_FLOAT32);
    for (int i = 0; i < COUNT; i++) {
        values[i] = i < 2 ? (float)(1 - 2 * i) * INFINITY : powf(values[i], 5);
    }
    float *capped = duplicate(values, COUNT * sizeof *values);
    cpu_kernels(_i)->soft_cap(capped, COUNT, 0.25F, 30);
    ck_assert(isnan(capped[0]) && isnan(capped[1]));
    for (int i = 2; i < COUNT; i++) {
        assert_near(capped[i], 30 * tanh(values[i] * 0.25 / 30), 30 * 2 * FLT_EPSILON);
    }
    free(capped), free(values);
}
END_TEST

static double gate_function(GateFunction function, double x) {
    return function == GATE_SILU ? x / (1 + exp(-x))
                                 : x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

START_TEST(gated_linear_matches_double_precision) {
    enum { ROWS = CHUNK_ROWS + 5, SIZE = 48, DEPTH = 21 };
    MlpShape mlp = {SIZE, _i % 2 ? GATE_GELU_TANH : GATE_SILU};
    Blueprint blueprint = {
        .hidden_size = DEPTH,
        .shapes = {{SUBLAYER_MLP, .mlp = mlp}, {SUBLAYER_MLP, .mlp = {16, GATE_SILU}}},
        .shape_count = 2,
        .limits.max_tokens = ROWS};
    float *input = rig_random(1, ROWS * DEPTH, 2, TYPE_FLOAT32);
    float *weights = rig_random(2, 2 * SIZE * DEPTH, 1, TYPE_BFLOAT16);
    float *bias = rig_random(3, 2 * SIZE, 1, TYPE_FLOAT32);
    bias[0] = -200;
    bias[1] = 200;
    Call call = {rig_open(_i / 2, 2, NULL, blueprint), input,
                 .output = NEW_ARRAY(float, ROWS *SIZE), .mlp = mlp};
    call.weights = rig_matrix(call.device, USE_GATED, weights, 2 * SIZE, DEPTH, TYPE_BFLOAT16);
    for (int biased = 0; biased < 2; biased++) {
        call.bias = biased ? bias : NULL;
        rig_run_tokens(call.device, NULL, ROWS, call_gated_linear, &call);
        for (int at = 0; at < ROWS * SIZE; at++) {
            const float *row = input + at / SIZE * DEPTH;
            int i = at % SIZE;
            double gate = dot(row, weights + i * DEPTH, DEPTH) + (biased ? bias[i] : 0);
            double up =
                dot(row, weights + (SIZE + i) * DEPTH, DEPTH) + (biased ? bias[SIZE + i] : 0);
            assert_near(call.output[at], gate_function(mlp.gate, gate) * up,
                        2e-6 * (1 + fabs(gate) + fabs(up)));
        }
    }
    cpu_backend()->close(call.device);
    free(call.output), free(bias), free(weights), free(input);
}
END_TEST

enum { HIDDEN = 133, VOCABULARY = 61, TOKENS = 30, SHARD_DEPTH = 20 };

static void check_stream(const ResidualNorm *stream, const double *residual, double tolerance) {
    for (int64_t token = 0; token < TOKENS; token++) {
        double normed[HIDDEN];
        memcpy(normed, residual + token * HIDDEN, sizeof normed);
        rig_norm(normed, stream->norm_weight, HIDDEN, stream->epsilon);
        for (int64_t i = 0, at = token * HIDDEN; i < HIDDEN; i++, at++) {
            assert_near(stream->residual[at], residual[at], tolerance);
            assert_near(((float *)stream->normed)[at], normed[i], tolerance + 1e-6);
        }
    }
}

static void add_shard_addends(double *residual, int shards) {
    for (uint64_t shard = 0; shard < (uint64_t)shards; shard++) {
        float *input = rig_random(10 + shard, TOKENS * SHARD_DEPTH, 1, TYPE_FLOAT32);
        float *weights = rig_random(20 + shard, HIDDEN * SHARD_DEPTH, 1, TYPE_FLOAT16);
        for (int at = 0; at < TOKENS * HIDDEN; at++) {
            residual[at] += dot(input + at / HIDDEN * SHARD_DEPTH,
                                weights + at % HIDDEN * SHARD_DEPTH, SHARD_DEPTH);
        }
        free(weights), free(input);
    }
}

static void add_expected(double *residual, const Call *call, int shards) {
    double addend[TOKENS * HIDDEN];
    for (int at = 0; at < TOKENS * HIDDEN; at++) {
        addend[at] = call->bias ? call->bias[at % HIDDEN] : 0;
    }
    add_shard_addends(addend, shards);
    for (int token = 0; call->stream.addend_weight && token < TOKENS; token++) {
        rig_norm(addend + token * HIDDEN, call->stream.addend_weight, HIDDEN, call->stream.epsilon);
    }
    for (int at = 0; at < TOKENS * HIDDEN; at++) {
        residual[at] += addend[at];
    }
}

static void update_the_stream(Group *group, void *context) {
    NumberType table_type = *(NumberType *)context;
    Blueprint blueprint = {
        .hidden_size = HIDDEN, .head.vocab_size = VOCABULARY, .limits.max_tokens = TOKENS};
    Device *device = rig_open(0, 2, group, blueprint);
    float *table = rig_random(1, VOCABULARY * HIDDEN, 1, table_type);
    float *norm_weight = rig_random(2, HIDDEN, 1, TYPE_FLOAT32);
    float *bias = rig_random(3, HIDDEN, 1, TYPE_FLOAT32);
    Call call = {.device = device,
                 .weights = rig_matrix(device, USE_EMBEDDING, table + device->first_id * HIDDEN,
                                       device->id_count, HIDDEN, table_type),
                 .stream = {NEW_ARRAY(float, TOKENS *HIDDEN), NEW_ARRAY(float, TOKENS *HIDDEN),
                            norm_weight, 0.01F, NULL},
                 .embedding_scale = group_size(group) == 2 ? 2 : 1};
    int32_t tokens[TOKENS];
    double expected[TOKENS * HIDDEN];
    for (int at = 0; at < TOKENS * HIDDEN; at++) {
        tokens[at / HIDDEN] = (VOCABULARY - 1 + at / HIDDEN * 8) % VOCABULARY;
        expected[at] = table[tokens[at / HIDDEN] * HIDDEN + at % HIDDEN] * call.embedding_scale;
        call.stream.residual[at] = NAN;
    }
    rig_run_tokens(device, tokens, TOKENS, call_embed_then_add, &call);
    check_stream(&call.stream, expected, 0);

    uint64_t shard = (uint64_t)group_index(group);
    float *input = rig_random(10 + shard, TOKENS * SHARD_DEPTH, 1, TYPE_FLOAT32);
    float *weights = rig_random(20 + shard, HIDDEN * SHARD_DEPTH, 1, TYPE_FLOAT16);
    call.input = input;
    for (int round = 0; round < 3; round++) {
        call.weights = rig_matrix(device, round > 1 ? USE_NORMED_ADDEND : USE_ADDEND, weights,
                                  HIDDEN, SHARD_DEPTH, TYPE_FLOAT16);
        call.bias = round > 0 ? bias : NULL;
        call.stream.addend_weight = round > 1 ? table : NULL;
        rig_run_tokens(device, tokens, TOKENS, call_embed_then_add, &call);
        add_expected(expected, &call, group_size(group));
        check_stream(&call.stream, expected, 1e-5);
    }
    cpu_backend()->close(device);
    free(call.stream.residual), free(call.stream.normed);
    free(weights), free(input), free(bias), free(norm_weight), free(table);
}

START_TEST(shards_embed_and_add_to_the_residual_stream) {
    for (int shards = 1; shards <= 3; shards++) {
        NumberType table_type = types[shards - 1];
        members_run(shards, update_the_stream, &table_type);
    }
}
END_TEST

/* A GPU would have no proven GEMM for it, so the CPU's tests must not let it pass. */
START_TEST(a_matrix_serves_only_the_use_that_it_was_made_for) {
    float one = 1;
    Call call = {rig_open(0, 1, NULL, (Blueprint){0}), &one, .output = &one};
    call.weights = rig_matrix(call.device, USE_EMBEDDING, &one, 1, 1, TYPE_FLOAT32);
    rig_run_tokens(call.device, NULL, 1, call_linear, &call);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_exit_test(tests, a_matrix_serves_only_the_use_that_it_was_made_for, EXIT_FAILED);
    tcase_add_loop_test(tests, linear_matches_double_precision, 0, rig_set_count());
    tcase_add_loop_test(tests, linear_gives_a_row_the_same_bits_in_any_company, 0, rig_set_count());
    tcase_add_loop_test(tests, linear_widens_every_16_bit_weight_exactly, 0, rig_set_count());
    tcase_add_loop_test(tests, matrix_write_takes_rectangles_of_any_type, 0, 9);
    tcase_add_loop_test(tests, gated_linear_matches_double_precision, 0, 2 * rig_set_count());
    tcase_add_loop_test(tests, fp8_weights_give_the_bits_of_the_floats_that_they_stand_for, 0,
                        rig_set_count());
    tcase_add_loop_test(tests, soft_caps_match_double_precision_and_hide_no_overflow, 0,
                        rig_set_count());
    tcase_add_test(tests, shards_embed_and_add_to_the_residual_stream);
    return "cpu linear";
}
