/* The part of prefill that does not depend on the state; chunk.cuh has the arithmetic.
 *
 * A block takes one chunk of one key head. It convolves q, k and the group's v, and multiplies K K'
 * and Q K' once for the group. Then a warp makes one strip of each value head's mixers. */
#include "chunk.cuh"
#include "convolution.cuh"

namespace gpu {

constexpr int THREADS = STRIPS * WARP;
constexpr int THREAD_TOKENS = CHUNK_TOKENS * HEAD_LANES / THREADS;

/* A warp's own. */
struct alignas(16) Strip {
    float log_decays[CHUNK_TOKENS]; /* of d_i */
    float strengths[CHUNK_TOKENS];
    float system[MMA_ROWS][MMA_ROWS + 4]; /* b_i d_ij (k_i . k_j), on the diagonal */
};

/* q and k are normed, and also go to `tile`. */
template <bool IS_VALUE, class T>
static DEVICE_INLINE void convolve_head(const DeltaHeads<T> &heads, const RecurrentRun &run,
                                        int index, Tile *tile) {
    const int first_row = threadIdx.x / HEAD_LANES * THREAD_TOKENS;
    const int first = MIN(run.chunk * CHUNK_TOKENS + first_row, run.token_count);
    const int count = run.token_count - first;
    const auto from = heads.inputs(index).own_vector(run.first_token + first);
    Packed<T> past[PAST_TOKENS], inputs[THREAD_TOKENS];
    load_past(past, heads, run, index, first);
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++) {
        inputs[i] = i < count ? load_packed(from[i]) : Packed<T>{};
    }
    Convolution<T> convolution(heads, index);
    convolution.start_after(past);
    const auto results = heads.convolved(index).own_vector(run.first_token + first);
#pragma unroll
    for (int i = 0; i < THREAD_TOKENS; i++) {
        Vector result = convolution.next(inputs[i]);
        if constexpr (!IS_VALUE) {
            scale_to_unit_length(result);
            result.store(tile->at<T>(first_row + i, threadIdx.x % HEAD_LANES * VECTOR_VALUES));
        }
        if (i < count) {
            result.store(results[i]);
        }
    }
    if (first == 0) {
        save_history(heads, run, index);
    }
}

template <class T>
static DEVICE_INLINE void sum_decays(const DeltaHeads<T> &heads, int first_token, int count,
                                     int head, Strip &strip) {
    const int lane = threadIdx.x % WARP;
    Gates gates[CHUNK_TOKENS / WARP];
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS / WARP; i++) {
        gates[i] = heads.gates(first_token + MIN(i * WARP + lane, count - 1), head);
    }
    float before = 0;
#pragma unroll
    for (int i = 0; i < CHUNK_TOKENS / WARP; i++) {
        int token = i * WARP + lane;
        float sum = before + inclusive_scan(gates[i].log_decay);
        strip.log_decays[token] = sum;
        strip.strengths[token] = gates[i].strength;
        if (threadIdx.x < WARP && token < count) {
            *heads.log_decay(first_token + token, head) = sum;
        }
        before = __shfl_sync(ALL_LANES, sum, WARP - 1);
    }
    __syncwarp();
}

/* Writes the warp's rows of the mixers, but for the solver's diagonal, whose system it sets up. */
template <class T>
static DEVICE_INLINE void apply_decays(const float (&key_products)[2 * STRIPS][4],
                                       const float (&query_products)[2 * STRIPS][4], Strip &strip,
                                       Tile &mixers) {
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int tile = 0; tile < 2 * STRIPS; tile++) {
        if (tile / 2 > warp) {
            break;
        }
        int column = 8 * tile + lane % 4 * 2;
        auto log_decays = Floats<2>::load(strip.log_decays + column);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = warp * MMA_ROWS + half * 8 + lane / 4;
            Floats<2> solver, reader;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float decay = power_of_two(strip.log_decays[row] - log_decays[i]);
                solver[i] = key_products[tile][2 * half + i] * decay;
                reader[i] = column + i <= row ? query_products[tile][2 * half + i] * decay : 0;
            }
            reader.store(mixers.at<T>(row, CHUNK_TOKENS + column));
            if (tile / 2 < warp) {
                mixers.store_pair<T>(row, column, -solver[0], -solver[1]);
            } else {
                float strength = strip.strengths[row];
                Floats<2>{strength * solver[0], strength * solver[1]}.store(
                    &strip.system[row % MMA_ROWS][column % MMA_ROWS]);
            }
        }
    }
    __syncwarp();
}

/* (I + the system's strict lower triangle)^-1 * diag(b), in float32. A lane solves for a column. */
template <class T> static DEVICE_INLINE void invert_diagonal(const Strip &strip, Tile &mixers) {
    const int corner = threadIdx.x / WARP * MMA_ROWS;
    const int column = threadIdx.x % MMA_ROWS;
    float solution[MMA_ROWS];
#pragma unroll
    for (int row = 0; row < MMA_ROWS; row++) {
        solution[row] = row == column ? strip.strengths[corner + column] : 0;
#pragma unroll
        for (int j = 0; j < row; j++) {
            solution[row] = fmaf(-strip.system[row][j], solution[j], solution[row]);
        }
        if (threadIdx.x % WARP < MMA_ROWS) {
            *mixers.at<T>(corner + row, corner + column) = T(solution[row]);
        }
    }
    __syncwarp();
}

template <class T>
static DEVICE_INLINE void store_strip(const DeltaHeads<T> &heads, int first_token, int count,
                                      int head, Tile &mixers) {
    const int warp = threadIdx.x / WARP;
    const int column = threadIdx.x % HEAD_LANES * VECTOR_VALUES;
    const auto to = heads.mixers(head).own_vector(first_token);
#pragma unroll
    for (int i = 0; i < MMA_ROWS; i += WARP / HEAD_LANES) {
        int row = warp * MMA_ROWS + i + threadIdx.x % WARP / HEAD_LANES;
        if (row < count && warp >= first_strip_with(column)) {
            *reinterpret_cast<Packed<T> *>(to[row]) = load_packed(mixers.at<T>(row, column));
        }
    }
    __syncwarp();
}

/* Rows past the run's end hold numbers that mean nothing, and that no earlier row reads. */
template <class T>
static __global__ void __launch_bounds__(THREADS, 3)
    prepare(const __grid_constant__ DeltaHeads<T> heads, const RecurrentRun *chunks) {
    __shared__ Tile queries, keys;
    __shared__ Strip strips[STRIPS];
    const RecurrentRun run = chunks[blockIdx.x / heads.key_heads];
    const int key_head = blockIdx.x % heads.key_heads;
    const int group = heads.group_size();
    const int first_token = run.first_token + run.chunk * CHUNK_TOKENS;
    const int count = MIN(run.token_count - run.chunk * CHUNK_TOKENS, CHUNK_TOKENS);
    const int warp = threadIdx.x / WARP;
    take_turn();

#pragma unroll 1
    for (int part = 0; part < 2; part++) {
        convolve_head<false>(heads, run, part * heads.key_heads + key_head,
                             part == 0 ? &queries : &keys);
    }
#pragma unroll 1
    for (int head = key_head * group; head < (key_head + 1) * group; head++) {
        convolve_head<true>(heads, run, 2 * heads.key_heads + head, nullptr);
    }
    __syncthreads();

    float key_products[1][2 * STRIPS][4] = {};
    float query_products[1][2 * STRIPS][4] = {};
    const uint32_t own_rows = warp * MMA_ROWS * Tile::Rows::ROW_BYTES;
    warp_gemm<T, HEAD>(key_products, keys.address() + own_rows, keys.address());
    warp_gemm<T, HEAD>(query_products, queries.address() + own_rows, keys.address());
    Tile &mixers = queries; /* a warp has read only its own rows of it */
    __syncwarp();
#pragma unroll 1
    for (int head = key_head * group; head < (key_head + 1) * group; head++) {
        sum_decays(heads, first_token, count, head, strips[warp]);
        apply_decays<T>(key_products[0], query_products[0], strips[warp], mixers);
        invert_diagonal<T>(strips[warp], mixers);
        store_strip(heads, first_token, count, head, mixers);
    }
}

void prepare_chunks(Device *device, Runs chunks, const DeltaNet *layer, void *output) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        DeltaHeads<T> heads(device, layer, output);
        launch_early(device, prepare<T>, {int64_t{chunks.count} * heads.key_heads, THREADS}, heads,
                     chunks.first);
    });
}

} // namespace gpu
