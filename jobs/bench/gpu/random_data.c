#include "random_data.h"

#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"

/* The values repeat, since the host is slow to make them. */
void *random_array(Gpu gpu, NumberType type, int64_t count) {
    const int64_t period = MIN(count, 1000003);
    const int64_t size = number_type_size(type);
    float *values = NEW_ARRAY(float, period);
    for (int64_t i = 0; i < period; i++) {
        values[i] = 50 * random_weight(0, (uint64_t)i);
    }
    char *bytes = NEW_ARRAY(char, (period * size));
    numbers_from_float(bytes, type, values, (size_t)period);
    char *array = gpu.backend->allocate(gpu.device, count * size);
    for (int64_t at = 0; array && at < count; at += period) {
        gpu.backend->upload(gpu.device, array + at * size, bytes, MIN(period, count - at) * size);
    }
    free(bytes);
    free(values);
    return array;
}

static Matrix *create_fp8(Gpu gpu, MatrixSpec spec, int32_t side) {
    const int64_t tile_columns = side > 1 ? side : spec.columns;
    const int64_t count = divide_up(spec.rows, side) * divide_up(spec.columns, tile_columns);
    float *scales = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        scales[i] = (1 + random_uniform(0, (uint32_t)i)) * 0.07F / FLOAT8_MAX;
    }
    spec.type = TYPE_FLOAT8;
    spec.scales = (Fp8Scales){side, tile_columns, scales, 0};
    Matrix *matrix = gpu.backend->matrix_create(gpu.device, &spec);
    free(scales);
    return matrix;
}

Matrix *random_matrix(Gpu gpu, MatrixSpec spec, int32_t fp8_side, uint64_t key) {
    Matrix *matrix =
        fp8_side ? create_fp8(gpu, spec, fp8_side) : gpu.backend->matrix_create(gpu.device, &spec);
    const WeightSlice slice = {.type = TYPE_BFLOAT16,
                               .rows = spec.rows,
                               .columns = spec.columns,
                               .row_stride = spec.columns,
                               .random_key = random_key(0, key)};
    gpu.backend->matrix_write(gpu.device, matrix, 0, &slice);
    return matrix;
}
