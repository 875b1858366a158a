/* Gated DeltaNet for generated tokens, in its recurrent form. Moving the state is all of its time.
 *
 * A block is persistent. It holds one value head's matrix in registers, and does the update, the
 * read and the gated norm there, while the next comes into shared memory. It writes the matrix back
 * only for one token in four: the others' updates have rank one, so it stores their vectors, and
 * does them again after each read. That is the same arithmetic on the same numbers, so no bit
 * depends on when a matrix is written.
 *
 * The convolution has a small kernel before it, since the blocks of a group would race for the
 * history of their q and k. Where launches overlap, the first matrices are on their way while that
 * runs. */
#include "convolution.cuh"

namespace gpu {

constexpr int CONVOLUTION_THREADS = 128;
/* Of each kernel, on a multiprocessor. With 99 KB of shared memory, the latter's take turns. */
constexpr int CONVOLUTION_BLOCKS = 5, STATE_BLOCKS = 2;
constexpr int BLOCK_HEADS = CONVOLUTION_THREADS / HEAD_LANES;

template <class T>
static DEVICE_INLINE void convolve_run(Convolution<T> &convolution, const DeltaHeads<T> &heads,
                                       const RecurrentRun &run, int index) {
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

/* The taps have more bytes than a token and its history, so a block keeps them for many runs. */
template <class T>
static __global__ void __launch_bounds__(CONVOLUTION_THREADS, CONVOLUTION_BLOCKS)
    convolve_tokens(const __grid_constant__ DeltaHeads<T> heads, Runs runs) {
    RecurrentRun next = runs.first[blockIdx.x];
    const int index = blockIdx.y * BLOCK_HEADS + threadIdx.x / HEAD_LANES;
    Convolution<T> convolution(heads, MIN(index, heads.convolved_heads() - 1));
    take_turn();
    for (int i = blockIdx.x; i < runs.count; i += gridDim.x) {
        const RecurrentRun run = next;
        next = runs.first[min(i + int(gridDim.x), runs.count - 1)];
        if (run.token_count > 0 && index < heads.convolved_heads()) {
            convolve_run(convolution, heads, run, index);
        }
    }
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

/* What a token brings to a head. */
template <class T> struct alignas(CHUNK_BYTES) Inputs {
    T query_and_key[2 * HEAD], values[HEAD], z[HEAD];
    T gates[2][VECTOR_VALUES]; /* b and a, with their neighbours' */
};

template <class T>
static DEVICE_INLINE void fetch_inputs(Inputs<T> &to, const DeltaHeads<T> &heads, int token,
                                       int head) {
    if (threadIdx.x >= sizeof to / CHUNK_BYTES) {
        return;
    }
    static_assert(2 * DELTA_GATE_ALIGNMENT % VECTOR_VALUES == 0);
    const int vector = threadIdx.x / HEAD_LANES;
    const int lane = threadIdx.x % HEAD_LANES;
    const int gate = lane * heads.gate_width + head;
    const T *from = heads.gate_inputs(token) + gate - gate % VECTOR_VALUES;
    if (vector < 2) {
        from = heads.convolved(vector * heads.key_heads + head / heads.group_size())[token] +
               lane * VECTOR_VALUES;
    } else if (vector < 4) {
        from =
            (vector == 2 ? heads.values(head)[token] : heads.z(head)[token]) + lane * VECTOR_VALUES;
    }
    copy_chunk_async(shared_address(&to) + threadIdx.x * CHUNK_BYTES, from, true);
}

/* A thread's part of them. */
struct Token {
    float query_or_key, values[2], output_gate, decay, strength;
};

/* By the block, once it has fetched them. Returns when all have theirs, and `query_and_key` is
 * filled. */
template <class T>
static DEVICE_INLINE Token take_token(const Inputs<T> &inputs, float *query_and_key,
                                      const DeltaHeads<T> &heads, int head) {
    commit_copies();
    await_copies<0>();
    __syncthreads();
    const Gates gates =
        heads.gates(inputs.gates[0][head % VECTOR_VALUES],
                    inputs.gates[1][(heads.gate_width + head) % VECTOR_VALUES], head);
    const Token token = {inputs.query_and_key[threadIdx.x],
                         {inputs.values[own_row()], inputs.values[own_row() + 8]},
                         silu(inputs.z[own_row() + threadIdx.x % 2 * 8]),
                         exp2f(gates.log_decay),
                         gates.strength};
    query_and_key[threadIdx.x] = token.query_or_key;
    __syncthreads();
    return token;
}

/* One value head of one run. Past the last, and for a run without tokens, there is nothing to do.
 */
struct Task {
    RecurrentRun run;
    int head;

    DEVICE_INLINE Task(Runs runs, int value_heads, int index)
        : run(index < runs.count * value_heads ? runs.first[index / value_heads] : RecurrentRun{}),
          head(index % value_heads) {
    }
};

template <class T> struct Shared {
    float4 matrix[STATE_TILES][STATE_THREADS]; /* a thread reads only what it copied */
    Deferred deferred[2];                      /* the task's, and the next one's */
    Inputs<T> first_inputs, later_inputs;      /* of a task's tokens */
    float query_and_key[2 * HEAD];
};

/* An empty state becomes zeros, with no deferred updates. */
template <class T>
static DEVICE_INLINE void fetch_state(Shared<T> &shared, int buffer, const DeltaHeads<T> &heads,
                                      const Task &task) {
    constexpr int DEFERRED_CHUNKS = sizeof(Deferred) / CHUNK_BYTES;
    static_assert(DEFERRED_CHUNKS <= STATE_THREADS);
    const bool exists = task.run.source != EMPTY_STATE;
    const int state = exists ? task.run.source : 0;
    if (task.run.token_count > 0) {
#pragma unroll
        for (int tile = 0; tile < STATE_TILES; tile++) {
            copy_chunk_async<Reading::ONCE>(shared_address(&shared.matrix[tile][threadIdx.x]),
                                            heads.fragment(state, task.head, tile), exists);
        }
        if (threadIdx.x < DEFERRED_CHUNKS) {
            copy_chunk_async<Reading::ONCE>(
                shared_address(&shared.deferred[buffer]) + threadIdx.x * CHUNK_BYTES,
                reinterpret_cast<const uint4 *>(heads.deferred(state, task.head)) + threadIdx.x,
                exists);
        }
    }
}

/* `inputs` are those of the task's first token. */
template <class T>
static DEVICE_INLINE void advance(State &matrix, Shared<T> &shared, const Deferred &deferred,
                                  const DeltaHeads<T> &heads, const Task &task, Token inputs) {
    const RecurrentRun &run = task.run;
    const int head = task.head;
    const float *query = shared.query_and_key;
    const float *key = query + HEAD;
    /* Of the four lanes that have a pair of rows, the first two each write one. */
    const bool writes = threadIdx.x % 4 < 2;
    const bool is_second = threadIdx.x % 2;
    const int written = own_row() + is_second * 8;
    const float norm_weight = heads.layer.norm_weight[written];
    const int waiting = deferred.header.count;
#pragma unroll 1
    for (int i = 0; i < waiting; i++) {
        const float *vectors = deferred.vectors[i];
        update(matrix, deferred.header.decays[i], {vectors[own_row()], vectors[own_row() + 8]},
               vectors + HEAD);
    }
    const bool defers = run.token_count == 1 && waiting < DELTA_DEFERRED_UPDATES &&
                        run.source == run.destination && run.source != EMPTY_STATE;
    for (int token = run.first_token;;) {
        const bool is_last = token + 1 == run.first_token + run.token_count;
        const float decay = inputs.decay;
        const float2 recalled = multiply(matrix, key);
        const float2 correction = {inputs.strength * fmaf(-decay, recalled.x, inputs.values[0]),
                                   inputs.strength * fmaf(-decay, recalled.y, inputs.values[1])};
        update(matrix, decay, correction, key);
        if (defers) {
            Deferred *kept = heads.deferred(run.source, head);
            if (writes) {
                kept->vectors[waiting][written] = is_second ? correction.y : correction.x;
            }
            if (threadIdx.x >= HEAD) {
                kept->vectors[waiting][threadIdx.x] = inputs.query_or_key;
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
                T(read * heads.read_factor(squares) * norm_weight * inputs.output_gate);
        }
        if (is_last) {
            break;
        }
        fetch_inputs(shared.later_inputs, heads, ++token, head);
        inputs = take_token(shared.later_inputs, shared.query_and_key, heads, head);
    }
}

/* A task's state and inputs are asked for a turn ahead. */
template <class T>
static __global__ void __launch_bounds__(STATE_THREADS, STATE_BLOCKS)
    advance_states(const __grid_constant__ DeltaHeads<T> heads, Runs runs) {
    static_assert(STATE_THREADS == 2 * HEAD);
    extern __shared__ __align__(16) char memory[];
    auto &shared = *reinterpret_cast<Shared<T> *>(memory);
    Task task(runs, heads.value_heads, blockIdx.x);
    fetch_state(shared, 0, heads, task); /* no other kernel of the step writes it */
    take_turn();
    fetch_inputs(shared.first_inputs, heads, task.run.first_token, task.head);
    for (int index = blockIdx.x, buffer = 0; index < runs.count * heads.value_heads;
         index += gridDim.x, buffer ^= 1) {
        const Task next(runs, heads.value_heads, index + gridDim.x);
        const Token first = take_token(shared.first_inputs, shared.query_and_key, heads, task.head);
        State matrix;
#pragma unroll
        for (int tile = 0; tile < STATE_TILES; tile++) {
            const float4 own = shared.matrix[tile][threadIdx.x];
            matrix[tile][0] = own.x;
            matrix[tile][1] = own.y;
            matrix[tile][2] = own.z;
            matrix[tile][3] = own.w;
        }
        __syncthreads(); /* orders those reads before the copies, which are asynchronous */
        if (next.run.token_count > 0) {
            fetch_inputs(shared.first_inputs, heads, next.run.first_token, next.head);
        }
        fetch_state(shared, buffer ^ 1, heads, next);
        if (task.run.token_count > 0) {
            advance(matrix, shared, shared.deferred[buffer], heads, task, first);
        }
        task = next;
    }
}

void decode_delta_rule(Device *device, Runs tokens, const DeltaNet *layer, void *output) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        DeltaHeads<T> heads(device, layer, output);
        const int groups = int(divide_up(heads.convolved_heads(), BLOCK_HEADS));
        const int side_by_side = MAX(CONVOLUTION_BLOCKS * device->multiprocessors / groups, 1);
        launch_early(device, convolve_tokens<T>,
                     {MIN(tokens.count, side_by_side), CONVOLUTION_THREADS, 0, groups}, heads,
                     tokens);
        launch_early(device, advance_states<T>,
                     {MIN(tokens.count * heads.value_heads, STATE_BLOCKS * device->multiprocessors),
                      STATE_THREADS, sizeof(Shared<T>)},
                     heads, tokens);
    });
}

} // namespace gpu
