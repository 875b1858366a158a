/* Multiplies attention's output by the sigmoid of the gates that follow v in qkv. A block takes a
 * token. */
#include "../common/kernel.cuh"
#include "attend.h"

namespace gpu {

constexpr int THREADS = 256;

template <class T>
static __global__ void __launch_bounds__(THREADS)
    multiply_by_gates(T *output, const T *qkv, const float *bias, int width, int qkv_width) {
    T *row = output + int64_t{blockIdx.x} * width;
    const int first_gate = qkv_width - width;
    take_turn();
    for (int column = threadIdx.x * VECTOR_VALUES; column < width;
         column += THREADS * VECTOR_VALUES) {
        Vector values = Vector::load(row + column);
        Vector gates = Vector::load(qkv + int64_t{blockIdx.x} * qkv_width + first_gate + column);
        if (bias) {
            gates.add(bias + first_gate + column);
        }
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            values[i] = __fdividef(values[i], 1 + power_of_two(-LOG2_E * gates[i]));
        }
        values.store(row + column);
    }
}

void apply_output_gate(Device *device, const DeviceStep &step, const Attention *attention,
                       void *output) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch_early(device, multiply_by_gates<T>, {step.shape.tokens, THREADS},
                     static_cast<T *>(output), static_cast<const T *>(attention->qkv),
                     attention->bias, int(attention_output_width(&attention->shape)),
                     int(attention_qkv_width(&attention->shape)));
    });
}

} // namespace gpu
