#include "kernel.cuh"
#include "overlap.h"
#include "probe.h"
#include "tiled_product.h"

namespace gpu {

constexpr int THREADS = 256;

template <class T>
static __global__ void __launch_bounds__(THREADS)
    gate_rows(const T *gate_and_up, Gate gate, const float *bias, int width, int column_blocks,
              T *output) {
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
        values[i] *= gate(gates[i]);
    }
    values.store(output + token * width + column);
}

static void multiply_then_gate(Device *device, int64_t rows, const void *input,
                               const Matrix *weights, const float *bias, void *output) {
    int width = device->geometry.mlp_size;
    int64_t column_blocks = divide_up(width, THREADS * VECTOR_VALUES);
    multiply_by(device, rows, input, weights, area(device, AREA_WIDE));
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, gate_rows<T>, {rows * column_blocks, THREADS}, area<T>(device, AREA_WIDE),
               Gate(device), bias, width, column_blocks, static_cast<T *>(output));
    });
}

void probe_fused_gate(Device *device) {
    const Geometry &geometry = device->geometry;
    if (!device->is_hopper || device->failed || geometry.mlp_size == 0) {
        return;
    }
    Probe probe(device, dense_shape(geometry.mlp_size, geometry.hidden_size, Output::ACTIVATIONS),
                PROBE_ROWS, geometry.mlp_size);
    if (probe.has_memory()) {
        Matrix weights = {probe.weights, 2 * geometry.mlp_size, geometry.hidden_size};
        multiply_then_gate(device, 1, probe.input, &weights, nullptr, probe.output);
        probe.expect_first_row();
        probe.reset_output(PROBE_ROWS);
        multiply_tiles(
            device, TiledProduct(PROBE_ROWS, probe.input, &weights, Ending::GATED, probe.output));
        device->may_fuse_gate = probe.matches(PROBE_ROWS);
    }
}

/* cuBLASLt has tiles of many sizes, and wins where ours would leave much of the card idle. */
static bool fusing_pays(const Device *device, int64_t rows) {
    constexpr double LEAST_USE = 0.9;
    int64_t width = device->geometry.mlp_size;
    int64_t tiles = round_up(divide_up(rows, TILE_ROWS), 2) * divide_up(width, TILE_ROWS);
    return double(rows * width) >=
           LEAST_USE * double(round_up(tiles, device->multiprocessors) * TILE_ROWS * TILE_ROWS);
}

void gated_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                  const float *bias, void *output) {
    const Geometry &geometry = device->geometry;
    REQUIRE(weights->rows == 2 * geometry.mlp_size && weights->columns == geometry.hidden_size);
    use_finished(device, step, [&](Rows rows) {
        const void *from = rows.in(input, geometry.hidden_size);
        void *to = rows.in(output, geometry.mlp_size);
        /* A rehearsal loads this kernel, and the probe has loaded the other. */
        if (weights->scales ||
            (device->may_fuse_gate && (device->is_rehearsing || fusing_pays(device, rows.count)))) {
            TiledProduct product(rows.count, from, weights, Ending::GATED, to);
            product.bias = bias;
            multiply_tiles(device, product);
        } else {
            multiply_then_gate(device, rows.count, from, weights, bias, to);
        }
    });
}

} // namespace gpu
