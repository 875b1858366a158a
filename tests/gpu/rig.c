#include "rig.h"

#include <stdarg.h>
#include <stdio.h>

#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/world.h"

enum { GUARD_BYTES = 4096, POISON = 0xff, SHOWN_FAULTS = 8 };

static const Backend *tested;
static int32_t device_count, node_shards;
static Group *group;
static bool runs_all;
static int faults;

int32_t rig_shards(void) {
    return group_size(group);
}

int32_t rig_shard(void) {
    return group_index(group);
}

bool rig_has_gpu(void) {
    return tested != cpu_backend();
}

Group *rig_group(void) {
    return group;
}

bool rig_runs_all(void) {
    return runs_all;
}

void rig_set_node_shards(int32_t count) {
    node_shards = count;
}

static void default_to(int32_t *size, int64_t value) {
    *size = *size ? *size : (int32_t)value;
}

static Blueprint complete(Blueprint blueprint, int32_t shards) {
    blueprint.shards = shards;
    default_to(&blueprint.hidden_size, 64);
    default_to(&blueprint.limits.block_tables, 1);
    default_to(&blueprint.head.vocab_size, 256);
    default_to(&blueprint.head.vocab_stride,
               round_up(divide_up(blueprint.head.vocab_size, shards), 8));
    default_to(&blueprint.limits.max_tokens, 16);
    default_to(&blueprint.limits.max_spans, 16);
    default_to(&blueprint.limits.max_blocks, 1024);
    default_to(&blueprint.limits.max_targets, 16);
    default_to(&blueprint.limits.max_length, blueprint.limits.max_tokens);
    default_to(&blueprint.limits.slots, blueprint.limits.max_spans);
    return blueprint;
}

static Rig open_in(Group *peers, Side side, NumberType type, Blueprint blueprint, bool use_graphs) {
    bool on_gpu = side == TESTED && rig_has_gpu();
    Rig rig = {.backend = on_gpu ? tested : cpu_backend(),
               .blueprint = complete(blueprint, group_size(peers)),
               .type = on_gpu ? type : TYPE_FLOAT32};
    DeviceOptions options = {.ordinal = on_gpu ? rig_shard() % device_count : 0,
                             .threads = MIN(usable_cpu_count(), 4),
                             .activation_type = rig.type,
                             .use_graphs = on_gpu && use_graphs,
                             .node_shards = node_shards};
    Error error;
    ck_assert_msg(rig.backend->supports(&rig.blueprint, &error), "%s", error.message);
    rig.device = rig.backend->open(&options, &error);
    ck_assert_msg(rig.device, "%s", error.message);
    ck_assert_msg(rig.backend->connect(rig.device, peers, 60, &error), "%s", error.message);
    rig.backend->prepare(rig.device, &rig.blueprint);
    ck_assert_msg(rig.backend->synchronize(rig.device, &error), "%s", error.message);
    return rig;
}

Rig rig_open(Side side, NumberType type, Blueprint blueprint, bool use_graphs) {
    return open_in(group, side, type, blueprint, use_graphs);
}

Rig rig_open_alone(Blueprint blueprint) {
    return open_in(NULL, REFERENCE, TYPE_FLOAT32, blueprint, false);
}

void rig_close(Rig *rig) {
    Error error;
    ck_assert_msg(rig->backend->synchronize(rig->device, &error), "%s", error.message);
    rig->backend->close(rig->device);
}

int32_t rig_first_id(const Rig *rig) {
    return rig_shard() * rig->blueprint.head.vocab_stride;
}

int32_t rig_id_count(const Rig *rig) {
    return MIN(rig->blueprint.head.vocab_stride,
               rig->blueprint.head.vocab_size - rig_first_id(rig));
}

float *rig_random(uint64_t key, int64_t count, float deviation) {
    float *values = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        float value = random_weight(key, (uint64_t)i) * deviation / 0.02F;
        values[i] = fabsf(value) < 0x1p-14F ? 0 : bfloat16_to_float(bfloat16_from_float(value));
    }
    return values;
}

static int64_t guarded_bytes(Tensor tensor) {
    return tensor.count * number_type_size(tensor.type) + 2 * GUARD_BYTES;
}

Tensor rig_tensor(const Rig *rig, NumberType type, int64_t count, const float *values) {
    Tensor tensor = {.count = count, .type = type};
    int64_t bytes = guarded_bytes(tensor);
    char *staged = memset(NEW_ARRAY(char, bytes), POISON, (size_t)bytes);
    if (values) {
        numbers_from_float(staged + GUARD_BYTES, type, values, (size_t)count);
    }
    char *memory = rig->backend->allocate(rig->device, bytes);
    ck_assert_ptr_nonnull(memory);
    rig->backend->upload(rig->device, memory, staged, bytes);
    free(staged);
    tensor.data = memory + GUARD_BYTES;
    return tensor;
}

Tensor rig_random_tensor(const Rig *rig, NumberType type, uint64_t key, int64_t count,
                         float deviation) {
    float *values = rig_random(key, count, deviation);
    Tensor tensor = rig_tensor(rig, type, count, values);
    free(values);
    return tensor;
}

float *rig_read(const Rig *rig, Tensor tensor) {
    int64_t bytes = guarded_bytes(tensor);
    uint8_t *staged = NEW_ARRAY(uint8_t, bytes);
    rig->backend->download(rig->device, staged, (char *)tensor.data - GUARD_BYTES, bytes);
    bool intact = true;
    for (int i = 0; i < GUARD_BYTES; i++) {
        intact = intact && staged[i] == POISON && staged[bytes - 1 - i] == POISON;
    }
    expect(intact, "the guards of a tensor of %ld values were overwritten", tensor.count);
    float *values = NEW_ARRAY(float, tensor.count);
    numbers_to_float(values, staged + GUARD_BYTES, tensor.type, (size_t)tensor.count);
    free(staged);
    return values;
}

static Matrix *matrix_from(const Rig *rig, MatrixUse use, WeightSlice slice) {
    MatrixSpec spec = {slice.rows, slice.columns, use, .type = slice.type};
    Matrix *matrix = rig->backend->matrix_create(rig->device, &spec);
    rig->backend->matrix_write(rig->device, matrix, 0, &slice);
    return matrix;
}

Matrix *rig_matrix(const Rig *rig, MatrixUse use, int64_t rows, int64_t columns,
                   const float *values) {
    return matrix_from(rig, use,
                       (WeightSlice){values, TYPE_FLOAT32, rows, columns, .row_stride = columns});
}

Matrix *rig_random_matrix(const Rig *rig, MatrixUse use, uint64_t key, int64_t rows,
                          int64_t columns) {
    key = random_key(key, (uint64_t)rig_shard());
    return matrix_from(
        rig, use, (WeightSlice){NULL, TYPE_BFLOAT16, rows, columns, columns, .random_key = key});
}

StepResults rig_wait(const Rig *rig) {
    StepResults results;
    Error error;
    ck_assert_msg(rig->backend->wait(rig->device, &results, &error), "%s", error.message);
    return results;
}

StepResults rig_run(const Rig *rig, const Step *step, ForwardPass *pass, void *context) {
    rig->backend->submit(rig->device, step, pass, context);
    return rig_wait(rig);
}

Step step_create(const Blueprint *blueprint) {
    return (Step){.tokens = NEW_ARRAY(int32_t, blueprint->limits.max_tokens),
                  .spans = NEW_ARRAY(StepSpan, blueprint->limits.max_spans),
                  .blocks = NEW_ARRAY(int32_t, blueprint->limits.max_blocks),
                  .targets = NEW_ARRAY(StepTarget, blueprint->limits.max_targets)};
}

void step_clear(Step *step) {
    step->token_count = step->span_count = step->decode_count = 0;
    step->block_count = step->target_count = 0;
}

void step_free(Step *step) {
    free(step->tokens);
    free(step->spans);
    free(step->blocks);
    free(step->targets);
}

int32_t step_add_span(Step *step, int32_t first_position, int32_t count, const int32_t *tokens,
                      const int32_t *blocks) {
    StepSpan span = {.first_token = step->token_count,
                     .token_count = count,
                     .first_position = first_position,
                     .first_block = step->block_count};
    step->spans[step->span_count++] = span;
    for (int32_t i = 0; i < count; i++) {
        step->tokens[step->token_count++] = tokens ? tokens[i] : 0;
    }
    for (int32_t i = 0; i < divide_up(first_position + count, BLOCK_TOKENS); i++) {
        step->blocks[step->block_count++] = blocks ? blocks[i] : NO_BLOCK;
    }
    return span.first_token;
}

void expect(bool holds, const char *format, ...) {
    if (holds || faults++ >= SHOWN_FAULTS) {
        return;
    }
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s, shard %d: %s\n", tcase_name(), rig_shard(), message);
}

double rounding_of(NumberType type) {
    return type == TYPE_BFLOAT16 ? 0x1p-8 : type == TYPE_FLOAT16 ? 0x1p-11 : 0x1p-24;
}

void expect_close(const char *name, const float *values, const float *expected, int64_t rows,
                  int64_t width, double tolerance) {
    expect_sums_close(name, values, expected, expected, rows, width, tolerance);
}

void expect_sums_close(const char *name, const float *values, const float *expected,
                       const float *sizes, int64_t rows, int64_t width, double tolerance) {
    int64_t wrong = 0;
    int64_t first = 0;
    double worst = 0;
    for (int64_t start = 0; start < rows * width; start += width) {
        double squares = 0;
        for (int64_t i = start; i < start + width; i++) {
            squares += (double)expected[i] * expected[i];
        }
        double typical = sqrt(squares / (double)width);
        for (int64_t i = start; i < start + width; i++) {
            double off = fabs((double)values[i] - expected[i]);
            double allowed = tolerance * (fabsf(sizes[i]) + typical);
            worst = fmax(worst, off / allowed);
            if (!(off <= allowed) && wrong++ == 0) {
                first = i;
            }
        }
    }
    expect(wrong == 0,
           "%s: %ld of %ld are off, by up to %.3g tolerances; [%ld, %ld] is %.9g, not %.9g", name,
           wrong, rows * width, worst, first / width, first % width, values[first],
           expected[first]);
}

void expect_same_bits(const char *name, const void *values, const void *expected, int64_t words) {
    const uint32_t *actual = values;
    const uint32_t *wanted = expected;
    int64_t i = 0;
    while (i < words && actual[i] == wanted[i]) {
        i++;
    }
    expect(i == words, "%s: word %ld of %ld is %08x, not %08x", name, i, words,
           i < words ? actual[i] : 0, i < words ? wanted[i] : 0);
}

static void begin_test(void) {
    faults = 0;
}

static void end_test(void) {
    ck_assert_msg(faults == 0, "%d comparisons failed", faults);
}

static Group *group_of_ranks(void) {
    WorkerAddress *members = NEW_ARRAY(WorkerAddress, world_size());
    for (int32_t rank = 0; rank < world_size(); rank++) {
        members[rank].rank = rank;
    }
    Group *all = group_create(0, members, world_size(), world_rank());
    free(members);
    return all;
}

static int run_suite(Suite *suite) {
    SRunner *runner = srunner_create(suite);
    srunner_set_fork_status(runner, CK_NOFORK); /* neither CUDA nor MPI survives a fork */
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    group_free(group);
    return failed > 0;
}

static bool has_flag(char **arguments, const char *flag) {
    while (*arguments && strcmp(*arguments, flag) != 0) {
        arguments++;
    }
    return *arguments;
}

int main(int count, char **arguments) {
    (void)count;
    Error error;
    DeviceInfo *devices = NULL;
    tested = has_flag(arguments, "--on-cpu") ? cpu_backend() : cuda_backend();
    runs_all = !has_flag(arguments, "--few");
    if (!world_start(&error) ||
        (tested && !tested->list_devices(&devices, &device_count, &error))) {
        die("%s", error.message);
    }
    free(devices);
    int status = 0;
    if (device_count == 0) {
        printf("%s: skipped: %s\n", arguments[0], tested ? "no GPU" : "built without CUDA");
    } else {
        group = group_of_ranks();
        TCase *tests = tcase_create("tests");
        tcase_add_checked_fixture(tests, begin_test, end_test);
        Suite *suite = suite_create(rig_suite(tests));
        suite_add_tcase(suite, tests);
        status = run_suite(suite);
    }
    world_stop();
    return status;
}
