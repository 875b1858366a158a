/* A dropless mixture of experts (MoE), with no host synchronisation, so it runs in a CUDA graph.
 * A pair is a token with one of its experts.
 *
 *     router GEMM      float32 logits
 *     route_top_k      a warp a token: its experts, their routing weights, and each expert's count
 *     plan_groups      one warp: a prefix sum of the counts, and the grouped GEMMs' row tiles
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

/* Sort keys are all different, even for logits that tie or are NaN, so there are always enough. */
static __global__ void __launch_bounds__(THREADS)
    route_top_k(const float *all_logits, int tokens, bool renormalises, Routes routes) {
    const int64_t token = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / WARP;
    const int lane = threadIdx.x % WARP;
    if (token >= tokens) {
        return;
    }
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
        last = lanes_reduce(best, Maximum());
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

/* An exclusive prefix sum over the warp, from `total`, which then gains all lanes' values. */
static DEVICE_INLINE int exclusive_scan(int value, int &total) {
    int through = inclusive_scan(value);
    int first = total + through - value;
    total += __shfl_sync(ALL_LANES, through, WARP - 1);
    return first;
}

/* The two GEMMs' tiles differ in where an expert's weights start. */
struct Tiling {
    RowTile *tiles;
    int expert_rows;
};

/* Also clears the counts for the next layer. */
static __global__ void plan_groups(Routes routes, Tiling gate_up, Tiling down,
                                   int32_t *tile_count) {
    int pairs = 0;
    int tiles = 0;
    for (int expert = threadIdx.x; expert - int(threadIdx.x) < routes.experts; expert += WARP) {
        int count = expert < routes.experts ? routes.counts[expert] : 0;
        int start = exclusive_scan(count, pairs);
        int tile = exclusive_scan(int(divide_up(count, TILE_ROWS)), tiles);
        for (int done = 0; done < count; done += TILE_ROWS, tile++) {
            int rows = min(count - done, TILE_ROWS);
            gate_up.tiles[tile] = {start + done, rows, expert * gate_up.expert_rows};
            down.tiles[tile] = {start + done, rows, expert * down.expert_rows};
        }
        if (count > 0) {
            routes.first_pairs[expert] = start;
            routes.counts[expert] = 0;
        }
    }
    if (threadIdx.x == 0) {
        *tile_count = tiles;
    }
}

static __global__ void __launch_bounds__(THREADS)
    dispatch(Routes routes, const uint4 *normed, int vectors, uint4 *inputs) {
    for (int at = threadIdx.x; at < vectors; at += THREADS) {
        uint4 values = normed[int64_t(blockIdx.x) * vectors + at];
#pragma unroll 4
        for (int i = 0; i < routes.per_token; i++) {
            inputs[routes.pair_of(routes.choice(blockIdx.x, i)) * vectors + at] = values;
        }
    }
}

template <class T>
static __global__ void __launch_bounds__(THREADS)
    combine(Routes routes, int64_t first_token, const T *outputs, int width, T *addend) {
    for (int at = threadIdx.x * VECTOR_VALUES; at < width; at += THREADS * VECTOR_VALUES) {
        [[maybe_unused]] Vector sum = {}; /* CUDA 12.0 overlooks its uses, and warns */
#pragma unroll 4
        for (int i = 0; i < routes.per_token; i++) {
            Choice choice = routes.choice(first_token + blockIdx.x, i);
            sum.add(outputs + routes.pair_of(choice) * width + at, choice.routing_weight);
        }
        sum.store(addend + int64_t(blockIdx.x) * width + at);
    }
}

/* Leaves the pairs' outputs in `pair_rows`, where their inputs were. */
static void run_experts(Device *device, int64_t tokens, const void *normed, const Moe *moe,
                        Routes routes, const MoeScratch &scratch) {
    const int32_t hidden_size = device->blueprint.hidden_size;
    const int64_t pairs = tokens * routes.per_token;
    tiled_gemm(device,
               TiledGemm(tokens, normed, moe->router, Epilogue::FLOATS, scratch.router_logits));
    launch(device, route_top_k, {divide_up(tokens, THREADS / WARP), THREADS}, scratch.router_logits,
           tokens, moe->shape.renormalises, routes);

    Tiling gate_up = {scratch.gate_up_tiles, int(moe->gate_up->rows / routes.experts)};
    Tiling down = {scratch.down_tiles, int(moe->down->rows / routes.experts)};
    launch(device, plan_groups, {1, WARP}, routes, gate_up, down, scratch.tile_count);
    launch(device, dispatch, {tokens, THREADS}, routes, static_cast<const uint4 *>(normed),
           hidden_size / VECTOR_VALUES, static_cast<uint4 *>(scratch.pair_rows));

    auto grouped_gemm = [&](TiledGemm gemm, Tiling tiling, int32_t outputs) {
        gemm.outputs = outputs;
        gemm.gate = moe->shape.expert.gate;
        gemm.groups = {routes.experts, tiling.tiles, scratch.tile_count};
        tiled_gemm(device, gemm);
    };
    grouped_gemm({pairs, scratch.pair_rows, moe->gate_up, Epilogue::GATED, scratch.pair_gated},
                 gate_up, moe->shape.expert.width);
    grouped_gemm({pairs, scratch.pair_gated, moe->down, Epilogue::ACTIVATIONS, scratch.pair_rows},
                 down, hidden_size);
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
            launch(device, combine<T>, {rows.count, THREADS}, routes, rows.first,
                   static_cast<T *>(scratch.pair_rows), device->blueprint.hidden_size,
                   static_cast<T *>(addend));
        });
    };
    produce_add_norm(device, step, produce, nullptr, stream);
}

} // namespace gpu
