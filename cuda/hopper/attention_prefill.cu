/* Attention for given tokens and heads of 128, on Hopper's asynchronous products.
 *
 * Blocks stay resident. One group of warps fetches queries, keys and values, and two others take 64
 * rows of a tile each. While a group does the softmax of one run of keys, the tensor cores sum the
 * values of its last run and then serve the other group. The fetches are cp.async rather than TMA,
 * because they must gather a group's queries and put zeros past a row's end. */
#include "../attend.h"
#include "../prefill_tile.cuh"
#include "warp_group.cuh"

namespace gpu {
namespace {

constexpr int HEAD_SIZE = 128;
constexpr int ROWS = 128; /* of a tile, and the keys of a run */
constexpr int PANEL_BYTES = ROWS * Panel::ROW_BYTES;
constexpr int CHUNKS = SharedRows<HEAD_SIZE>::CHUNKS;

enum Operand { QUERIES, KEYS, VALUES, OPERANDS };

/* Each operand has two buffers, which its uses take in turn. */
struct Shared {
    char buffers[OPERANDS][2][HEAD_SIZE / PANEL_COLUMNS * PANEL_BYTES];
    char staging[CONSUMER_WARPS][MMA_ROWS * SharedRows<HEAD_SIZE>::ROW_BYTES];
    Handover handovers[OPERANDS][2];

    DEVICE_INLINE uint32_t await_empty(Operand operand, uint32_t use) {
        handovers[operand][use % 2].await_empty(use / 2);
        return shared_address(buffers[operand][use % 2]);
    }

    /* Takes effect once this thread's copies have landed. */
    DEVICE_INLINE void publish(Operand operand, uint32_t use) {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(
                         shared_address(&handovers[operand][use % 2].full))
                     : "memory");
    }

    DEVICE_INLINE uint32_t await_full(Operand operand, uint32_t use) {
        handovers[operand][use % 2].await_full(use / 2);
        return shared_address(buffers[operand][use % 2]);
    }

    DEVICE_INLINE void release(Operand operand, uint32_t use) {
        if (threadIdx.x % WARP == 0) {
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(
                             shared_address(&handovers[operand][use % 2].empty))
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

    /* The tiles are sorted by length, so dealing them back and forth evens the blocks' shares. */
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

template <class T> DEVICE_INLINE void produce(Shared &shared, const Job<T> &job) {
    constexpr int STRIDE = GROUP_THREADS / CHUNKS;
    const uint32_t thread = threadIdx.x % GROUP_THREADS;
    const int first_row = thread / CHUNKS;
    const int chunk = thread % CHUNKS;
    const uint32_t offset =
        chunk / Panel::CHUNKS * PANEL_BYTES + Panel::offset(first_row, chunk % Panel::CHUNKS);
    uint32_t run = 0;
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        auto fetch = [&](Operand operand, uint32_t use, int start) {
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
        uint32_t to = shared.await_empty(QUERIES, round) + offset;
#pragma unroll 4
        for (int row = 0; row < ROWS; row += STRIDE) {
            copy_chunk_async(to + row * Panel::ROW_BYTES,
                             tile.query(job.heads, first_row + row) + chunk * VECTOR_VALUES, true);
        }
        shared.publish(QUERIES, round);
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

/* Products read shared memory by another path than cp.async writes it. */
DEVICE_INLINE void see_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <class T> struct GroupAttention : WarpAttention<T, HEAD_SIZE, 1, ROWS> {
    uint32_t weights[ROWS / 16][4];

    DEVICE_INLINE void start_scores(uint32_t queries, uint32_t keys) {
        pin(this->scores[0]);
        begin_products();
#pragma unroll
        for (int depth = 0; depth < HEAD_SIZE / 16; depth++) {
            int bytes = depth / 4 * PANEL_BYTES + depth % 4 * PRODUCT_BYTES;
            group_multiply<T>(this->scores[0], advance_operand(describe_operand(queries), bytes),
                              advance_operand(describe_operand(keys), bytes), depth > 0);
        }
        commit_products();
    }

    DEVICE_INLINE void start_gathering(uint32_t values) {
        pin(this->output[0]);
        begin_products();
#pragma unroll
        for (int group = 0; group < ROWS / 16; group++) {
            group_multiply_add<T>(this->output[0], weights[group],
                                  advance_operand(describe_operand(values, PANEL_BYTES),
                                                  group * 16 * Panel::ROW_BYTES));
        }
        commit_products();
    }

    DEVICE_INLINE void keep_weights() {
#pragma unroll
        for (int group = 0; group < ROWS / 16; group++) {
            this->pack_weights(weights[group], 0, group);
        }
    }
};

template <class T, bool HAS_CAP>
DEVICE_INLINE void consume(Shared &shared, const Job<T> &job, int warp) {
    const int group = warp / 4;
    const int warp_row = warp * MMA_ROWS;
    uint32_t run = 0;
    job.for_each_tile([&](const TileRows &tile, uint32_t round) {
        GroupAttention<T> attention;
        auto soften = [&](int start) {
            pin(attention.scores[0]);
            shared.release(KEYS, run);
            if constexpr (HAS_CAP) {
                attention.cap(job.scale);
            }
            tile.mask(attention, warp_row, start, job.window);
            attention.soften(job.scale);
        };
        /* It follows a wait at a barrier, or the assembler would move it before the softmax. */
        auto take_weights = [&, first_run = run] {
            await_products<0>();
            pin(attention.output[0]);
            pin(attention.scores[0]); /* the weights' registers were in use until now */
            if (run != first_run) {
                shared.release(VALUES, run - 1);
            }
            attention.keep_weights();
            attention.fade_output();
            see_copies();
        };
        int start = tile.first_key(job.window, ROWS);
        uint32_t queries =
            shared.await_full(QUERIES, round) + group * GROUP_ROWS * Panel::ROW_BYTES;
        uint32_t keys = shared.await_full(KEYS, run);
        see_copies();
        attention.start_scores(queries, keys);
        await_products<0>();
        soften(start);
        while ((start += ROWS) <= tile.last_position) {
            uint32_t values = shared.await_full(VALUES, run);
            keys = shared.await_full(KEYS, run + 1);
            take_weights();
            attention.start_scores(queries, keys);
            attention.start_gathering(values);
            await_products<1>();
            run++;
            soften(start);
        }
        shared.release(QUERIES, round);
        uint32_t values = shared.await_full(VALUES, run);
        take_weights();
        attention.start_gathering(values);
        await_products<0>();
        pin(attention.output[0]);
        shared.release(VALUES, run++);
        tile.store(attention, warp_row, shared.staging[warp], job.heads.query_heads, job.output);
    });
}

template <class T, bool HAS_CAP>
__global__ void __launch_bounds__(THREADS, 1) attend_tiles(const __grid_constant__ Job<T> job) {
    Shared &shared = aligned_shared<Shared>();
    if (threadIdx.x < OPERANDS * 2) {
        shared.handovers[threadIdx.x / 2][threadIdx.x % 2].set_up(GROUP_THREADS, CONSUMER_WARPS);
    }
    __syncthreads();
    take_role([&] { produce(shared, job); },
              [&](int warp) { consume<T, HAS_CAP>(shared, job, warp); });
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
        launch(device, job.scale.before_cap != 0 ? attend_tiles<T, true> : attend_tiles<T, false>,
               {blocks, THREADS, sizeof(Shared) + PANEL_ALIGNMENT}, job);
    });
}

} // namespace gpu
