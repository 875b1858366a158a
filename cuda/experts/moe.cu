/* A dropless mixture of experts (MoE), with no host synchronisation, so it runs in a CUDA graph.
 * A pair is a token with one of its experts.
 *
 *     router GEMM      float32 logits
 *     routing.cu       each token's experts and routing weights, and the grouped GEMMs' row tiles
 *     dispatch         a block a token: copies it to its pairs' rows, which are sorted by expert
 *     grouped GEMMs    gate and up with the gate as epilogue, then down; one launch each
 *     combine          a block a token: the weighted sum of its pairs' outputs, by ascending expert
 *
 * A shared expert has two GEMMs of its own, over the tokens as they stand. */
#include "../matmul/gemm.h"
#include "../matmul/mxfp4_gemm.h"
#include "../matmul/tiled_gemm.h"
#include "../norm/residual_norm.h"
#include "../runtime/operations.h"
#include "routing.cuh"

namespace gpu {

constexpr int THREADS = 256;

/* It has the token's values at hand, so it also finds the weight of a shared expert with a gate. */
template <class T, bool WEIGHS_SHARED, bool IS_DEALT>
static __global__ void __launch_bounds__(THREADS)
    dispatch(Routes routes, const T *normed, int width, T *inputs, const T *shared_router,
             float *shared_weights) {
    await_earlier_kernels(); /* first, as RowGroups asks */
    admit_next_kernel();
    const T *row = normed + int64_t(blockIdx.x) * width;
    [[maybe_unused]] float logit = 0;
    for (int at = threadIdx.x * VECTOR_VALUES; at < width; at += THREADS * VECTOR_VALUES) {
        const uint4 bits = *reinterpret_cast<const uint4 *>(row + at);
        if constexpr (WEIGHS_SHARED) {
            Vector values = Vector::load(row + at);
            Vector weights = Vector::load(shared_router + at);
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                logit = fmaf(values[i], weights[i], logit);
            }
        }
#pragma unroll 8
        for (int i = 0; i < routes.per_token; i++) {
            const Choice choice = routes.choice(blockIdx.x, i);
            if (!IS_DEALT || routes.holds(choice.expert)) {
                *reinterpret_cast<uint4 *>(inputs + routes.pair_of(choice) * width + at) = bits;
            }
        }
    }
    if constexpr (WEIGHS_SHARED) {
        logit = block_reduce<THREADS>(logit, Sum());
        if (threadIdx.x == 0) {
            shared_weights[blockIdx.x] = router_sigmoid(logit);
        }
    }
}

/* By token. Without `weights`, each is 1. */
template <class T> struct SharedExpert {
    const T *outputs;
    const float *weights;
};

template <class T, bool HAS_SHARED, bool IS_DEALT>
static __global__ void __launch_bounds__(THREADS)
    combine(Routes routes, int64_t first_token, const T *outputs, SharedExpert<T> shared, int width,
            T *addend) {
    take_turn();
    const int64_t token = first_token + blockIdx.x;
    for (int at = threadIdx.x * VECTOR_VALUES; at < width; at += THREADS * VECTOR_VALUES) {
        [[maybe_unused]] Vector sum = {}; /* CUDA 12.0 overlooks its uses, and warns */
#pragma unroll 8
        for (int i = 0; i < routes.per_token; i++) {
            Choice choice = routes.choice(token, i);
            if (!IS_DEALT || routes.holds(choice.expert)) {
                sum.add(outputs + routes.pair_of(choice) * width + at, choice.routing_weight);
            }
        }
        if constexpr (HAS_SHARED) {
            sum.add(shared.outputs + token * width + at,
                    shared.weights ? shared.weights[token] : 1);
        }
        sum.store(addend + int64_t(blockIdx.x) * width + at);
    }
}

/* Calls `use` with a value of the activation type, and with a constant that says whether the shard
 * has only some of the experts. */
template <class Use> static void with_type_and_deal(const Device *device, Routes routes, Use use) {
    with_activation_type(device, [&](auto type) {
        if (routes.held < routes.experts) {
            use(type, std::true_type());
        } else {
            use(type, std::false_type());
        }
    });
}

/* Where experts get few pairs, low tiles suit the GEMM. Three times the mean holds nearly
 * every expert's pairs in one tile, and loads few rows in vain. */
static int choose_tile_rows(const Device *device, int64_t tokens, const Moe *moe) {
    constexpr int FEWEST_ROWS = 16;
    int64_t mean = divide_up(tokens * moe->shape.experts_per_token, moe->shape.expert_count);
    if (moe->shape.is_mxfp4) {
        return mxfp4_tile_rows(device, mean);
    }
    if (mean > SKINNY_TILE_ROWS / 2 || !has_low_tiles(device, *moe->gate_up) ||
        !has_low_tiles(device, *moe->down)) {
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
    TiledGemm router(tokens, normed, moe->router, Epilogue::FLOATS, scratch.router_logits);
    router.bias = moe->router_bias;
    tiled_gemm(device, router);
    const Tiling tiling = {choose_tile_rows(device, tokens, moe),
                           scratch.gate_up_tiles,
                           scratch.down_tiles,
                           int(moe->gate_up->rows / routes.held),
                           int(moe->down->rows / routes.held),
                           scratch.tile_count,
                           scratch.pair_count};
    /* Few tokens leave the card idle around the routing, so the shared expert's GEMMs stand there:
     * each loads its weights while the kernel before it runs. */
    if (moe->shared_gate_up) {
        TiledGemm gemm(tokens, normed, moe->shared_gate_up, Epilogue::GATED, scratch.shared_gated);
        gemm.gate = moe->shape.expert.gate;
        tiled_gemm(device, gemm);
    }
    route_tokens(device, tokens, moe, scratch, routes, tiling);
    if (moe->shared_down) {
        tiled_gemm(device, TiledGemm(tokens, scratch.shared_gated, moe->shared_down,
                                     Epilogue::ACTIVATIONS, scratch.shared_outputs));
    }
    with_type_and_deal(device, routes, [&](auto type, auto is_dealt) {
        using T = decltype(type);
        constexpr bool IS_DEALT = decltype(is_dealt)::value;
        const Matrix *gate = moe->shared_router;
        launch_early(device, gate ? dispatch<T, true, IS_DEALT> : dispatch<T, false, IS_DEALT>,
                     {tokens, THREADS}, routes,
                     static_cast<const T *>(moe->expert_input ? moe->expert_input : normed),
                     hidden_size, static_cast<T *>(scratch.pair_rows),
                     static_cast<const T *>(gate ? gate->data : nullptr), scratch.shared_weights);
    });

    auto grouped_gemm = [&](TiledGemm gemm, const RowTile *tiles, int32_t outputs,
                            const float *bias) {
        gemm.bias = bias;
        gemm.outputs = outputs;
        gemm.gate = moe->shape.expert.gate;
        gemm.groups = {routes.experts, tiles, tiling.tile_count,
                       routes.held < routes.experts ? tiling.pair_count : nullptr};
        gemm.tile_rows = tiling.tile_rows;
        (moe->shape.is_mxfp4 ? mxfp4_gemm : tiled_gemm)(device, gemm);
    };
    grouped_gemm({pairs, scratch.pair_rows, moe->gate_up, Epilogue::GATED, scratch.pair_gated},
                 tiling.gate_up_tiles, moe->shape.expert.width, moe->gate_up_bias);
    grouped_gemm({pairs, scratch.pair_gated, moe->down, Epilogue::ACTIVATIONS, scratch.pair_rows},
                 tiling.down_tiles, hidden_size, moe->down_bias);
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
    Routes routes = {shape.expert_count,      shape.experts_per_token,
                     scratch.choices,         ARENA_ARRAY(&counts, int32_t, shape.expert_count),
                     scratch.first_pairs,     shape.first_dealt,
                     moe_held_experts(&shape)};
    run_experts(device, step.shape.tokens, stream->normed, moe, routes, scratch);
    auto produce = [&](Rows rows, void *addend) {
        with_type_and_deal(device, routes, [&](auto type, auto is_dealt) {
            using T = decltype(type);
            constexpr bool IS_DEALT = decltype(is_dealt)::value;
            const SharedExpert<T> shared = {static_cast<T *>(scratch.shared_outputs),
                                            moe->shared_router ? scratch.shared_weights : nullptr};
            launch_early(
                device, moe->shared_down ? combine<T, true, IS_DEALT> : combine<T, false, IS_DEALT>,
                {rows.count, THREADS}, routes, rows.first, static_cast<T *>(scratch.pair_rows),
                shared, device->blueprint.hidden_size, static_cast<T *>(addend));
        });
    };
    produce_add_norm(device, step, produce, nullptr, stream);
}

} // namespace gpu
