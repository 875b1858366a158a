/* For any processor: the compiler maps vectors of four to what it has. */
#include <math.h>

#include "kernels.h"

#define TARGET
#define LANES 4
#define TILE_ROWS 6
#include "vector.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef FP_FAST_FMAF
    return (Floats){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                    fmaf(a[3], b[3], c[3])};
#else
    return a * b + c;
#endif
}

INLINE Floats larger(Floats a, Floats b) {
    return choose(a > b, a, b);
}

INLINE float largest_lane(Floats values) {
    return fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
}

INLINE uint32_t lanes_at_least(Floats values, Floats floor) {
    Integers bits = (values >= floor) & (Integers){1, 2, 4, 8};
    return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

/* Multiplying by 2^112 corrects the exponent's bias, and makes subnormals normal. */
INLINE Floats load_float16(const uint16_t *from) {
    Words halves = {from[0], from[1], from[2], from[3]};
    Words magnitudes = (Words)((Floats)((halves & 0x7fff) << 13) * 0x1p112F);
    Words not_finite = (Words)((halves & 0x7c00) == 0x7c00) & 0x7f800000;
    return (Floats)(magnitudes | not_finite | (halves & 0x8000) << 16);
}

INLINE Integers load_bytes(const uint8_t *from) {
    return (Integers){from[0], from[1], from[2], from[3]};
}

static bool is_supported(void) {
    return true;
}

#include "table.h"

const CpuKernels cpu_kernels_portable = KERNEL_TABLE("portable", 15e9);
