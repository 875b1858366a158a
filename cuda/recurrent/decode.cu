/* Gated DeltaNet for generated tokens, in its recurrent form. Moving the state is all of its time.
 *
 * A block holds one value head's matrix in registers, from one read to one write, and does the
 * update, the read and the gated norm there. The convolution has a small kernel before it, since
 * the blocks of a group would race for the history of their q and k. Where launches overlap, the
 * first matrices are on their way while that runs. */
#include "convolution.cuh"

namespace gpu {

constexpr int CONVOLUTION_THREADS = 128;
constexpr int BLOCK_HEADS = CONVOLUTION_THREADS / HEAD_LANES;

template <class T>
static __global__ void __launch_bounds__(CONVOLUTION_THREADS)
    convolve_tokens(const __grid_constant__ DeltaHeads<T> heads, const RecurrentRun *runs) {
    const RecurrentRun run = runs[blockIdx.x];
    const int index = blockIdx.y * BLOCK_HEADS + threadIdx.x / HEAD_LANES;
    Convolution<T> convolution(heads, MIN(index, heads.convolved_heads() - 1));
    take_turn();
    if (run.token_count == 0 || index >= heads.convolved_heads()) {
        return;
    }
    const auto inputs = heads.inputs(index).own_vector(run.first_token);
    const auto results = heads.convolved(index).own_vector(run.first_token);
    Packed<T> past[PAST_TOKENS];
    load_past(past, heads, run, index, 0);
    convolution.start_after(past);
    for (int token = 0; token < run.token_count; token++) {
        Vector result = convolution.next(load_packed(inputs[token]));
        if (index < 2 * heads.key_heads) {
            scale_to_unit_length(result);
        }
        result.store(results[token]);
    }
    save_history(heads, run, index);
}

/* The products of a lane's two rows of the matrix with a vector in shared memory. */
static DEVICE_INLINE float2 multiply(const float (&matrix)[STATE_TILES][4], const float2 *vector) {
    float2 sums = {};
#pragma unroll
    for (int tile = 0; tile < STATE_TILES; tile++) {
        float2 pair = vector[4 * tile + threadIdx.x % 4];
        sums.x = fmaf(matrix[tile][1], pair.y, fmaf(matrix[tile][0], pair.x, sums.x));
        sums.y = fmaf(matrix[tile][3], pair.y, fmaf(matrix[tile][2], pair.x, sums.y));
    }
    return {lanes_reduce(sums.x, Sum(), 4), lanes_reduce(sums.y, Sum(), 4)};
}

static DEVICE_INLINE void update(float (&matrix)[STATE_TILES][4], const float2 *key, float2 value,
                                 Gates gates) {
    float decay = exp2f(gates.log_decay);
    float2 recalled = multiply(matrix, key);
    float2 correction = {gates.strength * fmaf(-decay, recalled.x, value.x),
                         gates.strength * fmaf(-decay, recalled.y, value.y)};
#pragma unroll
    for (int tile = 0; tile < STATE_TILES; tile++) {
        float2 pair = key[4 * tile + threadIdx.x % 4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            matrix[tile][i] = fmaf(i < 2 ? correction.x : correction.y, i % 2 ? pair.y : pair.x,
                                   decay * matrix[tile][i]);
        }
    }
}

template <class T>
static __global__ void __launch_bounds__(STATE_THREADS, 2)
    advance_states(const __grid_constant__ DeltaHeads<T> heads, const RecurrentRun *runs) {
    static_assert(STATE_THREADS == 2 * HEAD);
    __shared__ __align__(8) float query_and_key[2 * HEAD];
    const auto *query = reinterpret_cast<const float2 *>(query_and_key);
    const float2 *key = query + HEAD / 2;
    const RecurrentRun run = runs[blockIdx.x / heads.value_heads];
    const int head = blockIdx.x % heads.value_heads;
    const int shared_head = threadIdx.x / HEAD * heads.key_heads + head / heads.group_size();
    const int row = threadIdx.x / WARP * MMA_ROWS + threadIdx.x % WARP / 4;
    /* Of the four lanes that have a pair of rows, the first two each write one. */
    const bool writes = threadIdx.x % 4 < 2;
    const int written = row + threadIdx.x % 2 * 8;
    const float norm_weight = heads.layer.norm_weight[written];

    /* No other kernel of the step writes a decoding row's matrix. */
    float matrix[STATE_TILES][4];
    heads.load_state(matrix, run.token_count > 0 ? run.source : EMPTY_STATE, head);
    take_turn();
    if (run.token_count == 0) {
        return;
    }
    for (int token = run.first_token; token < run.first_token + run.token_count; token++) {
        T *value = heads.values(head)[token];
        T shared = heads.convolved(shared_head)[token][threadIdx.x % HEAD];
        float2 own_values = {float(value[row]), float(value[row + 8])};
        float z = float(heads.z(head)[token][written]);
        Gates gates = heads.gates(token, head);
        query_and_key[threadIdx.x] = float(shared);
        __syncthreads();
        update(matrix, key, own_values, gates);
        if (token + 1 == run.first_token + run.token_count) {
            heads.store_state(matrix, run.destination, head);
        }
        float2 reads = multiply(matrix, query);
        float read = threadIdx.x % 2 ? reads.y : reads.x;
        float squares = block_reduce<STATE_THREADS>(writes ? read * read : 0, Sum());
        if (writes) {
            value[written] = T(read * heads.read_factor(squares) * norm_weight * silu(z));
        }
    }
}

void decode_delta_rule(Device *device, Runs tokens, const DeltaNet *layer, void *output) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        DeltaHeads<T> heads(device, layer, output);
        int groups = int(divide_up(heads.convolved_heads(), BLOCK_HEADS));
        launch_early(device, convolve_tokens<T>, {tokens.count, CONVOLUTION_THREADS, 0, groups},
                     heads, tokens.first);
        launch_early(device, advance_states<T>,
                     {int64_t{tokens.count} * heads.value_heads, STATE_THREADS}, heads,
                     tokens.first);
    });
}

} // namespace gpu
