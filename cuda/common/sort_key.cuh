/* A sort key: a float and its id in one integer, so that top-k and argmax break ties by id. */
#ifndef LLMBATCH_CUDA_COMMON_SORT_KEY_CUH
#define LLMBATCH_CUDA_COMMON_SORT_KEY_CUH

#include "kernel.cuh"

namespace gpu {

/* An integer that sorts as the float does: a negative float has all its bits flipped, and any other
 * its sign alone. Adding 0 first makes -0 into +0. */
DEVICE_INLINE uint32_t ordered(float value) {
    uint32_t bits = __float_as_uint(value + 0.0F);
    uint32_t ones_if_negative = uint32_t(int32_t(bits) >> 31);
    return bits ^ (ones_if_negative | 0x80000000U);
}

DEVICE_INLINE float from_ordered(uint32_t order) {
    return __uint_as_float(order & 0x80000000U ? order ^ 0x80000000U : ~order);
}

/* Greater for a greater value, and then for a lower id. No two are equal, and none is 0. */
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
