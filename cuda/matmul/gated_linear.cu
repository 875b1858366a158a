/* The first half of a gated MLP (SwiGLU or GeGLU), in one of two ways that give the same bits.
 *
 * Fused, the gate is the epilogue of our own GEMM, which saves writing and reading the
 * [tokens, 2 * width] gate and up. Unfused, cuBLASLt writes them, and an elementwise kernel with
 * eight values a thread reads them. FP8 weights take the second way only if they are widened. */
#include "../common/kernel.cuh"
#include "../runtime/operations.h"
#include "probe.h"
#include "tiled_gemm.h"

namespace gpu {

constexpr int THREADS = 256;

template <class T>
static __global__ void __launch_bounds__(THREADS)
    gate_rows(const T *gate_and_up, Gate gate, const float *bias, int width, int column_blocks,
              T *output) {
    take_turn();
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

static void unfused_gate(Device *device, int64_t rows, const void *input, const GatedLinear &gated,
                         void *output) {
    int width = gated.shape.width;
    int64_t column_blocks = divide_up(width, THREADS * VECTOR_VALUES);
    Arena scratch = device->work.scratch;
    void *gate_and_up = take_gate_and_up(&scratch, &device->blueprint, &gated.shape);
    matrix_gemm(device, rows, input, gated.gate_up, gate_and_up);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch_early(device, gate_rows<T>, {rows * column_blocks, THREADS},
                     static_cast<T *>(gate_and_up), Gate(gated.shape.gate), gated.bias, width,
                     column_blocks, static_cast<T *>(output));
    });
}

static void fused_gate(Device *device, int64_t rows, const void *input, const GatedLinear &gated,
                       void *output) {
    TiledGemm gemm(rows, input, gated.gate_up, Epilogue::GATED, output);
    gemm.gate = gated.shape.gate;
    gemm.bias = gated.bias;
    tiled_gemm(device, gemm);
}

/* Both ways share the gate's arithmetic and can differ only in their sums, so one function and no
 * bias stand for all. */
bool probe_fused_gate(Device *device, int64_t width, int64_t hidden_size) {
    if (!device->is_hopper || device->failed) {
        return false;
    }
    /* The scratch is not spare here: the unfused way uses it. */
    Probe probe(device, dense_shape(width, hidden_size, Output::ACTIVATIONS), PROBE_ROWS, width,
                Arena{});
    if (!probe.has_memory()) {
        return false;
    }
    Matrix weights = {probe.weights, 2 * width, hidden_size, USE_GATED};
    GatedLinear gated = {{int32_t(width), GATE_SILU}, &weights, nullptr};
    unfused_gate(device, 1, probe.input, gated, probe.output);
    probe.expect_first_row();
    probe.reset_output(PROBE_ROWS);
    fused_gate(device, PROBE_ROWS, probe.input, gated, probe.output);
    return probe.matches(PROBE_ROWS);
}

/* Wave quantisation: cuBLASLt has tiles of many sizes, and wins where ours would leave much of the
 * last wave idle, unless the rows are few enough for the skinny kernel. */
static bool fusing_pays(const Device *device, int64_t rows, const Matrix &weights) {
    constexpr double LEAST_USE = 0.9;
    const int64_t width = weights.rows / 2;
    if (rows <= SKINNY_TILE_ROWS && has_skinny_gemm(device, weights)) {
        return true;
    }
    int64_t tiles = round_up(divide_up(rows, TILE_ROWS), 2) * divide_up(width, TILE_ROWS);
    return double(rows * width) >=
           LEAST_USE * double(round_up(tiles, device->multiprocessors) * TILE_ROWS * TILE_ROWS);
}

void gated_linear(Device *device, Rows rows, const void *input, const GatedLinear *gated,
                  void *output) {
    const Matrix *weights = gated->gate_up;
    const int64_t width = gated->shape.width;
    expect_use(device, weights, USE_GATED);
    REQUIRE(weights->rows == 2 * width);
    const void *from = rows.in(input, weights->columns);
    void *to = rows.in(output, width);
    const bool may_fuse = weights->scales || weights->may_fuse_gate;
    const bool may_not_fuse = !weights->scales || weights->widened_rows > 0;
    const bool prefers_fused =
        weights->scales ? !widening_pays(device, *weights, rows.count)
                        : device->is_beside_collective || fusing_pays(device, rows.count, *weights);
    const bool fuses = may_fuse && prefers_fused;
    /* A rehearsal loads the kernels of both ways. */
    if (device->is_rehearsing ? may_fuse : fuses) {
        fused_gate(device, rows.count, from, *gated, to);
    }
    if (device->is_rehearsing ? may_not_fuse : !fuses) {
        unfused_gate(device, rows.count, from, *gated, to);
    }
}

} // namespace gpu
