/* Our own GEMM, for what cuBLASLt lacks: FP8 weights, the gate as an epilogue, the grouped GEMM
 * of an MoE, and few rows at the speed of memory. It has no split-K, and each output is one
 * accumulator that runs through the depth in order. So it is batch-invariant by design: neither the
 * other rows nor the tile's size matter. */
#ifndef LLMBATCH_CUDA_MATMUL_TILED_GEMM_H
#define LLMBATCH_CUDA_MATMUL_TILED_GEMM_H

#include "../runtime/device.h"

namespace gpu {

enum class Epilogue {
    ACTIVATIONS,
    GATED, /* SwiGLU or GeGLU; the sums are first rounded to 16 bits, as an unfused GEMM's are */
    FLOATS,
    ADDED_TO_FLOATS,
};

/* For a grouped GEMM: runs of input rows, each of which meets its own equal part of the matrix's
 * rows. Only the device knows where they lie. Without `tiles`, all rows are one group.
 *
 * The GEMM reads them early (see launch_early()), so a kernel between their writer and it must
 * await the one before it admits the other. */
struct RowGroups {
    int32_t count;
    const RowTile *tiles;
    const int32_t *tile_count;
    const int32_t *row_count = nullptr; /* where the tiles cover only the first rows */
};

/* output[rows, outputs] = input[rows, weights.columns] * weights' */
struct TiledGemm {
    int32_t rows;
    int32_t outputs; /* a multiple of VECTOR_VALUES */
    const void *input;
    Matrix weights;
    Epilogue epilogue;
    void *output;
    GateFunction gate = GATE_SILU; /* for GATED */
    const float *bias = nullptr;   /* for each row of the weights */
    RowGroups groups = {1, nullptr, nullptr};
    int32_t tile_rows = TILE_ROWS; /* at most, in a tile */
    int32_t output_gap = 0;        /* values between a row of the output and the next */

    TiledGemm(int64_t rows, const void *input, const Matrix *weights, Epilogue epilogue,
              void *output)
        : rows(int32_t(rows)),
          outputs(int32_t(epilogue == Epilogue::GATED ? weights->rows / 2
                                                      : round_up(weights->rows, VECTOR_VALUES))),
          input(input), weights(*weights), epilogue(epilogue), output(output) {
    }
};

PORTABLE bool is_scaled_by_rows(const Matrix &weights) {
    return weights.tile_rows == 1 && weights.tiles_across == 1;
}

inline int64_t row_bytes(const Matrix &weights) {
    return weights.columns * (weights.scales ? 1 : ACTIVATION_BYTES);
}

void tiled_gemm(Device *device, const TiledGemm &gemm);

/* Whether tiled_gemm() multiplies these FP8 weights in 16 bits, by an unrounded input. */
bool widens_weights(const Device *device, const Matrix &weights);

/* Whether Hopper's kernel for few rows takes these weights. Its tiles have this many. */
bool has_skinny_gemm(const Device *device, const Matrix &weights);
constexpr int SKINNY_TILE_ROWS = 64;

/* Whether a grouped GEMM gains by tile_rows of that many or fewer. */
bool has_low_tiles(const Device *device, const Matrix &weights);

/* The rest is for a device that is_hopper. */

void tiled_gemm_sm90(Device *device, const TiledGemm &gemm);

/* An input as the tensor cores read it. Only FP8 has scales. */
struct TensorInput {
    const void *values;
    const float *scales;
};

/* Leaves the input as FP8 in the workspace. */
TensorInput quantize_input_sm90(Device *device, const TiledGemm &gemm);

void skinny_gemm_sm90(Device *device, TiledGemm gemm, TensorInput input);

} // namespace gpu

#endif
