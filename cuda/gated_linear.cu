#include "kernel.cuh"
#include "overlap.h"
#include "probe.h"

namespace gpu {

constexpr int THREADS = 256;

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

static void multiply_then_gate(Device *device, int64_t rows, const void *input, const void *weights,
                               const float *bias, void *output) {
    int width = device->geometry.mlp_size;
    int64_t column_blocks = divide_up(width, THREADS * VECTOR_VALUES);
    multiply(device, dense_shape(2 * width, device->geometry.hidden_size, Output::ACTIVATIONS),
             rows, input, weights, area(device, AREA_WIDE));
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, gate<T>, {rows * column_blocks, THREADS}, area<T>(device, AREA_WIDE), bias,
               width, column_blocks, static_cast<T *>(output));
    });
}

void probe_fused_gate([[maybe_unused]] Device *device) {
#if HOPPER_KERNELS
    if (!device->is_hopper || device->failed) {
        return;
    }
    const Geometry &geometry = device->geometry;
    Probe probe(device, dense_shape(geometry.mlp_size, geometry.hidden_size, Output::ACTIVATIONS),
                PROBE_ROWS, geometry.mlp_size);
    if (probe.has_memory()) {
        multiply_then_gate(device, 1, probe.input, probe.weights, nullptr, probe.output);
        probe.expect_first_row();
        probe.reset_output(PROBE_ROWS);
        hopper_gated_linear(device, PROBE_ROWS, probe.input, probe.weights, nullptr, probe.output);
        device->may_fuse_gate = probe.matches(PROBE_ROWS);
    }
#endif
}

static void gate_rows(Device *device, int64_t rows, const void *input, const void *weights,
                      const float *bias, void *output) {
#if HOPPER_KERNELS
    /* The probe has loaded the other way's kernel. */
    if (device->may_fuse_gate &&
        (device->is_rehearsing || hopper_gated_linear_pays(device, rows))) {
        hopper_gated_linear(device, rows, input, weights, bias, output);
        return;
    }
#endif
    multiply_then_gate(device, rows, input, weights, bias, output);
}

void gated_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                  const float *bias, void *output) {
    const Geometry &geometry = device->geometry;
    REQUIRE(weights->rows == 2 * geometry.mlp_size && weights->columns == geometry.hidden_size);
    use_finished(device, step, [&](Rows rows) {
        gate_rows(device, rows.count, rows.in(input, geometry.hidden_size), weights->data, bias,
                  rows.in(output, geometry.mlp_size));
    });
}

} // namespace gpu
