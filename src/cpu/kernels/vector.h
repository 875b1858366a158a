/* The vectors that the kernels are written in. The file of an instruction set first defines TARGET,
 * its function attribute; LANES, the floats in a register; and TILE_ROWS, the rows of a GEMM
 * whose two vectors of sums fit in the registers. It then defines the functions declared here. */
#ifndef LLMBATCH_CPU_KERNELS_VECTOR_H
#define LLMBATCH_CPU_KERNELS_VECTOR_H

#include "kernels.h"

#define KERNEL static TARGET
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Integers __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef float UnalignedFloats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats larger(Floats a, Floats b); /* `b` where either is NaN */
INLINE float largest_lane(Floats values);
INLINE uint32_t lanes_at_least(Floats values, Floats floor); /* a bit for each lane */
INLINE Floats load_float16(const uint16_t *from);
INLINE Integers load_bytes(const uint8_t *from);

INLINE Floats load(const void *from) {
    return *(const UnalignedFloats *)from;
}

INLINE void store(float *to, Floats values) {
    *(UnalignedFloats *)to = values;
}

INLINE Floats splat(float value) {
    return value - (Floats){0};
}

/* `condition` is the result of a comparison. */
INLINE Floats choose(Integers condition, Floats yes, Floats no) {
    return (Floats)((condition & (Integers)yes) | (~condition & (Integers)no));
}

/* exp(x) for x <= 0, within 2 ulp. It is 0 below -87, short of the subnormals, and keeps NaN. */
INLINE Floats exp_nonpositive(Floats x) {
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits. */
    Floats shifted = multiply_add(x, splat(1.44269504F), splat(0x1.8p23F));
    Floats n = shifted - 0x1.8p23F;
    Floats r = multiply_add(n, splat(-0x1.62e4p-1F), x);
    r = multiply_add(n, splat(-0x1.7f7d1cp-20F), r);

    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    Floats series = splat(1.0F / 5040);
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(taylor); i++) {
        series = multiply_add(series, r, splat(taylor[i]));
    }
    Floats two_to_n = (Floats)(((Words)shifted + 127) << 23);
    return choose(x < -87.0F, splat(0), series * two_to_n);
}

#endif
