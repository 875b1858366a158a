/* Activations in shared memory, laid out for tensor cores, and the copies that bring them. */
#ifndef LLMBATCH_CUDA_SHARED_ROWS_CUH
#define LLMBATCH_CUDA_SHARED_ROWS_CUH

#include "kernel.cuh"

namespace gpu {

constexpr int MMA_ROWS = 16;
constexpr int CHUNK_BYTES = 16;

DEVICE_INLINE uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* Zeros come instead of a chunk that is not `wanted`, and it is not read. */
DEVICE_INLINE void copy_chunk_async(uint32_t to, const void *from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? CHUNK_BYTES : 0)
                 : "memory");
}

DEVICE_INLINE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int STILL_PENDING> DEVICE_INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

/* Rows of WIDTH activations. Each row's chunks are permuted by its number, so that the
 * same chunk of eight rows lies in eight different sets of banks. */
template <int WIDTH> struct SharedRows {
    static constexpr int CHUNKS = WIDTH / VECTOR_VALUES;
    static constexpr int ROW_BYTES = CHUNKS * CHUNK_BYTES;

    static DEVICE_INLINE uint32_t offset(uint32_t row, uint32_t chunk) {
        return row * ROW_BYTES + (chunk ^ row % 8) * CHUNK_BYTES;
    }

    /* offset(row + 16 * down, chunk + 2 * across) for chunk < 2, in a form where all but four
     * cases differ by constants. */
    static DEVICE_INLINE uint32_t moved(uint32_t offset, int down, int across) {
        return (offset ^ across % 4 * 2 * CHUNK_BYTES) + across / 4 * 8 * CHUNK_BYTES +
               down * MMA_ROWS * ROW_BYTES;
    }

    /* ROWS contiguous rows, by THREADS threads. Those from `valid` on may be NaN in the cache. */
    template <int ROWS, int THREADS>
    static DEVICE_INLINE void copy_async(uint32_t to, const void *from, int valid,
                                         uint32_t thread) {
        constexpr int STRIDE = THREADS / CHUNKS;
        uint32_t first_row = thread / CHUNKS;
#pragma unroll
        for (int row = 0; row < ROWS; row += STRIDE) {
            copy_chunk_async(
                to + offset(first_row + row % 8, thread % CHUNKS) + row / 8 * 8 * ROW_BYTES,
                static_cast<const char *>(from) + thread * CHUNK_BYTES + row * ROW_BYTES,
                int(first_row) < valid - row);
        }
    }
};

} // namespace gpu

#endif
