/* The grouped GEMMs of experts in MXFP4, with their biases and the clamped gate. As in any
 * TiledGemm, each output is one accumulator that runs through the depth in order, so no bit depends
 * on the other rows or on the tile. */
#ifndef LLMBATCH_CUDA_MATMUL_MXFP4_GEMM_H
#define LLMBATCH_CUDA_MATMUL_MXFP4_GEMM_H

#include "tiled_gemm.h"

namespace gpu {

/* For any thread. The slice's data, if any, is pinned and aligned to 16 bytes. */
cudaError_t enqueue_mxfp4_rows(const Device *device, WeightSlice from, Matrix to,
                               int64_t first_row);

/* The tile_rows to plan for, where an expert has `mean` rows. */
int mxfp4_tile_rows(const Device *device, int64_t mean);

void mxfp4_gemm(Device *device, const TiledGemm &gemm);

/* The rest is for a device that is_hopper. */

constexpr int MXFP4_SM90_TILE_ROWS = 192;

void mxfp4_gemm_sm90(Device *device, const TiledGemm &gemm);

} // namespace gpu

#endif
