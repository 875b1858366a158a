/* FP8 weights as 16-bit ones: each is the float32 product of its byte and its scale, rounded. */
#ifndef LLMBATCH_CUDA_MATMUL_WIDEN_CUH
#define LLMBATCH_CUDA_MATMUL_WIDEN_CUH

#include "../common/kernel.cuh"

namespace gpu {

/* A row past the end has the last one's. */
DEVICE_INLINE const float *scales_of_row(const Matrix &matrix, int row) {
    return matrix.scales + min(row, int(matrix.rows) - 1) / matrix.tile_rows * matrix.tiles_across;
}

DEVICE_INLINE float scale_at(const Matrix &matrix, const float *row_scales, int column) {
    return __ldg(row_scales + min(column / matrix.tile_columns, matrix.tiles_across - 1));
}

/* Of the two E4M3 numbers in the low half of `bytes`. */
template <class T>
DEVICE_INLINE uint32_t widen_pair(uint32_t bytes, float low_scale, float high_scale) {
    uint32_t halves;
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ == 890 && CUDART_VERSION >= 12010)
    constexpr float UNIT = 1;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bytes)));
#else
    /* Ampere has no instruction for it. Extended by its sign and moved up 7 bits, an E4M3 number is
     * a float16 of a 256th of its value, once the exponent's top bit is cleared. Only NaN's
     * magnitude carries into that bit when 1 is added, and the carry makes it a float16 NaN. */
    constexpr float UNIT = 256;
    asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(halves) : "r"(bytes));
    halves = halves << 7 & 0xbf80bf80U;
    halves |= (halves + 0x00800080U) & 0x40004000U;
#endif
    const float2 pair = unpack_pair<__half>(halves);
    return pack_pair<T>(pair.x * (UNIT * low_scale), pair.y * (UNIT * high_scale));
}

} // namespace gpu

#endif
