/* A TiledGemm on Hopper, in 16 bits or in FP8 (W8A8): a persistent kernel with warp specialisation,
 * TMA and WGMMA.
 *
 * A tile is 128 rows by 64, 128 or 256, whichever fills the card best. One producer thread issues
 * TMA loads, 128 bytes deep, into a ring of stages in shared memory. Two consumer warpgroups take
 * 64 rows each, and run the epilogue while the producer loads for the next tile. In a GEMM that is
 * not grouped, pairs of blocks may form clusters, where each multicasts half of the weights to
 * both.
 *
 * FP8 scales and the gate are applied to the accumulators, at no extra pass over memory. A GEMM of
 * few rows goes to skinny_gemm_sm90.cu instead. */
#include "../common/tma_sm90.cuh"
#include "main_loop_sm90.cuh"

namespace gpu {
namespace {

struct Job : Product {
    CUtensorMap input, weights;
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

/* The rows of a tile's input that are loaded. TMA fills with zeros more slowly than it loads, so a
 * short input leaves the other rows stale; their sums are not stored. */
__host__ __device__ int loaded_rows(const TiledGemm &gemm) {
    return MIN(gemm.rows, TILE_ROWS);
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
            barriers.expect_bytes(loaded_rows(job.gemm) * Panel::ROW_BYTES + sizeof stage.weights);
            /* TMA loads: the input, then the weights. */
            tma_load(shared_address(stage.input), &job.input, step, tile.rows.first, full);
            if (job.cluster == 1) {
                tma_load(shared_address(stage.weights[0]), &job.weights, step, tile.weight_row(0),
                         full);
                tma_load(shared_address(stage.weights[1]), &job.weights, step, tile.weight_row(1),
                         full);
            } else {
                int half = blockIdx.x % 2;
                tma_multicast(shared_address(stage.weights[half]), &job.weights, step,
                              tile.weight_row(half), full);
            }
        }
    });
}

/* A consumer warp's view of the stages, each of which holds one panel. */
template <int WIDTH> struct Ring {
    static constexpr int STAGES = Shared<WIDTH>::STAGES;

    Shared<WIDTH> &shared;
    const int cluster, warp;
    uint32_t acquired = 0, released = 0;

    DEVICE_INLINE Operands acquire(int) {
        uint32_t use = acquired++;
        auto &stage = shared.stages[use % STAGES];
        Operands operands = {wgmma_descriptor(shared_address(stage.input) +
                                              warp / 4 * WARPGROUP_ROWS * Panel::ROW_BYTES),
                             wgmma_descriptor(shared_address(stage.weights)), 1, 0};
        shared.barriers[use % STAGES].await_full(use / STAGES);
        return operands;
    }

    DEVICE_INLINE void release() {
        shared.barriers[released++ % STAGES].release(cluster);
    }
};

template <class T, Weights WEIGHTS, int WIDTH>
DEVICE_INLINE void consume(Shared<WIDTH> &shared, const Job &job, int warp) {
    Consumer<T, WEIGHTS, WIDTH, Ring<WIDTH>> consumer = {
        job, {shared, job.cluster, warp}, warp, shared.staging[warp]};
    job.for_each_tile<WIDTH>([&](const GemmTile<WIDTH> &tile) { consumer.compute(tile); });
}

template <class T, Weights WEIGHTS, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1) persistent_gemm(const __grid_constant__ Job job) {
    auto &shared = aligned_shared<Shared<WIDTH>>();
    if (threadIdx.x < Shared<WIDTH>::STAGES) {
        shared.barriers[threadIdx.x].set_up(1, job.cluster * CONSUMER_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    sync_cluster();
    await_earlier_kernels();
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
            consume<T, WEIGHTS>(shared, job, warp);
            sync_cluster();
        });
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

template <Weights WEIGHTS, int WIDTH>
void run(Device *device, const TiledGemm &gemm, TensorInput input) {
    const Matrix &weights = gemm.weights;
    Job job = {Product(gemm, input),
               panel_map(device, input.values, gemm.rows, row_bytes(weights), loaded_rows(gemm)),
               panel_map(device, weights.data, weights.rows, row_bytes(weights), WIDTH / 2),
               cluster_size(gemm)};
    int64_t tiles =
        round_up(most_row_tiles(gemm.rows, gemm.groups.count, gemm.tile_rows), job.cluster) *
        GemmTile<WIDTH>::tiles_across(gemm);
    int blocks = int(MIN(tiles, device->multiprocessors / job.cluster * job.cluster));
    with_activation_type(device, [&](auto type) {
        launch_early(device, persistent_gemm<decltype(type), WEIGHTS, WIDTH>,
                     {blocks, THREADS, sizeof(Shared<WIDTH>) + PANEL_ALIGNMENT, 1, job.cluster},
                     job);
    });
}

/* A rehearsal loads the kernel of every width. */
template <Weights WEIGHTS>
void run_at_best_width(Device *device, const TiledGemm &gemm, TensorInput input) {
    const struct {
        void (*run)(Device *, const TiledGemm &, TensorInput);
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

/* With more than one tile's rows, the skinny kernel loads the weights several times. That pays only
 * while the taller tiles, even at their narrowest, would be no more than one wave. */
bool prefers_skinny(const Device *device, const TiledGemm &gemm) {
    if (gemm.groups.tiles) {
        return gemm.tile_rows <= SKINNY_TILE_ROWS;
    }
    int64_t narrowest_tiles = likely_row_tiles(gemm) * GemmTile<64>::tiles_across(gemm);
    return gemm.rows <= SKINNY_TILE_ROWS || narrowest_tiles <= device->multiprocessors;
}

} // namespace

void tiled_gemm_sm90(Device *device, const TiledGemm &gemm) {
    TensorInput input =
        gemm.weights.scales ? quantize_input_sm90(device, gemm) : TensorInput{gemm.input, nullptr};
    bool has_skinny = has_skinny_gemm(device, gemm.weights);
    bool is_skinny = has_skinny && prefers_skinny(device, gemm);
    if (is_skinny || (has_skinny && device->is_rehearsing)) {
        skinny_gemm_sm90(device, gemm, input);
    }
    if (!is_skinny || device->is_rehearsing) {
        with_weights_kind(gemm.weights, [&](auto kind) {
            run_at_best_width<decltype(kind)::value>(device, gemm, input);
        });
    }
}

} // namespace gpu
