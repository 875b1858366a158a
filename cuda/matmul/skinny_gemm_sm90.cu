/* A TiledGemm of few rows on Hopper, whose whole time is the reading of its weights. It keeps every
 * multiprocessor loading them, without split-K, and starts before its input exists.
 *
 * A tile is up to 64 rows by 16 to 128, narrow enough that each multiprocessor gets some. A
 * stage holds only the rows that the input has, so most of the ring is weights, and it is several
 * panels deep, so that one TMA load and one barrier serve many WGMMAs. A WGMMA still reads 64 rows;
 * the others are whatever follows in shared memory, and their sums are not stored.
 *
 * One warpgroup consumes, one thread loads the input, and another the weights. That one does not
 * wait for earlier kernels, so it fills the ring while the norm and the rounding to FP8 still run.
 */
#include "../common/tma_sm90.cuh"
#include "main_loop_sm90.cuh"

namespace gpu {
namespace {

constexpr int WARPS = WARPGROUP_THREADS / WARP; /* that consume */
constexpr int BLOCK_THREADS = WARPGROUP_THREADS + 2 * WARP;
static_assert(SKINNY_TILE_ROWS == WARPGROUP_ROWS);

/* Too much for two blocks to share a multiprocessor, and it leaves room for the small kernels. */
constexpr int RING_BYTES = 176 * KIB;
constexpr int MOST_STAGE_BYTES = 32 * KIB;
constexpr int MOST_STAGES = 32;
/* In flight over the whole card, about its bandwidth times its latency. */
constexpr int64_t PACED_BYTES = 3 * MIB;

/* A stage is `panels` of the input, and then as many of the weights. */
struct StageShape {
    int panels, input_panel_bytes, bytes;
    int count;
    int paced_loads; /* of weights, that are in flight at once while the ring first fills */

    DEVICE_INLINE int input_bytes() const {
        return panels * input_panel_bytes;
    }
};

struct Job : Product {
    CUtensorMap input, weights;
    StageShape stage;
};

template <int WIDTH> struct Shared {
    char ring[RING_BYTES];
    char staging[WARPS][GemmTile<WIDTH>::STAGING_BYTES];
    BufferBarriers barriers[MOST_STAGES];       /* `full` is for the weights */
    BufferBarriers input_barriers[MOST_STAGES]; /* only `full` is used */

    static_assert(sizeof staging >= WARPGROUP_ROWS * Panel::ROW_BYTES, "for reads past the ring");
};

/* A place in the ring, and how often the ring has come round to it. */
struct Slot {
    int stage = 0;
    uint32_t use = 0;

    DEVICE_INLINE void advance(int stages) {
        if (++stage == stages) {
            stage = 0;
            use++;
        }
    }
};

/* The tile scheduler. Tiles that share weights are neighbours, so they run at the same time. */
template <int WIDTH, class Use> DEVICE_INLINE void for_each_tile(const TiledGemm &gemm, Use use) {
    const int down = row_tile_count(gemm);
    const int across = GemmTile<WIDTH>::tiles_across(gemm);
    for (int index = blockIdx.x; index < down * across; index += gridDim.x) {
        use(GemmTile<WIDTH>(gemm, rasterize(index, down, across, BAND)));
    }
}

/* Calls `load` with each stage's tile and first step, as soon as its slot is empty. */
template <int WIDTH, class Load>
DEVICE_INLINE void for_each_stage(Shared<WIDTH> &shared, const Job &job, Load load) {
    Slot slot;
    for_each_tile<WIDTH>(job.gemm, [&](const GemmTile<WIDTH> &tile) {
        for (int step = 0; step < job.steps; step += job.stage.panels) {
            shared.barriers[slot.stage].await_empty(slot.use);
            load(tile, step, slot, shared_address(shared.ring) + slot.stage * job.stage.bytes);
            slot.advance(job.stage.count);
        }
    });
}

/* Weights are read once, so they are the first that L2 should evict. The ring first fills a few
 * loads at a time: all at once, they would hold up every access of the kernels that still run. */
template <int WIDTH> DEVICE_INLINE void load_weights(Shared<WIDTH> &shared, const Job &job) {
    const uint64_t policy = evict_first_policy();
    for_each_stage(shared, job, [&](const GemmTile<WIDTH> &tile, int step, Slot slot, uint32_t to) {
        if (slot.use == 0 && slot.stage >= job.stage.paced_loads) {
            shared.barriers[slot.stage - job.stage.paced_loads].await_full(0);
        }
        BufferBarriers &barriers = shared.barriers[slot.stage];
        barriers.expect_bytes(job.stage.bytes - job.stage.input_bytes());
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {0, %2, 0, %3}], [%4], %5;" ::"r"(
                         to + job.stage.input_bytes()),
                     "l"(&job.weights), "r"(tile.weight_row(0)), "r"(step),
                     "r"(shared_address(&barriers.full)), "l"(policy)
                     : "memory");
    });
}

template <int WIDTH> DEVICE_INLINE void load_input(Shared<WIDTH> &shared, const Job &job) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&job.input));
    for_each_stage(shared, job, [&](const GemmTile<WIDTH> &tile, int step, Slot slot, uint32_t to) {
        if (slot.use == 0 && slot.stage == 0) {
            await_earlier_kernels(); /* as late as can be, with the first tile already known */
        }
        BufferBarriers &barriers = shared.input_barriers[slot.stage];
        barriers.expect_bytes(job.stage.input_bytes());
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {0, %2, %3}], [%4];" ::"r"(to),
                     "l"(&job.input), "r"(tile.rows.first), "r"(step),
                     "r"(shared_address(&barriers.full))
                     : "memory");
    });
}

/* A consumer warp's view of the stages. A tile starts a new one. */
template <int WIDTH> struct Ring {
    Shared<WIDTH> &shared;
    const Job &job;
    Slot acquired = {}, released = {};

    DEVICE_INLINE Operands acquire(int step) {
        uint32_t input = shared_address(shared.ring) + acquired.stage * job.stage.bytes;
        shared.barriers[acquired.stage].await_full(acquired.use);
        shared.input_barriers[acquired.stage].await_full(acquired.use);
        acquired.advance(job.stage.count);
        return {wgmma_descriptor(input), wgmma_descriptor(input + job.stage.input_bytes()),
                min(job.stage.panels, job.steps - step), job.stage.input_panel_bytes};
    }

    /* Without a branch, so that the compiler keeps the loop's counters in uniform registers. */
    DEVICE_INLINE void release() {
        asm volatile("{ .reg .pred first; elect.sync _|first, 0xffffffff;\n"
                     "@first mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
                         shared_address(&shared.barriers[released.stage].empty))
                     : "memory");
        released.advance(job.stage.count);
    }
};

template <class T, Weights WEIGHTS, int WIDTH>
__global__ void __launch_bounds__(BLOCK_THREADS, 1) skinny_gemm(const __grid_constant__ Job job) {
    auto &shared = aligned_shared<Shared<WIDTH>>();
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (int(threadIdx.x) < job.stage.count) {
        shared.barriers[threadIdx.x].set_up(1, WARPS);
        shared.input_barriers[threadIdx.x].set_up(1, WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    admit_next_kernel();
    if (warp < WARPS) {
        Consumer<T, WEIGHTS, WIDTH, Ring<WIDTH>> consumer = {
            job, {shared, job}, warp, shared.staging[warp]};
        await_earlier_kernels();
        for_each_tile<WIDTH>(job.gemm,
                             [&](const GemmTile<WIDTH> &tile) { consumer.compute(tile); });
    } else if (threadIdx.x % WARP == 0) {
        /* Chosen by warp, or the compiler doubts that the consumers' warps run as one. */
        if (warp == WARPS) {
            load_weights(shared, job);
        } else {
            load_input(shared, job);
        }
    }
}

/* Whole groups of eight rows, as the swizzle has them. */
int loaded_rows(const TiledGemm &gemm) {
    return int(round_up(gemm.tile_rows, 8));
}

/* A grouped GEMM is not paced, as little that it could hold up runs before it. */
template <int WIDTH>
StageShape shape_stages(const Device *device, const Product &product, int64_t blocks) {
    const int input_panel_bytes = loaded_rows(product.gemm) * Panel::ROW_BYTES;
    const int panel_bytes = input_panel_bytes + WIDTH * Panel::ROW_BYTES;
    int panels = 1;
    while (2 * panels <= MIN(MOST_STAGE_BYTES / panel_bytes, product.steps)) {
        panels *= 2;
    }
    const int count = MIN(RING_BYTES / (panels * panel_bytes), MOST_STAGES);
    const bool is_paced = device->overlaps_launches && !product.gemm.groups.tiles;
    const int64_t paced_loads = divide_up(PACED_BYTES, blocks * panels * WIDTH * Panel::ROW_BYTES);
    return {panels, input_panel_bytes, panels * panel_bytes, count,
            is_paced ? int(paced_loads) : count};
}

/* A load takes several panels, as an axis of their own. The weights have one more, so that a gated
 * tile's gate rows and up rows come in one load and lie together in each panel. */
template <int WIDTH>
Job describe_job(Device *device, const TiledGemm &gemm, TensorInput input, int64_t blocks) {
    const Product product(gemm, input);
    const StageShape stage = shape_stages<WIDTH>(device, product, blocks);
    const int64_t stride = row_bytes(gemm.weights);
    const int parts = gemm.epilogue == Epilogue::GATED ? 2 : 1;
    const TensorAxis bytes = {Panel::ROW_BYTES, 1, Panel::ROW_BYTES};
    const TensorAxis panels = {product.steps, Panel::ROW_BYTES, stage.panels};
    const TensorAxis input_rows = {gemm.rows, stride, loaded_rows(gemm)};
    const TensorAxis weight_rows = {gemm.weights.rows - (parts - 1) * gemm.outputs, stride,
                                    WIDTH / parts};
    const TensorAxis gate_and_up = {parts, gemm.outputs * stride, parts};
    return {product, tensor_map(device, input.values, {bytes, input_rows, panels}),
            tensor_map(device, gemm.weights.data, {bytes, weight_rows, gate_and_up, panels}),
            stage};
}

template <Weights WEIGHTS, int WIDTH>
void run(Device *device, const TiledGemm &gemm, TensorInput input) {
    int64_t tiles = most_row_tiles(gemm.rows, gemm.groups.count, gemm.tile_rows) *
                    GemmTile<WIDTH>::tiles_across(gemm);
    int64_t blocks = MIN(tiles, device->multiprocessors);
    Job job = describe_job<WIDTH>(device, gemm, input, blocks);
    with_activation_type(device, [&](auto type) {
        launch_early(device, skinny_gemm<decltype(type), WEIGHTS, WIDTH>,
                     {blocks, BLOCK_THREADS, sizeof(Shared<WIDTH>) + PANEL_ALIGNMENT}, job);
    });
}

/* Waves of tiles times the rows that a tile's WGMMAs read from shared memory. Only the device knows
 * how many groups have rows; this takes all to have some. */
template <int WIDTH> int64_t likely_time(const Device *device, const TiledGemm &gemm) {
    const bool stores_floats =
        gemm.epilogue == Epilogue::FLOATS || gemm.epilogue == Epilogue::ADDED_TO_FLOATS;
    if (!GemmTile<WIDTH>::HAS_EVERY_EPILOGUE &&
        (!stores_floats || gemm.bias || gemm.weights.scales)) {
        return INT64_MAX;
    }
    int64_t down = MAX(MIN(gemm.groups.count, gemm.rows), divide_up(gemm.rows, gemm.tile_rows));
    int64_t tiles = down * GemmTile<WIDTH>::tiles_across(gemm);
    return divide_up(tiles, device->multiprocessors) * (WARPGROUP_ROWS + WIDTH);
}

/* A rehearsal loads the kernel of every width. */
template <Weights WEIGHTS>
void run_at_best_width(Device *device, const TiledGemm &gemm, TensorInput input) {
    const struct {
        void (*run)(Device *, const TiledGemm &, TensorInput);
        int64_t time;
    } widths[] = {{run<WEIGHTS, 128>, likely_time<128>(device, gemm)},
                  {run<WEIGHTS, 80>, likely_time<80>(device, gemm)},
                  {run<WEIGHTS, 64>, likely_time<64>(device, gemm)},
                  {run<WEIGHTS, 48>, likely_time<48>(device, gemm)},
                  {run<Weights::SIXTEEN_BITS, 40>, likely_time<40>(device, gemm)},
                  {run<WEIGHTS, 32>, likely_time<32>(device, gemm)},
                  {run<WEIGHTS, 16>, likely_time<16>(device, gemm)}};
    auto *best = widths;
    for (const auto &width : widths) {
        best = width.time < best->time ? &width : best;
        if (device->is_rehearsing && width.time < INT64_MAX) {
            width.run(device, gemm, input);
        }
    }
    best->run(device, gemm, input);
}

} // namespace

void skinny_gemm_sm90(Device *device, TiledGemm gemm, TensorInput input) {
    if (!gemm.groups.tiles) {
        gemm.tile_rows = MIN(gemm.rows, SKINNY_TILE_ROWS);
    }
    with_weights_kind(gemm.weights, [&](auto kind) {
        run_at_best_width<decltype(kind)::value>(device, gemm, input);
    });
}

} // namespace gpu
