/* The two GEMMs of each head around absorbed attention, both with its rows of `up` as they lie:
 *
 *     absorbed = query * key rows         [tokens, key_size] * [key_size, LATENT_SIZE]
 *     output = mixture * value rows'      [tokens, LATENT_SIZE] * [value_size, LATENT_SIZE]'
 *
 * A block takes 128 tokens and 64 outputs of one head, with mma.sync behind a ring of cp.async
 * stages. An output is one accumulator that runs through the depth, whatever the other tokens. */
#include "latent.cuh"

namespace gpu {
namespace {

constexpr int THREADS = 4 * WARP;
constexpr int ROW_TILES = 2; /* of a warp */
constexpr int WARP_ROWS = ROW_TILES * MMA_ROWS;
constexpr int ROWS = THREADS / WARP * WARP_ROWS;
constexpr int SIDE = 64; /* of a stage's square of weights */
constexpr int STAGES = 3;
using Rows = SharedRows<SIDE>;
constexpr int INPUT_BYTES = ROWS * Rows::ROW_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + SIDE * Rows::ROW_BYTES;
using Sums = float[ROW_TILES][SIDE / 8][4];

/* The inputs are [tokens, heads, input_stride], and the outputs [tokens, heads, outputs]. */
template <class T> struct HeadGemm {
    const T *input, *weights; /* the latter of the first head */
    T *output;
    int tokens, heads, depth, outputs;
    int input_stride, head_rows;
};

/* As warp_gemm(), with the right operand not transposed. */
template <class T>
DEVICE_INLINE void multiply_by_columns(Sums &sums, uint32_t left, uint32_t right) {
    const uint32_t lane = threadIdx.x % WARP;
    const uint32_t offset = Rows::offset(lane % 16, lane / 16);
#pragma unroll
    for (int depth = 0; depth < SIDE / 16; depth++) {
        uint32_t a[ROW_TILES][4];
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            load_fragments(a[tile], left + Rows::moved(offset, tile, depth));
        }
#pragma unroll
        for (int across = 0; across < SIDE / 16; across++) {
            uint32_t b[4];
            load_fragments_transposed(b, right + Rows::moved(offset, depth, across));
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++) {
                mma<T>(sums[tile][2 * across], a[tile], b[0], b[1]);
                mma<T>(sums[tile][2 * across + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

template <class T, bool ABSORBS>
__global__ void __launch_bounds__(THREADS) head_gemm(HeadGemm<T> gemm) {
    extern __shared__ __align__(128) char shared[];
    const int tiles_across = gemm.outputs / SIDE;
    const int first_output = blockIdx.x % tiles_across * SIDE;
    const int first_token = blockIdx.x / tiles_across * ROWS;
    const int rows = gemm.tokens - first_token;
    const int64_t first_head = int64_t(first_token) * gemm.heads + blockIdx.y;
    const T *weights = gemm.weights + int64_t(blockIdx.y) * gemm.head_rows * LATENT_SIZE;
    auto stage_of = [&](int at) {
        return shared_address(shared) + at / SIDE % STAGES * STAGE_BYTES;
    };
    auto fetch = [&](int at) {
        if (at < gemm.depth) {
            copy_rows_async<SIDE, ROWS, THREADS>(stage_of(at),
                                                 gemm.input + first_head * gemm.input_stride + at,
                                                 gemm.heads * gemm.input_stride, rows, threadIdx.x);
            copy_rows_async<SIDE, SIDE, THREADS>(stage_of(at) + INPUT_BYTES,
                                                 ABSORBS
                                                     ? weights + at * LATENT_SIZE + first_output
                                                     : weights + first_output * LATENT_SIZE + at,
                                                 LATENT_SIZE, SIDE, threadIdx.x);
        }
        commit_copies();
    };
    take_turn();
    for (int stage = 0; stage < STAGES - 1; stage++) {
        fetch(stage * SIDE);
    }
    const int warp_row = threadIdx.x / WARP * WARP_ROWS;
    Sums sums = {};
    for (int at = 0; at < gemm.depth; at += SIDE) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(at + (STAGES - 1) * SIDE);
        const uint32_t left = stage_of(at) + warp_row * Rows::ROW_BYTES;
        if (warp_row >= rows) {
            continue;
        }
        if constexpr (ABSORBS) {
            multiply_by_columns<T>(sums, left, stage_of(at) + INPUT_BYTES);
        } else {
            warp_gemm<T, SIDE>(sums, left, stage_of(at) + INPUT_BYTES);
        }
    }
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++) {
        const int row = warp_row + r * 8 + threadIdx.x % WARP / 4;
        T *to = gemm.output + (first_head + row * gemm.heads) * gemm.outputs + first_output;
        store_fragment_row(sums[r / 2], r % 2, 1, to, row < rows);
    }
}

template <bool ABSORBS>
void run(Device *device, int32_t tokens, const LatentAttention *layer, const void *input,
         void *output) {
    const LatentShape &shape = layer->shape;
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        const HeadGemm<T> gemm = {static_cast<const T *>(input),
                                  static_cast<const T *>(layer->up->data) +
                                      (ABSORBS ? 0 : shape.key_size * LATENT_SIZE),
                                  static_cast<T *>(output),
                                  tokens,
                                  shape.heads,
                                  ABSORBS ? shape.key_size : LATENT_SIZE,
                                  ABSORBS ? LATENT_SIZE : shape.value_size,
                                  ABSORBS ? shape.key_size + LATENT_ROTARY_SIZE : LATENT_SIZE,
                                  shape.key_size + shape.value_size};
        const int stages = MIN(STAGES, gemm.depth / SIDE);
        launch_early(device, head_gemm<T, ABSORBS>,
                     {divide_up(tokens, ROWS) * (gemm.outputs / SIDE), THREADS,
                      stages * STAGE_BYTES, shape.heads},
                     gemm);
    });
}

} // namespace

void absorb_queries(Device *device, int32_t tokens, const LatentAttention *layer, void *absorbed) {
    run<true>(device, tokens, layer, layer->queries, absorbed);
}

void project_mixtures(Device *device, int32_t tokens, const LatentAttention *layer,
                      const void *mixtures, void *output) {
    run<false>(device, tokens, layer, mixtures, output);
}

} // namespace gpu
