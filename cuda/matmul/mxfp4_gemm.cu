/* Puts an MXFP4 matrix in its order, and multiplies by it on any card, with mma.sync.
 *
 * A block takes up to 128 rows of the input against two bands of the weights, and each of its four
 * warps its own part of both. cp.async keeps two steps on their way while a third is multiplied.
 * Only the rows that a tile has, in sixteens, are loaded and multiplied. */
#include "../common/mma.cuh"
#include "mxfp4.cuh"
#include "mxfp4_gemm.h"

namespace gpu {
namespace {

constexpr int THREADS = BAND_WARPS * WARP;
constexpr int BANDS = 2;
constexpr int STAGES = 3;

using Input = SharedRows<MXFP4_STEP>;
using Sums = float[BANDS][TILE_ROWS / 8][4];

struct alignas(128) Stage {
    char input[TILE_ROWS * Input::ROW_BYTES];
    Mxfp4BandStep weights[BANDS];
};

/* A thread takes one MXFP4 block. */
__global__ void __launch_bounds__(THREADS)
    place_blocks(WeightSlice from, Matrix to, int first_row) {
    const int blocks = int(from.columns / MXFP4_BLOCK);
    const int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= from.rows * blocks) {
        return;
    }
    from.data = __builtin_assume_aligned(from.data, MXFP4_CODE_BYTES); /* for one read of the bus */
    const int across = index % blocks;
    const Mxfp4Block block = weight_slice_block(&from, index / blocks, across * MXFP4_BLOCK);

    const int row = first_row + index / blocks;
    const int own_row = row % to.mxfp4_expert_rows;
    const int couples = to.mxfp4_expert_rows / 2;
    const bool is_gated = to.use == USE_EXPERT_GATE_UP;
    const int member = is_gated ? own_row / couples : own_row % 2;
    const int couple = (row - own_row) / 2 + (is_gated ? own_row % couples : own_row / 2);
    Mxfp4Fragments &fragments =
        mxfp4_band(to, 2 * couple)[across / MXFP4_STEP_BLOCKS].of_warp[couple / 8 % BAND_WARPS];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        fragments.codes[couple % 8 * 4 + i][across % MXFP4_STEP_BLOCKS][member] =
            pack_codes(block, i);
    }
    fragments.multipliers[couple % 8][across % MXFP4_STEP_BLOCKS][member] =
        pack_exponent(block.exponent);
}

__host__ __device__ int tiles_across(const TiledGemm &gemm) {
    return int(divide_up(gemm.weights.mxfp4_expert_rows, BANDS * BAND_ROWS));
}

/* Rows past the tile's end become zeros. A band past the expert's end repeats the last. */
template <class T>
DEVICE_INLINE void fetch(Stage &stage, const TiledGemm &gemm, const RowTile &rows, int first_row,
                         int step) {
    const int chunk = threadIdx.x % Input::CHUNKS;
    const T *input = static_cast<const T *>(gemm.input) + step * MXFP4_STEP + chunk * VECTOR_VALUES;
    for (int row = threadIdx.x / Input::CHUNKS; row / MMA_ROWS * MMA_ROWS < rows.count;
         row += THREADS / Input::CHUNKS) {
        copy_chunk_async(shared_address(stage.input) + Input::offset(row, chunk),
                         input + (rows.first + min(row, rows.count - 1)) * gemm.weights.columns,
                         row < rows.count);
    }
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        int row = min(first_row + band * BAND_ROWS, gemm.weights.mxfp4_expert_rows - BAND_ROWS);
        auto *from = reinterpret_cast<const char *>(
            mxfp4_band(gemm.weights, rows.first_weight_row + row) + step);
        for (int at = threadIdx.x * CHUNK_BYTES; at < int(sizeof(Mxfp4BandStep));
             at += THREADS * CHUNK_BYTES) {
            copy_chunk_async(shared_address(&stage.weights[band]) + at, from + at, true);
        }
    }
}

template <class T> DEVICE_INLINE void multiply(const Stage &stage, int row_count, Sums &sums) {
    const uint32_t lane = threadIdx.x % WARP;
    const uint32_t offset = Input::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    constexpr int MMAS = MXFP4_STEP / 16;
    uint32_t weights[BANDS][MXFP4_STEP_BLOCKS][2][4];
#pragma unroll
    for (int i = 0; i < BANDS * MXFP4_STEP_BLOCKS; i++) {
        LaneWeights<T>(stage.weights[i / 2].of_warp[threadIdx.x / WARP])
            .widen(i % 2, weights[i / 2][i % 2]);
    }
#pragma unroll
    for (int group = 0; group < TILE_ROWS / MMA_ROWS; group++) {
        if (group * MMA_ROWS >= row_count) {
            break;
        }
#pragma unroll
        for (int depth = 0; depth < MMAS; depth++) {
            uint32_t input[4];
            load_fragments(input, shared_address(stage.input) + Input::moved(offset, group, depth));
#pragma unroll
            for (int band = 0; band < BANDS; band++) {
                const auto &left = weights[band][depth / 2][depth % 2];
                mma<T>(sums[band][2 * group], left, input[0], input[1]);
                mma<T>(sums[band][2 * group + 1], left, input[2], input[3]);
            }
        }
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS) mxfp4_tile(const __grid_constant__ TiledGemm gemm) {
    extern __shared__ __align__(128) char shared[];
    auto *stages = reinterpret_cast<Stage *>(shared);
    const int down = row_tile_count(gemm);
    const int across = tiles_across(gemm);
    if (int(blockIdx.x) >= down * across) {
        return;
    }
    const TilePlace place = rasterize(blockIdx.x, down, across, BAND);
    const RowTile rows = row_tile(gemm, place.down);
    const int first_row = place.across * BANDS * BAND_ROWS;
    const int steps = int(gemm.weights.columns / MXFP4_STEP);
    Sums sums = {};
    /* Steps below 0 are the prologue. One barrier both publishes a stage and frees the last. */
    for (int step = 1 - STAGES; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (int next = step + STAGES - 1; next < steps) {
            fetch<T>(stages[next % STAGES], gemm, rows, first_row, next);
        }
        commit_copies();
        if (step >= 0) {
            multiply<T>(stages[step % STAGES], rows.count, sums);
        }
    }
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        int warp_row = first_row + band * BAND_ROWS + threadIdx.x / WARP * MMA_ROWS;
        CoupleEpilogue<T>(gemm, rows, warp_row).run(gemm, rows, sums[band]);
    }
}

} // namespace

cudaError_t enqueue_mxfp4_rows(const Device *device, WeightSlice from, Matrix to,
                               int64_t first_row) {
    REQUIRE(to.mxfp4_expert_rows % BAND_ROWS == 0 && to.columns % MXFP4_STEP == 0);
    int row = int(first_row);
    void *arguments[] = {&from, &to, &row};
    return cudaLaunchKernel(reinterpret_cast<const void *>(place_blocks),
                            divide_up(from.rows * from.columns / MXFP4_BLOCK, THREADS), THREADS,
                            arguments, 0, device->stream);
}

/* On Hopper, lower tiles leave room for more stages, and so for more weights on their way. */
int mxfp4_tile_rows(const Device *device, int64_t mean) {
    constexpr int LOW_ROWS = MXFP4_SM90_TILE_ROWS / 2;
    if (!device->is_hopper) {
        return TILE_ROWS;
    }
    return 3 * mean <= LOW_ROWS ? LOW_ROWS : MXFP4_SM90_TILE_ROWS;
}

void mxfp4_gemm(Device *device, const TiledGemm &gemm) {
    REQUIRE(gemm.groups.tiles && gemm.gate == GATE_CLAMPED);
#if HOPPER_KERNELS
    if (device->is_hopper) {
        mxfp4_gemm_sm90(device, gemm);
        return;
    }
#endif
    int64_t tiles =
        most_row_tiles(gemm.rows, gemm.groups.count, gemm.tile_rows) * tiles_across(gemm);
    with_activation_type(device, [&](auto type) {
        launch(device, mxfp4_tile<decltype(type)>, {tiles, THREADS, STAGES * sizeof(Stage)}, gemm);
    });
}

} // namespace gpu
