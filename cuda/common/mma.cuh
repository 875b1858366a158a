/* One warp's GEMM with mma.sync (m16n8k16), of operands that ldmatrix reads from SharedRows.
 *
 * The accumulator fragment. A 16 x 8 tile of sums is `float sum[4]` in each lane. Below, Lk:i is
 * sum[i] of lane k:
 *
 *     column      0      1      2      3    ...    6      7
 *     row 0     L0:0   L0:1   L1:0   L1:1   ...  L3:0   L3:1
 *     row 1     L4:0   L4:1   L5:0   L5:1   ...  L7:0   L7:1
 *      ...
 *     row 7    L28:0  L28:1  L29:0  L29:1   ... L31:0  L31:1
 *     row 8     L0:2   L0:3   L1:2   L1:3   ...  L3:2   L3:3
 *      ...
 *     row 15   L28:2  L28:3  L29:2  L29:3   ... L31:2  L31:3
 *
 * So sum[i] is in row lane / 4 + i / 2 * 8 and column lane % 4 * 2 + i % 2, and four neighbouring
 * lanes hold a row between them. A wider tile is an array of these, sums[chunk][4], with a chunk
 * for every 8 columns. WGMMA gives each warp its 16 rows in the same form. */
#ifndef LLMBATCH_CUDA_COMMON_MMA_CUH
#define LLMBATCH_CUDA_COMMON_MMA_CUH

#include "shared_rows.cuh"

namespace gpu {

DEVICE_INLINE void load_fragments(uint32_t (&to)[4], uint32_t from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
}

DEVICE_INLINE void load_fragments_transposed(uint32_t (&to)[4], uint32_t from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
}

#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* sum[16, 8] += a[16, 16] * b[16, 8] */
template <class T>
DEVICE_INLINE void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (IS_BFLOAT16<T>) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
}
#undef MMA

/* sums[16 * ROW_TILES, 8 * CHUNKS] += left[16 * ROW_TILES, DEPTH] * right[8 * CHUNKS, DEPTH]' */
template <class T, int DEPTH, int ROW_TILES, int CHUNKS>
DEVICE_INLINE void warp_gemm(float (&sums)[ROW_TILES][CHUNKS][4], uint32_t left, uint32_t right) {
    using Rows = SharedRows<DEPTH>;
    const uint32_t lane = threadIdx.x % WARP;
    /* Lanes 8i to 8i + 7 give ldmatrix the rows of its i-th 8 x 8 matrix. The four go down and then
     * across the left operand, and across and then down the right. */
    uint32_t left_offset = Rows::offset(lane % 16, lane / 16);
    uint32_t right_offset = Rows::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int depth = 0; depth < DEPTH / 16; depth++) {
        uint32_t a[ROW_TILES][4];
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            load_fragments(a[tile], left + Rows::moved(left_offset, tile, depth));
        }
#pragma unroll
        for (int group = 0; group < CHUNKS / 2; group++) {
            uint32_t b[4];
            load_fragments(b, right + Rows::moved(right_offset, group, depth));
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++) {
                mma<T>(sums[tile][2 * group], a[tile], b[0], b[1]);
                mma<T>(sums[tile][2 * group + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

} // namespace gpu

#endif
