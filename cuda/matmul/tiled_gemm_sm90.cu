/* A TiledGemm on Hopper, in 16 bits or in FP8 (W8A8): a persistent kernel with warp specialisation,
 * TMA and WGMMA.
 *
 * A tile is 128 rows by 64, 128 or 256, whichever fills the card best. One producer thread issues
 * TMA loads, 128 bytes deep, into a ring of stages in shared memory. Two consumer warpgroups take
 * 64 rows each, and run the epilogue while the producer loads for the next tile. In a GEMM that is
 * not grouped, pairs of blocks may form clusters, where each multicasts half of the weights to
 * both.
 *
 * FP8 scales and the gate are applied to the accumulators, at no extra pass over memory. */
#include <cuda.h>

#include "../common/mma_sm90.cuh"
#include "gemm_tile.cuh"

namespace gpu {
namespace {

enum class Weights { SIXTEEN_BITS, FP8_BY_ROWS, FP8_BY_TILES };

/* As the tensor cores read it. Only FP8 has scales. */
struct Input {
    const void *values;
    const float *scales;
};

struct Job {
    CUtensorMap input, weights;
    TiledGemm gemm;
    Gate gate;
    const float *input_scales;
    int steps; /* through the depth, a panel each */
    int cluster;

    /* The tile scheduler. A cluster's blocks take different rows against the same weights. */
    template <int WIDTH, class Use> DEVICE_INLINE void for_each_tile(Use use) const {
        const int down = (row_tile_count(gemm) + cluster - 1) / cluster;
        const int across = GemmTile<WIDTH>::tiles_across(gemm);
        for (int index = blockIdx.x / cluster; index < down * across;
             index += gridDim.x / cluster) {
            TilePlace place = rasterize(index, down, across, BAND / cluster);
            place.down = place.down * cluster + blockIdx.x % cluster;
            use(GemmTile<WIDTH>(gemm, place));
        }
    }
};

template <int WIDTH> struct Shared {
    struct Stage {
        char input[TILE_ROWS * Panel::ROW_BYTES];
        char weights[2][WIDTH / 2 * Panel::ROW_BYTES];
    };
    static constexpr int STAGES = 192 * KIB / sizeof(Stage);

    Stage stages[STAGES];
    char staging[CONSUMER_WARPS][GemmTile<WIDTH>::STAGING_BYTES];
    BufferBarriers barriers[STAGES];
};

DEVICE_INLINE void sync_cluster() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* The rows of a tile's input that are loaded. TMA fills with zeros more slowly than it loads, so a
 * short input leaves the other rows stale; their sums are not stored. */
__host__ __device__ int loaded_rows(const TiledGemm &gemm) {
    return MIN(gemm.rows, TILE_ROWS);
}

/* What lies outside a matrix comes as zeros. */
DEVICE_INLINE void tma_load(char *to, const CUtensorMap *from, int step, int row, uint32_t full) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
                 "bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(from), "r"(step * Panel::ROW_BYTES), "r"(row), "r"(full)
                 : "memory");
}

DEVICE_INLINE void tma_multicast(char *to, const CUtensorMap *from, int step, int row,
                                 uint32_t full) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
        "bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
        "l"(from), "r"(step * Panel::ROW_BYTES), "r"(row), "r"(full), "h"(uint16_t(0b11))
        : "memory");
}

template <int WIDTH> DEVICE_INLINE void produce(Shared<WIDTH> &shared, const Job &job) {
    constexpr int STAGES = Shared<WIDTH>::STAGES;
    uint32_t count = 0;
    job.for_each_tile<WIDTH>([&](const GemmTile<WIDTH> &tile) {
        for (int step = 0; step < job.steps; step++, count++) {
            auto &stage = shared.stages[count % STAGES];
            BufferBarriers &barriers = shared.barriers[count % STAGES];
            uint32_t full = shared_address(&barriers.full);
            /* Wait for the consumers to release the stage, and tell its barrier how many bytes
             * come. */
            barriers.await_empty(count / STAGES);
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full),
                         "r"(loaded_rows(job.gemm) * Panel::ROW_BYTES + int(sizeof stage.weights))
                         : "memory");
            /* TMA loads: the input, then the weights. */
            tma_load(stage.input, &job.input, step, tile.rows.first, full);
            if (job.cluster == 1) {
                tma_load(stage.weights[0], &job.weights, step, tile.weight_row(0), full);
                tma_load(stage.weights[1], &job.weights, step, tile.weight_row(1), full);
            } else {
                int half = blockIdx.x % 2;
                tma_multicast(stage.weights[half], &job.weights, step, tile.weight_row(half), full);
            }
        }
    });
}

/* One consumer warp, which has 16 rows of each of its block's tiles. */
template <class T, Weights WEIGHTS, int WIDTH> struct Consumer {
    using Tile = GemmTile<WIDTH>;
    using Operand = std::conditional_t<WEIGHTS == Weights::SIXTEEN_BITS, T, __nv_fp8_e4m3>;
    static constexpr int STAGES = Shared<WIDTH>::STAGES;

    Shared<WIDTH> &shared;
    const Job &job;
    const int warp;
    const uint32_t lane = threadIdx.x % WARP;
    uint32_t count = 0; /* of stages used */
    uint64_t input = 0, weights = 0;
    typename Tile::Sums sums = {};

    DEVICE_INLINE void await_stage() {
        auto &stage = shared.stages[count % STAGES];
        input = wgmma_descriptor(shared_address(stage.input) +
                                 warp / 4 * WARPGROUP_ROWS * Panel::ROW_BYTES);
        weights = wgmma_descriptor(shared_address(stage.weights));
        shared.barriers[count % STAGES].await_full(count / STAGES);
    }

    /* Tells the cluster's producers that this warp is done with a stage. */
    DEVICE_INLINE void release(uint32_t use) {
        if (int(lane) < job.cluster) {
            asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                         "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(
                             shared_address(&shared.barriers[use % STAGES].empty)),
                         "r"(lane)
                         : "memory");
        }
    }

    /* For BYTES of the stage's depth, from `first` on. A tile's first WGMMA overwrites the sums. */
    template <int BYTES> DEVICE_INLINE void issue_wgmmas(int step, int first) {
        wgmma_fence();
#pragma unroll
        for (int bytes = 0; bytes < BYTES; bytes += WGMMA_DEPTH_BYTES) {
            wgmma_from_shared<Operand>(sums, advance_descriptor(input, first + bytes),
                                       advance_descriptor(weights, first + bytes),
                                       step > 0 || first + bytes > 0);
        }
        wgmma_commit();
    }

    /* The main loop. One stage's WGMMAs stay in flight, so each stage is released a step late. */
    DEVICE_INLINE void main_loop() {
        fence_registers(sums);
        for (int step = 0; step < job.steps; step++, count++) {
            await_stage();
            issue_wgmmas<Panel::ROW_BYTES>(step, 0);
            wgmma_wait<1>();
            if (step > 0) {
                release(count - 1);
            }
        }
        wgmma_wait<0>();
        fence_registers(sums);
        release(count - 1);
    }

    /* Per-channel scales, one for each row of the weights, multiply the finished sums. They are
     * prefetched during the main loop into the epilogue's staging, which is idle until then. */
    DEVICE_INLINE void main_loop_row_scales(const Tile &tile) {
        const Matrix &matrix = job.gemm.weights;
        auto *scales = reinterpret_cast<float *>(shared.staging[warp]);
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
     * FP8_ALIGNMENT rows of the weights, and shuffles hand the ratios round. */
    template <int BYTES> DEVICE_INLINE void main_loop_block_scales(const Tile &tile) {
        constexpr int RUNS = WIDTH / FP8_ALIGNMENT;
        const Matrix &matrix = job.gemm.weights;
        int at = lane % RUNS * FP8_ALIGNMENT;
        int row = min(tile.weight_row(at / Tile::HALF) + at % Tile::HALF, int(matrix.rows) - 1);
        const float *scales = matrix.scales + row / matrix.tile_rows * matrix.tiles_across;
        float scale = __ldg(scales);
        int across = 0;
        for (int step = 0; step < job.steps; step++, count++) {
            await_stage();
#pragma unroll 1
            for (int first = 0; first < Panel::ROW_BYTES; first += BYTES) {
                across++;
                float next = across < matrix.tiles_across ? __ldg(scales + across) : 1;
                fence_registers(sums);
                issue_wgmmas<BYTES>(step, first);
                float ratios[RUNS];
#pragma unroll
                for (int run = 0; run < RUNS; run++) {
                    ratios[run] = __shfl_sync(ALL_LANES, __fdividef(scale, next), run);
                }
                scale = next;
                wgmma_wait<0>();
                fence_registers(sums);
                if (first + BYTES == Panel::ROW_BYTES) {
                    release(count);
                }
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++) {
                    sums[i / 4][i % 4] *= ratios[i / (FP8_ALIGNMENT / 2)];
                }
            }
        }
    }

    /* The main loop with the weights' scales, and then each token's own. */
    DEVICE_INLINE void main_loop_fp8(const Tile &tile) {
        float input_scales[2];
        for (int i = 0; i < 2; i++) {
            int row = tile.rows.first + warp * MMA_ROWS + i * 8 + lane / 4;
            input_scales[i] = __ldg(job.input_scales + min(row, job.gemm.rows - 1));
        }
        if constexpr (WEIGHTS == Weights::FP8_BY_ROWS) {
            main_loop_row_scales(tile);
        } else if (job.gemm.weights.tile_columns == 128) {
            main_loop_block_scales<128>(tile);
        } else if (job.gemm.weights.tile_columns == 64) {
            main_loop_block_scales<64>(tile);
        } else {
            main_loop_block_scales<32>(tile);
        }
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) {
            sums[i / 4][i % 4] *= input_scales[i % 4 / 2];
        }
    }

    DEVICE_INLINE void run() {
        job.for_each_tile<WIDTH>([&](const Tile &tile) {
            if constexpr (WEIGHTS == Weights::SIXTEEN_BITS) {
                main_loop();
            } else {
                main_loop_fp8(tile);
            }
            tile.template run_epilogue<T>(sums, job.gate, warp * MMA_ROWS, shared.staging[warp]);
        });
    }
};

template <class T, Weights WEIGHTS, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1) persistent_gemm(const __grid_constant__ Job job) {
    auto &shared = aligned_shared<Shared<WIDTH>>();
    if (threadIdx.x < Shared<WIDTH>::STAGES) {
        shared.barriers[threadIdx.x].set_up(1, job.cluster * CONSUMER_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    sync_cluster();
    /* Both roles end in a cluster barrier: a block must not exit while its partner can still arrive
     * at its mbarriers. */
    specialize_warps(
        [&] {
            if (threadIdx.x % WARPGROUP_THREADS == 0) {
                produce(shared, job);
            }
            sync_cluster();
        },
        [&](int warp) {
            Consumer<T, WEIGHTS, WIDTH>{shared, job, warp}.run();
            sync_cluster();
        });
}

/* The encoder is looked up at run time: the driver's library is not linked, so that the program
 * starts where there is none. */
CUtensorMap tma_descriptor(Device *device, const void *data, int64_t rows, int64_t row_bytes,
                           int box_rows) {
    static const auto encode = [] {
        void *found = nullptr;
#if CUDART_VERSION >= 12050
        (void)cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                               cudaEnableDefault);
#else
        (void)cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
    }();
    const cuuint64_t sizes[] = {cuuint64_t(row_bytes), cuuint64_t(rows)};
    const cuuint32_t box[] = {Panel::ROW_BYTES, cuuint32_t(box_rows)};
    const cuuint32_t steps[] = {1, 1};
    CUtensorMap map = {};
    if (device->failed) {
        return map;
    }
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void *>(data), sizes,
                          &sizes[0], box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        fail(device, "the driver cannot describe a matrix; build with HOPPER_KERNELS=0");
    }
    return map;
}

/* An estimate, as only the device knows the groups' sizes: it takes them to be equal. */
int64_t likely_row_tiles(const TiledGemm &gemm) {
    int64_t groups = MIN(gemm.groups.count, gemm.rows);
    return groups * divide_up(gemm.rows, groups * TILE_ROWS);
}

/* A cluster pads an odd number of row tiles with an idle one, which only many can afford. */
int cluster_size(const TiledGemm &gemm) {
    int64_t tiles = likely_row_tiles(gemm);
    return !gemm.groups.tiles && (tiles % 2 == 0 || tiles > BAND) ? 2 : 1;
}

/* Waves of tiles times the rows that a tile loads, since a narrow tile is bound by its loads. */
template <int WIDTH> int64_t likely_time(const Device *device, const TiledGemm &gemm) {
    int64_t tiles =
        round_up(likely_row_tiles(gemm), cluster_size(gemm)) * GemmTile<WIDTH>::tiles_across(gemm);
    return divide_up(tiles, device->multiprocessors) * (TILE_ROWS + WIDTH);
}

template <Weights WEIGHTS, int WIDTH> void run(Device *device, const TiledGemm &gemm, Input input) {
    const Matrix &weights = gemm.weights;
    int64_t row_bytes = weights.columns * (WEIGHTS == Weights::SIXTEEN_BITS ? ACTIVATION_BYTES : 1);
    Job job = {tma_descriptor(device, input.values, gemm.rows, row_bytes, loaded_rows(gemm)),
               tma_descriptor(device, weights.data, weights.rows, row_bytes, WIDTH / 2),
               gemm,
               Gate(gemm.gate),
               input.scales,
               int(divide_up(row_bytes, Panel::ROW_BYTES)),
               cluster_size(gemm)};
    int64_t tiles = round_up(most_row_tiles(gemm.rows, gemm.groups.count), job.cluster) *
                    GemmTile<WIDTH>::tiles_across(gemm);
    int blocks = int(MIN(tiles, device->multiprocessors / job.cluster * job.cluster));
    with_activation_type(device, [&](auto type) {
        launch(device, persistent_gemm<decltype(type), WEIGHTS, WIDTH>,
               {blocks, THREADS, sizeof(Shared<WIDTH>) + PANEL_ALIGNMENT, 1, job.cluster}, job);
    });
}

/* A rehearsal loads the kernel of every width. */
template <Weights WEIGHTS>
void run_at_best_width(Device *device, const TiledGemm &gemm, Input input) {
    const struct {
        void (*run)(Device *, const TiledGemm &, Input);
        int64_t time;
    } widths[] = {{run<WEIGHTS, 256>, likely_time<256>(device, gemm)},
                  {run<WEIGHTS, 128>, likely_time<128>(device, gemm)},
                  {run<WEIGHTS, 64>, likely_time<64>(device, gemm)}};
    auto *best = widths;
    for (const auto &width : widths) {
        best = width.time < best->time ? &width : best;
        if (device->is_rehearsing) {
            width.run(device, gemm, input);
        }
    }
    best->run(device, gemm, input);
}

bool is_scaled_by_rows(const Matrix &weights) {
    return weights.tile_rows == 1 && weights.tiles_across == 1;
}

} // namespace

bool sm90_takes(const Matrix &weights) {
    return !weights.scales || is_scaled_by_rows(weights) ||
           (weights.tile_rows % FP8_ALIGNMENT == 0 &&
            weights.tile_columns % WGMMA_DEPTH_BYTES == 0 &&
            Panel::ROW_BYTES % weights.tile_columns == 0);
}

void tiled_gemm_sm90(Device *device, const TiledGemm &gemm) {
    if (!gemm.weights.scales) {
        run_at_best_width<Weights::SIXTEEN_BITS>(device, gemm, {gemm.input, nullptr});
        return;
    }
    Fp8Input input = quantize_input_sm90(device, gemm);
    if (is_scaled_by_rows(gemm.weights)) {
        run_at_best_width<Weights::FP8_BY_ROWS>(device, gemm, {input.values, input.scales});
    } else {
        run_at_best_width<Weights::FP8_BY_TILES>(device, gemm, {input.values, input.scales});
    }
}

} // namespace gpu
