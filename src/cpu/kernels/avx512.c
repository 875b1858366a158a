/* The kernels for AVX-512: 32 registers of 16 floats, 24 of which hold the microkernel's sums. */
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
#define TILE_ROWS 12
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE Floats larger(Floats a, Floats b) {
    return _mm512_max_ps(a, b);
}

INLINE float largest_lane(Floats values) {
    return _mm512_reduce_max_ps(values);
}

INLINE uint32_t lanes_at_least(Floats values, Floats floor) {
    return _mm512_cmp_ps_mask(values, floor, _CMP_GE_OQ);
}

INLINE Floats load_float16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE Integers load_bytes(const uint8_t *from) {
    return (Integers)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

static bool is_supported(void) {
    return __builtin_cpu_supports("avx512f");
}

#include "table.h"

const CpuKernels cpu_kernels_avx512 = KERNEL_TABLE("AVX-512", 80e9);
#endif
