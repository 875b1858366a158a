/* A mixture of experts, with no word from the host. A pair is a token with one of its experts. The
 * pairs' inputs are laid out by expert, so that each of the two products is one launch. Their order
 * within an expert is left to chance, since no row's bits depend on its place. */
#include "keys.cuh"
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
            sum.add(outputs + routes.pair_of(choice) * width + at, choice.share);
        }
        sum.store(addend + int64_t(blockIdx.x) * width + at);
    }
}

/* Leaves the pairs' outputs in AREA_PAIR_ROWS, where their inputs were. */
static void run_experts(Device *device, int64_t tokens, const void *normed, const Experts *experts,
                        Routes routes) {
    const Geometry &geometry = device->geometry;
    const int64_t pairs = tokens * routes.per_token;
    auto *logits = area<float>(device, AREA_ROUTER_LOGITS);
    multiply_tiles(device, TiledProduct(tokens, normed, experts->router, Ending::FLOATS, logits));
    launch(device, choose, {divide_up(tokens, THREADS / WARP), THREADS}, logits, tokens,
           geometry.arithmetic.renormalises_shares, routes);

    auto *tiles = area<RowTile>(device, AREA_ROW_TILES);
    Tiling gate_up = {tiles, int(experts->gate_up->rows / routes.experts)};
    Tiling down = {tiles + most_row_tiles(pairs, routes.experts),
                   int(experts->down->rows / routes.experts)};
    int32_t *tile_count = routes.starts + routes.experts;
    launch(device, lay_out, {1, WARP}, routes, gate_up, down, tile_count);
    auto *rows = area<uint4>(device, AREA_PAIR_ROWS);
    launch(device, spread, {tokens, THREADS}, routes, static_cast<const uint4 *>(normed),
           geometry.hidden_size / VECTOR_VALUES, rows);

    auto multiply = [&](TiledProduct product, Tiling tiling, int32_t outputs) {
        product.outputs = outputs;
        product.groups = {routes.experts, tiling.tiles, tile_count};
        multiply_tiles(device, product);
    };
    void *gated = area(device, AREA_PAIR_GATED);
    multiply({pairs, rows, experts->gate_up, Ending::GATED, gated}, gate_up, geometry.expert_size);
    multiply({pairs, gated, experts->down, Ending::ACTIVATIONS, rows}, down, geometry.hidden_size);
}

void experts_add_norm(Device *device, const DeviceStep *step, const Experts *experts,
                      const ResidualNorm *stream) {
    const Arithmetic &arithmetic = device->geometry.arithmetic;
    REQUIRE(experts->router->rows == arithmetic.expert_count);
    auto *counts = area<int32_t>(device, AREA_EXPERT_COUNTS);
    Routes routes = {arithmetic.expert_count, arithmetic.experts_per_token,
                     area<Choice>(device, AREA_CHOICES), counts, counts + arithmetic.expert_count};
    /* In halves, the experts would read their weights twice. */
    await_finished(device);
    run_experts(device, step->shape.tokens, stream->normed, experts, routes);
    auto produce = [&](Rows rows, void *addend) {
        with_activation_type(device, [&](auto type) {
            using T = decltype(type);
            launch(device, add_shares<T>, {rows.count, THREADS}, routes, rows.first,
                   area<T>(device, AREA_PAIR_ROWS), device->geometry.hidden_size,
                   static_cast<T *>(addend));
        });
    };
    produce_add_norm(device, step, produce, nullptr, stream);
}

} // namespace gpu
