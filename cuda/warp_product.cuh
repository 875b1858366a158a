/* One warp's products on tensor cores, of operands in SharedRows. */
#ifndef LLMBATCH_CUDA_WARP_PRODUCT_CUH
#define LLMBATCH_CUDA_WARP_PRODUCT_CUH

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

/* sum[16, 8] += a[16, 16] * b[16, 8]. Of `sum`, lane l has columns 2 * (l % 4) and the next, in
 * row l / 4 and then in row l / 4 + 8. */
template <class T>
DEVICE_INLINE void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (IS_BFLOAT16<T>) {
        MMA("bf16");
    } else {
        MMA("f16");
    }
}
#undef MMA

/* sums[16 * ROW_TILES, 8 * CHUNKS] += left[16 * ROW_TILES, DEPTH] * right[8 * CHUNKS, DEPTH]' */
template <class T, int DEPTH, int ROW_TILES, int CHUNKS>
DEVICE_INLINE void warp_multiply_add(float (&sums)[ROW_TILES][CHUNKS][4], uint32_t left,
                                     uint32_t right) {
    using Rows = SharedRows<DEPTH>;
    const uint32_t lane = threadIdx.x % WARP;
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
                multiply_add<T>(sums[tile][2 * group], a[tile], b[0], b[1]);
                multiply_add<T>(sums[tile][2 * group + 1], a[tile], b[2], b[3]);
            }
        }
    }
}

} // namespace gpu

#endif
