/* The kernels for AVX2: 16 registers of 8 floats, 12 of which hold the microkernel's sums. */
#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_ROWS 6
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE Floats larger(Floats a, Floats b) {
    return _mm256_max_ps(a, b);
}

INLINE float largest_lane(Floats values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return MAX(two[0], two[1]);
}

INLINE uint32_t lanes_at_least(Floats values, Floats floor) {
    return (uint32_t)_mm256_movemask_ps((Floats)(values >= floor));
}

INLINE Floats load_float16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE Integers load_bytes(const uint8_t *from) {
    return (Integers)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

/* Every processor with both also has F16C. */
static bool is_supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

#include "table.h"

const CpuKernels cpu_kernels_avx2 = KERNEL_TABLE("AVX2", 50e9);
#endif
