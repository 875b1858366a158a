/* Gated DeltaNet for generated tokens, in its recurrent form. Moving the state is all of its time.
 *
 * A block holds one value head's matrix in registers, and does the update, the read and the gated
 * norm there. It writes the matrix back only for one token in four: the others' updates have rank
 * one, so it stores their vectors, and does them again after each read. That is the same arithmetic
 * on the same numbers, so no bit depends on when a matrix is written.
 *
 * The convolution has a small kernel before it, since the blocks of a group would race for the
 * history of their q and k. Where launches overlap, the first matrices are on their way while that
 * runs. */
#include "../common/prefetch.cuh"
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

using State = float[STATE_TILES][4];

/* The lane's first row of the matrix. Its other is 8 further. */
static DEVICE_INLINE int own_row() {
    return threadIdx.x / WARP * MMA_ROWS + threadIdx.x % WARP / 4;
}

/* The lane's two columns in a tile, of a vector in shared memory. */
static DEVICE_INLINE float2 own_columns(const float *vector, int tile) {
    return reinterpret_cast<const float2 *>(vector)[4 * tile + threadIdx.x % 4];
}

/* For the lane's two rows. */
static DEVICE_INLINE float2 multiply(const State &matrix, const float *vector) {
    float sums[4] = {};
#pragma unroll
    for (int tile = 0; tile < STATE_TILES; tile++) {
        float2 pair = own_columns(vector, tile);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            sums[i] = fmaf(matrix[tile][i], i % 2 ? pair.y : pair.x, sums[i]);
        }
    }
    return {lanes_reduce(sums[0] + sums[1], Sum(), 4), lanes_reduce(sums[2] + sums[3], Sum(), 4)};
}

static DEVICE_INLINE void update(State &matrix, float decay, float2 correction, const float *key) {
#pragma unroll
    for (int tile = 0; tile < STATE_TILES; tile++) {
        float2 pair = own_columns(key, tile);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            matrix[tile][i] = fmaf(i < 2 ? correction.x : correction.y, i % 2 ? pair.y : pair.x,
                                   decay * matrix[tile][i]);
        }
    }
}

/* A thread's part of what a token brings to a head. */
template <class T> struct TokenInputs {
    T query_or_key, values[2], z;
    Gates gates;

    DEVICE_INLINE TokenInputs(const DeltaHeads<T> &heads, int token, int head) {
        const int shared_head = threadIdx.x / HEAD * heads.key_heads + head / heads.group_size();
        query_or_key = heads.convolved(shared_head)[token][threadIdx.x % HEAD];
        values[0] = heads.values(head)[token][own_row()];
        values[1] = heads.values(head)[token][own_row() + 8];
        z = heads.z(head)[token][own_row() + threadIdx.x % 2 * 8];
        gates = heads.gates(token, head);
    }
};

/* Only two blocks fit a multiprocessor, and none loads while it computes. So each asks L2 for what
 * a later one will need, which keeps the memory busy. */
template <class T>
static DEVICE_INLINE void prefetch_for(unsigned block, const DeltaHeads<T> &heads,
                                       const RecurrentRun *runs) {
    if (threadIdx.x != STATE_THREADS - 1 || block >= gridDim.x) {
        return;
    }
    const RecurrentRun run = runs[block / heads.value_heads];
    if (run.token_count > 0 && run.source != EMPTY_STATE) {
        const int head = block % heads.value_heads;
        prefetch_to_l2(heads.matrix(run.source, head), HEAD * HEAD * sizeof(float));
        prefetch_to_l2(heads.deferred(run.source, head), sizeof(Deferred));
    }
}

/* Its count is 0 for an empty state. */
static DEVICE_INLINE void copy_deferred(Deferred &to, const Deferred *from) {
    constexpr int CHUNKS = sizeof to / sizeof(uint4);
    static_assert(CHUNKS <= STATE_THREADS);
    if (threadIdx.x < CHUNKS) {
        reinterpret_cast<uint4 *>(&to)[threadIdx.x] =
            from ? reinterpret_cast<const uint4 *>(from)[threadIdx.x] : uint4{};
    }
}

template <class T>
static __global__ void __launch_bounds__(STATE_THREADS, 2)
    advance_states(const __grid_constant__ DeltaHeads<T> heads, const RecurrentRun *runs,
                   int blocks_ahead) {
    static_assert(STATE_THREADS == 2 * HEAD);
    __shared__ Deferred deferred;
    __shared__ __align__(8) float query_and_key[2 * HEAD];
    const float *query = query_and_key;
    const float *key = query + HEAD;
    const RecurrentRun run = runs[blockIdx.x / heads.value_heads];
    const int head = blockIdx.x % heads.value_heads;
    const int source = run.token_count > 0 ? run.source : EMPTY_STATE;
    /* Of the four lanes that have a pair of rows, the first two each write one. */
    const bool writes = threadIdx.x % 4 < 2;
    const bool is_second = threadIdx.x % 2;
    const int written = own_row() + is_second * 8;
    const float norm_weight = heads.layer.norm_weight[written];

    /* No other kernel of the step writes a decoding row's matrix. */
    State matrix;
    heads.load_state(matrix, source, head);
    prefetch_for(blockIdx.x + blocks_ahead, heads, runs);
    take_turn();
    if (run.token_count == 0) {
        return;
    }
    TokenInputs<T> inputs(heads, run.first_token, head);
    copy_deferred(deferred, source == EMPTY_STATE ? nullptr : heads.deferred(source, head));
    query_and_key[threadIdx.x] = float(inputs.query_or_key);
    __syncthreads();
    const int waiting = deferred.header.count;
#pragma unroll 1
    for (int i = 0; i < waiting; i++) {
        const float *vectors = deferred.vectors[i];
        update(matrix, deferred.header.decays[i], {vectors[own_row()], vectors[own_row() + 8]},
               vectors + HEAD);
    }
    const bool defers = run.token_count == 1 && waiting < DELTA_DEFERRED_UPDATES &&
                        source == run.destination && source != EMPTY_STATE;
    for (int token = run.first_token;;) {
        const bool is_last = token + 1 == run.first_token + run.token_count;
        const float decay = exp2f(inputs.gates.log_decay);
        const float strength = inputs.gates.strength;
        const float2 recalled = multiply(matrix, key);
        const float2 correction = {strength * fmaf(-decay, recalled.x, float(inputs.values[0])),
                                   strength * fmaf(-decay, recalled.y, float(inputs.values[1]))};
        update(matrix, decay, correction, key);
        if (defers) {
            Deferred *kept = heads.deferred(source, head);
            if (writes) {
                kept->vectors[waiting][written] = is_second ? correction.y : correction.x;
            }
            if (threadIdx.x >= HEAD) {
                kept->vectors[waiting][threadIdx.x] = float(inputs.query_or_key);
            }
            if (threadIdx.x == 0) {
                kept->header.decays[waiting] = decay;
                kept->header.count = waiting + 1;
            }
        } else if (is_last) {
            heads.store_state(matrix, run.destination, head);
        }
        const float2 reads = multiply(matrix, query);
        const float read = is_second ? reads.y : reads.x;
        const float squares = block_reduce<STATE_THREADS>(writes ? read * read : 0, Sum());
        if (writes) {
            heads.values(head)[token][written] =
                T(read * heads.read_factor(squares) * norm_weight * silu(float(inputs.z)));
        }
        if (is_last) {
            break;
        }
        inputs = TokenInputs<T>(heads, ++token, head);
        query_and_key[threadIdx.x] = float(inputs.query_or_key);
        __syncthreads();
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
                     tokens.first, device->multiprocessors);
    });
}

} // namespace gpu
