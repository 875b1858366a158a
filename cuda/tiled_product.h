/* The products that cuBLASLt lacks: with FP8 weights, with the gate as their last act, or with
 * other weights for each group of rows. One thread makes each sum, in order, so its bits depend
 * neither on the other rows nor on the size of the tiles. */
#ifndef LLMBATCH_CUDA_TILED_PRODUCT_H
#define LLMBATCH_CUDA_TILED_PRODUCT_H

#include "device.h"

namespace gpu {

enum class Ending {
    ACTIVATIONS,
    GATED, /* as in gated_linear(), with the sums rounded first as a plain product's are */
    FLOATS,
};

/* Runs of rows, each with its own equal share of the matrix's rows. Only the device knows where
 * they lie. Without `tiles`, all rows are one group. */
struct RowGroups {
    int32_t count;
    const RowTile *tiles;
    const int32_t *tile_count;
};

/* output[rows, outputs] = input[rows, weights.columns] * weights' */
struct TiledProduct {
    int32_t rows;
    int32_t outputs; /* a multiple of VECTOR_VALUES */
    const void *input;
    Matrix weights;
    Ending ending;
    void *output;
    /* These two are for GATED. */
    GateFunction gate = GATE_SILU;
    const float *bias = nullptr;
    RowGroups groups = {1, nullptr, nullptr};

    TiledProduct(int64_t rows, const void *input, const Matrix *weights, Ending ending,
                 void *output)
        : rows(int32_t(rows)),
          outputs(int32_t(ending == Ending::GATED ? weights->rows / 2
                                                  : round_up(weights->rows, VECTOR_VALUES))),
          input(input), weights(*weights), ending(ending), output(output) {
    }
};

void multiply_tiles(Device *device, const TiledProduct &product);

/* hopper/, for a device that is_hopper. Of FP8 weights, it takes those whose scales fit its
 * instructions. */
bool hopper_takes(const Matrix &weights);
void hopper_multiply_tiles(Device *device, const TiledProduct &product);

/* Leaves the input as FP8 in the workspace. */
Fp8Input hopper_round_input(Device *device, const TiledProduct &product);

} // namespace gpu

#endif
