/* Causal flash attention for prefill on Hopper, for heads of 128, as in FlashAttention-3: a
 * persistent kernel with warp specialisation and WGMMA.
 *
 * A cluster of two blocks takes a tile of 256 query rows of one KV head, and meets its keys in runs
 * of 128, two cache blocks. Each block's producer warpgroup fills double buffers. K and V come by
 * TMA multicast, so L2 is read once for both blocks. cp.async gathers a GQA group's queries, and
 * brings the values where some must be zeros. Two consumer warpgroups take 64 rows each, and
 * overlap the softmax with the tensor cores:
 *
 *     tensor cores   Q K'(n+1) | P(n) V(n)      | Q K'(n+2) | P(n+1) V(n+1)
 *     other units              | softmax(n+1)   |           | softmax(n+2)
 *
 * The other warpgroup fills the gaps. Scores and probabilities never leave the registers.
 * From an FP8 cache the producer widens K and V on their way, so the consumers are the same. */
#include "../common/tma_sm90.cuh"
#include "attend.h"
#include "fp8_cache.cuh"
#include "prefill_tile.cuh"

namespace gpu {
namespace {

constexpr int HEAD_SIZE = 128;
constexpr int ROWS = 128; /* of a block's half of a tile, and the keys of a run */
constexpr int HALVES = 2;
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
        barriers[operand][use % 2].release(HALVES);
    }
};

template <class T> struct Job {
    CUtensorMap cache; /* a row for each key and each value */
    Heads<T, HEAD_SIZE> heads;
    TileList list;
    ScoreScale scale;
    int window;
    T *output;

    /* The tile scheduler. Tiles are sorted longest first, and odd rounds deal them to the blocks
     * backwards, which evens out the work. */
    template <class Use> DEVICE_INLINE void for_each_tile(Use use) const {
        const uint32_t pair = blockIdx.x / HALVES;
        const uint32_t pairs = gridDim.x / HALVES;
        for (uint32_t round = 0;; round++) {
            uint32_t item = round * pairs + (round % 2 ? pairs - 1 - pair : pair);
            if (item >= uint32_t(list.count * heads.kv_heads)) {
                return;
            }
            use(TileRows(heads, list, item, HALVES * ROWS), round);
        }
    }

    /* Whether the run from `start` has values that must come as zeros: those past the span's end,
     * and those that a window hides. They may hold NaN, which a probability of 0 would not cancel.
     */
    DEVICE_INLINE bool needs_zeros(const TileRows &tile, int start) const {
        return start + ROWS > tile.tile.first_position + tile.tile.token_count ||
               start + BLOCK_TOKENS <= first_visible(tile.first_position, window);
    }
};

/* A thread takes one token of the run. Its bytes come to registers while the buffer is still in
 * use. Rows that must be zeros, as in needs_zeros(), get a multiplier of 0. */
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

/* Each block of the cluster loads one cache block of the run, for both. */
template <class T>
DEVICE_INLINE void fetch_by_tma(Shared &shared, const Job<T> &job, const TileRows &tile,
                                Operand operand, uint32_t use, int start) {
    const int first_key = blockIdx.x % HALVES * BLOCK_TOKENS;
    const T *keys = job.heads.keys(tile.block_of(job.heads, start + first_key), tile.kv_head);
    const int row =
        int((keys - job.heads.cache) / HEAD_SIZE) + (operand == VALUES ? BLOCK_TOKENS : 0);
    const uint32_t to = shared.await_empty(operand, use) + first_key * Panel::ROW_BYTES;
    BufferBarriers &barriers = shared.barriers[operand][use % 2];
    const uint32_t full = shared_address(&barriers.full);
    /* The barrier counts every producer thread, as the other ways to load need. */
    if (threadIdx.x % WARPGROUP_THREADS != 0) {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full) : "memory");
        return;
    }
    barriers.expect_bytes(sizeof shared.buffers[0][0]);
    for (int panel = 0; panel < HEAD_SIZE / PANEL_COLUMNS; panel++) {
        tma_multicast(to + panel * PANEL_BYTES, &job.cache, panel, row, full);
    }
}

/* For cp.async, the producer's threads cover PASS_ROWS rows at a time, with a chunk each. */
constexpr int PASS_ROWS = WARPGROUP_THREADS / CHUNKS;

struct OwnChunk {
    const int row = threadIdx.x % WARPGROUP_THREADS / CHUNKS;
    const int column = threadIdx.x % CHUNKS * VECTOR_VALUES;
    const uint32_t offset = threadIdx.x % CHUNKS / Panel::CHUNKS * PANEL_BYTES +
                            Panel::offset(row, threadIdx.x % Panel::CHUNKS);
};

template <class T>
DEVICE_INLINE void gather_queries(Shared &shared, const Job<T> &job, const TileRows &tile,
                                  uint32_t use) {
    const OwnChunk own;
    const int first_row = blockIdx.x % HALVES * ROWS + own.row;
    const uint32_t to = shared.await_empty(QUERIES, use) + own.offset;
#pragma unroll 4
    for (int row = 0; row < ROWS; row += PASS_ROWS) {
        copy_chunk_async(to + row * Panel::ROW_BYTES,
                         tile.query(job.heads, first_row + row) + own.column, true);
    }
    shared.publish(QUERIES, use);
}

template <class T>
DEVICE_INLINE void fetch_values_with_zeros(Shared &shared, const Job<T> &job, const TileRows &tile,
                                           uint32_t use, int start) {
    const OwnChunk own;
    const int32_t blocks[] = {tile.block_of(job.heads, start),
                              tile.block_of(job.heads, start + BLOCK_TOKENS)};
    /* A window can hide only a run's first block. */
    const int last_row = tile.last_position - start - own.row;
    const int last_rows[] = {blocks[0] == NO_BLOCK ? -1 : last_row, last_row};
    const uint32_t to = shared.await_empty(VALUES, use) + own.offset;
#pragma unroll
    for (int row = 0; row < ROWS; row += PASS_ROWS) {
        const T *from = job.heads.keys(blocks[row / BLOCK_TOKENS], tile.kv_head) +
                        job.heads.VALUES_OFFSET + own.row * HEAD_SIZE + own.column;
        copy_chunk_async(to + row * Panel::ROW_BYTES, from + row % BLOCK_TOKENS * HEAD_SIZE,
                         row <= last_rows[row / BLOCK_TOKENS]);
    }
    shared.publish(VALUES, use);
}

template <class T, bool IS_FP8> DEVICE_INLINE void produce(Shared &shared, const Job<T> &job) {
    uint32_t run = 0;
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        auto fetch = [&](Operand operand, uint32_t use, int start) {
            if (IS_FP8) {
                fetch_fp8(shared, job, tile, operand, use, start);
            } else if (operand == VALUES && job.needs_zeros(tile, start)) {
                fetch_values_with_zeros(shared, job, tile, use, start);
            } else {
                fetch_by_tma(shared, job, tile, operand, use, start);
            }
        };
        gather_queries(shared, job, tile, round);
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

    /* Far into a long row, few runs raise a maximum. */
    DEVICE_INLINE void rescale_output_if_needed() {
        if (__any_sync(ALL_LANES, this->rescale[0] != 1 || this->rescale[1] != 1)) {
            this->rescale_output();
        }
    }
};

/* The two consumer warpgroups issue their WGMMAs in turns, so that one's softmax falls beside the
 * other's GEMMs. Each has a named barrier, at which it waits and the other arrives. */
struct PingPong {
    const int group;

    DEVICE_INLINE explicit PingPong(int group) : group(group) {
        if (group == 1) {
            pass();
        }
    }

    DEVICE_INLINE void await() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(CONSUMER_WARPS * WARP) : "memory");
    }

    DEVICE_INLINE void pass() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(CONSUMER_WARPS * WARP) : "memory");
    }
};

template <class T, bool HAS_CAP, bool IS_FP8>
DEVICE_INLINE void consume(Shared &shared, const Job<T> &job, int warp) {
    const PingPong turn(warp / 4);
    const int warp_row = blockIdx.x % HALVES * ROWS + warp * MMA_ROWS;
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
        auto prepare_values = [&, first_run = run](int start) {
            wgmma_wait<0>();
            fence_registers(attention.output[0]);
            fence_registers(attention.scores[0]); /* that WGMMA read the old P, so pack no sooner */
            if (run != first_run) {
                shared.release(VALUES, run - 1);
            }
            attention.keep_probabilities();
            attention.rescale_output_if_needed();
            if (!IS_FP8 && job.needs_zeros(tile, start)) {
                fence_async_proxy();
            }
        };
        /* Prologue: the first run's scores, with nothing to overlap. */
        int start = tile.first_key(job.window, ROWS);
        const uint32_t queries =
            shared.await_full(QUERIES, round) + warp / 4 * WARPGROUP_ROWS * Panel::ROW_BYTES;
        fence_async_proxy();
        uint32_t keys = shared.await_full(KEYS, run);
        turn.await();
        attention.issue_scores(queries, keys);
        turn.pass();
        wgmma_wait<0>();
        softmax(start);
        /* Main loop: issue the next Q K' and this P V; the softmax waits for Q K' alone. */
        for (; start + ROWS <= tile.last_position; start += ROWS) {
            uint32_t values = shared.await_full(VALUES, run);
            keys = shared.await_full(KEYS, run + 1);
            prepare_values(start);
            turn.await();
            attention.issue_scores(queries, keys);
            attention.issue_values(values);
            turn.pass();
            wgmma_wait<1>();
            run++;
            softmax(start + ROWS);
        }
        /* Epilogue: the last P V, and the store. */
        shared.release(QUERIES, round);
        uint32_t values = shared.await_full(VALUES, run);
        prepare_values(start);
        turn.await();
        attention.issue_values(values);
        turn.pass();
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
        shared.barriers[threadIdx.x / 2][threadIdx.x % 2].set_up(WARPGROUP_THREADS,
                                                                 HALVES * CONSUMER_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    sync_cluster();
    /* A block must not exit while its partner can still arrive at its mbarriers. */
    specialize_warps(
        [&] {
            produce<T, IS_FP8>(shared, job);
            sync_cluster();
        },
        [&](int warp) {
            consume<T, HAS_CAP, IS_FP8>(shared, job, warp);
            sync_cluster();
        });
}

template <class T, bool IS_FP8> auto kernel_for(const ScoreScale &scale) {
    return scale.before_cap != 0 ? flash_prefill_sm90<T, true, IS_FP8>
                                 : flash_prefill_sm90<T, false, IS_FP8>;
}

} // namespace

void attend_prefill_sm90(Device *device, const DeviceStep &step, const Attention *attention,
                         void *output) {
    REQUIRE(prefill_tile_rows(HEAD_SIZE) == HALVES * ROWS);
    const AttentionShape &shape = attention->shape;
    const TileList list(device, step, shape);
    if (list.count == 0) {
        return;
    }
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        const int64_t rows =
            attention->cache_blocks * attention_block_stride(attention) / HEAD_SIZE;
        Job<T> job = {
            panel_map(device, attention->kv_cache, rows, HEAD_SIZE * sizeof(T), BLOCK_TOKENS),
            Heads<T, HEAD_SIZE>(device, step, attention),
            list,
            ScoreScale(shape),
            shape.window,
            static_cast<T *>(output)};
        int pairs = MIN(list.count * shape.kv_heads, device->multiprocessors / HALVES);
        launch(device,
               shape.has_fp8_cache ? kernel_for<T, true>(job.scale)
                                   : kernel_for<T, false>(job.scale),
               {pairs * HALVES, THREADS, sizeof(Shared) + PANEL_ALIGNMENT, 1, HALVES}, job);
    });
}

} // namespace gpu
