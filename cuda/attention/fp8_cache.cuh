/* One head's or one slice's part of a block of an FP8 KV cache: the keys' bytes, the values' bytes,
 * and then a multiplier for each key and each value. Kernels widen the bytes to the activation
 * type, which is exact, and go on as with a 16-bit cache.
 *
 * The bytes lie as [8 tokens][chunk][token][16], so every 128 of them are one matrix for ldmatrix,
 * and need no swizzle. In chunk c the even bytes are the head's columns from 8 c, and the odd bytes
 * those half a head further. Both before and after ldmatrix transposes, a word's even bytes are
 * then one register of an MMA's operand, and its odd bytes another. */
#ifndef LLMBATCH_CUDA_ATTENTION_FP8_CACHE_CUH
#define LLMBATCH_CUDA_ATTENTION_FP8_CACHE_CUH

#include "../common/shared_rows.cuh"
#include "kv_cache.cuh"

namespace gpu {

template <int HEAD_SIZE> struct Fp8Block {
    static constexpr int CHUNKS = HEAD_SIZE / CHUNK_BYTES;
    static constexpr int MATRIX_BYTES = 8 * CHUNK_BYTES; /* from one chunk of a token to its next */
    static constexpr int PART_BYTES = BLOCK_TOKENS * HEAD_SIZE;
    static constexpr int BYTES = 2 * (PART_BYTES + BLOCK_TOKENS * FP8_CACHE_SCALE_BYTES);

    char *start;

    template <class LayerHeads>
    DEVICE_INLINE Fp8Block(const LayerHeads &heads, int64_t block, int kv_slice)
        : start(reinterpret_cast<char *>(heads.cache) + block * heads.block_stride +
                kv_slice * BYTES) {
        static_assert(LayerHeads::SLICE == HEAD_SIZE);
    }

    DEVICE_INLINE char *chunk(CachePart part, uint32_t token, uint32_t index) const {
        return start + (part * PART_BYTES + (token / 8 * CHUNKS + index) * MATRIX_BYTES +
                        token % 8 * CHUNK_BYTES);
    }

    DEVICE_INLINE uint16_t *multiplier(CachePart part, uint32_t token) const {
        return reinterpret_cast<uint16_t *>(start + 2 * PART_BYTES) + (part * BLOCK_TOKENS + token);
    }
};

/* Widening moves a byte's fields to their places in T and leaves the exponent's bias as it was.
 * The multiplier, a T, makes up for that and applies the scale. */
template <class T> DEVICE_INLINE uint16_t fp8_multiplier(float scale) {
    return uint16_t(pack_pair<T>(scale * (IS_BFLOAT16<T> ? 0x1p120F : 0x1p8F), 0));
}

DEVICE_INLINE uint32_t in_both_halves(uint32_t half) {
    return half * 0x10001U;
}

/* A word's even bytes, or its odd ones, as a pair of T. Every byte gives a finite number, so one
 * that is stale needs only a multiplier of 0. */
template <class T> DEVICE_INLINE uint32_t widen_pair(uint32_t word, int odd, uint32_t multipliers) {
    using Pair = std::conditional_t<IS_BFLOAT16<T>, __nv_bfloat162, __half2>;
    uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "r"(odd ? 0xb391 : 0xa280));
    uint32_t bits =
        IS_BFLOAT16<T> ? sign_extended << 4 & 0x87f087f0U : sign_extended << 7 & 0xbf80bf80U;
    Pair pair, factors;
    memcpy(&pair, &bits, sizeof bits);
    memcpy(&factors, &multipliers, sizeof multipliers);
    pair = __hmul2(pair, factors);
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

/* Stores a token's chunk in shared memory, as the two chunks of T that it holds. */
template <class T>
DEVICE_INLINE void widen_chunk(uint4 bytes, uint32_t multiplier, uint32_t to_even,
                               uint32_t to_odd) {
    const uint32_t both = in_both_halves(multiplier);
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(odd ? to_odd : to_even),
                     "r"(widen_pair<T>(bytes.x, odd, both)), "r"(widen_pair<T>(bytes.y, odd, both)),
                     "r"(widen_pair<T>(bytes.z, odd, both)), "r"(widen_pair<T>(bytes.w, odd, both))
                     : "memory");
    }
}

} // namespace gpu

#endif
