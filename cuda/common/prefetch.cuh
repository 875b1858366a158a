/* A prefetch changes no result, so a kernel that starts early may ask for any memory. */
#ifndef LLMBATCH_CUDA_COMMON_PREFETCH_CUH
#define LLMBATCH_CUDA_COMMON_PREFETCH_CUH

#include "kernel.cuh"

namespace gpu {

/* By one thread, and only on Hopper or later. The address and the size are multiples of 16. */
DEVICE_INLINE void prefetch_to_l2([[maybe_unused]] const void *from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

/* A small weight is read once a step, so it would come from memory, behind the loads of the next
 * GEMM. The grid's first thread asks for it, unless it is null. */
DEVICE_INLINE void prefetch_small_weight(const float *weight, int count) {
    if (weight && blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(weight, count * int(sizeof *weight));
    }
}

} // namespace gpu

#endif
