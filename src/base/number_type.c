#include "llmbatch/base/number_type.h"

#include <math.h>

const char *number_type_name(NumberType type) {
    static const char *const names[] = {"float32", "float16", "bfloat16", "fp8"};
    return names[type];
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

static inline float float8_to_float(uint8_t byte) {
    uint32_t magnitude = byte & 0x7fU;
    uint32_t rescaled = float_to_bits(float_from_bits(magnitude << 20) * 0x1p120F);
    uint32_t not_a_number = magnitude == 0x7f ? 0x7fc00000U : 0;
    return float_from_bits(rescaled | not_a_number | (uint32_t)(byte & 0x80U) << 24);
}

static inline uint8_t float8_from_float(float value) {
    uint32_t magnitude = float_to_bits(value) & 0x7fffffffU;
    /* Adding 2^14 leaves a float whose last bit is worth 2^-9, a subnormal's step. */
    uint32_t subnormal = float_to_bits(fabsf(value) + 0x1p14F) - float_to_bits(0x1p14F);
    uint32_t normal = (magnitude - (120U << 23) + 0x7ffffU + (magnitude >> 20 & 1U)) >> 20;
    uint32_t is_subnormal = 0U - (magnitude < 121U << 23);
    uint32_t byte = (subnormal & is_subnormal) | (MIN(normal, 0x7eU) & ~is_subnormal);
    byte |= magnitude > 0x7f800000U ? 0x7fU : 0;
    return (uint8_t)(byte | (float_to_bits(value) >> 24 & 0x80U));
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
    if (type == TYPE_FLOAT8) {
        for (size_t i = 0; i < count; i++) {
            to[i] = float8_to_float(((const uint8_t *)from)[i]);
        }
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
    if (type == TYPE_FLOAT8) {
        for (size_t i = 0; i < count; i++) {
            ((uint8_t *)to)[i] = float8_from_float(from[i]);
        }
        return;
    }
    for (size_t i = 0; i < count; i++) {
        store_half(to, i,
                   type == TYPE_FLOAT16 ? float16_from_float(from[i])
                                        : bfloat16_from_float(from[i]));
    }
}
