/* The gate and up products with the activation in their epilogue, so that neither reaches memory.
 *
 * Blocks stay resident, in clusters of two that take 128 rows each of the same 128 gate and 128 up
 * columns; each fetches half of the weights for both. In a block, one thread feeds two groups. The
 * sums are rounded as a product's output would be, which gives the bits of the unfused path. */
#include <cuda.h>

#include "warp_group.cuh"

namespace gpu {
namespace {

constexpr int CLUSTER = 2;
constexpr int TILE = 128; /* a block's rows, and its columns of the output */
constexpr int TILE_BYTES = TILE * Panel::ROW_BYTES;
constexpr int STAGES = 4;
/* Clusters' rows that cross all of the weights together; their inputs stay in L2 meanwhile. */
constexpr int BAND = 8;

struct Stage {
    char input[TILE_BYTES];
    char weights[CLUSTER][TILE_BYTES]; /* gate, then up */
};

struct Shared {
    Stage stages[STAGES];
    char staging[CONSUMER_WARPS][MMA_ROWS * SharedRows<TILE>::ROW_BYTES];
    Handover handovers[STAGES];
};

struct Problem {
    int rows, width, depth_steps;
    int row_tiles, column_tiles; /* of clusters */
};

struct Corner {
    int row, column;
};

template <class Use> DEVICE_INLINE void for_each_tile(const Problem &problem, Use use) {
    for (int tile = blockIdx.x / CLUSTER; tile < problem.row_tiles * problem.column_tiles;
         tile += gridDim.x / CLUSTER) {
        int first = tile / (BAND * problem.column_tiles) * BAND;
        int height = min(BAND, problem.row_tiles - first);
        int within = tile - first * problem.column_tiles;
        use(Corner{((first + within % height) * CLUSTER + int(blockIdx.x % CLUSTER)) * TILE,
                   within / height * TILE});
    }
}

DEVICE_INLINE void sync_cluster() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* What lies outside a matrix comes as zeros. */
DEVICE_INLINE void produce(Shared &shared, const Problem &problem, const CUtensorMap *input,
                           const CUtensorMap *weights) {
    const int half = blockIdx.x % CLUSTER;
    uint32_t count = 0;
    for_each_tile(problem, [&](Corner corner) {
        for (int step = 0; step < problem.depth_steps; step++, count++) {
            Stage &stage = shared.stages[count % STAGES];
            Handover &handover = shared.handovers[count % STAGES];
            uint32_t full = shared_address(&handover.full);
            handover.await_empty(count / STAGES);
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full),
                         "n"(sizeof(Stage))
                         : "memory");
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
                         "bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(stage.input)),
                         "l"(input), "r"(step * PANEL_COLUMNS), "r"(corner.row), "r"(full)
                         : "memory");
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::"
                         "bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
                             shared_address(stage.weights[half])),
                         "l"(weights), "r"(step * PANEL_COLUMNS),
                         "r"(half * problem.width + corner.column), "r"(full),
                         "h"(uint16_t((1 << CLUSTER) - 1))
                         : "memory");
        }
    });
}

/* Tells both blocks' producers that this warp is done with a stage. */
DEVICE_INLINE void release(Handover &handover) {
    uint32_t lane = threadIdx.x % WARP;
    if (lane < CLUSTER) {
        asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(
                         shared_address(&handover.empty)),
                     "r"(lane)
                     : "memory");
    }
}

template <class T, bool HAS_BIAS>
DEVICE_INLINE void gate_and_store(const float (&sums)[2 * TILE / 8][4], const Problem &problem,
                                  Corner corner, const float *bias, char *staging, T *output) {
    using Rows = SharedRows<TILE>;
    const uint32_t lane = threadIdx.x % WARP;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * Rows::CHUNKS; i++) {
        int chunk = i / 2;
        auto rounded = [&](int offset, int of_chunk) {
            const float(&four)[4] = sums[of_chunk];
            float2 pair = unpack_pair<T>(pack_pair<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]));
            if constexpr (HAS_BIAS) {
                int column = min(corner.column + chunk * 8, problem.width - 8) + lane % 4 * 2;
                pair = {pair.x + bias[offset + column], pair.y + bias[offset + column + 1]};
            }
            return pair;
        };
        float2 gate = rounded(0, chunk);
        float2 up = rounded(problem.width, Rows::CHUNKS + chunk);
        char *to = staging + Rows::offset(i % 2 * 8 + lane / 4, chunk) + lane % 4 * 4;
        *reinterpret_cast<uint32_t *>(to) = pack_pair<T>(up.x * silu(gate.x), up.y * silu(gate.y));
    }
    __syncwarp();
    int column = corner.column + lane % Rows::CHUNKS * VECTOR_VALUES;
#pragma unroll
    for (int first = 0; first < MMA_ROWS; first += WARP / Rows::CHUNKS) {
        int row = first + lane / Rows::CHUNKS;
        if (corner.row + row < problem.rows && column < problem.width) {
            __stcs(
                reinterpret_cast<uint4 *>(output + int64_t(corner.row + row) * problem.width +
                                          column),
                *reinterpret_cast<const uint4 *>(staging + Rows::offset(row, lane % Rows::CHUNKS)));
        }
    }
}

template <class T, bool HAS_BIAS>
DEVICE_INLINE void consume(Shared &shared, const Problem &problem, int warp, const float *bias,
                           T *output) {
    uint32_t count = 0;
    float sums[2 * TILE / 8][4] = {};
    for_each_tile(problem, [&](Corner corner) {
        pin(sums);
        for (int step = 0; step < problem.depth_steps; step++, count++) {
            Stage &stage = shared.stages[count % STAGES];
            uint64_t input = describe_operand(shared_address(stage.input) +
                                              warp / 4 * GROUP_ROWS * Panel::ROW_BYTES);
            uint64_t weights = describe_operand(shared_address(stage.weights));
            shared.handovers[count % STAGES].await_full(count / STAGES);
            begin_products();
#pragma unroll
            for (int bytes = 0; bytes < Panel::ROW_BYTES; bytes += 2 * CHUNK_BYTES) {
                group_multiply<T>(sums, advance_operand(input, bytes),
                                  advance_operand(weights, bytes), step > 0 || bytes > 0);
            }
            commit_products();
            await_products<1>();
            if (step > 0) {
                release(shared.handovers[(count - 1) % STAGES]);
            }
        }
        await_products<0>();
        pin(sums);
        release(shared.handovers[(count - 1) % STAGES]);
        corner.row += warp * MMA_ROWS;
        gate_and_store<T, HAS_BIAS>(sums, problem, corner, bias, shared.staging[warp], output);
    });
}

template <class T, bool HAS_BIAS>
__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    multiply_and_gate(const __grid_constant__ CUtensorMap input,
                      const __grid_constant__ CUtensorMap weights, Problem problem,
                      const float *bias, T *output) {
    Shared &shared = aligned_shared<Shared>();
    if (threadIdx.x < STAGES) {
        shared.handovers[threadIdx.x].set_up(1, CLUSTER * CONSUMER_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    sync_cluster();
    /* A block's barriers must outlast its partner's last release. */
    take_role(
        [&] {
            if (threadIdx.x % GROUP_THREADS == 0) {
                produce(shared, problem, &input, &weights);
            }
            sync_cluster();
        },
        [&](int warp) {
            consume<T, HAS_BIAS>(shared, problem, warp, bias, output);
            sync_cluster();
        });
}

/* The driver's library is not linked, so that the program starts where there is none. */
CUtensorMap describe_matrix(Device *device, const void *data, int64_t rows) {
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
    const cuuint64_t sizes[] = {cuuint64_t(device->geometry.hidden_size), cuuint64_t(rows)};
    const cuuint64_t row_bytes = sizes[0] * ACTIVATION_BYTES;
    const cuuint32_t box[] = {PANEL_COLUMNS, TILE};
    const cuuint32_t steps[] = {1, 1};
    CUtensorMap map = {};
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void *>(data), sizes,
                          &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
        fail(device, "the driver cannot describe a matrix; build with HOPPER_KERNELS=0");
    }
    return map;
}

Problem describe_problem(const Device *device, int64_t rows) {
    const Geometry &geometry = device->geometry;
    return {int(rows), geometry.mlp_size, int(divide_up(geometry.hidden_size, PANEL_COLUMNS)),
            int(divide_up(rows, CLUSTER * TILE)), int(divide_up(geometry.mlp_size, TILE))};
}

} // namespace

/* cuBLASLt has tiles of many sizes, and wins where ours would leave much of the card idle. */
bool hopper_gated_linear_pays(const Device *device, int64_t rows) {
    constexpr double LEAST_USE = 0.9;
    Problem problem = describe_problem(device, rows);
    int64_t turns = round_up(int64_t(problem.row_tiles) * problem.column_tiles,
                             device->multiprocessors / CLUSTER);
    return double(rows * problem.width) >= LEAST_USE * double(turns * CLUSTER * TILE * TILE);
}

void hopper_gated_linear(Device *device, int64_t rows, const void *input, const void *weights,
                         const float *bias, void *output) {
    Problem problem = describe_problem(device, rows);
    int clusters = MIN(problem.row_tiles * problem.column_tiles, device->multiprocessors / CLUSTER);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, bias ? multiply_and_gate<T, true> : multiply_and_gate<T, false>,
               {clusters * CLUSTER, THREADS, sizeof(Shared) + PANEL_ALIGNMENT},
               describe_matrix(device, input, rows),
               describe_matrix(device, weights, 2 * problem.width), problem, bias,
               static_cast<T *>(output));
    });
}

} // namespace gpu
