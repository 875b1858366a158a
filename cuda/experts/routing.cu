/*     route_top_k      a warp a token: its experts, their routing weights, and each expert's count
 *     plan_groups      one block: a prefix sum of the counts, and the grouped GEMMs' row tiles
 *     route_and_plan   both of those in one block, for a step of up to 32 tokens
 *
 * Atomics order the pairs within an expert, by chance; no row's bits depend on its place. */
#include "routing.cuh"

#include "../common/sort_key.cuh"

namespace gpu {

constexpr int THREADS = 256;
constexpr int ONE_BLOCK_TOKENS = 32;

struct Router {
    const float *logits;
    bool renormalises;
    const float *expert_scales;
    /* The rest is for a sigmoid router. */
    SigmoidRouter sigmoid;
    const float *correction_bias;
    float *ranks;
};

/* The greatest of a warp's keys, in two instructions where shuffles would take ten. */
static DEVICE_INLINE uint64_t greatest_key(uint64_t key) {
    uint32_t high = __reduce_max_sync(ALL_LANES, uint32_t(key >> 32));
    uint32_t low = __reduce_max_sync(ALL_LANES, key >> 32 == high ? uint32_t(key) : 0);
    return uint64_t(high) << 32 | low;
}

/* By a warp, with a lane for each group. Returns a bit for each group that the token takes. */
static DEVICE_INLINE uint32_t best_groups(const SigmoidRouter &router, const float *ranks,
                                          int group_size) {
    static_assert(MAX_EXPERT_GROUPS <= WARP);
    const int group = threadIdx.x % WARP;
    const bool is_group = group < router.group_count;
    float best = -INFINITY;
    float second = -INFINITY;
    for (int i = 0; is_group && i < group_size; i++) {
        float rank = ranks[group * group_size + i];
        second = fmaxf(second, fminf(best, rank));
        best = fmaxf(best, rank);
    }
    const uint64_t key = make_key(best + second, group);
    int better = 0;
    for (int other = 0; other < router.group_count; other++) {
        better += __shfl_sync(ALL_LANES, key, other) > key;
    }
    return __ballot_sync(ALL_LANES, is_group && better < router.groups_per_token);
}

/* By a warp. Writes what a sigmoid router chooses by; a lane reads back only its own experts'. */
static DEVICE_INLINE void rank_experts(const Router &router, const float *logits, int experts,
                                       float *ranks) {
    const int lane = threadIdx.x % WARP;
    for (int expert = lane; expert < experts; expert += WARP) {
        ranks[expert] = router_sigmoid(logits[expert]) + router.correction_bias[expert];
    }
    if (router.sigmoid.groups_per_token < router.sigmoid.group_count) {
        const int group_size = experts / router.sigmoid.group_count;
        __syncwarp();
        const uint32_t groups = best_groups(router.sigmoid, ranks, group_size);
        __syncwarp();
        for (int expert = lane; expert < experts; expert += WARP) {
            if (!(groups >> (expert / group_size) & 1)) {
                ranks[expert] = -INFINITY;
            }
        }
    }
}

/* By a warp. Sort keys are all different, even for logits that tie or are NaN, so there are always
 * enough. */
template <bool IS_SIGMOID>
static DEVICE_INLINE void route_token(const Router &router, int64_t token, const Routes &routes) {
    const int lane = threadIdx.x % WARP;
    const int64_t start = token * round_up(routes.experts, VECTOR_VALUES);
    const float *logits = router.logits + start;
    const float *ranks = IS_SIGMOID ? router.ranks + start : logits;
    if constexpr (IS_SIGMOID) {
        rank_experts(router, logits, routes.experts, router.ranks + start);
    }
    /* Top-k: each round finds the greatest key below the last. */
    float greatest = 0;
    uint64_t last = 0; /* the key of the last chosen */
    for (int i = 0; i < routes.per_token; i++) {
        uint64_t best = 0;
        for (int expert = lane; expert < routes.experts; expert += WARP) {
            uint64_t key = make_key(ranks[expert], expert);
            bool is_unchosen = i == 0 || key < last;
            best = is_unchosen && key > best ? key : best;
        }
        last = greatest_key(best);
        greatest = i == 0 ? key_value(last) : greatest;
    }
    auto is_chosen = [&](int expert) {
        return expert < routes.experts && make_key(ranks[expert], expert) >= last;
    };
    auto score = [&](int expert) {
        return IS_SIGMOID ? router_sigmoid(logits[expert]) : expf(logits[expert] - greatest);
    };

    float sum = 0;
    for (int expert = lane; expert < routes.experts; expert += WARP) {
        sum += !router.renormalises || is_chosen(expert) ? score(expert) : 0;
    }
    sum = lanes_reduce(sum, Sum());
    if constexpr (IS_SIGMOID) {
        sum = router.renormalises ? sum + 1e-20F : 1;
    }
    /* Compact the chosen experts, 32 at a time. All lanes loop alike, for the ballot. */
    Choice *choices = routes.choices + token * routes.per_token;
    for (int expert = lane; expert - lane < routes.experts; expert += WARP) {
        uint32_t chosen = __ballot_sync(ALL_LANES, is_chosen(expert));
        if (chosen >> lane & 1) {
            int rank = routes.holds(expert) ? atomicAdd(&routes.counts[expert], 1) : 0;
            float routing_weight = score(expert) / sum * (IS_SIGMOID ? router.sigmoid.scale : 1);
            routing_weight *= router.expert_scales ? router.expert_scales[expert] : 1;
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
            int place = expert - routes.first_held;
            tiling.gate_up_tiles[tile] = {start + done, rows, place * tiling.gate_up_rows};
            tiling.down_tiles[tile] = {start + done, rows, place * tiling.down_rows};
        }
        if (count > 0) {
            routes.first_pairs[expert] = start;
            routes.counts[expert] = 0;
        }
    }
    if (threadIdx.x == 0) {
        *tiling.tile_count = tiles;
        *tiling.pair_count = pairs;
    }
}

template <bool IS_SIGMOID>
static __global__ void __launch_bounds__(THREADS)
    route_top_k(Router router, int tokens, Routes routes) {
    take_turn();
    const int64_t token = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / WARP;
    if (token < tokens) {
        route_token<IS_SIGMOID>(router, token, routes);
    }
}

static __global__ void plan_groups(Routes routes, Tiling tiling) {
    take_turn();
    plan_tiles(routes, tiling);
}

/* One block, with a warp for each token. It counts in shared memory. */
template <bool IS_SIGMOID>
static __global__ void __launch_bounds__(ONE_BLOCK_TOKENS *WARP)
    route_and_plan(Router router, int tokens, Routes routes, Tiling tiling) {
    extern __shared__ int32_t counts[];
    routes.counts = counts;
    for (int expert = threadIdx.x; expert < routes.experts; expert += blockDim.x) {
        counts[expert] = 0;
    }
    __syncthreads();
    take_turn();
    if (int(threadIdx.x) / WARP < tokens) {
        route_token<IS_SIGMOID>(router, threadIdx.x / WARP, routes);
    }
    __syncthreads();
    plan_tiles(routes, tiling);
}

void route_tokens(Device *device, int64_t tokens, const Moe *moe, const MoeScratch &scratch,
                  const Routes &routes, const Tiling &tiling) {
    const Router router = {scratch.router_logits, moe->shape.renormalises, moe->expert_scales,
                           moe->shape.sigmoid,    moe->correction_bias,    scratch.router_ranks};
    const bool is_sigmoid = moe_has_sigmoid_router(&moe->shape);
    if (tokens <= ONE_BLOCK_TOKENS) {
        launch_early(device, is_sigmoid ? route_and_plan<true> : route_and_plan<false>,
                     {1, MAX(int(tokens) * WARP, THREADS), int(routes.experts * sizeof(int32_t))},
                     router, tokens, routes, tiling);
    }
    if (tokens > ONE_BLOCK_TOKENS || device->is_rehearsing) {
        launch_early(device, is_sigmoid ? route_top_k<true> : route_top_k<false>,
                     {divide_up(tokens, THREADS / WARP), THREADS}, router, tokens, routes);
        launch_early(device, plan_groups, {1, THREADS}, routes, tiling);
    }
}

} // namespace gpu
