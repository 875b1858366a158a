/* A dropless mixture of experts (MoE), with no host synchronisation, so it runs in a CUDA graph.
 * A pair is a token with one of its experts.
 *
 *     router GEMM      float32 logits
 *     route_top_k      a warp a token: its experts, their routing weights, and each expert's count
 *     plan_groups      one block: a prefix sum of the counts, and the grouped GEMMs' row tiles
 *     route_and_plan   both of those in one block, for a step of up to 32 tokens
 *     dispatch         a block a token: copies it to its pairs' rows, which are sorted by expert
 *     grouped GEMMs    gate and up with the gate as epilogue, then down; one launch each
 *     combine          a block a token: the weighted sum of its pairs' outputs, by ascending expert
 *
 * Atomics order the pairs within an expert, by chance; no row's bits depend on its place. */
#include "../common/sort_key.cuh"
#include "../matmul/gemm.h"
#include "../matmul/tiled_gemm.h"
#include "../norm/residual_norm.h"
#include "../runtime/operations.h"

namespace gpu {

constexpr int THREADS = 256;
constexpr int ONE_BLOCK_TOKENS = 32;

struct Routes {
    int experts, per_token;
    Choice *choices;      /* [tokens, per_token], by ascending expert */
    int32_t *counts;      /* zeros between layers */
    int32_t *first_pairs; /* each expert's first pair */

    DEVICE_INLINE Choice choice(int64_t token, int i) const {
        return choices[token * per_token + i];
    }

    DEVICE_INLINE int64_t pair_of(Choice choice) const {
        return first_pairs[choice.expert] + choice.rank;
    }
};

/* The greatest of a warp's keys, in two instructions where shuffles would take ten. */
static DEVICE_INLINE uint64_t greatest_key(uint64_t key) {
    uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(key >> 32));
    uint32_t low = __reduce_max_sync(ALL_LANES, key >> 32 == high ? uint32_t(key) : 0);
    return uint64_t(high) << 32 | low;
}

/* By a warp. Sort keys are all different, even for logits that tie or are NaN, so there are always
 * enough. */
static DEVICE_INLINE void route_token(const float *all_logits, int64_t token, bool renormalises,
                                      const Routes &routes) {
    const int lane = threadIdx.x % WARP;
    const float *logits = all_logits + token * round_up(routes.experts, VECTOR_VALUES);
    /* Top-k: each round finds the greatest key below the last. */
    float greatest = 0;
    uint64_t last = 0; /* the key of the last chosen */
    for (int i = 0; i < routes.per_token; i++) {
        uint64_t best = 0;
        for (int expert = lane; expert < routes.experts; expert += WARP) {
            uint64_t key = make_key(logits[expert], expert);
            bool is_unchosen = i == 0 || key < last;
            best = is_unchosen && key > best ? key : best;
        }
        last = greatest_key(best);
        greatest = i == 0 ? key_value(last) : greatest;
    }
    auto is_chosen = [&](int expert) {
        return expert < routes.experts && make_key(logits[expert], expert) >= last;
    };

    /* The softmax's sum. */
    float sum = 0;
    for (int expert = lane; expert < routes.experts; expert += WARP) {
        sum += !renormalises || is_chosen(expert) ? expf(logits[expert] - greatest) : 0;
    }
    sum = lanes_reduce(sum, Sum());
    /* Compact the chosen experts, 32 at a time. All lanes loop alike, for the ballot. */
    Choice *choices = routes.choices + token * routes.per_token;
    for (int expert = lane; expert - lane < routes.experts; expert += WARP) {
        uint32_t chosen = __ballot_sync(ALL_LANES, is_chosen(expert));
        if (chosen >> lane & 1) {
            int rank = atomicAdd(&routes.counts[expert], 1);
            float routing_weight = expf(logits[expert] - greatest) / sum;
            int chosen_below = __popc(chosen & ((1U << lane) - 1));
            choices[chosen_below] = {expert, rank, routing_weight};
        }
        choices += __popc(chosen);
    }
}

/* An exclusive prefix sum over the block, from `total`, which then gains all threads' values. */
static DEVICE_INLINE int exclusive_scan(int value, int &total) {
    __shared__ int of_warp[WARP];
    const int lane = threadIdx.x % WARP;
    const int warp = threadIdx.x / WARP;
    int through = inclusive_scan(value);
    __syncthreads();
    if (lane == WARP - 1) {
        of_warp[warp] = through;
    }
    __syncthreads();
    int warp_total = lane < int(blockDim.x) / WARP ? of_warp[lane] : 0;
    int first =
        total + __reduce_add_sync(ALL_LANES, lane < warp ? warp_total : 0) + through - value;
    total += __reduce_add_sync(ALL_LANES, warp_total);
    return first;
}

/* Where the plan goes. The two GEMMs' tiles differ in where an expert's weights start. */
struct Tiling {
    int tile_rows;
    RowTile *gate_up_tiles, *down_tiles;
    int gate_up_rows, down_rows; /* of an expert's weights */
    int32_t *tile_count;
};

/* By a block. Also clears the counts for the next layer. */
static DEVICE_INLINE void plan_tiles(const Routes &routes, const Tiling &tiling) {
    int pairs = 0;
    int tiles = 0;
    for (int expert = threadIdx.x; expert - int(threadIdx.x) < routes.experts;
         expert += blockDim.x) {
        int count = expert < routes.experts ? routes.counts[expert] : 0;
        int start = exclusive_scan(count, pairs);
        int tile = exclusive_scan((count + tiling.tile_rows - 1) / tiling.tile_rows, tiles);
        for (int done = 0; done < count; done += tiling.tile_rows, tile++) {
            int rows = min(count - done, tiling.tile_rows);
            tiling.gate_up_tiles[tile] = {start + done, rows, expert * tiling.gate_up_rows};
            tiling.down_tiles[tile] = {start + done, rows, expert * tiling.down_rows};
        }
        if (count > 0) {
            routes.first_pairs[expert] = start;
            routes.counts[expert] = 0;
        }
    }
    if (threadIdx.x == 0) {
        *tiling.tile_count = tiles;
    }
}

static __global__ void __launch_bounds__(THREADS)
    route_top_k(const float *logits, int tokens, bool renormalises, Routes routes) {
    take_turn();
    const int64_t token = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / WARP;
    if (token < tokens) {
        route_token(logits, token, renormalises, routes);
    }
}

static __global__ void plan_groups(Routes routes, Tiling tiling) {
    take_turn();
    plan_tiles(routes, tiling);
}

/* One block, with a warp for each token. It counts in shared memory. */
static __global__ void __launch_bounds__(ONE_BLOCK_TOKENS *WARP)
    route_and_plan(const float *logits, int tokens, bool renormalises, Routes routes,
                   Tiling tiling) {
    extern __shared__ int32_t counts[];
    routes.counts = counts;
    for (int expert = threadIdx.x; expert < routes.experts; expert += blockDim.x) {
        counts[expert] = 0;
    }
    __syncthreads();
    take_turn();
    if (int(threadIdx.x) / WARP < tokens) {
        route_token(logits, threadIdx.x / WARP, renormalises, routes);
    }
    __syncthreads();
    plan_tiles(routes, tiling);
}

static __global__ void __launch_bounds__(THREADS)
    dispatch(Routes routes, const uint4 *normed, int vectors, uint4 *inputs) {
    await_earlier_kernels(); /* first, as RowGroups asks */
    admit_next_kernel();
    for (int at = threadIdx.x; at < vectors; at += THREADS) {
        uint4 values = normed[int64_t(blockIdx.x) * vectors + at];
#pragma unroll 8
        for (int i = 0; i < routes.per_token; i++) {
            inputs[routes.pair_of(routes.choice(blockIdx.x, i)) * vectors + at] = values;
        }
    }
}

template <class T>
static __global__ void __launch_bounds__(THREADS)
    combine(Routes routes, int64_t first_token, const T *outputs, int width, T *addend) {
    take_turn();
    for (int at = threadIdx.x * VECTOR_VALUES; at < width; at += THREADS * VECTOR_VALUES) {
        [[maybe_unused]] Vector sum = {}; /* CUDA 12.0 overlooks its uses, and warns */
#pragma unroll 8
        for (int i = 0; i < routes.per_token; i++) {
            Choice choice = routes.choice(first_token + blockIdx.x, i);
            sum.add(outputs + routes.pair_of(choice) * width + at, choice.routing_weight);
        }
        sum.store(addend + int64_t(blockIdx.x) * width + at);
    }
}

/* Where experts get few pairs, low tiles suit the skinny GEMM. Three times the mean holds nearly
 * every expert's pairs in one tile, and loads few rows in vain. */
static int choose_tile_rows(const Device *device, int64_t tokens, const Moe *moe) {
    constexpr int FEWEST_ROWS = 16;
    int64_t mean = divide_up(tokens * moe->shape.experts_per_token, moe->shape.expert_count);
    if (mean > SKINNY_TILE_ROWS / 2 || !has_skinny_gemm(device, *moe->gate_up) ||
        !has_skinny_gemm(device, *moe->down)) {
        return TILE_ROWS;
    }
    int64_t wanted = MIN(MAX(3 * mean, FEWEST_ROWS), SKINNY_TILE_ROWS);
    return int(MIN(wanted, tokens));
}

/* Leaves the pairs' outputs in `pair_rows`, where their inputs were. */
static void run_experts(Device *device, int64_t tokens, const void *normed, const Moe *moe,
                        Routes routes, const MoeScratch &scratch) {
    const int32_t hidden_size = device->blueprint.hidden_size;
    const int64_t pairs = tokens * routes.per_token;
    tiled_gemm(device,
               TiledGemm(tokens, normed, moe->router, Epilogue::FLOATS, scratch.router_logits));
    const Tiling tiling = {choose_tile_rows(device, tokens, moe),
                           scratch.gate_up_tiles,
                           scratch.down_tiles,
                           int(moe->gate_up->rows / routes.experts),
                           int(moe->down->rows / routes.experts),
                           scratch.tile_count};
    if (tokens <= ONE_BLOCK_TOKENS) {
        launch_early(device, route_and_plan,
                     {1, MAX(int(tokens) * WARP, THREADS), int(routes.experts * sizeof(int32_t))},
                     scratch.router_logits, tokens, moe->shape.renormalises, routes, tiling);
    }
    if (tokens > ONE_BLOCK_TOKENS || device->is_rehearsing) {
        launch_early(device, route_top_k, {divide_up(tokens, THREADS / WARP), THREADS},
                     scratch.router_logits, tokens, moe->shape.renormalises, routes);
        launch_early(device, plan_groups, {1, THREADS}, routes, tiling);
    }
    launch_early(device, dispatch, {tokens, THREADS}, routes, static_cast<const uint4 *>(normed),
                 hidden_size / VECTOR_VALUES, static_cast<uint4 *>(scratch.pair_rows));

    auto grouped_gemm = [&](TiledGemm gemm, const RowTile *tiles, int32_t outputs) {
        gemm.outputs = outputs;
        gemm.gate = moe->shape.expert.gate;
        gemm.groups = {routes.experts, tiles, tiling.tile_count};
        gemm.tile_rows = tiling.tile_rows;
        tiled_gemm(device, gemm);
    };
    grouped_gemm({pairs, scratch.pair_rows, moe->gate_up, Epilogue::GATED, scratch.pair_gated},
                 tiling.gate_up_tiles, moe->shape.expert.width);
    grouped_gemm({pairs, scratch.pair_gated, moe->down, Epilogue::ACTIVATIONS, scratch.pair_rows},
                 tiling.down_tiles, hidden_size);
}

/* It takes the whole step: in halves, the experts would read their weights twice. */
void moe_add_norm(Device *device, const DeviceStep &step, const Moe *moe,
                  const ResidualNorm *stream) {
    const MoeShape &shape = moe->shape;
    REQUIRE(moe->router->rows == shape.expert_count);
    expect_use(device, moe->router, USE_ROUTER);
    expect_use(device, moe->gate_up, USE_EXPERT_GATE_UP);
    expect_use(device, moe->down, USE_EXPERT_DOWN);
    Arena arena = device->work.scratch;
    Arena counts = device->work.expert_counts;
    MoeScratch scratch = take_moe_scratch(&arena, &device->blueprint, &shape);
    Routes routes = {shape.expert_count, shape.experts_per_token, scratch.choices,
                     ARENA_ARRAY(&counts, int32_t, shape.expert_count), scratch.first_pairs};
    run_experts(device, step.shape.tokens, stream->normed, moe, routes, scratch);
    auto produce = [&](Rows rows, void *addend) {
        with_activation_type(device, [&](auto type) {
            using T = decltype(type);
            launch_early(device, combine<T>, {rows.count, THREADS}, routes, rows.first,
                         static_cast<T *>(scratch.pair_rows), device->blueprint.hidden_size,
                         static_cast<T *>(addend));
        });
    };
    produce_add_norm(device, step, produce, nullptr, stream);
}

} // namespace gpu
