/* Absorbed flash decoding on Hopper: a persistent kernel with warp specialisation and WGMMA.
 *
 * An item has 64 heads, and meets the entries a cache block at a time. Its sums alone fill the
 * registers of two warpgroups, so the four have these roles:
 *
 *     producer     loads the queries, and the entries into a double buffer. It uses cp.async rather
 *                  than TMA, because it must put zeros past a row's end
 *     scorer       S = Q K', and the softmax; it hands P's fragments on through shared memory
 *     two mixers   O += P V, each for half of the latent
 *
 * So the scorer works on one block while the mixers work on the one before. With 128 heads the
 * tensor cores are the limit, and with 16 the memory is. */
#include "../common/prefetch.cuh"
#include "decode.cuh"
#include "work_queue_sm90.cuh"

namespace gpu {
namespace {

constexpr int ROWS = WARPGROUP_ROWS; /* heads of an item, and keys of a block */
constexpr int PANEL_BYTES = ROWS * Panel::ROW_BYTES;
constexpr int LATENT_PANELS = LATENT_SIZE / PANEL_COLUMNS;
constexpr int GROUP_WARPS = WARPGROUP_THREADS / WARP;
constexpr int MIXERS = 2;
constexpr int MIXED_COLUMNS = LATENT_SIZE / MIXERS;
constexpr int SCORER = MIXERS; /* warpgroups; the producer is the last */
constexpr int BLOCK_THREADS = 4 * WARPGROUP_THREADS;
static_assert(ROWS == BLOCK_TOKENS && LATENT_ROTARY_SIZE == PANEL_COLUMNS);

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
    BufferBarriers query_barriers, entry_barriers[2], handover_barriers;
    WorkQueue queue;

    /* `load` counts the blocks, over all items. WGMMA reads through the async proxy what the
     * producer wrote through the generic one. */
    DEVICE_INLINE uint32_t await_entries(uint32_t load) {
        entry_barriers[load % 2].await_full(load / 2);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        return shared_address(entries[load % 2]);
    }
};
static_assert(sizeof(Shared) + PANEL_ALIGNMENT <= 227 * KIB);

/* By the producer. Rows from `valid` on become zeros. */
template <class T>
DEVICE_INLINE void fill(char *buffer, BufferBarriers &barriers, uint32_t use, const T *latents,
                        int stride, const T *rotaries, int rotary_stride, int valid) {
    constexpr int ROWS_AT_ONCE = WARPGROUP_THREADS / Panel::CHUNKS;
    const int first_row = threadIdx.x % WARPGROUP_THREADS / Panel::CHUNKS;
    const int chunk = threadIdx.x % Panel::CHUNKS;
    barriers.await_empty(use);
#pragma unroll
    for (int row = first_row, i = 0; i < ROWS / ROWS_AT_ONCE; row += ROWS_AT_ONCE, i++) {
        const uint32_t to = shared_address(buffer) + Panel::offset(row, chunk);
        const T *from = latents + row * stride + chunk * VECTOR_VALUES;
#pragma unroll
        for (int panel = 0; panel < LATENT_PANELS; panel++) {
            copy_chunk_async(to + panel * PANEL_BYTES, from + panel * PANEL_COLUMNS, row < valid);
        }
        copy_chunk_async(to + LATENT_PANELS * PANEL_BYTES,
                         rotaries + row * rotary_stride + chunk * VECTOR_VALUES, row < valid);
    }
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barriers.full))
        : "memory");
}

template <class T>
DEVICE_INLINE void produce(Shared &shared, const DecodeJob<T> &job, int items,
                           WorkCounters *counters) {
    const bool leads = threadIdx.x % WARPGROUP_THREADS == 0;
    for (uint32_t round = 0, load = 0;; round++) {
        if (leads) {
            shared.queue.deal(counters, round, [&](int32_t index) {
                return index < items && job.item(index, ROWS).split.count > 0;
            });
        }
        __syncwarp();
        const int32_t index = shared.queue.take(round);
        if (index == WorkQueue::NO_ITEM) {
            break;
        }
        const DecodeItem item = job.item(index, ROWS);
        const int begin = item.begin();
        const int end = item.end();
        for (int start = begin; start < end; start += ROWS, load++) {
            const T *from = job.entries(item, start);
            if (leads) { /* so that it is on its way while both buffers are still in use */
                prefetch_to_l2(from, min(end - start, ROWS) * ENTRY_SIZE * int(sizeof(T)));
            }
            fill(shared.entries[load % 2], shared.entry_barriers[load % 2], load / 2, from,
                 ENTRY_SIZE, from + LATENT_SIZE, ENTRY_SIZE, end - start);
            if (start == begin) { /* second, as the last item's queries are free later */
                fill(shared.queries, shared.query_barriers, round, job.absorbed_queries(item),
                     LATENT_SIZE, job.rotary_queries(item), job.query_size,
                     job.heads - item.first_head);
            }
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class T> using Softmax = WarpAttention<T, PANEL_COLUMNS, 1, ROWS>; /* without output */

template <class T>
DEVICE_INLINE void multiply_scores(Softmax<T> &warp, uint32_t queries, uint32_t keys) {
    fence_registers(warp.scores[0]);
    wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < ENTRY_SIZE / 16; depth++) {
        const int bytes = depth / 4 * PANEL_BYTES + depth % 4 * WGMMA_DEPTH_BYTES;
        wgmma_from_shared<T>(warp.scores[0], advance_descriptor(wgmma_descriptor(queries), bytes),
                             advance_descriptor(wgmma_descriptor(keys), bytes), depth > 0);
    }
    wgmma_commit();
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
            multiply_scores(warp, shared_address(shared.queries), shared.await_entries(load));
            if (left <= ROWS) {
                arrive_as_warp(&shared.query_barriers.empty);
                warp.mask(0, 0, left - 1);
                warp.mask(1, 0, left - 1);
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
            const uint32_t entries = shared.await_entries(load);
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
            arrive_as_warp(&shared.entry_barriers[load % 2].empty);
        }
        job.store(item, thread / WARP * MMA_ROWS, mixer * MIXED_COLUMNS, sums, states);
    }
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, 1)
    absorbed_decode_sm90(const __grid_constant__ DecodeJob<T> job, int items,
                         WorkCounters *counters) {
    Shared &shared = aligned_shared<Shared>();
    if (threadIdx.x == 0) {
        shared.query_barriers.set_up(WARPGROUP_THREADS, GROUP_WARPS);
        shared.entry_barriers[0].set_up(WARPGROUP_THREADS, MIXERS * GROUP_WARPS);
        shared.entry_barriers[1].set_up(WARPGROUP_THREADS, MIXERS * GROUP_WARPS);
        shared.handover_barriers.set_up(GROUP_WARPS, MIXERS * GROUP_WARPS);
        shared.queue.set_up(BLOCK_THREADS / WARP);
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
        produce(shared, job, items, counters);
    }
}

} // namespace

void latent_decode_sm90(Device *device, const DeviceStep &step, const LatentAttention *layer,
                        const LatentDecodeScratch &scratch) {
    with_activation_type(device, [&](auto type) {
        const DecodeJob<decltype(type)> job(device, step, layer, scratch);
        const int items = step.shape.splits * job.head_tiles(ROWS);
        launch_early(
            device, absorbed_decode_sm90<decltype(type)>,
            {MIN(items, device->multiprocessors), BLOCK_THREADS, sizeof(Shared) + PANEL_ALIGNMENT},
            job, items, device->work.counters);
    });
}

} // namespace gpu
