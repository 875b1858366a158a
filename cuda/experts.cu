/* A mixture of experts, with no word from the host. A pair is a token with one of its experts. The
 * pairs' inputs are laid out by expert, so that each of the two products is one launch. Their order
 * within an expert is left to chance, since no row's bits depend on its place. */
#include "keys.cuh"
#include "operations.h"
#include "product.h"
#include "residual_norm.h"
#include "tiled_product.h"

namespace gpu {

constexpr int THREADS = 256;

struct Routes {
    int experts, per_token;
    Choice *choices; /* [tokens, per_token], by ascending expert */
    int32_t *counts; /* zeros between layers */
    int32_t *starts;

    DEVICE_INLINE Choice choice(int64_t token, int i) const {
        return choices[token * per_token + i];
    }

    DEVICE_INLINE int64_t pair_of(Choice choice) const {
        return starts[choice.expert] + choice.rank;
    }
};

/* A warp takes a token. Keys differ even where the logits are NaN, so it always finds enough. */
static __global__ void __launch_bounds__(THREADS)
    choose(const float *all_logits, int tokens, bool renormalises, Routes routes) {
    const int64_t token = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / WARP;
    const int lane = threadIdx.x % WARP;
    if (token >= tokens) {
        return;
    }
    const float *logits = all_logits + token * round_up(routes.experts, VECTOR_VALUES);
    float greatest = 0;
    uint64_t last = 0; /* the key of the last chosen */
    for (int i = 0; i < routes.per_token; i++) {
        uint64_t best = 0;
        for (int expert = lane; expert < routes.experts; expert += WARP) {
            uint64_t key = make_key(logits[expert], expert);
            best = (i == 0 || key < last) && key > best ? key : best;
        }
        last = lanes_reduce(best, Maximum());
        greatest = i == 0 ? key_value(last) : greatest;
    }
    auto is_chosen = [&](int expert) {
        return expert < routes.experts && make_key(logits[expert], expert) >= last;
    };

    float mass = 0;
    for (int expert = lane; expert < routes.experts; expert += WARP) {
        mass += !renormalises || is_chosen(expert) ? expf(logits[expert] - greatest) : 0;
    }
    mass = lanes_reduce(mass, Sum());
    Choice *choices = routes.choices + token * routes.per_token;
    for (int expert = lane; expert - lane < routes.experts; expert += WARP) {
        uint32_t chosen = __ballot_sync(ALL_LANES, is_chosen(expert));
        if (chosen >> lane & 1) {
            choices[__popc(chosen & ((1U << lane) - 1))] = {expert,
                                                            atomicAdd(&routes.counts[expert], 1),
                                                            expf(logits[expert] - greatest) / mass};
        }
        choices += __popc(chosen);
    }
}

/* The sum of the lower lanes' values and `total`, which then gains all lanes'. */
static DEVICE_INLINE int take_room(int value, int &total) {
    int through = sum_through_lane(value);
    int first = total + through - value;
    total += __shfl_sync(ALL_LANES, through, WARP - 1);
    return first;
}

/* The two products' tiles differ in where an expert's weights start. */
struct Tiling {
    RowTile *tiles;
    int expert_rows;
};

/* One warp. */
static __global__ void lay_out(Routes routes, Tiling gate_up, Tiling down, int32_t *tile_count) {
    int pairs = 0;
    int tiles = 0;
    for (int expert = threadIdx.x; expert - int(threadIdx.x) < routes.experts; expert += WARP) {
        int count = expert < routes.experts ? routes.counts[expert] : 0;
        int start = take_room(count, pairs);
        int tile = take_room(int(divide_up(count, TILE_ROWS)), tiles);
        for (int done = 0; done < count; done += TILE_ROWS, tile++) {
            int rows = min(count - done, TILE_ROWS);
            gate_up.tiles[tile] = {start + done, rows, expert * gate_up.expert_rows};
            down.tiles[tile] = {start + done, rows, expert * down.expert_rows};
        }
        if (count > 0) {
            routes.starts[expert] = start;
            routes.counts[expert] = 0;
        }
    }
    if (threadIdx.x == 0) {
        *tile_count = tiles;
    }
}

/* In these two, a block takes a token. */
static __global__ void __launch_bounds__(THREADS)
    spread(Routes routes, const uint4 *normed, int vectors, uint4 *inputs) {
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
    add_shares(Routes routes, int64_t first_token, const T *outputs, int width, T *addend) {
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
    multiply_tiles(
        device, TiledProduct(tokens, normed, moe->router, Ending::FLOATS, scratch.router_logits));
    launch(device, choose, {divide_up(tokens, THREADS / WARP), THREADS}, scratch.router_logits,
           tokens, moe->shape.renormalises, routes);

    Tiling gate_up = {scratch.gate_up_tiles, int(moe->gate_up->rows / routes.experts)};
    Tiling down = {scratch.down_tiles, int(moe->down->rows / routes.experts)};
    launch(device, lay_out, {1, WARP}, routes, gate_up, down, scratch.tile_count);
    launch(device, spread, {tokens, THREADS}, routes, static_cast<const uint4 *>(normed),
           hidden_size / VECTOR_VALUES, static_cast<uint4 *>(scratch.pair_rows));

    auto multiply_groups = [&](TiledProduct product, Tiling tiling, int32_t outputs) {
        product.outputs = outputs;
        product.gate = moe->shape.expert.gate;
        product.groups = {routes.experts, tiling.tiles, scratch.tile_count};
        multiply_tiles(device, product);
    };
    multiply_groups({pairs, scratch.pair_rows, moe->gate_up, Ending::GATED, scratch.pair_gated},
                    gate_up, moe->shape.expert.width);
    multiply_groups({pairs, scratch.pair_gated, moe->down, Ending::ACTIVATIONS, scratch.pair_rows},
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
            launch(device, add_shares<T>, {rows.count, THREADS}, routes, rows.first,
                   static_cast<T *>(scratch.pair_rows), device->blueprint.hidden_size,
                   static_cast<T *>(addend));
        });
    };
    produce_add_norm(device, step, produce, nullptr, stream);
}

} // namespace gpu
