/* Absorbed flash decoding on Hopper: a persistent kernel with warp specialisation and WGMMA.
 *
 * An item has 64 heads, and meets the entries a cache block at a time. Its sums alone fill the
 * registers of two warpgroups, so the four have these roles:
 *
 *     producer     one thread loads the queries, and the entries into a double buffer, with TMA
 *     scorer       S = Q K', and the softmax; it hands P's fragments on through shared memory
 *     two mixers   O += P V, each for half of the latent
 *
 * So the scorer works on one block while the mixers work on the one before. With 128 heads the
 * tensor cores are the limit, and with 16 the memory is.
 *
 * Past a row's end the cache may hold NaN. So its last block is loaded from before the block's
 * start, where TMA gives zeros, and its keys stand at the end of the buffer. */
#include "../common/prefetch.cuh"
#include "../common/tma_sm90.cuh"
#include "decode.cuh"
#include "work_queue_sm90.cuh"

namespace gpu {
namespace {

constexpr int ROWS = WARPGROUP_ROWS; /* heads of an item, and keys of a block */
constexpr int PANEL_BYTES = ROWS * Panel::ROW_BYTES;
constexpr int LATENT_PANELS = LATENT_SIZE / PANEL_COLUMNS;
/* Only two blocks fit, so the scorer starts on one as soon as its first panels have come. */
constexpr int PARTS = 3;
constexpr int PART_PANELS = (LATENT_PANELS + 1) / PARTS;
constexpr int GROUP_WARPS = WARPGROUP_THREADS / WARP;
constexpr int MIXERS = 2;
constexpr int MIXED_COLUMNS = LATENT_SIZE / MIXERS;
constexpr int SCORER = MIXERS; /* warpgroups; the producer is the last */
constexpr int BLOCK_THREADS = 4 * WARPGROUP_THREADS;
static_assert(ROWS == BLOCK_TOKENS && LATENT_ROTARY_SIZE == PANEL_COLUMNS);

/* The axes of each are bytes, rows, and a token or a cache block. */
struct TensorMaps {
    CUtensorMap absorbed, rotary_queries, entries;
};

/* From a thread of the scorer to the one in its place in each mixer. Four threads share rows. */
struct Handover {
    uint4 probabilities[ROWS / 16][WARPGROUP_THREADS];
    float2 rescales[WARPGROUP_THREADS / 4];
    SoftmaxState states[WARPGROUP_THREADS / 4][2]; /* with an item's last block */
};

struct Shared {
    char queries[(LATENT_PANELS + 1) * PANEL_BYTES];
    char entries[2][(LATENT_PANELS + 1) * PANEL_BYTES];
    Handover handover;
    BufferBarriers query_barriers, handover_barriers;
    BufferBarriers entry_barriers[2][PARTS]; /* the first part's `empty` stands for all */
    WorkQueue queue;

    /* `load` counts the blocks, over all items. */
    DEVICE_INLINE BufferBarriers &of_entries(uint32_t load, int part = 0) {
        return entry_barriers[load % 2][part];
    }
};
static_assert(sizeof(Shared) + PANEL_ALIGNMENT <= 227 * KIB);

DEVICE_INLINE void load_panel(char *to, const CUtensorMap &from, int panel, int row, int plane,
                              BufferBarriers &barriers) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::"
                 "bytes [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(&from), "r"(panel * Panel::ROW_BYTES), "r"(row), "r"(plane),
                 "r"(shared_address(&barriers.full))
                 : "memory");
}

/* Fewer heads leave the other rows stale; their results are not stored. */
__host__ __device__ int loaded_rows(int rows) {
    return MIN(rows, ROWS);
}

DEVICE_INLINE void load_queries(Shared &shared, const TensorMaps &maps, const DecodeItem &item,
                                int heads, uint32_t round) {
    BufferBarriers &barriers = shared.query_barriers;
    barriers.await_empty(round);
    barriers.expect_bytes(loaded_rows(heads) * (LATENT_PANELS + 1) * Panel::ROW_BYTES);
    for (int panel = 0; panel < LATENT_PANELS; panel++) {
        load_panel(shared.queries + panel * PANEL_BYTES, maps.absorbed, panel, item.first_head,
                   item.split.token, barriers);
    }
    load_panel(shared.queries + LATENT_PANELS * PANEL_BYTES, maps.rotary_queries, 0,
               item.first_head, item.split.token, barriers);
}

DEVICE_INLINE void load_entries(Shared &shared, const TensorMaps &maps, int32_t block, int keys,
                                uint32_t load) {
    shared.of_entries(load).await_empty(load / 2);
#pragma unroll
    for (int panel = 0; panel < PARTS * PART_PANELS; panel++) {
        BufferBarriers &barriers = shared.of_entries(load, panel / PART_PANELS);
        if (panel % PART_PANELS == 0) {
            barriers.expect_bytes(PART_PANELS * PANEL_BYTES);
        }
        load_panel(shared.entries[load % 2] + panel * PANEL_BYTES, maps.entries, panel, keys - ROWS,
                   block, barriers);
    }
}

template <class T>
DEVICE_INLINE void produce(Shared &shared, const TensorMaps &maps, const DecodeJob<T> &job,
                           int items, WorkCounters *counters) {
    for (uint32_t round = 0, load = 0;; round++) {
        const int32_t index = shared.queue.deal(counters, round, [&](int32_t next) {
            return next < items && job.item(next, ROWS).split.count > 0;
        });
        if (index == WorkQueue::NO_ITEM) {
            return;
        }
        const DecodeItem item = job.item(index, ROWS);
        const int begin = item.begin();
        const int end = item.end();
        for (int start = begin; start < end; start += ROWS, load++) {
            const int32_t block = job.cache.block_number(item.split.first_block + start / ROWS);
            const int keys = min(end - start, ROWS);
            if (load >= 2) { /* so that it is on its way while both buffers are still in use */
                prefetch_to_l2(job.entries(item, start), keys * ENTRY_SIZE * int(sizeof(T)));
            }
            load_entries(shared, maps, block, keys, load);
            if (start == begin) { /* second, as the last item's queries are free later */
                load_queries(shared, maps, item, job.heads, round);
            }
        }
    }
}

template <class T> using Softmax = WarpAttention<T, PANEL_COLUMNS, 1, ROWS>; /* without output */

template <class T>
DEVICE_INLINE void multiply_scores(Softmax<T> &warp, Shared &shared, uint32_t load) {
    constexpr int PART_DEPTHS = PART_PANELS * PANEL_COLUMNS / 16;
    const uint64_t queries = wgmma_descriptor(shared_address(shared.queries));
    const uint64_t keys = wgmma_descriptor(shared_address(shared.entries[load % 2]));
    fence_registers(warp.scores[0]);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        shared.of_entries(load, part).await_full(load / 2);
        wgmma_fence();
#pragma unroll
        for (int depth = part * PART_DEPTHS; depth < (part + 1) * PART_DEPTHS; depth++) {
            const int bytes = depth / 4 * PANEL_BYTES + depth % 4 * WGMMA_DEPTH_BYTES;
            wgmma_from_shared<T>(warp.scores[0], advance_descriptor(queries, bytes),
                                 advance_descriptor(keys, bytes), depth > 0);
        }
        wgmma_commit();
    }
    wgmma_wait<0>();
    fence_registers(warp.scores[0]);
}

template <class T>
DEVICE_INLINE void hand_over(Shared &shared, const Softmax<T> &warp, uint32_t load, bool is_last) {
    const uint32_t thread = threadIdx.x % WARPGROUP_THREADS;
    Handover &handover = shared.handover;
    shared.handover_barriers.await_empty(load);
#pragma unroll
    for (int group = 0; group < ROWS / 16; group++) {
        uint32_t words[4];
        warp.pack_probabilities(words, 0, group);
        handover.probabilities[group][thread] = {words[0], words[1], words[2], words[3]};
    }
    if (thread % 4 == 0) {
        handover.rescales[thread / 4] = {warp.rescale[0], warp.rescale[1]};
    }
#pragma unroll
    for (int r = 0; r < 2 && is_last; r++) {
        const SoftmaxState state = {warp.row_max[r], warp.total_row_sum(r)};
        if (thread % 4 == 0) {
            handover.states[thread / 4][r] = state;
        }
    }
    arrive_as_warp(&shared.handover_barriers.full);
}

template <class T> DEVICE_INLINE void score(Shared &shared, const DecodeJob<T> &job) {
    for (uint32_t round = 0, load = 0;; round++) {
        const int32_t index = shared.queue.take(round);
        if (index == WorkQueue::NO_ITEM) {
            return;
        }
        const DecodeItem item = job.item(index, ROWS);
        Softmax<T> warp;
        shared.query_barriers.await_full(round);
        for (int left = item.end() - item.begin(); left > 0; left -= ROWS, load++) {
            multiply_scores(warp, shared, load);
            if (left <= ROWS) {
                arrive_as_warp(&shared.query_barriers.empty);
                warp.mask(0, ROWS - left, ROWS - 1);
                warp.mask(1, ROWS - left, ROWS - 1);
            }
            warp.softmax(job.scale);
            hand_over(shared, warp, load, left <= ROWS);
        }
    }
}

using Sums = float[MIXED_COLUMNS / 8][4];

template <class T>
DEVICE_INLINE void add_values(Sums &sums, float2 rescale,
                              const uint32_t (&probabilities)[ROWS / 16][4], uint32_t values) {
    using Half = float[MIXED_COLUMNS / 16][4]; /* what one WGMMA takes: two panels */
    if (__any_sync(ALL_LANES, rescale.x != 1 || rescale.y != 1)) {
#pragma unroll
        for (int i = 0; i < MIXED_COLUMNS / 2; i++) {
            sums[i / 4][i % 4] *= i % 4 < 2 ? rescale.x : rescale.y;
        }
    }
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * ROWS / 16; i++) {
        const int bytes = i % 2 * 2 * PANEL_BYTES + i / 2 * 16 * Panel::ROW_BYTES;
        wgmma_from_registers<T>(reinterpret_cast<Half *>(sums)[i % 2], probabilities[i / 2],
                                advance_descriptor(wgmma_descriptor(values, PANEL_BYTES), bytes));
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(sums);
}

template <class T> DEVICE_INLINE void mix(Shared &shared, const DecodeJob<T> &job, int mixer) {
    const uint32_t thread = threadIdx.x % WARPGROUP_THREADS;
    const Handover &handover = shared.handover;
    for (uint32_t round = 0, load = 0;; round++) {
        const int32_t index = shared.queue.take(round);
        if (index == WorkQueue::NO_ITEM) {
            return;
        }
        const DecodeItem item = job.item(index, ROWS);
        Sums sums = {};
        SoftmaxState states[2] = {};
        for (int left = item.end() - item.begin(); left > 0; left -= ROWS, load++) {
            const uint32_t entries = shared_address(shared.entries[load % 2]);
            for (int part = 0; part < PARTS; part++) {
                shared.of_entries(load, part).await_full(load / 2);
            }
            shared.handover_barriers.await_full(load);
            uint32_t probabilities[ROWS / 16][4];
#pragma unroll
            for (int group = 0; group < ROWS / 16; group++) {
                const uint4 words = handover.probabilities[group][thread];
                probabilities[group][0] = words.x;
                probabilities[group][1] = words.y;
                probabilities[group][2] = words.z;
                probabilities[group][3] = words.w;
            }
            const float2 rescale = handover.rescales[thread / 4];
            if (left <= ROWS) {
                states[0] = handover.states[thread / 4][0];
                states[1] = handover.states[thread / 4][1];
            }
            arrive_as_warp(&shared.handover_barriers.empty);
            add_values<T>(sums, rescale, probabilities,
                          entries + mixer * (LATENT_PANELS / MIXERS) * PANEL_BYTES);
            arrive_as_warp(&shared.of_entries(load).empty);
        }
        job.store(item, thread / WARP * MMA_ROWS, mixer * MIXED_COLUMNS, sums, states);
    }
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, 1)
    absorbed_decode_sm90(const __grid_constant__ TensorMaps maps,
                         const __grid_constant__ DecodeJob<T> job, int items,
                         WorkCounters *counters) {
    Shared &shared = aligned_shared<Shared>();
    if (threadIdx.x == 0) {
        shared.query_barriers.set_up(1, GROUP_WARPS);
        for (int i = 0; i < 2 * PARTS; i++) {
            shared.of_entries(i / PARTS, i % PARTS).set_up(1, MIXERS * GROUP_WARPS);
        }
        shared.handover_barriers.set_up(GROUP_WARPS, MIXERS * GROUP_WARPS);
        shared.queue.set_up((MIXERS + 1) * GROUP_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    take_turn();
    const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0);
    if (warpgroup < MIXERS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
        mix(shared, job, warpgroup);
    } else if (warpgroup == SCORER) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
        score(shared, job);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (threadIdx.x % WARPGROUP_THREADS == 0) {
            produce(shared, maps, job, items, counters);
        }
    }
}

/* Of `planes` matrices, one after the other, whose rows lie `stride` values apart. */
CUtensorMap planes_map(Device *device, const void *data, int64_t planes, int rows, int64_t columns,
                       int64_t stride) {
    const int64_t row_bytes = stride * ACTIVATION_BYTES;
    return tensor_map(device, data,
                      {{columns * ACTIVATION_BYTES, 1, Panel::ROW_BYTES},
                       {rows, row_bytes, loaded_rows(rows)},
                       {planes, rows * row_bytes, 1}});
}

} // namespace

void latent_decode_sm90(Device *device, const DeviceStep &step, const LatentAttention *layer,
                        const LatentDecodeScratch &scratch) {
    with_activation_type(device, [&](auto type) {
        const DecodeJob<decltype(type)> job(device, step, layer, scratch);
        const int tokens = step.shape.decode_tokens;
        const TensorMaps maps = {
            planes_map(device, scratch.absorbed, tokens, job.heads, LATENT_SIZE, LATENT_SIZE),
            planes_map(device, job.first_rotary_query, tokens, job.heads, LATENT_ROTARY_SIZE,
                       job.query_size),
            planes_map(device, layer->cache, layer->cache_blocks, ROWS, ENTRY_SIZE, ENTRY_SIZE)};
        const int items = step.shape.splits * job.head_tiles(ROWS);
        launch_early(
            device, absorbed_decode_sm90<decltype(type)>,
            {MIN(items, device->multiprocessors), BLOCK_THREADS, sizeof(Shared) + PANEL_ALIGNMENT},
            maps, job, items, device->work.counters);
    });
}

} // namespace gpu
