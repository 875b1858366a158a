/* The probe's small kernels, in each of which a block takes a row. They run only at start-up. */
#include <utility>

#include "../common/kernel.cuh"
#include "probe.h"

extern "C" {
#include "llmbatch/base/random.h"
}

namespace gpu {

constexpr int THREADS = 256;
constexpr int64_t STALL_CYCLES = 600000;
constexpr float PROBE_SCALE = 64; /* lifts the rounding errors into float16's range */

template <class T>
static __global__ void fill_operand(T *rows, int64_t columns, bool is_input, int64_t negated_rows) {
    int64_t half = columns / 2;
    T *row = rows + blockIdx.x * columns;
    for (int64_t column = threadIdx.x; column < half; column += THREADS) {
        float value = PROBE_SCALE * random_weight(is_input ? 0 : blockIdx.x + 1, column);
        row[column] = T(value);
        row[half + column] = T(blockIdx.x < negated_rows ? -value : value);
    }
}

/* Small numbers, for a GEMM that accumulates to add to. Any other overwrites them. */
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

static __global__ void spin(int64_t cycles) {
    for (int64_t start = clock64(); clock64() - start < cycles;) {
    }
}

Probe::Probe(Device *device, const GemmShape &shape, int64_t rows, int64_t extra_rows, Arena spare)
    : device(device), shape(shape) {
    int64_t row_bytes = shape.output_stride * output_value_bytes(shape);
    bool fits_spare = rows * row_bytes <= spare.capacity;
    const std::pair<void **, int64_t> parts[] = {
        {&weights, (extra_rows + shape.outputs) * shape.inputs * ACTIVATION_BYTES},
        {&input, rows * shape.inputs * ACTIVATION_BYTES},
        {&output, fits_spare ? 0 : rows * row_bytes},
        {&expected_row, row_bytes},
        {&differs, sizeof(int32_t)},
    };
    int64_t total = 0;
    for (const auto &part : parts) {
        total += round_up(part.second, ARENA_ALIGNMENT);
    }
    char *memory = nullptr;
    if (cudaMalloc(&memory, total) != cudaSuccess) {
        (void)cudaGetLastError(); /* or NCCL would take it for its own */
        return;
    }
    for (const auto &part : parts) {
        *part.first = memory;
        memory += round_up(part.second, ARENA_ALIGNMENT);
    }
    if (fits_spare) {
        output = spare.memory;
    }
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, fill_operand<T>, {extra_rows + shape.outputs, THREADS},
               static_cast<T *>(weights), shape.inputs, false, extra_rows);
        launch(device, fill_operand<T>, {rows, THREADS}, static_cast<T *>(input), shape.inputs,
               true, rows);
    });
}

Probe::~Probe() {
    check(device, cudaFree(weights), "free memory");
}

void Probe::stall() const {
    launch(device, spin, {1, 1}, STALL_CYCLES);
}

void Probe::reset_output(int64_t rows) const {
    launch(device, fill_output, {rows, THREADS}, static_cast<float *>(output),
           shape.output_stride * output_value_bytes(shape) / sizeof(float));
}

void Probe::expect_first_row() const {
    check(device,
          cudaMemcpyAsync(expected_row, output, shape.outputs * output_value_bytes(shape),
                          cudaMemcpyDeviceToDevice, device->stream),
          "copy memory");
}

bool Probe::matches(int64_t rows) const {
    int64_t per_vector = sizeof(uint4) / output_value_bytes(shape);
    int32_t verdict = 1;
    check(device, cudaMemsetAsync(differs, 0, sizeof verdict, device->stream), "clear memory");
    launch(device, compare_rows, {rows, THREADS}, static_cast<const uint4 *>(output),
           shape.output_stride / per_vector, static_cast<const uint4 *>(expected_row),
           shape.outputs / per_vector, static_cast<int32_t *>(differs));
    download(device, &verdict, differs, sizeof verdict);
    return verdict == 0;
}

} // namespace gpu
