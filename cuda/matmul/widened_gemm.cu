/* Many rows against FP8 weights, where no FP8 tensor core takes them.
 *
 * tiled_gemm() widens each weight again for every tile of rows, and has only mma.sync, which is far
 * from the peak of Hopper and Blackwell. Here the weights are widened once, a piece at a time, into
 * the room that a rounded input would take, and cuBLASLt multiplies them. */
#include "gemm.h"
#include "tiled_gemm.h"
#include "widen.cuh"

namespace gpu {

constexpr int THREADS = 256;
constexpr int MOST_PIECES = 32;

/* A block takes a row. */
template <class T>
static __global__ void __launch_bounds__(THREADS) widen_row(Matrix matrix, int first_row, T *to) {
    const int row = first_row + blockIdx.x;
    const float *scales = scales_of_row(matrix, row);
    const char *from = static_cast<const char *>(matrix.data) + row * matrix.columns;
    const bool vectors_share_scales = matrix.tile_columns % VECTOR_VALUES == 0;
    const int columns = int(matrix.columns);
#pragma unroll 4
    for (int at = threadIdx.x * VECTOR_VALUES; at < columns; at += THREADS * VECTOR_VALUES) {
        const uint2 bytes = __ldcs(reinterpret_cast<const uint2 *>(from + at));
        const float first_scale = scale_at(matrix, scales, at);
        auto scale = [&](int i) {
            return vectors_share_scales ? first_scale : scale_at(matrix, scales, at + i);
        };
        auto pair = [&](uint32_t two, int i) {
            return widen_pair<T>(two, scale(i), scale(i + 1));
        };
        *reinterpret_cast<uint4 *>(to + blockIdx.x * matrix.columns + at) = {
            pair(bytes.x, 0), pair(bytes.x >> 16, 2), pair(bytes.y, 4), pair(bytes.y >> 16, 6)};
    }
}

static GemmShape piece_shape(const Matrix &matrix, int64_t piece_rows) {
    return {piece_rows, matrix.columns, matrix.rows, Output::ACTIVATIONS};
}

/* From here on, the three bytes that widening moves for a weight cost less than cuBLASLt saves.
 * On other cards it has only mma.sync too, so it saves far less; that figure is an estimate. */
static int64_t fewest_rows(Device *device) {
    int major = 0;
    check(
        device,
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device->options.ordinal),
        "describe the GPU");
    return major == 9 || major == 10 ? 256 : 2048;
}

void register_widening(Device *device, Matrix *matrix) {
    const bool is_of_experts = matrix->use == USE_EXPERT_GATE_UP || matrix->use == USE_EXPERT_DOWN;
    if (is_of_experts || !widens_weights(device, *matrix) ||
        device->blueprint.limits.max_tokens < fewest_rows(device)) {
        return;
    }
    for (int pieces = 1; pieces <= MOST_PIECES; pieces++) {
        const int64_t rows = matrix->rows / pieces;
        if (matrix->rows % (pieces * VECTOR_VALUES) == 0 &&
            rows * matrix->columns * ACTIVATION_BYTES <= device->work.fp8_input.capacity) {
            const bool agrees = register_twin_of_own(device, piece_shape(*matrix, rows));
            matrix->widened_rows = agrees ? int32_t(rows) : 0;
            return;
        }
    }
}

bool widening_pays(Device *device, const Matrix &weights, int64_t rows) {
    return weights.widened_rows > 0 && rows >= fewest_rows(device);
}

void widened_gemm(Device *device, int64_t rows, const void *input, const Matrix &weights,
                  void *output) {
    void *widened = device->work.fp8_input.memory;
    for (int first = 0; first < weights.rows; first += weights.widened_rows) {
        with_activation_type(device, [&](auto type) {
            using T = decltype(type);
            launch(device, widen_row<T>, {weights.widened_rows, THREADS}, weights, first,
                   static_cast<T *>(widened));
        });
        library_gemm(device, piece_shape(weights, weights.widened_rows), rows, input, widened,
                     static_cast<char *>(output) + first * ACTIVATION_BYTES);
    }
}

} // namespace gpu
