/* Gated DeltaNet for given tokens, a chunk of BLOCK_TOKENS at a time on the tensor cores.
 *
 * Let S be a head's state before the chunk, b_i token i's strength, d_i the decay from the chunk's
 * start through token i, and d_ij = d_i / d_j. Token i adds k_i u_i' to the state, where
 *
 *     u_i    = b_i (v_i - d_i S' k_i - sum over j < i of d_ij (k_i . k_j) u_j)
 *     read_i = d_i S' q_i + sum over j <= i of d_ij (q_i . k_j) u_j
 *
 * The first is a triangular system, which is solved by forward substitution in strips of 16 tokens.
 * Two matrices of a chunk, its mixers, do not depend on S and are made for all chunks at once:
 *
 *     the solver   left of the diagonal strip, -d_ij (k_i . k_j); on it, the matrix that takes what
 *                  is then left in the brackets to u
 *     the reader   d_ij (q_i . k_j), for j <= i
 *
 * A token's row of both is as wide as a head. What lies right of the diagonal strip is never
 * written or read. Chunks lie at fixed positions of the row, so no bit depends on the step. */
#ifndef LLMBATCH_CUDA_RECURRENT_CHUNK_CUH
#define LLMBATCH_CUDA_RECURRENT_CHUNK_CUH

#include "../common/mma.cuh"
#include "delta_heads.cuh"

namespace gpu {

constexpr int CHUNK_TOKENS = BLOCK_TOKENS;
constexpr int STRIPS = CHUNK_TOKENS / MMA_ROWS;
static_assert(2 * CHUNK_TOKENS == HEAD);

/* A head's row for each token of a chunk, in shared memory. */
struct alignas(128) Tile {
    using Rows = SharedRows<HEAD>;

    char bytes[CHUNK_TOKENS * Rows::ROW_BYTES];

    template <class T> DEVICE_INLINE T *at(int row, int column) {
        return reinterpret_cast<T *>(bytes + Rows::offset(row, column / VECTOR_VALUES)) +
               column % VECTOR_VALUES;
    }

    template <class T> DEVICE_INLINE void store_pair(int row, int column, float low, float high) {
        *reinterpret_cast<uint32_t *>(at<T>(row, column)) = pack_pair<T>(low, high);
    }

    DEVICE_INLINE uint32_t address() const {
        return shared_address(bytes);
    }
};

/* The first strip of the mixers that has this column. */
DEVICE_INLINE int first_strip_with(int column) {
    return column % CHUNK_TOKENS / MMA_ROWS;
}

/* Without a branch, into which the compiler would move all that makes `value`. */
template <class T> DEVICE_INLINE void store_if(bool wanted, T *to, const Packed<T> &value) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n"
                 "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int(wanted)),
                 "l"(to), "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]),
                 "r"(value.words[3]));
}

} // namespace gpu

#endif
