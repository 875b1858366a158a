/* The dynamic tile scheduler of a persistent kernel, for items of very different lengths. A block's
 * first item is that of its own index, and an atomic counter deals out the others in order. */
#ifndef LLMBATCH_CUDA_LATENT_WORK_QUEUE_SM90_CUH
#define LLMBATCH_CUDA_LATENT_WORK_QUEUE_SM90_CUH

#include "../common/mma_sm90.cuh"

namespace gpu {

DEVICE_INLINE void arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

/* For a barrier that counts warps. */
DEVICE_INLINE void arrive_as_warp(uint64_t *barrier) {
    __syncwarp();
    if (threadIdx.x % WARP == 0) {
        arrive(barrier);
    }
}

/* In shared memory. One thread deals, and `round` counts the block's items. */
struct WorkQueue {
    static constexpr int32_t NO_ITEM = -1;

    BufferBarriers barriers[2];
    int32_t items[2];

    DEVICE_INLINE void set_up(int taking_warps) {
        barriers[0].set_up(1, taking_warps);
        barriers[1].set_up(1, taking_warps);
    }

    /* If an item does not exist, nor may any later one. The last block to end clears the counters.
     */
    template <class Exists>
    DEVICE_INLINE int32_t deal(WorkCounters *counters, uint32_t round, Exists exists) {
        int32_t item = round == 0 ? blockIdx.x : gridDim.x + atomicAdd(&counters->dealt, 1);
        if (!exists(item)) {
            item = NO_ITEM;
            __threadfence();
            if (atomicInc(&counters->ended, gridDim.x - 1) == gridDim.x - 1) {
                atomicExch(&counters->dealt, 0);
            }
        }
        barriers[round % 2].await_empty(round / 2);
        items[round % 2] = item;
        arrive(&barriers[round % 2].full);
        return item;
    }

    /* By a whole warp. */
    DEVICE_INLINE int32_t take(uint32_t round) {
        barriers[round % 2].await_full(round / 2);
        const int32_t item = __shfl_sync(ALL_LANES, items[round % 2], 0);
        arrive_as_warp(&barriers[round % 2].empty);
        return item;
    }
};

} // namespace gpu

#endif
