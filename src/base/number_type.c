#include "llmbatch/base/number_type.h"

#include <math.h>

const char *number_type_name(NumberType type) {
    return type == TYPE_FLOAT32 ? "float32" : type == TYPE_FLOAT16 ? "float16" : "bfloat16";
}

/* Both float16 conversions select and never branch, so that their loops vectorise. */
static inline float float16_to_float(uint16_t half) {
    uint32_t magnitude = (uint32_t)(half & 0x7fffU) << 13;
    uint32_t rescaled = float_to_bits(float_from_bits(magnitude) * 0x1p112F);
    uint32_t not_finite = magnitude >= 0x0f800000U ? 0x7f800000U : 0;
    return float_from_bits(rescaled | not_finite | (uint32_t)(half & 0x8000U) << 16);
}

static inline uint16_t float16_from_float(float value) {
    uint32_t magnitude = float_to_bits(value) & 0x7fffffffU;
    /* Adding 0.5 leaves a float whose last bit is worth 2^-24, a subnormal half's step. */
    uint32_t subnormal = float_to_bits(fabsf(value) + 0.5F) - float_to_bits(0.5F);
    uint32_t normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
    uint32_t is_subnormal = 0U - (magnitude < 113U << 23);
    uint32_t half = (subnormal & is_subnormal) | (MIN(normal, 0x7c00U) & ~is_subnormal);
    half |= magnitude > 0x7f800000U ? 0x200U : 0;
    return (uint16_t)(half | (float_to_bits(value) >> 16 & 0x8000U));
}

static inline uint16_t load_half(const void *from, size_t index) {
    uint16_t half;
    memcpy(&half, (const char *)from + index * sizeof half, sizeof half);
    return half;
}

static inline void store_half(void *to, size_t index, uint16_t half) {
    memcpy((char *)to + index * sizeof half, &half, sizeof half);
}

void numbers_to_float(float *to, const void *from, NumberType type, size_t count) {
    if (type == TYPE_FLOAT32) {
        memcpy(to, from, count * sizeof *to);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        uint16_t half = load_half(from, i);
        to[i] = type == TYPE_FLOAT16 ? float16_to_float(half) : bfloat16_to_float(half);
    }
}

void numbers_from_float(void *to, NumberType type, const float *from, size_t count) {
    if (type == TYPE_FLOAT32) {
        memcpy(to, from, count * sizeof *from);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        store_half(to, i,
                   type == TYPE_FLOAT16 ? float16_from_float(from[i])
                                        : bfloat16_from_float(from[i]));
    }
}
