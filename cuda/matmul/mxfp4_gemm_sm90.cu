/* The grouped GEMM of MXFP4 experts on Hopper: one persistent kernel for steps of every size.
 *
 * A tile is up to 192 rows of the input against three bands of the weights, one for each consumer
 * warpgroup. Each tile takes the narrowest WGMMA that holds its rows, and loads no more of them. So
 * with few rows an expert the kernel is bound by reading the weights, and with many by the tensor
 * cores. A consumer widens one MXFP4 block while the WGMMAs of the one before it run.
 *
 * One thread loads the input by TMA, and one each band of the weights. Those do not wait for
 * earlier kernels. */
#include "../common/tma_sm90.cuh"
#include "mxfp4.cuh"
#include "mxfp4_gemm.h"
#include "wgmma_widths_sm90.cuh"

namespace gpu {
namespace {

constexpr int BANDS = 3;
constexpr int WARPS = BANDS * BAND_WARPS; /* that consume */
constexpr int BLOCK_THREADS = WARPS * WARP + WARPGROUP_THREADS;
static_assert((BANDS + 1) * WARP == WARPGROUP_THREADS, "a warp for each loading thread");
constexpr int RING_BYTES = 224 * KIB;
static_assert(MXFP4_STEP == PANEL_COLUMNS && BAND_ROWS == WARPGROUP_ROWS);

/* A tile's rows are rounded up to one of these heights: by 16 up to 64, and then by 32. */
constexpr int HEIGHTS = 8;

__host__ __device__ constexpr int height_rows(int height) {
    return height < 4 ? 16 * (height + 1) : 32 * (height - 1);
}
static_assert(height_rows(HEIGHTS - 1) == MXFP4_SM90_TILE_ROWS);

DEVICE_INLINE int height_for(int rows) {
    return rows <= 64 ? (rows - 1) / 16 : (rows - 1) / 32 + 2;
}

/* With low tiles a stage is that many steps, which share its barriers and its loads of weights. */
constexpr int LOW_TILE_STEPS = 3;
constexpr int LOW_HEIGHT = 4;
constexpr int LOW_PANEL_BYTES = height_rows(LOW_HEIGHT) * Panel::ROW_BYTES;

/* Room for tile_rows of the input follows it, for each step. */
template <int STEPS> struct alignas(PANEL_ALIGNMENT) Stage {
    Mxfp4BandStep weights[BANDS][STEPS];
    BufferBarriers barriers;
};

struct Job {
    CUtensorMap inputs[HEIGHTS];
    TiledGemm gemm;
    int steps, tiles_across;
    int stage_bytes, ring_bytes;
};

/* A place in the ring, as an address, which costs the main loop less than an index. */
template <int STEPS> struct Cursor {
    uint32_t first, at;
    uint32_t use = 0; /* the parity of the times that the ring has come round */

    DEVICE_INLINE Stage<STEPS> &stage() const {
        return *static_cast<Stage<STEPS> *>(__cvta_shared_to_generic(at));
    }

    DEVICE_INLINE uint32_t input() const {
        return at + sizeof(Stage<STEPS>);
    }

    DEVICE_INLINE void advance(const Job &job) {
        at += job.stage_bytes;
        if (at == first + job.ring_bytes) {
            at = first;
            use ^= 1;
        }
    }
};

struct Tile {
    RowTile rows;
    int first_row; /* of the weights, within the expert */
};

/* The tile scheduler. Tiles that share an input are neighbours, so they run at the same time. */
template <class Use> DEVICE_INLINE void for_each_tile(const Job &job, Use use) {
    const int count = row_tile_count(job.gemm) * job.tiles_across;
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
        use(Tile{row_tile(job.gemm, index / job.tiles_across),
                 index % job.tiles_across * BANDS * BAND_ROWS});
    }
}

/* A band past the expert's end repeats the last, and its sums are not stored. */
template <int STEPS> DEVICE_INLINE void load_band(Cursor<STEPS> cursor, const Job &job, int band) {
    const Matrix &matrix = job.gemm.weights;
    for_each_tile(job, [&](const Tile &tile) {
        const int row =
            min(tile.first_row + band * BAND_ROWS, matrix.mxfp4_expert_rows - BAND_ROWS);
        const Mxfp4BandStep *from = mxfp4_band(matrix, tile.rows.first_weight_row + row);
#pragma unroll 1
        for (int left = job.steps; left > 0; left -= STEPS, from += STEPS, cursor.advance(job)) {
            BufferBarriers &barriers = cursor.stage().barriers;
            barriers.await_empty(cursor.use);
            barriers.expect_bytes(STEPS * sizeof *from);
            asm volatile(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1], %2, [%3];" ::"r"(shared_address(&cursor.stage().weights[band])),
                "l"(from), "n"(STEPS * sizeof *from), "r"(shared_address(&barriers.full))
                : "memory");
        }
    });
}

/* Rows past the tile's end are the next one's, or zeros. */
template <int STEPS> DEVICE_INLINE void load_input(Cursor<STEPS> cursor, const Job &job) {
    await_earlier_kernels();
    for_each_tile(job, [&](const Tile &tile) {
        const int height = height_for(tile.rows.count);
        for (int step = 0; step < job.steps; step += STEPS, cursor.advance(job)) {
            BufferBarriers &barriers = cursor.stage().barriers;
            barriers.await_empty(cursor.use);
            barriers.expect_bytes(STEPS * height_rows(height) * Panel::ROW_BYTES);
#pragma unroll
            for (int i = 0; i < STEPS; i++) {
                tma_load(cursor.input() + i * LOW_PANEL_BYTES, &job.inputs[height], step + i,
                         tile.rows.first, shared_address(&barriers.full));
            }
        }
    });
}

template <class T, int STEPS> struct Consumer {
    static constexpr int TALLEST = STEPS > 1 ? LOW_HEIGHT : HEIGHTS - 1;
    using Sums = float[height_rows(TALLEST) / 8][4];

    Cursor<STEPS> cursor;
    const Job &job;
    const int warp;

    DEVICE_INLINE LaneWeights<T> own_weights(int step) const {
        return LaneWeights<T>(
            cursor.stage().weights[warp / BAND_WARPS][step].of_warp[warp % BAND_WARPS]);
    }

    DEVICE_INLINE LaneWeights<T> acquire() {
        cursor.stage().barriers.await_full(cursor.use);
        return own_weights(0);
    }

    /* Without a branch, so that the compiler keeps the loop's counters in uniform registers. */
    DEVICE_INLINE void release(const Stage<STEPS> &stage) {
        asm volatile("{ .reg .pred first; elect.sync _|first, 0xffffffff;\n"
                     "@first mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
                         shared_address(&stage.barriers.empty))
                     : "memory");
    }

    template <int ROWS>
    DEVICE_INLINE void issue_block(Sums &sums, uint32_t (&operands)[2][4], uint64_t input,
                                   int block) {
        fence_operands(operands);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            wgmma_against_rows<T, ROWS>(
                sums, operands[i], advance_descriptor(input, (2 * block + i) * WGMMA_DEPTH_BYTES));
        }
        wgmma_commit();
    }

    /* No WGMMA is in flight from one stage to the next, or ptxas would set registers aside for each
     * of these loops, and run out. The other warpgroups fill that gap. */
    template <int ROWS> DEVICE_INLINE void main_loop(Sums &sums) {
        uint32_t first[2][4], second[2][4];
        LaneWeights<T> weights = acquire();
        weights.widen(0, first);
        int steps_left = job.steps;
#pragma unroll 1
        do {
            const Stage<STEPS> &stage = cursor.stage();
            const uint64_t input = wgmma_descriptor(cursor.input());
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const uint64_t panel = advance_descriptor(input, step * LOW_PANEL_BYTES);
                issue_block<ROWS>(sums, first, panel, 0);
                if (step > 0) {
                    wgmma_wait<1>();
                }
                weights.widen(1, second);
                issue_block<ROWS>(sums, second, panel, 1);
                if (step + 1 < STEPS) {
                    weights = own_weights(step + 1);
                    wgmma_wait<1>();
                    weights.widen(0, first);
                }
            }
            cursor.advance(job);
            steps_left -= STEPS;
            if (steps_left > 0) {
                weights = acquire();
                wgmma_wait<1>();
                weights.widen(0, first);
                fence_operands(first);
            }
            wgmma_wait<0>();
            release(stage);
        } while (steps_left > 0);
        fence_registers(sums);
    }

    template <int HEIGHT = 0> DEVICE_INLINE void main_loop_at(int rows, Sums &sums) {
        if (HEIGHT == TALLEST || rows <= height_rows(HEIGHT)) {
            main_loop<height_rows(HEIGHT)>(sums);
        } else if constexpr (HEIGHT < TALLEST) {
            main_loop_at<HEIGHT + 1>(rows, sums);
        }
    }

    DEVICE_INLINE void compute(const Tile &tile) {
        const CoupleEpilogue<T> epilogue(job.gemm, tile.rows, tile.first_row + warp * MMA_ROWS);
        Sums sums = {};
        fence_registers(sums);
        main_loop_at(__shfl_sync(ALL_LANES, tile.rows.count, 0), sums);
        epilogue.run(job.gemm, tile.rows, sums);
    }
};

template <class T, int STEPS>
__global__ void __launch_bounds__(BLOCK_THREADS, 1)
    persistent_mxfp4_gemm(const __grid_constant__ Job job) {
    const uint32_t ring = shared_address(&aligned_shared<Stage<STEPS>>());
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); /* so that it is uniform */
    if (int offset = threadIdx.x * job.stage_bytes; offset < job.ring_bytes) {
        Cursor<STEPS>{ring, ring + offset}.stage().barriers.set_up(BANDS + 1, WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    admit_next_kernel();
    if (warp < WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
        Consumer<T, STEPS> consumer = {{ring, ring}, job, warp};
        await_earlier_kernels();
        for_each_tile(job, [&](const Tile &tile) { consumer.compute(tile); });
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (warp < WARPS + BANDS && threadIdx.x % WARP == 0) {
            load_band<STEPS>({ring, ring}, job, warp - WARPS);
        } else if (warp == WARPS + BANDS && threadIdx.x % WARP == 0) {
            load_input<STEPS>({ring, ring}, job);
        }
    }
}

template <int STEPS> void run(Device *device, const TiledGemm &gemm) {
    const Matrix &weights = gemm.weights;
    const int stage_bytes = int(sizeof(Stage<STEPS>)) + STEPS * gemm.tile_rows * Panel::ROW_BYTES;
    Job job = {{},
               gemm,
               int(weights.columns / MXFP4_STEP),
               int(divide_up(weights.mxfp4_expert_rows, BANDS * BAND_ROWS)),
               stage_bytes,
               RING_BYTES / stage_bytes * stage_bytes};
    const int64_t stride = weights.columns * ACTIVATION_BYTES;
    for (int height = 0; height < HEIGHTS; height++) {
        job.inputs[height] =
            tensor_map(device, gemm.input,
                       {{stride, 1, Panel::ROW_BYTES}, {gemm.rows, stride, height_rows(height)}});
    }
    int64_t tiles = most_row_tiles(gemm.rows, gemm.groups.count, gemm.tile_rows) * job.tiles_across;
    with_activation_type(device, [&](auto type) {
        launch_early(
            device, persistent_mxfp4_gemm<decltype(type), STEPS>,
            {MIN(tiles, device->multiprocessors), BLOCK_THREADS, job.ring_bytes + PANEL_ALIGNMENT},
            job);
    });
}

} // namespace

/* A rehearsal has few tokens and so low tiles, and loads every kernel that the weights can meet. */
void mxfp4_gemm_sm90(Device *device, const TiledGemm &gemm) {
    const bool is_deep = gemm.tile_rows == height_rows(LOW_HEIGHT) &&
                         gemm.weights.columns % (LOW_TILE_STEPS * MXFP4_STEP) == 0;
    if (is_deep) {
        run<LOW_TILE_STEPS>(device, gemm);
    }
    if (!is_deep || device->is_rehearsing) {
        run<1>(device, gemm);
    }
}

} // namespace gpu
