#include "cpu_rig.h"

#include "llmbatch/base/random.h"

int rig_set_count(void) {
    int count = 0;
    while (cpu_kernels(count)) {
        count++;
    }
    return count;
}

bool rig_set_is_fused(int set) {
    return set == 0 || cpu_kernels(set) != &cpu_kernels_portable;
}

Device *rig_open(int set, int threads, Group *group, Blueprint blueprint) {
    StepLimits *limits = &blueprint.limits;
    int32_t *counts[] = {&blueprint.hidden_size, &blueprint.head.vocab_size, &limits->max_tokens,
                         &limits->max_spans,     &limits->max_targets,       &limits->slots,
                         &limits->block_tables};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        *counts[i] = MAX(*counts[i], 1);
    }
    blueprint.shards = group_size(group);
    blueprint.head.vocab_stride =
        (int32_t)round_up(divide_up(blueprint.head.vocab_size, blueprint.shards), 8);
    const Backend *cpu = cpu_backend();
    Error error;
    assert_ok(cpu->supports(&blueprint, &error), error);
    Device *device = cpu->open(&(DeviceOptions){.threads = threads}, &error);
    assert_ok(device, error);
    device->kernels = cpu_kernels(set);
    assert_ok(cpu->connect(device, group, 60, &error), error);
    cpu->prepare(device, &blueprint);
    return device;
}

float *rig_random(uint64_t key, int64_t count, float bound, NumberType type) {
    float *values = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        float stored = 0;
        values[i] = (2 * random_uniform(random_key(key, 0), (uint32_t)i) - 1) * bound;
        numbers_from_float(&stored, type, &values[i], 1);
        numbers_to_float(&values[i], &stored, type, 1);
    }
    return values;
}

Matrix *rig_matrix(Device *device, MatrixUse use, const float *values, int64_t rows,
                   int64_t columns, NumberType type) {
    MatrixSpec spec = {.rows = rows, .columns = columns, .use = use, .type = type};
    Matrix *matrix = cpu_backend()->matrix_create(device, &spec);
    WeightSlice slice = {.data = values, .rows = rows, .columns = columns, .row_stride = columns};
    cpu_backend()->matrix_write(device, matrix, 0, &slice);
    return matrix;
}

StepResults rig_run(Device *device, const Step *step, ForwardPass *pass, void *context) {
    StepResults results;
    Error error;
    cpu_backend()->submit(device, step, pass, context);
    assert_ok(cpu_backend()->wait(device, &results, &error), error);
    return results;
}

void rig_run_tokens(Device *device, const int32_t *tokens, int32_t count, ForwardPass *pass,
                    void *context) {
    StepSpan span = {.token_count = count};
    Step step = {.token_count = count, .span_count = 1, .spans = &span};
    step.tokens =
        tokens ? duplicate(tokens, (size_t)count * sizeof *tokens) : NEW_ARRAY(int32_t, count);
    (void)rig_run(device, &step, pass, context);
    free(step.tokens);
}

void rig_norm(double *row, const float *weight, int64_t size, double epsilon) {
    double squares = 0;
    for (int64_t i = 0; i < size; i++) {
        squares += row[i] * row[i];
    }
    for (int64_t i = 0; i < size; i++) {
        row[i] *= weight[i] / sqrt(squares / (double)size + epsilon);
    }
}
