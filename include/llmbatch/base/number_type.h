/* The floating-point types of weights and stored values. Narrowing rounds to nearest even. */
#ifndef LLMBATCH_BASE_NUMBER_TYPE_H
#define LLMBATCH_BASE_NUMBER_TYPE_H

#include <string.h>

#include "llmbatch/base/common.h"

/* TYPE_FLOAT8 is E4M3. It has no infinity, so narrowing to it stops at FLOAT8_MAX. */
typedef enum { TYPE_FLOAT32, TYPE_FLOAT16, TYPE_BFLOAT16, TYPE_FLOAT8 } NumberType;

#define FLOAT8_MAX 448.0F

PORTABLE int64_t number_type_size(NumberType type) {
    return type == TYPE_FLOAT32 ? 4 : type == TYPE_FLOAT8 ? 1 : 2;
}

/* "float32", "float16", "bfloat16" or "fp8". */
const char *number_type_name(NumberType type);

/* The side that is not float needs no alignment. */
void numbers_to_float(float *to, const void *from, NumberType type, size_t count);
void numbers_from_float(void *to, NumberType type, const float *from, size_t count);

PORTABLE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

PORTABLE float bfloat16_to_float(uint16_t bits) {
    return float_from_bits((uint32_t)bits << 16);
}

PORTABLE uint16_t bfloat16_from_float(float value) {
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U) {
        return (uint16_t)(bits >> 16 | 0x40U); /* rounding could turn a NaN into infinity */
    }
    return (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16);
}

#endif
