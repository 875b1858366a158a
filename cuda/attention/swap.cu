/* Swaps blocks of the KV cache with pinned host memory, which the kernel reads or writes directly
 * over the bus. A thread block copies one piece of one cache block, in 16-byte vectors. One launch
 * takes the place of a cudaMemcpyAsync for each block, which would fill the launch queue. */
#include "../common/kernel.cuh"

namespace gpu {

constexpr int THREADS = 256;
constexpr int THREAD_VECTORS = 4; /* loads in flight, to cover the bus's latency */
constexpr int LAUNCH_MOVES = 448; /* they travel in the launch's 4 KiB of arguments */

struct Moves {
    BlockMove of[LAUNCH_MOVES];
};

static __global__ void __launch_bounds__(THREADS)
    copy_blocks(uint4 *cache, uint4 *swap, int block_vectors, bool is_inward,
                const __grid_constant__ Moves moves) {
    BlockMove move = moves.of[blockIdx.x];
    uint4 *cached = cache + int64_t{move.cache_block} * block_vectors;
    uint4 *swapped = swap + int64_t{move.swap_block} * block_vectors;
    const uint4 *from = is_inward ? swapped : cached;
    uint4 *to = is_inward ? cached : swapped;
    int first = blockIdx.y * THREADS * THREAD_VECTORS + threadIdx.x;
    uint4 vectors[THREAD_VECTORS];
#pragma unroll
    for (int i = 0; i < THREAD_VECTORS; i++) {
        if (first + i * THREADS < block_vectors) {
            vectors[i] = __ldcv(from + first + i * THREADS); /* the host's is not to be cached */
        }
    }
#pragma unroll
    for (int i = 0; i < THREAD_VECTORS; i++) {
        if (first + i * THREADS < block_vectors) {
            to[first + i * THREADS] = vectors[i];
        }
    }
}

void swap_blocks(Device *device, const BlockSwap *swap) {
    int block_vectors = int(swap->block_bytes / sizeof(uint4));
    int pieces = int(divide_up(block_vectors, THREADS * THREAD_VECTORS));
    for (int32_t first = 0; first < swap->count; first += LAUNCH_MOVES) {
        int32_t count = MIN(swap->count - first, LAUNCH_MOVES);
        Moves moves = {};
        memcpy(moves.of, swap->moves + first, count * sizeof(BlockMove));
        launch(device, copy_blocks, {count, THREADS, 0, pieces}, static_cast<uint4 *>(swap->cache),
               static_cast<uint4 *>(swap->swap), block_vectors, swap->is_inward, moves);
    }
}

void *allocate_swap(Device *device, int64_t bytes) {
    BlockMove move = {};
    BlockSwap swap = {};
    swap.moves = &move;
    swap.count = 1;
    rehearse(device, [&] { swap_blocks(device, &swap); });
    return allocate_pinned(device, bytes);
}

} // namespace gpu
