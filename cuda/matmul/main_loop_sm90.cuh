/* The main loop of a TiledGemm on Hopper: the WGMMAs of one tile, and FP8's scales. The kernels for
 * many rows and for few both run it, which is why they give the same bits.
 *
 * It goes through the depth a panel at a step. The kernel's Ring has them in stages of one or more:
 *
 *     Operands acquire(int step)   waits for the next stage, which starts at that step of the tile
 *     void release()               this warp is done with the oldest stage that it holds */
#ifndef LLMBATCH_CUDA_MATMUL_MAIN_LOOP_SM90_CUH
#define LLMBATCH_CUDA_MATMUL_MAIN_LOOP_SM90_CUH

#include <numeric>

#include "../common/mma_sm90.cuh"
#include "gemm_tile.cuh"

namespace gpu {

enum class Weights { SIXTEEN_BITS, FP8_BY_ROWS, FP8_BY_TILES };

/* Calls `use` with the matrix's Weights, as a constant. */
template <class Use> void with_weights_kind(const Matrix &weights, Use use) {
    if (!weights.scales) {
        use(std::integral_constant<Weights, Weights::SIXTEEN_BITS>());
    } else if (is_scaled_by_rows(weights)) {
        use(std::integral_constant<Weights, Weights::FP8_BY_ROWS>());
    } else {
        use(std::integral_constant<Weights, Weights::FP8_BY_TILES>());
    }
}

/* What a consumer needs to know of its launch. */
struct Product {
    TiledGemm gemm;
    Gate gate;
    const float *input_scales;
    int steps;

    Product(const TiledGemm &gemm, TensorInput input)
        : gemm(gemm), gate(gemm.gate), input_scales(input.scales),
          steps(int(divide_up(row_bytes(gemm.weights), Panel::ROW_BYTES))) {
    }
};

/* A stage: the WGMMA descriptors of its first panels, and how many follow one another. */
struct Operands {
    uint64_t input, weights;
    int panels, input_panel_bytes;
};

/* One consumer warp, which has 16 rows of each of its block's tiles. */
template <class T, Weights WEIGHTS, int WIDTH, class Ring> struct Consumer {
    using Tile = GemmTile<WIDTH>;
    using Operand = std::conditional_t<WEIGHTS == Weights::SIXTEEN_BITS, T, __nv_fp8_e4m3>;

    /* Rows of the weights that lie together in a tile and share their block scales. */
    static constexpr int RUN_ROWS = std::gcd(int(FP8_ALIGNMENT), Tile::HALF);

    const Product &product;
    Ring ring;
    const int warp;
    char *const staging; /* the warp's own Tile::STAGING_BYTES */
    const uint32_t lane = threadIdx.x % WARP;
    typename Tile::Sums sums = {};

    DEVICE_INLINE void compute(const Tile &tile) {
        if constexpr (WEIGHTS == Weights::SIXTEEN_BITS) {
            main_loop();
        } else {
            main_loop_fp8(tile);
        }
        tile.template run_epilogue<T>(sums, product.gate, warp * MMA_ROWS, staging);
    }

    /* Calls `use` with each panel and whether it is the last, and counts them in `step`. */
    template <class Use> DEVICE_INLINE void for_each_panel(Operands operands, int &step, Use use) {
        int left = operands.panels;
#pragma unroll 1
        do {
            use(operands, --left == 0);
            operands.input = advance_descriptor(operands.input, operands.input_panel_bytes);
            operands.weights = advance_descriptor(operands.weights, WIDTH * Panel::ROW_BYTES);
            step++;
        } while (left > 0);
    }

    /* For BYTES of a panel's depth, from `first` on. A tile's first WGMMA overwrites the sums. */
    template <int BYTES> DEVICE_INLINE void issue_wgmmas(Operands operands, int step, int first) {
        wgmma_fence();
#pragma unroll
        for (int bytes = 0; bytes < BYTES; bytes += WGMMA_DEPTH_BYTES) {
            wgmma_from_shared<Operand>(sums, advance_descriptor(operands.input, first + bytes),
                                       advance_descriptor(operands.weights, first + bytes),
                                       step > 0 || first + bytes > 0);
        }
        wgmma_commit();
    }

    /* One panel's WGMMAs stay in flight, so each stage is released after the next one's. */
    DEVICE_INLINE void main_loop() {
        fence_registers(sums);
        for (int step = 0; step < product.steps;) {
            const bool holds_earlier = step > 0;
            for_each_panel(ring.acquire(step), step, [&](Operands operands, bool) {
                issue_wgmmas<Panel::ROW_BYTES>(operands, step, 0);
            });
            wgmma_wait<1>();
            if (holds_earlier) {
                ring.release();
            }
        }
        wgmma_wait<0>();
        fence_registers(sums);
        ring.release();
    }

    /* Per-channel scales, one for each row of the weights, multiply the finished sums. They are
     * prefetched during the main loop into the epilogue's staging, which is idle until then. */
    DEVICE_INLINE void main_loop_row_scales(const Tile &tile) {
        const Matrix &matrix = product.gemm.weights;
        auto *scales = reinterpret_cast<float *>(staging);
        __syncwarp();
        for (int at = lane * 4; at < WIDTH; at += WARP * 4) {
            int row = tile.weight_row(at / Tile::HALF) + at % Tile::HALF;
            copy_chunk_async(shared_address(scales + at),
                             matrix.scales + min(row, int(matrix.rows) - 4), true);
        }
        commit_copies();
        main_loop();
        await_copies<0>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) {
            /* Read as pairs, for the fragment's two neighbouring columns. */
            auto *pairs = reinterpret_cast<const Floats<2> *>(__builtin_assume_aligned(scales, 16));
            sums[i / 4][i % 4] *= pairs[i / 4 * 4 + lane % 4].values[i % 2];
        }
    }

    /* Block-wise scales, which change every BYTES of the depth. The accumulators stay in units of
     * the current scale: after each block they are multiplied by scale / next, and the last `next`
     * is 1. Promoting them into a second set would need twice the registers. While one warpgroup
     * rescales, the tensor cores serve the other. Each lane follows the scales of one run of
     * rows of the weights, and shuffles hand the ratios round. */
    template <int BYTES> DEVICE_INLINE void main_loop_block_scales(const Tile &tile) {
        constexpr int SECTOR_FLOATS = 8;
        constexpr int RUNS = WIDTH / RUN_ROWS;
        const Matrix &matrix = product.gemm.weights;
        int at = lane % RUNS * RUN_ROWS;
        int row = min(tile.weight_row(at / Tile::HALF) + at % Tile::HALF, int(matrix.rows) - 1);
        const float *scales = matrix.scales + row / matrix.tile_rows * matrix.tiles_across;
        for (int i = lane / RUNS * SECTOR_FLOATS; i < matrix.tiles_across;
             i += WARP / RUNS * SECTOR_FLOATS) {
            asm volatile("prefetch.global.L1 [%0];" ::"l"(scales + i));
        }
        float scale = __ldg(scales);
        int across = 0;
        int step = 0;
        auto multiply_panel = [&](Operands operands, bool is_last) {
#pragma unroll 1
            for (int first = 0; first < Panel::ROW_BYTES; first += BYTES) {
                across++;
                float next = across < matrix.tiles_across ? __ldg(scales + across) : 1;
                fence_registers(sums);
                issue_wgmmas<BYTES>(operands, step, first);
                float ratios[RUNS];
#pragma unroll
                for (int run = 0; run < RUNS; run++) {
                    ratios[run] = __shfl_sync(ALL_LANES, __fdividef(scale, next), run);
                }
                scale = next;
                wgmma_wait<0>();
                fence_registers(sums);
                if (is_last && first + BYTES == Panel::ROW_BYTES) {
                    ring.release();
                }
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++) {
                    sums[i / 4][i % 4] *= ratios[i / (RUN_ROWS / 2)];
                }
            }
        };
        while (step < product.steps) {
            for_each_panel(ring.acquire(step), step, multiply_panel);
        }
    }

    /* The main loop with the weights' scales, and then each token's own. */
    DEVICE_INLINE void main_loop_fp8(const Tile &tile) {
        float input_scales[2];
        for (int i = 0; i < 2; i++) {
            int row = tile.rows.first + warp * MMA_ROWS + i * 8 + lane / 4;
            input_scales[i] = product.input_scales[min(row, product.gemm.rows - 1)];
        }
        if constexpr (WEIGHTS == Weights::FP8_BY_ROWS) {
            main_loop_row_scales(tile);
        } else if (product.gemm.weights.tile_columns == 128) {
            main_loop_block_scales<128>(tile);
        } else if (product.gemm.weights.tile_columns == 64) {
            main_loop_block_scales<64>(tile);
        } else {
            main_loop_block_scales<32>(tile);
        }
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) {
            sums[i / 4][i % 4] *= input_scales[i % 4 / 2];
        }
    }
};

} // namespace gpu

#endif
