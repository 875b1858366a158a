/* Causal flash attention for prefill on Hopper, for heads of 128, as in FlashAttention-3: a
 * persistent kernel with warp specialisation and WGMMA.
 *
 * A tile is 128 query rows of one KV head, and meets its keys in runs of 128, two cache blocks. The
 * producer warpgroup loads Q, K and V, each into a double buffer. It uses cp.async rather than TMA,
 * because it must gather a GQA group's queries and put zeros past a row's end. Two consumer
 * warpgroups take 64 rows each, and overlap the softmax with the tensor cores:
 *
 *     tensor cores   Q K'(n+1) | P(n) V(n)      | Q K'(n+2) | P(n+1) V(n+1)
 *     other units              | softmax(n+1)   |           | softmax(n+2)
 *
 * The other warpgroup fills the gaps. Scores and probabilities never leave the registers.
 * From an FP8 cache the producer widens K and V on their way, so the consumers are the same. */
#include "../common/mma_sm90.cuh"
#include "attend.h"
#include "fp8_cache.cuh"
#include "prefill_tile.cuh"

namespace gpu {
namespace {

constexpr int HEAD_SIZE = 128;
constexpr int ROWS = 128; /* of a tile, and the keys of a run */
constexpr int PANEL_BYTES = ROWS * Panel::ROW_BYTES;
constexpr int CHUNKS = SharedRows<HEAD_SIZE>::CHUNKS;

enum Operand { QUERIES, KEYS, VALUES, OPERANDS };

/* WGMMA reads shared memory through the async proxy, and the producer wrote it through the generic.
 */
DEVICE_INLINE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Each operand is double-buffered. `use` counts its loads, and picks the buffer by its parity. */
struct Shared {
    char buffers[OPERANDS][2][HEAD_SIZE / PANEL_COLUMNS * PANEL_BYTES];
    char staging[CONSUMER_WARPS][MMA_ROWS * SharedRows<HEAD_SIZE>::ROW_BYTES];
    BufferBarriers barriers[OPERANDS][2];

    DEVICE_INLINE uint32_t await_empty(Operand operand, uint32_t use) {
        barriers[operand][use % 2].await_empty(use / 2);
        return shared_address(buffers[operand][use % 2]);
    }

    /* This thread arrives at the `full` barrier once its copies so far have landed. */
    DEVICE_INLINE void publish(Operand operand, uint32_t use) {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                         shared_address(&barriers[operand][use % 2].full))
                     : "memory");
    }

    /* The same after ordinary stores, which WGMMA is to read. */
    DEVICE_INLINE void publish_stores(Operand operand, uint32_t use) {
        fence_async_proxy();
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(
                         shared_address(&barriers[operand][use % 2].full))
                     : "memory");
    }

    DEVICE_INLINE uint32_t await_full(Operand operand, uint32_t use) {
        barriers[operand][use % 2].await_full(use / 2);
        return shared_address(buffers[operand][use % 2]);
    }

    DEVICE_INLINE void release(Operand operand, uint32_t use) {
        if (threadIdx.x % WARP == 0) {
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(
                             shared_address(&barriers[operand][use % 2].empty))
                         : "memory");
        }
    }
};

template <class T> struct Job {
    Heads<T, HEAD_SIZE> heads;
    TileList list;
    ScoreScale scale;
    int window;
    T *output;

    /* The tile scheduler. Tiles are sorted longest first, and odd rounds deal them to the blocks
     * backwards, which evens out the work. */
    template <class Use> DEVICE_INLINE void for_each_tile(Use use) const {
        for (uint32_t round = 0;; round++) {
            uint32_t item =
                round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
            if (item >= uint32_t(list.count * heads.kv_heads)) {
                return;
            }
            use(TileRows(heads, list, item, ROWS), round);
        }
    }
};

/* A thread takes one token of the run. Its bytes come to registers while the buffer is still in
 * use. Rows that must be zeros, as in produce(), get a multiplier of 0. */
template <class T>
DEVICE_INLINE void fetch_fp8(Shared &shared, const Job<T> &job, const TileRows &tile,
                             Operand operand, uint32_t use, int start) {
    using Block = Fp8Block<HEAD_SIZE>;
    const int row = threadIdx.x % WARPGROUP_THREADS;
    const int32_t block = tile.block_of(job.heads, start + row);
    const Block cached(job.heads, block, tile.kv_head);
    const CachePart part = operand == KEYS ? CACHED_KEYS : CACHED_VALUES;
    const bool is_valid = block != NO_BLOCK && start + row <= tile.last_position;
    uint32_t multiplier = is_valid ? __ldg(cached.multiplier(part, row % BLOCK_TOKENS)) : 0;
    uint4 bytes[Block::CHUNKS];
#pragma unroll
    for (int chunk = 0; chunk < Block::CHUNKS; chunk++) {
        asm volatile(
            "ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
            : "=r"(bytes[chunk].x), "=r"(bytes[chunk].y), "=r"(bytes[chunk].z), "=r"(bytes[chunk].w)
            : "l"(cached.chunk(part, row % BLOCK_TOKENS, 0) + chunk * Block::MATRIX_BYTES));
    }
    const uint32_t first = shared.await_empty(operand, use) + Panel::offset(row, 0);
#pragma unroll
    for (int chunk = 0; chunk < Block::CHUNKS; chunk++) {
        uint32_t to = first ^ chunk * CHUNK_BYTES;
        widen_chunk<T>(bytes[chunk], multiplier, to, to + PANEL_BYTES);
    }
    shared.publish_stores(operand, use);
}

template <class T, bool IS_FP8> DEVICE_INLINE void produce(Shared &shared, const Job<T> &job) {
    constexpr int STRIDE = WARPGROUP_THREADS / CHUNKS;
    const uint32_t thread = threadIdx.x % WARPGROUP_THREADS;
    const int first_row = thread / CHUNKS;
    const int chunk = thread % CHUNKS;
    const uint32_t offset =
        chunk / Panel::CHUNKS * PANEL_BYTES + Panel::offset(first_row, chunk % Panel::CHUNKS);
    uint32_t run = 0;
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        auto fetch_plain = [&](Operand operand, uint32_t use, int start) {
            const int32_t blocks[] = {tile.block_of(job.heads, start),
                                      tile.block_of(job.heads, start + BLOCK_TOKENS)};
            /* Zeros come past the row's end, and for a block that a window hides, which can only
             * be a run's first. Either may hold NaN, which a probability of 0 would not cancel. */
            const int last_row = tile.last_position - start - first_row;
            const int last_rows[] = {blocks[0] == NO_BLOCK ? -1 : last_row, last_row};
            uint32_t to = shared.await_empty(operand, use) + offset;
#pragma unroll
            for (int row = 0; row < ROWS; row += STRIDE) {
                const T *from = job.heads.keys(blocks[row / BLOCK_TOKENS], tile.kv_head) +
                                (operand == VALUES ? job.heads.VALUES_OFFSET : 0) +
                                thread * VECTOR_VALUES;
                copy_chunk_async(to + row * Panel::ROW_BYTES, from + row % BLOCK_TOKENS * HEAD_SIZE,
                                 row <= last_rows[row / BLOCK_TOKENS]);
            }
            shared.publish(operand, use);
        };
        auto fetch = [&](Operand operand, uint32_t use, int start) {
            if (IS_FP8) {
                fetch_fp8(shared, job, tile, operand, use, start);
            } else {
                fetch_plain(operand, use, start);
            }
        };
        /* Gather Q. */
        uint32_t to = shared.await_empty(QUERIES, round) + offset;
#pragma unroll 4
        for (int row = 0; row < ROWS; row += STRIDE) {
            copy_chunk_async(to + row * Panel::ROW_BYTES,
                             tile.query(job.heads, first_row + row) + chunk * VECTOR_VALUES, true);
        }
        shared.publish(QUERIES, round);
        /* Load K one run ahead of V, the order in which the consumers want them. */
        int start = tile.first_key(job.window, ROWS);
        fetch(KEYS, run, start);
        for (; start <= tile.last_position; start += ROWS, run++) {
            if (start + ROWS <= tile.last_position) {
                fetch(KEYS, run + 1, start + ROWS);
            }
            fetch(VALUES, run, start);
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* WarpAttention with its two GEMMs as WGMMAs, which are issued here and awaited by the caller. */
template <class T> struct WarpgroupAttention : WarpAttention<T, HEAD_SIZE, 1, ROWS> {
    uint32_t probabilities[ROWS / 16][4];

    DEVICE_INLINE void issue_scores(uint32_t queries, uint32_t keys) {
        fence_registers(this->scores[0]);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < HEAD_SIZE / 16; depth++) {
            int bytes = depth / 4 * PANEL_BYTES + depth % 4 * WGMMA_DEPTH_BYTES;
            wgmma_from_shared<T>(this->scores[0],
                                 advance_descriptor(wgmma_descriptor(queries), bytes),
                                 advance_descriptor(wgmma_descriptor(keys), bytes), depth > 0);
        }
        wgmma_commit();
    }

    DEVICE_INLINE void issue_values(uint32_t values) {
        fence_registers(this->output[0]);
        wgmma_fence();
#pragma unroll
        for (int group = 0; group < ROWS / 16; group++) {
            wgmma_from_registers<T>(this->output[0], probabilities[group],
                                    advance_descriptor(wgmma_descriptor(values, PANEL_BYTES),
                                                       group * 16 * Panel::ROW_BYTES));
        }
        wgmma_commit();
    }

    DEVICE_INLINE void keep_probabilities() {
#pragma unroll
        for (int group = 0; group < ROWS / 16; group++) {
            this->pack_probabilities(probabilities[group], 0, group);
        }
    }
};

template <class T, bool HAS_CAP>
DEVICE_INLINE void consume(Shared &shared, const Job<T> &job, int warp) {
    const int group = warp / 4;
    const int warp_row = warp * MMA_ROWS;
    uint32_t run = 0;
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        WarpgroupAttention<T> attention;
        auto softmax = [&](int start) {
            fence_registers(attention.scores[0]);
            shared.release(KEYS, run);
            if constexpr (HAS_CAP) {
                attention.cap(job.scale);
            }
            tile.mask(attention, warp_row, start, job.window);
            attention.softmax(job.scale);
        };
        /* Waits for the last P V, then packs the new P and rescales O for the next. It must follow
         * a wait at an mbarrier, or ptxas would hoist it above the softmax and lose the overlap. */
        auto prepare_values = [&, first_run = run] {
            wgmma_wait<0>();
            fence_registers(attention.output[0]);
            fence_registers(attention.scores[0]); /* that WGMMA read the old P, so pack no sooner */
            if (run != first_run) {
                shared.release(VALUES, run - 1);
            }
            attention.keep_probabilities();
            attention.rescale_output();
            fence_async_proxy();
        };
        /* Prologue: the first run's scores, with nothing to overlap. */
        int start = tile.first_key(job.window, ROWS);
        uint32_t queries =
            shared.await_full(QUERIES, round) + group * WARPGROUP_ROWS * Panel::ROW_BYTES;
        uint32_t keys = shared.await_full(KEYS, run);
        fence_async_proxy();
        attention.issue_scores(queries, keys);
        wgmma_wait<0>();
        softmax(start);
        /* Main loop: issue the next Q K' and this P V; the softmax waits for Q K' alone. */
        for (start += ROWS; start <= tile.last_position; start += ROWS) {
            uint32_t values = shared.await_full(VALUES, run);
            keys = shared.await_full(KEYS, run + 1);
            prepare_values();
            attention.issue_scores(queries, keys);
            attention.issue_values(values);
            wgmma_wait<1>();
            run++;
            softmax(start);
        }
        /* Epilogue: the last P V, and the store. */
        shared.release(QUERIES, round);
        uint32_t values = shared.await_full(VALUES, run);
        prepare_values();
        attention.issue_values(values);
        wgmma_wait<0>();
        fence_registers(attention.output[0]);
        shared.release(VALUES, run++);
        tile.store(attention, warp_row, shared.staging[warp], job.heads.query_heads, job.output);
    });
}

template <class T, bool HAS_CAP, bool IS_FP8>
__global__ void __launch_bounds__(THREADS, 1)
    flash_prefill_sm90(const __grid_constant__ Job<T> job) {
    Shared &shared = aligned_shared<Shared>();
    if (threadIdx.x < OPERANDS * 2) {
        shared.barriers[threadIdx.x / 2][threadIdx.x % 2].set_up(WARPGROUP_THREADS, CONSUMER_WARPS);
    }
    __syncthreads();
    specialize_warps([&] { produce<T, IS_FP8>(shared, job); },
                     [&](int warp) { consume<T, HAS_CAP>(shared, job, warp); });
}

template <class T, bool IS_FP8> auto kernel_for(const ScoreScale &scale) {
    return scale.before_cap != 0 ? flash_prefill_sm90<T, true, IS_FP8>
                                 : flash_prefill_sm90<T, false, IS_FP8>;
}

} // namespace

void attend_prefill_sm90(Device *device, const DeviceStep &step, const Attention *attention,
                         void *output) {
    REQUIRE(prefill_tile_rows(HEAD_SIZE) == ROWS);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        Job<T> job = {Heads<T, HEAD_SIZE>(device, step, attention),
                      TileList(device, step, attention->shape), ScoreScale(attention->shape),
                      attention->shape.window, static_cast<T *>(output)};
        int blocks = MIN(job.list.count * job.heads.kv_heads, device->multiprocessors);
        launch(device,
               attention->shape.has_fp8_cache ? kernel_for<T, true>(job.scale)
                                              : kernel_for<T, false>(job.scale),
               {blocks, THREADS, sizeof(Shared) + PANEL_ALIGNMENT}, job);
    });
}

} // namespace gpu
