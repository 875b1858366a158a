/* The second half of every sum repeats the first with the opposite sign. */
#include "kernel.cuh"
#include "product.h"

extern "C" {
#include "llmbatch/base/random.h"
}

namespace gpu {

constexpr int THREADS = 256;
constexpr float PROBE_SCALE = 64; /* lifts the rounding errors into float16's range */

template <class T> static __global__ void fill_operand(T *rows, int64_t columns, bool is_input) {
    int64_t half = columns / 2;
    T *row = rows + blockIdx.x * columns;
    for (int64_t column = threadIdx.x; column < half; column += THREADS) {
        float value = PROBE_SCALE * random_weight(is_input ? 0 : blockIdx.x + 1, column);
        row[column] = T(value);
        row[half + column] = T(is_input ? -value : value);
    }
}

/* Seen as floats, these are small numbers to add to; a product that adds nothing replaces them. */
static __global__ void fill_output(float *rows, int64_t stride) {
    for (int64_t column = threadIdx.x; column < stride; column += THREADS) {
        rows[blockIdx.x * stride + column] = float(column % 61 + 1) / 8191;
    }
}

static __global__ void compare_rows(const uint4 *rows, int64_t stride, const uint4 *expected,
                                    int64_t count, int32_t *differs) {
    uint32_t difference = 0;
    for (int64_t column = threadIdx.x; column < count; column += THREADS) {
        uint4 a = rows[blockIdx.x * stride + column];
        uint4 b = expected[column];
        difference |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    }
    if (difference) {
        *differs = 1;
    }
}

void probe_fill_operands(Device *device, const Probe &probe, const ProductShape &shape,
                         int64_t rows) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, fill_operand<T>, {shape.outputs, THREADS}, static_cast<T *>(probe.weights),
               shape.inputs, false);
        launch(device, fill_operand<T>, {rows, THREADS}, static_cast<T *>(probe.input),
               shape.inputs, true);
    });
}

void probe_reset_output(Device *device, const Probe &probe, const ProductShape &shape,
                        int64_t rows) {
    launch(device, fill_output, {rows, THREADS}, static_cast<float *>(probe.output),
           shape.output_stride * output_value_bytes(shape) / sizeof(float));
}

bool probe_matches(Device *device, const Probe &probe, const ProductShape &shape, int64_t rows) {
    int64_t per_vector = sizeof(uint4) / output_value_bytes(shape);
    int32_t differs = 1;
    check(device, cudaMemsetAsync(probe.differs, 0, sizeof differs, device->stream),
          "clear memory");
    launch(device, compare_rows, {rows, THREADS}, static_cast<const uint4 *>(probe.output),
           shape.output_stride / per_vector, static_cast<const uint4 *>(probe.expected_row),
           shape.outputs / per_vector, probe.differs);
    download(device, &differs, probe.differs, sizeof differs);
    return !differs;
}

} // namespace gpu
