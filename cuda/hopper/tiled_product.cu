/* A TiledProduct on Hopper's asynchronous products, in 16 bits or in FP8.
 *
 * Blocks stay resident. In each, one thread has the copy engine feed two groups of warps, which
 * take 64 rows of a tile each. Where all rows have the same weights, two blocks form a cluster, and
 * each fetches half of the weights for both. */
#include <cuda.h>

#include "../product_tile.cuh"
#include "warp_group.cuh"

namespace gpu {
namespace {

enum class Weights { WIDE, FP8_BY_ROWS, FP8_BY_TILES };

/* As the tensor cores read it. Only FP8 has scales. */
struct Input {
    const void *values;
    const float *scales;
};

struct Job {
    CUtensorMap input, weights;
    TiledProduct product;
    Gate gate;
    const float *input_scales;
    int steps; /* through the depth, a panel each */
    int cluster;

    template <int WIDTH, class Use> DEVICE_INLINE void for_each_tile(Use use) const {
        const int down = (row_tile_count(product) + cluster - 1) / cluster;
        const int across = ProductTile<WIDTH>::tiles_across(product);
        for (int index = blockIdx.x / cluster; index < down * across;
             index += gridDim.x / cluster) {
            TilePlace place = banded_place(index, down, across, BAND / cluster);
            place.down = place.down * cluster + blockIdx.x % cluster;
            use(ProductTile<WIDTH>(product, place));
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
    char staging[CONSUMER_WARPS][ProductTile<WIDTH>::STAGING_BYTES];
    Handover handovers[STAGES];
};

DEVICE_INLINE void sync_cluster() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* Of a tile's input. The copy engine is slower to make zeros than to fetch, so with a short input
 * the other rows keep what they held. */
__host__ __device__ int fetched_rows(const TiledProduct &product) {
    return MIN(product.rows, TILE_ROWS);
}

/* What lies outside a matrix comes as zeros. */
DEVICE_INLINE void fetch(char *to, const CUtensorMap *from, int step, int row, uint32_t full) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
                 "bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                 "l"(from), "r"(step * Panel::ROW_BYTES), "r"(row), "r"(full)
                 : "memory");
}

DEVICE_INLINE void fetch_for_both(char *to, const CUtensorMap *from, int step, int row,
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
    job.for_each_tile<WIDTH>([&](const ProductTile<WIDTH> &tile) {
        for (int step = 0; step < job.steps; step++, count++) {
            auto &stage = shared.stages[count % STAGES];
            Handover &handover = shared.handovers[count % STAGES];
            uint32_t full = shared_address(&handover.full);
            handover.await_empty(count / STAGES);
            asm volatile(
                "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full),
                "r"(fetched_rows(job.product) * Panel::ROW_BYTES + int(sizeof stage.weights))
                : "memory");
            fetch(stage.input, &job.input, step, tile.rows.first, full);
            if (job.cluster == 1) {
                fetch(stage.weights[0], &job.weights, step, tile.weight_row(0), full);
                fetch(stage.weights[1], &job.weights, step, tile.weight_row(1), full);
            } else {
                int half = blockIdx.x % 2;
                fetch_for_both(stage.weights[half], &job.weights, step, tile.weight_row(half),
                               full);
            }
        }
    });
}

/* One warp's share of its block's tiles. */
template <class T, Weights WEIGHTS, int WIDTH> struct Consumer {
    using Tile = ProductTile<WIDTH>;
    using Operand = std::conditional_t<WEIGHTS == Weights::WIDE, T, __nv_fp8_e4m3>;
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
        input = describe_operand(shared_address(stage.input) +
                                 warp / 4 * GROUP_ROWS * Panel::ROW_BYTES);
        weights = describe_operand(shared_address(stage.weights));
        shared.handovers[count % STAGES].await_full(count / STAGES);
    }

    /* Tells the cluster's producers that this warp is done with a stage. */
    DEVICE_INLINE void release(uint32_t use) {
        if (int(lane) < job.cluster) {
            asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                         "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(
                             shared_address(&shared.handovers[use % STAGES].empty)),
                         "r"(lane)
                         : "memory");
        }
    }

    template <int BYTES> DEVICE_INLINE void start_products(int step, int first) {
        begin_products();
#pragma unroll
        for (int bytes = 0; bytes < BYTES; bytes += PRODUCT_BYTES) {
            group_multiply<Operand>(sums, advance_operand(input, first + bytes),
                                    advance_operand(weights, first + bytes),
                                    step > 0 || first + bytes > 0);
        }
        commit_products();
    }

    DEVICE_INLINE void sum() {
        pin(sums);
        for (int step = 0; step < job.steps; step++, count++) {
            await_stage();
            start_products<Panel::ROW_BYTES>(step, 0);
            await_products<1>();
            if (step > 0) {
                release(count - 1);
            }
        }
        await_products<0>();
        pin(sums);
        release(count - 1);
    }

    /* The weights' scales arrive in the staging meanwhile. */
    DEVICE_INLINE void sum_by_rows(const Tile &tile) {
        const Matrix &matrix = job.product.weights;
        auto *scales = reinterpret_cast<float *>(shared.staging[warp]);
        __syncwarp();
        for (int at = lane * 4; at < WIDTH; at += WARP * 4) {
            int row = tile.weight_row(at / Tile::HALF) + at % Tile::HALF;
            copy_chunk_async(shared_address(scales + at),
                             matrix.scales + min(row, int(matrix.rows) - 4), true);
        }
        commit_copies();
        sum();
        await_copies<0>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) {
            sums[i / 4][i % 4] *= reinterpret_cast<const Floats<2> *>(
                                      __builtin_assume_aligned(scales, 16))[i / 4 * 4 + lane % 4]
                                      .values[i % 2];
        }
    }

    /* The sums are kept in units of the scale at hand, which spares a second set of registers.
     * While one group converts its sums to the next scale, the tensor cores serve the other. A lane
     * follows the scales of one run of FP8_ALIGNMENT rows of the weights. */
    template <int BYTES> DEVICE_INLINE void sum_by_tiles(const Tile &tile) {
        constexpr int RUNS = WIDTH / FP8_ALIGNMENT;
        const Matrix &matrix = job.product.weights;
        int at = lane % RUNS * FP8_ALIGNMENT;
        int row = min(tile.weight_row(at / Tile::HALF) + at % Tile::HALF, int(matrix.rows) - 1);
        const float *scales = matrix.scales + row / matrix.tile_rows * matrix.tiles_across;
        float scale = __ldg(scales);
        int across = 0;
        for (int step = 0; step < job.steps; step++, count++) {
            await_stage();
#pragma unroll 1
            for (int first = 0; first < Panel::ROW_BYTES; first += BYTES) {
                float next = ++across < matrix.tiles_across ? __ldg(scales + across) : 1;
                pin(sums);
                start_products<BYTES>(step, first);
                float ratios[RUNS];
#pragma unroll
                for (int run = 0; run < RUNS; run++) {
                    ratios[run] = __shfl_sync(ALL_LANES, __fdividef(scale, next), run);
                }
                scale = next;
                await_products<0>();
                pin(sums);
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

    DEVICE_INLINE void sum_fp8(const Tile &tile) {
        float input_scales[2];
        for (int i = 0; i < 2; i++) {
            int row = tile.rows.first + warp * MMA_ROWS + i * 8 + lane / 4;
            input_scales[i] = __ldg(job.input_scales + min(row, job.product.rows - 1));
        }
        if constexpr (WEIGHTS == Weights::FP8_BY_ROWS) {
            sum_by_rows(tile);
        } else if (job.product.weights.tile_columns == 128) {
            sum_by_tiles<128>(tile);
        } else if (job.product.weights.tile_columns == 64) {
            sum_by_tiles<64>(tile);
        } else {
            sum_by_tiles<32>(tile);
        }
#pragma unroll
        for (int i = 0; i < WIDTH / 2; i++) {
            sums[i / 4][i % 4] *= input_scales[i % 4 / 2];
        }
    }

    DEVICE_INLINE void run() {
        job.for_each_tile<WIDTH>([&](const Tile &tile) {
            if constexpr (WEIGHTS == Weights::WIDE) {
                sum();
            } else {
                sum_fp8(tile);
            }
            tile.template finish<T>(sums, job.gate, warp * MMA_ROWS, shared.staging[warp]);
        });
    }
};

template <class T, Weights WEIGHTS, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1) multiply_resident(const __grid_constant__ Job job) {
    auto &shared = aligned_shared<Shared<WIDTH>>();
    if (threadIdx.x < Shared<WIDTH>::STAGES) {
        shared.handovers[threadIdx.x].set_up(1, job.cluster * CONSUMER_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    sync_cluster();
    /* A block's barriers must outlast its partner's last release. */
    take_role(
        [&] {
            if (threadIdx.x % GROUP_THREADS == 0) {
                produce(shared, job);
            }
            sync_cluster();
        },
        [&](int warp) {
            Consumer<T, WEIGHTS, WIDTH>{shared, job, warp}.run();
            sync_cluster();
        });
}

/* The driver's library is not linked, so that the program starts where there is none. */
CUtensorMap describe_matrix(Device *device, const void *data, int64_t rows, int64_t row_bytes,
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

/* Of rows, with the groups taken to be equal. */
int64_t likely_row_tiles(const TiledProduct &product) {
    int64_t groups = MIN(product.groups.count, product.rows);
    return groups * divide_up(product.rows, groups * TILE_ROWS);
}

int cluster_size(const TiledProduct &product) {
    int64_t tiles = likely_row_tiles(product);
    return !product.groups.tiles && (tiles % 2 == 0 || tiles > BAND) ? 2 : 1;
}

/* In arbitrary units. A narrow tile is bound by its fetches, which shrink less than its width. */
template <int WIDTH> int64_t likely_time(const Device *device, const TiledProduct &product) {
    int64_t tiles = round_up(likely_row_tiles(product), cluster_size(product)) *
                    ProductTile<WIDTH>::tiles_across(product);
    return divide_up(tiles, device->multiprocessors) * (TILE_ROWS + WIDTH);
}

template <Weights WEIGHTS, int WIDTH>
void run(Device *device, const TiledProduct &product, Input input) {
    const Matrix &weights = product.weights;
    int64_t row_bytes = weights.columns * (WEIGHTS == Weights::WIDE ? ACTIVATION_BYTES : 1);
    Job job = {
        describe_matrix(device, input.values, product.rows, row_bytes, fetched_rows(product)),
        describe_matrix(device, weights.data, weights.rows, row_bytes, WIDTH / 2),
        product,
        Gate(product.gate),
        input.scales,
        int(divide_up(row_bytes, Panel::ROW_BYTES)),
        cluster_size(product)};
    int64_t tiles = round_up(most_row_tiles(product.rows, product.groups.count), job.cluster) *
                    ProductTile<WIDTH>::tiles_across(product);
    int blocks = int(MIN(tiles, device->multiprocessors / job.cluster * job.cluster));
    with_activation_type(device, [&](auto type) {
        launch(device, multiply_resident<decltype(type), WEIGHTS, WIDTH>,
               {blocks, THREADS, sizeof(Shared<WIDTH>) + PANEL_ALIGNMENT, 1, job.cluster}, job);
    });
}

/* A rehearsal takes every width. */
template <Weights WEIGHTS>
void run_at_best_width(Device *device, const TiledProduct &product, Input input) {
    const struct {
        void (*run)(Device *, const TiledProduct &, Input);
        int64_t time;
    } widths[] = {{run<WEIGHTS, 256>, likely_time<256>(device, product)},
                  {run<WEIGHTS, 128>, likely_time<128>(device, product)},
                  {run<WEIGHTS, 64>, likely_time<64>(device, product)}};
    auto *best = widths;
    for (const auto &width : widths) {
        best = width.time < best->time ? &width : best;
        if (device->is_rehearsing) {
            width.run(device, product, input);
        }
    }
    best->run(device, product, input);
}

bool is_scaled_by_rows(const Matrix &weights) {
    return weights.tile_rows == 1 && weights.tiles_across == 1;
}

} // namespace

bool hopper_takes(const Matrix &weights) {
    return !weights.scales || is_scaled_by_rows(weights) ||
           (weights.tile_rows % FP8_ALIGNMENT == 0 && weights.tile_columns % PRODUCT_BYTES == 0 &&
            Panel::ROW_BYTES % weights.tile_columns == 0);
}

void hopper_multiply_tiles(Device *device, const TiledProduct &product) {
    if (!product.weights.scales) {
        run_at_best_width<Weights::WIDE>(device, product, {product.input, nullptr});
        return;
    }
    Fp8Input input = hopper_round_input(device, product);
    if (is_scaled_by_rows(product.weights)) {
        run_at_best_width<Weights::FP8_BY_ROWS>(device, product, {input.values, input.scales});
    } else {
        run_at_best_width<Weights::FP8_BY_TILES>(device, product, {input.values, input.scales});
    }
}

} // namespace gpu
