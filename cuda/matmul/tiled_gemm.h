/* Our own GEMM, for what cuBLASLt lacks: FP8 weights, the gate as an epilogue, and the grouped GEMM
 * of an MoE. It has no split-K, and each output is one accumulator that runs through the depth in
 * order. So it is batch-invariant by design: neither the other rows nor the tile's size matter. */
#ifndef LLMBATCH_CUDA_MATMUL_TILED_GEMM_H
#define LLMBATCH_CUDA_MATMUL_TILED_GEMM_H

#include "../runtime/device.h"

namespace gpu {

enum class Epilogue {
    ACTIVATIONS,
    GATED, /* SwiGLU or GeGLU; the sums are first rounded to 16 bits, as an unfused GEMM's are */
    FLOATS,
};

/* For a grouped GEMM: runs of input rows, each of which meets its own equal part of the matrix's
 * rows. Only the device knows where they lie. Without `tiles`, all rows are one group. */
struct RowGroups {
    int32_t count;
    const RowTile *tiles;
    const int32_t *tile_count;
};

/* output[rows, outputs] = input[rows, weights.columns] * weights' */
struct TiledGemm {
    int32_t rows;
    int32_t outputs; /* a multiple of VECTOR_VALUES */
    const void *input;
    Matrix weights;
    Epilogue epilogue;
    void *output;
    /* These two are for GATED. */
    GateFunction gate = GATE_SILU;
    const float *bias = nullptr;
    RowGroups groups = {1, nullptr, nullptr};

    TiledGemm(int64_t rows, const void *input, const Matrix *weights, Epilogue epilogue,
              void *output)
        : rows(int32_t(rows)),
          outputs(int32_t(epilogue == Epilogue::GATED ? weights->rows / 2
                                                      : round_up(weights->rows, VECTOR_VALUES))),
          input(input), weights(*weights), epilogue(epilogue), output(output) {
    }
};

void tiled_gemm(Device *device, const TiledGemm &gemm);

/* For a device that is_hopper. Of FP8 weights, it takes those whose scales change only between
 * WGMMAs. */
bool sm90_takes(const Matrix &weights);
void tiled_gemm_sm90(Device *device, const TiledGemm &gemm);

/* Leaves the input as FP8 in the workspace. */
Fp8Input quantize_input_sm90(Device *device, const TiledGemm &gemm);

} // namespace gpu

#endif
