/* Causal flash attention for prefill on Hopper, for heads of 256 and 512: a persistent kernel with
 * warp specialisation and WGMMA.
 *
 * Each of the two consumer warpgroups has 64 queries and 256 columns, whose sums take most of its
 * registers. They meet the keys a cache block at a time, which the producer loads with cp.async.
 *
 *                  the warpgroups have        the two buffers of K, and of V, hold
 *     heads of 256   64 of a tile's 128 rows    this block and the next, for both warpgroups
 *     heads of 512   a slice of its 64 rows     this block's two slices; see sliced_scores.cuh
 *
 * A warpgroup does Q K', the softmax and P V in turn. With heads of 256 the two fall out of step,
 * so that one's softmax runs beside the other's GEMMs. With 512, reading L2 is the limit. */
#include "../common/mma_sm90.cuh"
#include "attend.h"
#include "prefill_wide.cuh"
#include "sliced_scores.cuh"

namespace gpu {
namespace {

constexpr int SLICE = MAX_HEAD_SLICE;
constexpr int KEYS = BLOCK_TOKENS;
constexpr int GROUP_WARPS = WARPGROUP_THREADS / WARP;
constexpr int PANEL_BYTES = KEYS * Panel::ROW_BYTES;
static_assert(KEYS == WARPGROUP_ROWS && SharedRows<SLICE>::CHUNKS == WARP);

enum Operand { QUERY_ROWS, KEY_ROWS, VALUE_ROWS, OPERANDS };

DEVICE_INLINE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE_INLINE void arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE_INLINE void arrive_after_copies(uint64_t *barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
                 : "memory");
}

/* An operand's loads, each of 64 rows of one slice, go to its two buffers in turn. */
struct Shared {
    char buffers[OPERANDS][2][SLICE / PANEL_COLUMNS * PANEL_BYTES];
    union {
        PartialScores<KEYS> scores;
        char staging[STAGING_BYTES];
    } of_warp[CONSUMER_WARPS];
    BufferBarriers barriers[OPERANDS][2];

    /* By the producer. `from` gives the thread's chunk of each of its warp's rows. Those
     * past `last_row` become zeros. */
    template <class Source>
    DEVICE_INLINE void fill(Operand operand, uint32_t load, int last_row, Source from) {
        const uint32_t lane = threadIdx.x % WARP;
        const uint32_t first_row = threadIdx.x / WARP % GROUP_WARPS * MMA_ROWS;
        const uint32_t to = shared_address(buffers[operand][load % 2]) +
                            lane / Panel::CHUNKS * PANEL_BYTES + first_row * Panel::ROW_BYTES;
        BufferBarriers &own = barriers[operand][load % 2];
        own.await_empty(load / 2);
#pragma unroll
        for (int row = 0; row < MMA_ROWS; row++) {
            copy_chunk_async(to + Panel::offset(row, lane % Panel::CHUNKS), from(row),
                             row <= last_row);
        }
        arrive_after_copies(&own.full);
    }

    DEVICE_INLINE uint32_t await_full(Operand operand, uint32_t load) {
        barriers[operand][load % 2].await_full(load / 2);
        fence_async_proxy();
        return shared_address(buffers[operand][load % 2]);
    }

    DEVICE_INLINE void release(Operand operand, uint32_t load) {
        if (threadIdx.x % WARP == 0) {
            arrive(&barriers[operand][load % 2].empty);
        }
    }
};

template <class T, int HEAD_SIZE> struct Job {
    static constexpr int SLICES = HEAD_SIZE / SLICE;
    static constexpr int ROWS = 2 * WARPGROUP_ROWS / SLICES;

    Heads<T, HEAD_SIZE> heads;
    TileList list;
    ScoreScale scale;
    int window;
    T *output;

    static DEVICE_INLINE int slice_of(int group) {
        return SLICES > 1 ? group : 0;
    }

    /* Of a warp of either kind, in the tile. */
    static DEVICE_INLINE int first_row_of(int group, int warp) {
        return (SLICES > 1 ? 0 : group * WARPGROUP_ROWS) + warp % GROUP_WARPS * MMA_ROWS;
    }

    /* Tiles are sorted longest first, and odd rounds deal them to the blocks backwards. */
    template <class Use> DEVICE_INLINE void for_each_tile(Use use) const {
        const uint32_t items = list.count * heads.kv_heads;
        for (uint32_t round = 0;; round++) {
            const uint32_t place = round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
            if (round * gridDim.x + place >= items) {
                return;
            }
            use(TileRows(heads, list, round * gridDim.x + place, ROWS), round);
        }
    }
};

/* A warp copies 16 rows of each load, a row at a time. */
template <class T, int HEAD_SIZE>
DEVICE_INLINE void produce(Shared &shared, const Job<T, HEAD_SIZE> &job) {
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    const int first_key = warp % GROUP_WARPS * MMA_ROWS;
    uint32_t run = 0;
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        auto fetch = [&](Operand operand, int32_t block, int start) {
            for (int slice = 0; slice < job.SLICES; slice++) {
                const T *from = job.heads.keys(block, tile.kv_head * job.SLICES + slice) +
                                (operand == VALUE_ROWS ? job.heads.VALUES_OFFSET : 0) +
                                first_key * SLICE + lane * VECTOR_VALUES;
                shared.fill(operand, run * job.SLICES + slice,
                            tile.last_position - start - first_key,
                            [&](int row) { return from + row * SLICE; });
            }
        };
        /* Finding a query takes a division, so each lane finds one, for all. */
        const int group = lane / MMA_ROWS;
        const T *query = tile.query(job.heads, job.first_row_of(group, warp) + lane % MMA_ROWS);
        const uint32_t offset =
            uint32_t((query - job.heads.qkv + job.slice_of(group) * SLICE) / VECTOR_VALUES);
        int start = tile.first_key(job.window, KEYS);
        int32_t block = tile.block_of(job.heads, start);
        fetch(KEY_ROWS, block, start);
        for (int to = 0; to < 2; to++) {
            shared.fill(QUERY_ROWS, 2 * round + to, MMA_ROWS, [&](int row) {
                return reinterpret_cast<const uint4 *>(job.heads.qkv) + lane +
                       __shfl_sync(ALL_LANES, offset, to * MMA_ROWS + row);
            });
        }
        while (start <= tile.last_position) {
            const int32_t next_block = tile.block_of(job.heads, start + KEYS);
            fetch(VALUE_ROWS, block, start);
            run++;
            start += KEYS;
            block = next_block;
            if (start <= tile.last_position) {
                fetch(KEY_ROWS, block, start);
            }
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* WarpAttention with its two GEMMs as WGMMAs. */
template <class T> struct WideAttention : WarpAttention<T, SLICE, 1, KEYS> {
    using Half = float[SLICE / 16][4]; /* of the output */

    DEVICE_INLINE void score(uint32_t queries, uint32_t keys) {
        fence_registers(this->scores[0]);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < SLICE / 16; depth++) {
            const int bytes = depth / 4 * PANEL_BYTES + depth % 4 * WGMMA_DEPTH_BYTES;
            wgmma_from_shared<T>(this->scores[0],
                                 advance_descriptor(wgmma_descriptor(queries), bytes),
                                 advance_descriptor(wgmma_descriptor(keys), bytes), depth > 0);
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(this->scores[0]);
    }

    DEVICE_INLINE void accumulate_values(uint32_t values) {
        uint32_t probabilities[KEYS / 16][4];
#pragma unroll
        for (int group = 0; group < KEYS / 16; group++) {
            this->pack_probabilities(probabilities[group], 0, group);
        }
        if (__any_sync(ALL_LANES, this->rescale[0] != 1 || this->rescale[1] != 1)) {
            this->rescale_output();
        }
        fence_registers(this->output[0]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * KEYS / 16; i++) {
            const int bytes = i % 2 * 2 * PANEL_BYTES + i / 2 * 16 * Panel::ROW_BYTES;
            wgmma_from_registers<T>(
                reinterpret_cast<Half *>(this->output[0])[i % 2], probabilities[i / 2],
                advance_descriptor(wgmma_descriptor(values, PANEL_BYTES), bytes));
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(this->output[0]);
    }
};

/* A named barrier of the two warps that have the same queries. */
DEVICE_INLINE void meet_other_slice(int warp) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp % GROUP_WARPS), "n"(2 * WARP) : "memory");
}

template <class T, int HEAD_SIZE>
DEVICE_INLINE void consume(Shared &shared, const Job<T, HEAD_SIZE> &job, int warp) {
    constexpr int SLICES = HEAD_SIZE / SLICE;
    const int group = warp / GROUP_WARPS;
    const int warp_row = job.first_row_of(group, warp);
    uint32_t load = job.slice_of(group);
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        WideAttention<T> attention;
        const uint32_t queries = shared.await_full(QUERY_ROWS, 2 * round + group);
        for (int start = tile.first_key(job.window, KEYS); start <= tile.last_position;
             start += KEYS, load += SLICES) {
            attention.score(queries, shared.await_full(KEY_ROWS, load));
            shared.release(KEY_ROWS, load);
            if (start + KEYS > tile.last_position) {
                shared.release(QUERY_ROWS, 2 * round + group);
            }
            if constexpr (SLICES > 1) {
                shared.of_warp[warp].scores.write(attention.scores[0]);
                meet_other_slice(warp);
                shared.of_warp[warp ^ GROUP_WARPS].scores.add_to(attention.scores[0]);
            }
            tile.mask(attention, warp_row, start, job.window);
            attention.softmax(job.scale);
            attention.accumulate_values(shared.await_full(VALUE_ROWS, load));
            shared.release(VALUE_ROWS, load);
            if constexpr (SLICES > 1) {
                meet_other_slice(warp); /* it has read this warp's scores */
            }
        }
        store_slice(attention, job.heads, tile, warp_row, shared.of_warp[warp].staging,
                    job.output + job.slice_of(group) * SLICE);
    });
}

template <class T, int HEAD_SIZE>
__global__ void __launch_bounds__(THREADS, 1)
    flash_prefill_wide_sm90(const __grid_constant__ Job<T, HEAD_SIZE> job) {
    Shared &shared = aligned_shared<Shared>();
    if (threadIdx.x < OPERANDS * 2) {
        const bool is_for_both = job.SLICES == 1 && threadIdx.x / 2 != QUERY_ROWS;
        shared.barriers[threadIdx.x / 2][threadIdx.x % 2].set_up(
            WARPGROUP_THREADS, is_for_both ? CONSUMER_WARPS : GROUP_WARPS);
    }
    __syncthreads();
    specialize_warps([&] { produce(shared, job); }, [&](int warp) { consume(shared, job, warp); });
}

template <class T, int HEAD_SIZE>
void run(Device *device, const DeviceStep &step, const Attention *attention,
         Heads<T, HEAD_SIZE> heads, void *output) {
    const Job<T, HEAD_SIZE> job = {heads, TileList(device, step, attention->shape),
                                   ScoreScale(attention->shape), attention->shape.window,
                                   static_cast<T *>(output)};
    REQUIRE(prefill_tile_rows(HEAD_SIZE) == job.ROWS);
    const int blocks = MIN(job.list.count * heads.kv_heads, device->multiprocessors);
    launch(device, flash_prefill_wide_sm90<T, HEAD_SIZE>,
           {blocks, THREADS, sizeof(Shared) + PANEL_ALIGNMENT}, job);
}

} // namespace

void attend_prefill_wide_sm90(Device *device, const DeviceStep &step, const Attention *attention,
                              void *output) {
    with_heads(device, step, attention, [&](auto heads) {
        if constexpr (decltype(heads)::SLICE == SLICE) {
            run(device, step, attention, heads, output);
        }
    });
}

} // namespace gpu
