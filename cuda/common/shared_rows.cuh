/* Swizzled tiles in shared memory for the tensor cores, and the cp.async copies that fill them. */
#ifndef LLMBATCH_CUDA_COMMON_SHARED_ROWS_CUH
#define LLMBATCH_CUDA_COMMON_SHARED_ROWS_CUH

#include "kernel.cuh"

namespace gpu {

constexpr int MMA_ROWS = 16;
constexpr int CHUNK_BYTES = 16;

DEVICE_INLINE uint32_t shared_address(const void *pointer) {
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* What is read ONCE is the first that L2 evicts, so that it leaves the activations, and the next
 * kernels' code, where they are. */
enum class Reading { AGAIN, ONCE };

DEVICE_INLINE uint64_t evict_first_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

/* Copies 16 bytes. If they are not `wanted`, it writes zeros and reads nothing. */
template <Reading READING = Reading::AGAIN>
DEVICE_INLINE void copy_chunk_async(uint32_t to, const void *from, bool wanted) {
    const int bytes = wanted ? CHUNK_BYTES : 0;
    if constexpr (READING == Reading::ONCE) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                     "l"(from), "r"(bytes), "l"(evict_first_policy())
                     : "memory");
    } else {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
    }
}

DEVICE_INLINE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int STILL_PENDING> DEVICE_INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

/* Rows of WIDTH activations, in chunks of 16 bytes, with the 128-byte XOR swizzle: chunk c of row r
 * lies at place c ^ (r % 8). So ldmatrix, which reads one chunk of each of eight rows, meets no
 * bank conflict. */
template <int WIDTH> struct SharedRows {
    static constexpr int CHUNKS = WIDTH / VECTOR_VALUES;
    static constexpr int ROW_BYTES = CHUNKS * CHUNK_BYTES;

    static DEVICE_INLINE uint32_t offset(uint32_t row, uint32_t chunk) {
        return row * ROW_BYTES + (chunk ^ row % 8) * CHUNK_BYTES;
    }

    /* From offset(row, chunk) with chunk < 2, gives offset(row + 16 * down, chunk + 2 * across).
     * Only the XOR needs a register, and it has four values; in an unrolled loop the rest becomes
     * an immediate of the load. */
    static DEVICE_INLINE uint32_t moved(uint32_t offset, int down, int across) {
        return (offset ^ across % 4 * 2 * CHUNK_BYTES) + across / 4 * 8 * CHUNK_BYTES +
               down * MMA_ROWS * ROW_BYTES;
    }

    /* THREADS threads copy ROWS contiguous rows. Those from `valid` on become zeros, since the KV
     * cache may hold NaN past a row's end. */
    template <int ROWS, int THREADS, Reading READING = Reading::AGAIN>
    static DEVICE_INLINE void copy_async(uint32_t to, const void *from, int valid,
                                         uint32_t thread) {
        constexpr int STRIDE = THREADS / CHUNKS;
        uint32_t first_row = thread / CHUNKS;
#pragma unroll
        for (int row = 0; row < ROWS; row += STRIDE) {
            copy_chunk_async<READING>(
                to + offset(first_row + row % 8, thread % CHUNKS) + row / 8 * 8 * ROW_BYTES,
                static_cast<const char *>(from) + thread * CHUNK_BYTES + row * ROW_BYTES,
                int(first_row) < valid - row);
        }
    }
};

} // namespace gpu

#endif
