/* Causal flash attention over an expanded context on Hopper, as in FlashAttention-3: a persistent
 * kernel with warp specialisation, TMA and WGMMA.
 *
 * One producer thread loads an item's queries, and its keys and values into double buffers. A key's
 * last panel is the rotary one that all heads share. Two consumer warpgroups take 64 tokens each,
 * and overlap the softmax with the tensor cores as attention/prefill_sm90.cu draws it. */
#include "../common/tma_sm90.cuh"
#include "prefill.cuh"
#include "work_queue_sm90.cuh"

namespace gpu {
namespace {

constexpr int QUERY_PANEL_BYTES = LATENT_TILE_TOKENS * Panel::ROW_BYTES;
constexpr int WGMMA_COLUMNS = 2 * PANEL_COLUMNS; /* of the output */
static_assert(LATENT_TILE_TOKENS == 2 * WARPGROUP_ROWS && LATENT_ROTARY_SIZE == PANEL_COLUMNS);

struct TensorMaps {
    CUtensorMap queries, expanded, rotary_keys;
};

template <class Job> struct Shared {
    /* Of a run. The wider values leave registers for fewer scores. */
    static constexpr int KEYS = Job::VALUE_SIZE > WGMMA_COLUMNS ? BLOCK_TOKENS : 2 * BLOCK_TOKENS;
    static constexpr int PANEL_BYTES = KEYS * Panel::ROW_BYTES;
    static constexpr int KEY_PANELS = Job::QUERY_SIZE / PANEL_COLUMNS;
    static constexpr int VALUE_PANELS = Job::VALUE_SIZE / PANEL_COLUMNS;

    char queries[KEY_PANELS][QUERY_PANEL_BYTES];
    char keys[2][KEY_PANELS][PANEL_BYTES];
    char values[2][VALUE_PANELS][PANEL_BYTES];
    BufferBarriers query_barriers, key_barriers[2], value_barriers[2];
    WorkQueue queue;

    /* `run` counts over all items. */
    DEVICE_INLINE uint32_t await_keys(uint32_t run) {
        key_barriers[run % 2].await_full(run / 2);
        return shared_address(keys[run % 2]);
    }

    DEVICE_INLINE uint32_t await_values(uint32_t run) {
        value_barriers[run % 2].await_full(run / 2);
        return shared_address(values[run % 2]);
    }
};

DEVICE_INLINE void load_panel(char *to, const CUtensorMap &from, int panel, int row,
                              BufferBarriers &barriers) {
    tma_load(shared_address(to), &from, panel, row, shared_address(&barriers.full));
}

template <class Job> struct Producer {
    using Sizes = Shared<Job>;
    static constexpr int BLOCKS = Sizes::KEYS / BLOCK_TOKENS; /* of a run */
    static constexpr int BLOCK_BYTES = BLOCK_TOKENS * Panel::ROW_BYTES;
    static constexpr int PLAIN_PANELS = Sizes::KEY_PANELS - 1;

    Shared<Job> &shared;
    const Job &job;
    const TensorMaps &maps;

    DEVICE_INLINE void load_queries(const PrefillItem &item, uint32_t round) {
        shared.query_barriers.await_empty(round);
        shared.query_barriers.expect_bytes(sizeof shared.queries);
        const int first = (job.work.first_head + item.head) * Sizes::KEY_PANELS;
        for (int panel = 0; panel < Sizes::KEY_PANELS; panel++) {
            load_panel(shared.queries[panel], maps.queries, first + panel, item.tile.first_token,
                       shared.query_barriers);
        }
    }

    template <bool IS_KEYS>
    DEVICE_INLINE void load_run(const PrefillItem &item, int start, uint32_t run) {
        constexpr int PANELS = IS_KEYS ? Sizes::KEY_PANELS : Sizes::VALUE_PANELS;
        const int first =
            item.head * (PLAIN_PANELS + Sizes::VALUE_PANELS) + (IS_KEYS ? 0 : PLAIN_PANELS);
        int rows[BLOCKS];
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            rows[block] = job.context_row(item, start + block * BLOCK_TOKENS);
        }
        BufferBarriers &barriers = (IS_KEYS ? shared.key_barriers : shared.value_barriers)[run % 2];
        char *buffer = IS_KEYS ? shared.keys[run % 2][0] : shared.values[run % 2][0];
        barriers.await_empty(run / 2);
        barriers.expect_bytes(PANELS * Sizes::PANEL_BYTES);
#pragma unroll
        for (int i = 0; i < PANELS * BLOCKS; i++) {
            const bool is_rotary = IS_KEYS && i / BLOCKS == PLAIN_PANELS;
            load_panel(buffer + i * BLOCK_BYTES, is_rotary ? maps.rotary_keys : maps.expanded,
                       is_rotary ? 0 : first + i / BLOCKS, rows[i % BLOCKS], barriers);
        }
    }

    /* K goes one run ahead of V, the order in which the consumers want them. */
    DEVICE_INLINE void produce(WorkCounters *counters) {
        for (uint32_t round = 0, run = 0;; round++) {
            const int32_t index = shared.queue.deal(
                counters, round, [&](int32_t next) { return next < job.item_count(); });
            if (index == WorkQueue::NO_ITEM) {
                return;
            }
            const PrefillItem item = job.item(index);
            load_run<true>(item, 0, run);
            load_queries(item, round);
            for (int start = 0; start <= item.last_position(); start += Sizes::KEYS, run++) {
                if (start + Sizes::KEYS <= item.last_position()) {
                    load_run<true>(item, start + Sizes::KEYS, run + 1);
                }
                load_run<false>(item, start, run);
            }
        }
    }
};

/* WarpAttention with its two GEMMs as WGMMAs, which are issued here and awaited by the caller. */
template <class Job>
struct WarpgroupAttention : WarpAttention<typename Job::T, Job::VALUE_SIZE, 1, Shared<Job>::KEYS> {
    using T = typename Job::T;
    static constexpr int KEYS = Shared<Job>::KEYS;
    static constexpr int PANEL_BYTES = Shared<Job>::PANEL_BYTES;
    static constexpr int OUTPUT_PARTS = Job::VALUE_SIZE / WGMMA_COLUMNS;

    uint32_t probabilities[KEYS / 16][4];

    DEVICE_INLINE void issue_scores(uint32_t queries, uint32_t keys) {
        fence_registers(this->scores[0]);
        wgmma_fence();
#pragma unroll
        for (int depth = 0; depth < Job::QUERY_SIZE / 16; depth++) {
            const int within = depth % 4 * WGMMA_DEPTH_BYTES;
            wgmma_from_shared<T>(
                this->scores[0],
                advance_descriptor(wgmma_descriptor(queries),
                                   depth / 4 * QUERY_PANEL_BYTES + within),
                advance_descriptor(wgmma_descriptor(keys), depth / 4 * PANEL_BYTES + within),
                depth > 0);
        }
        wgmma_commit();
    }

    DEVICE_INLINE void issue_values(uint32_t values) {
        using Part = float[WGMMA_COLUMNS / 8][4];
        fence_registers(this->output[0]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < KEYS / 16 * OUTPUT_PARTS; i++) {
            const int part = i % OUTPUT_PARTS;
            const int group = i / OUTPUT_PARTS;
            wgmma_from_registers<T>(
                reinterpret_cast<Part *>(this->output[0])[part], probabilities[group],
                advance_descriptor(wgmma_descriptor(values, PANEL_BYTES),
                                   part * 2 * PANEL_BYTES + group * 16 * Panel::ROW_BYTES));
        }
        wgmma_commit();
    }

    DEVICE_INLINE void keep_probabilities() {
#pragma unroll
        for (int group = 0; group < KEYS / 16; group++) {
            this->pack_probabilities(probabilities[group], 0, group);
        }
    }
};

DEVICE_INLINE void release(BufferBarriers &barriers) {
    if (threadIdx.x % WARP == 0) {
        arrive(&barriers.empty);
    }
}

/* One consumer warp's work on one item. `run` counts over all items. */
template <class Job> struct Consumer {
    static constexpr int KEYS = Shared<Job>::KEYS;

    Shared<Job> &shared;
    const Job &job;
    const PrefillItem item;
    const int warp;
    uint32_t &run;
    WarpgroupAttention<Job> attention;

    DEVICE_INLINE Consumer(Shared<Job> &shared, const Job &job, int index, int warp, uint32_t &run)
        : shared(shared), job(job), item(job.item(index)), warp(warp), run(run) {
    }

    DEVICE_INLINE void issue_scores(uint32_t keys) {
        attention.issue_scores(
            shared_address(shared.queries) + warp / 4 * WARPGROUP_ROWS * Panel::ROW_BYTES, keys);
    }

    DEVICE_INLINE void softmax(int start) {
        fence_registers(attention.scores[0]);
        release(shared.key_barriers[run % 2]);
        if (start + KEYS > item.last_position()) {
            release(shared.query_barriers);
        }
        item.mask(attention, warp * MMA_ROWS, start);
        attention.softmax(job.scale);
    }

    DEVICE_INLINE void finish_values(uint32_t values) {
        attention.issue_values(values);
        wgmma_wait<0>();
        fence_registers(attention.output[0]);
        release(shared.value_barriers[run++ % 2]);
    }

    DEVICE_INLINE void attend_overlapped() {
        /* Waits for the last P V, then packs the new P and rescales O for the next. It must follow
         * a wait at an mbarrier, or ptxas would hoist it above the softmax and lose the overlap. */
        auto prepare_values = [&, first_run = run] {
            wgmma_wait<0>();
            fence_registers(attention.output[0]);
            fence_registers(attention.scores[0]); /* that WGMMA read the old P, so pack no sooner */
            if (run != first_run) {
                release(shared.value_barriers[(run - 1) % 2]);
            }
            attention.keep_probabilities();
            attention.rescale_output();
        };
        /* Prologue: the first run's scores, with nothing to overlap. */
        issue_scores(shared.await_keys(run));
        wgmma_wait<0>();
        softmax(0);
        /* Main loop: issue the next Q K' and this P V; the softmax waits for Q K' alone. */
        for (int start = KEYS; start <= item.last_position(); start += KEYS) {
            const uint32_t values = shared.await_values(run);
            const uint32_t keys = shared.await_keys(run + 1);
            prepare_values();
            issue_scores(keys);
            attention.issue_values(values);
            wgmma_wait<1>();
            run++;
            softmax(start);
        }
        const uint32_t values = shared.await_values(run);
        prepare_values();
        finish_values(values);
    }

    /* Wide values leave no registers for that. The two warpgroups fall out of step instead. */
    DEVICE_INLINE void attend_in_turn() {
        for (int start = 0; start <= item.last_position(); start += KEYS) {
            issue_scores(shared.await_keys(run));
            wgmma_wait<0>();
            softmax(start);
            attention.keep_probabilities();
            if (__any_sync(ALL_LANES, attention.rescale[0] != 1 || attention.rescale[1] != 1)) {
                attention.rescale_output();
            }
            finish_values(shared.await_values(run));
        }
    }
};

template <class Job> DEVICE_INLINE void consume(Shared<Job> &shared, const Job &job, int warp) {
    for (uint32_t round = 0, run = 0;; round++) {
        const int32_t index = shared.queue.take(round);
        if (index == WorkQueue::NO_ITEM) {
            return;
        }
        Consumer<Job> consumer(shared, job, index, warp, run);
        shared.query_barriers.await_full(round);
        if constexpr (Job::VALUE_SIZE > WGMMA_COLUMNS) {
            consumer.attend_in_turn();
        } else {
            consumer.attend_overlapped();
        }
        job.store(consumer.item, consumer.attention, warp * MMA_ROWS);
    }
}

template <class Job>
__global__ void __launch_bounds__(THREADS, 1)
    expanded_prefill_sm90(const __grid_constant__ TensorMaps maps, const __grid_constant__ Job job,
                          WorkCounters *counters) {
    auto &shared = aligned_shared<Shared<Job>>();
    if (threadIdx.x == 0) {
        shared.query_barriers.set_up(1, CONSUMER_WARPS);
        for (int buffer = 0; buffer < 2; buffer++) {
            shared.key_barriers[buffer].set_up(1, CONSUMER_WARPS);
            shared.value_barriers[buffer].set_up(1, CONSUMER_WARPS);
        }
        shared.queue.set_up(CONSUMER_WARPS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    specialize_warps(
        [&] {
            if (threadIdx.x % WARPGROUP_THREADS == 0) {
                Producer<Job>{shared, job, maps}.produce(counters);
            }
        },
        [&](int warp) { consume(shared, job, warp); });
}

CUtensorMap map_of(Device *device, const void *data, int64_t rows, int64_t columns, int box_rows) {
    return panel_map(device, data, rows, columns * ACTIVATION_BYTES, box_rows);
}

} // namespace

void latent_prefill_sm90(Device *device, const LatentAttention *layer, const PrefillWork &work,
                         void *output) {
    const LatentShape &shape = layer->shape;
    const TensorMaps maps = {map_of(device, layer->queries, work.step_tokens,
                                    latent_query_width(&shape), LATENT_TILE_TOKENS),
                             map_of(device, work.context.expanded, work.context_keys,
                                    work.head_count * (shape.key_size + shape.value_size),
                                    BLOCK_TOKENS),
                             map_of(device, work.context.rotary_keys, work.context_keys,
                                    LATENT_ROTARY_SIZE, BLOCK_TOKENS)};
    with_prefill_job(device, layer, work, output, [&](auto job) {
        using Job = decltype(job);
        launch(device, expanded_prefill_sm90<Job>,
               {MIN(job.item_count(), device->multiprocessors), THREADS,
                sizeof(Shared<Job>) + PANEL_ALIGNMENT},
               maps, job, device->work.counters);
    });
}

} // namespace gpu
