#include "kernel.cuh"
#include "product.h"

namespace gpu {

constexpr int THREADS = 256;

DEVICE_INLINE float silu(float x) {
    return __fdividef(x, 1 + power_of_two(-x * LOG2_E)); /* within 2 ulp; the output has 16 bits */
}

template <class T>
static __global__ void __launch_bounds__(THREADS)
    gate(const T *gate_and_up, const float *bias, int width, int column_blocks, T *output) {
    int64_t token = blockIdx.x / column_blocks;
    int column = (blockIdx.x % column_blocks * THREADS + threadIdx.x) * VECTOR_VALUES;
    if (column >= width) {
        return;
    }
    const T *row = gate_and_up + token * 2 * width;
    Vector gates = Vector::load(row + column);
    Vector values = Vector::load(row + width + column);
    if (bias) {
        gates.add(bias + column);
        values.add(bias + width + column);
    }
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        values[i] *= silu(gates[i]);
    }
    values.store(output + token * width + column);
}

void gated_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                  const float *bias, void *output) {
    int width = device->geometry.mlp_size;
    int64_t column_blocks = divide_up(width, THREADS * VECTOR_VALUES);
    linear(device, step, input, weights, area(device, AREA_WIDE));
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, gate<T>, {step->shape.tokens * column_blocks, THREADS},
               area<T>(device, AREA_WIDE), bias, width, column_blocks, static_cast<T *>(output));
    });
}

} // namespace gpu
