/* Per-token quantisation of a GEMM's input to FP8, for Hopper's FP8 tensor cores.
 *
 * A block takes a row and keeps it in shared memory, so that finding its greatest magnitude and
 * scaling it read it from memory once. A thread reads only the chunks that it copied. */
#include <cuda_fp8.h>

#include "../common/shared_rows.cuh"
#include "tiled_gemm.h"

namespace gpu {

constexpr int THREADS = 256;
constexpr float LEAST_MAGNITUDE = 1e-30F; /* so that a row of zeros has a scale */

/* `scale` is the checkpoint's static scale, or 0 for a dynamic one, which `limit` bounds. */
template <class T>
static __global__ void __launch_bounds__(THREADS)
    quantize_row(const T *input, const int32_t *row_count, int width, float scale, float limit,
                 char *values, float *scales) {
    extern __shared__ __align__(128) char shared[];
    const T *row = reinterpret_cast<const T *>(shared);
    const int64_t start = int64_t(blockIdx.x) * width;
    auto for_own_chunks = [&](auto use) {
        for (int at = threadIdx.x * VECTOR_VALUES; at < width; at += THREADS * VECTOR_VALUES) {
            use(at);
        }
    };
    take_turn();
    if (row_count && int(blockIdx.x) >= __ldcg(row_count)) {
        return;
    }
    for_own_chunks(
        [&](int at) { copy_chunk_async(shared_address(row + at), input + start + at, true); });
    commit_copies();
    await_copies<0>();

    float greatest = LEAST_MAGNITUDE;
    for_own_chunks([&](int at) {
        Vector chunk = Vector::load(row + at);
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            greatest = fmaxf(greatest, fabsf(chunk[i]));
        }
    });
    greatest = block_reduce<THREADS>(greatest, Maximum());
    /* E4M3 saturates, which would hide an infinity. An infinite scale makes the row's sums NaN. */
    scale = isinf(greatest) ? greatest : scale == 0 ? fminf(greatest, limit) / FLOAT8_MAX : scale;
    if (threadIdx.x == 0) {
        scales[blockIdx.x] = scale;
    }

    const float factor = 1 / scale;
    for_own_chunks([&](int at) {
        Vector chunk = Vector::load(row + at);
        auto four = [&](int i) {
            return __nv_fp8x4_e4m3(float4{chunk[i] * factor, chunk[i + 1] * factor,
                                          chunk[i + 2] * factor, chunk[i + 3] * factor})
                .__x;
        };
        *reinterpret_cast<uint2 *>(values + start + at) = {four(0), four(4)};
    });
}

TensorInput quantize_input_sm90(Device *device, const TiledGemm &gemm) {
    int width = int(gemm.weights.columns);
    float limit = gemm.weights.input_rounding.limit;

    /* A rehearsal touches no memory, and may have more tokens than any real step. */
    Arena arena = device->work.fp8_input;
    Fp8Input input = take_fp8_input(&arena, device->is_rehearsing ? 1 : gemm.rows, width);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch_early(device, quantize_row<T>, {gemm.rows, THREADS, int(width * sizeof(T))},
                     static_cast<const T *>(gemm.input), gemm.groups.row_count, width,
                     gemm.weights.input_scale, limit > 0 ? limit : INFINITY, input.values,
                     input.scales);
    });
    return {input.values, input.scales};
}

} // namespace gpu
