/* How both back ends round a KV cache to FP8.
 *
 * A token's key for one head is divided by a scale of its own and rounded to E4M3, and so is its
 * value. So an entry depends on no other token, needs no calibration, and never saturates. The
 * scale is a power of two within limits that make every entry exact in bfloat16 and in float16:
 * attention computes what it would from a 16-bit cache of the rounded numbers.
 *
 * A key or a value with a number that does not fit gives NaN to every token that sees it. */
#ifndef LLMBATCH_BACKEND_FP8_CACHE_H
#define LLMBATCH_BACKEND_FP8_CACHE_H

#include "llmbatch/base/number_type.h"

enum { FP8_CACHE_SCALE_BYTES = 2 };

#define FP8_CACHE_LEAST_SCALE 0x1p-15F
#define FP8_CACHE_MAX (FLOAT8_MAX * 0x1p7F)

/* False for NaN too. */
PORTABLE bool fp8_cache_fits(float value) {
    return value >= -FP8_CACHE_MAX && value <= FP8_CACHE_MAX;
}

/* The least scale that takes a magnitude which fits to FLOAT8_MAX or below. */
PORTABLE float fp8_cache_scale(float greatest) {
    /* FLOAT8_MAX is 1.75 * 2^8, and a significand above 1.75 carries into the exponent. */
    float power = float_from_bits((float_to_bits(greatest) + 0x1fffffU) & 0x7f800000U);
    return MAX(power * 0x1p-8F, FP8_CACHE_LEAST_SCALE);
}

#endif
