/* A float and its id as one integer, to compare and to sort. */
#ifndef LLMBATCH_CUDA_KEYS_CUH
#define LLMBATCH_CUDA_KEYS_CUH

#include "kernel.cuh"

namespace gpu {

/* Integers in the order of the floats, with the two zeros as one. */
DEVICE_INLINE uint32_t ordered(float value) {
    uint32_t bits = __float_as_uint(value + 0.0F);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000U);
}

DEVICE_INLINE float from_ordered(uint32_t order) {
    return __uint_as_float(order & 0x80000000U ? order ^ 0x80000000U : ~order);
}

/* A key is greater for a greater value, and then for a lower id. No two are equal, and none is 0.
 */
DEVICE_INLINE uint64_t make_key(float value, uint32_t id) {
    return uint64_t(ordered(value)) << 32 | ~id;
}

DEVICE_INLINE float key_value(uint64_t key) {
    return from_ordered(uint32_t(key >> 32));
}

DEVICE_INLINE int32_t key_id(uint64_t key) {
    return int32_t(~uint32_t(key));
}

} // namespace gpu

#endif
