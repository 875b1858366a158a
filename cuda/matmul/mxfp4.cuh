/* An MXFP4 matrix on a GPU, and what its two GEMMs share.
 *
 * They compute the transposed product. The weights are the MMA's left operand, which comes from
 * registers, so they are widened there and never exist in memory as 16 bits. The input's rows are
 * the MMA's columns, of which it takes as few as eight, so an expert with few rows wastes little.
 *
 * A lane's fragments hold two rows of the weights, which are a couple: the gate and the up of one
 * output, or else two neighbouring outputs. The matrix lies as Mxfp4Fragments
 * [band of 32 couples][step of 64 columns][8 couples], so a band is one run of memory. */
#ifndef LLMBATCH_CUDA_MATMUL_MXFP4_CUH
#define LLMBATCH_CUDA_MATMUL_MXFP4_CUH

#include "gemm_tile.cuh"

namespace gpu {

constexpr int MXFP4_STEP = MXFP4_ALIGNMENT;
constexpr int MXFP4_STEP_BLOCKS = MXFP4_STEP / MXFP4_BLOCK;
constexpr int BAND_WARPS = 4;
constexpr int BAND_ROWS = BAND_WARPS * MMA_ROWS;

/* A code, placed as the low bits of a bfloat16's exponent and the top bit of its fraction, is worth
 * 2^-126 of its value. One multiplication cannot undo that and apply a scale above 2. So a widened
 * weight is 2^-32 of the true one, which is exact, and the sums make up for it. */
constexpr int WIDENED_SHIFT = 32;
constexpr float WIDENED_UNIT = 1ULL << WIDENED_SHIFT;

/* One warp's weights for one step. Both arrays end in [block][member of the couple]. */
struct alignas(16) Mxfp4Fragments {
    uint32_t codes[WARP][MXFP4_STEP_BLOCKS][2];
    uint8_t multipliers[MMA_ROWS / 2][MXFP4_STEP_BLOCKS][2]; /* a bfloat16's exponent */
};
static_assert(sizeof(Mxfp4Fragments) == MMA_ROWS * MXFP4_STEP_BLOCKS * sizeof(Mxfp4Block));

struct Mxfp4BandStep {
    Mxfp4Fragments of_warp[BAND_WARPS];
};

/* Of the band that starts at that row of the matrix, the first step. */
DEVICE_INLINE Mxfp4BandStep *mxfp4_band(const Matrix &matrix, int first_row) {
    return static_cast<Mxfp4BandStep *>(matrix.data) +
           int64_t(first_row / BAND_ROWS) * int(matrix.columns / MXFP4_STEP);
}

/* A lane's word has four pairs of one block: its i-th is columns 8 i + 2 (lane % 4) and the next,
 * one in each half. These are the bits in a half at which a code's sign and its magnitude lie. The
 * first two pairs need only one shift each to reach their places in a bfloat16. */
DEVICE_INLINE constexpr int sign_bit(int pair) {
    return pair == 0 ? 15 : pair == 1 ? 12 : pair == 2 ? 14 : 13;
}

DEVICE_INLINE constexpr int magnitude_bit(int pair) {
    return pair == 0 ? 6 : pair == 1 ? 3 : pair == 2 ? 0 : 9;
}

DEVICE_INLINE uint32_t pack_codes(const Mxfp4Block &block, int lane_in_four) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        uint32_t code = block.codes[i / 2 * 4 + lane_in_four] >> i % 2 * 4 & 0xf;
        word |= (code >> 3 << sign_bit(i / 2) | (code & 7) << magnitude_bit(i / 2)) << i % 2 * 16;
    }
    return word;
}

/* Scales above 2^33, which no model has, become infinite. */
DEVICE_INLINE uint8_t pack_exponent(uint8_t exponent) {
    return uint8_t(min(exponent + 126 - WIDENED_SHIFT, 255));
}

/* A lane's part of one Mxfp4Fragments. */
template <class T> struct LaneWeights {
    /* Float16 lacks the range for the shift, so it is undone at once. */
    static constexpr float SUM_UNIT = IS_BFLOAT16<T> ? WIDENED_UNIT : 1;

    uint4 codes;
    uint32_t multipliers[2]; /* for each member of the couple, those of both blocks */

    DEVICE_INLINE explicit LaneWeights(const Mxfp4Fragments &fragments) {
        constexpr uint32_t EXPONENTS = 0x7f807f80;
        const uint32_t lane = threadIdx.x % WARP;
        codes = *reinterpret_cast<const uint4 *>(fragments.codes[lane]);
        uint32_t bytes = *reinterpret_cast<const uint32_t *>(fragments.multipliers[lane / 4]);
        multipliers[0] = bytes << 7 & EXPONENTS;
        multipliers[1] = bytes >> 1 & EXPONENTS;
    }

    /* The left operands of a block's two MMAs. */
    DEVICE_INLINE void widen(int block, uint32_t (&operands)[2][4]) const {
        const uint32_t words[] = {block ? codes.z : codes.x, block ? codes.w : codes.y};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            __nv_bfloat162 both = as_pair(multipliers[i % 2]);
            operands[i / 4][i % 4] = widen_pair(
                words[i % 2], i / 2, block ? __high2bfloat162(both) : __low2bfloat162(both));
        }
    }

  private:
    static DEVICE_INLINE __nv_bfloat162 as_pair(uint32_t bits) {
        __nv_bfloat162 pair;
        memcpy(&pair, &bits, sizeof bits);
        return pair;
    }

    static DEVICE_INLINE uint32_t widen_pair(uint32_t word, int pair, __nv_bfloat162 multiplier) {
        int up = magnitude_bit(0) - magnitude_bit(pair);
        uint32_t signs = word << (sign_bit(0) - sign_bit(pair));
        uint32_t magnitudes = up >= 0 ? word << up : word >> -up;
        uint32_t bits = (signs & 0x80008000U) | (magnitudes & 0x01c001c0U);
        __nv_bfloat162 product = __hmul2(as_pair(bits), multiplier);
        memcpy(&bits, &product, sizeof bits);
        if constexpr (IS_BFLOAT16<T>) {
            return bits;
        } else {
            float2 values = unpack_pair<__nv_bfloat16>(bits);
            return pack_pair<T>(values.x * WIDENED_UNIT, values.y * WIDENED_UNIT);
        }
    }
};

/* With an `if`, the compiler would branch around each value's arithmetic, and serialise it. */
template <class Stored> DEVICE_INLINE void store_if(bool is_wanted, Stored *to, Stored value) {
    if constexpr (sizeof value == 2) {
        asm volatile(
            "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.b16 [%1], %2; }" ::
                "r"(int(is_wanted)),
            "l"(to), "h"(value));
    } else {
        asm volatile(
            "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global.b32 [%1], %2; }" ::
                "r"(int(is_wanted)),
            "l"(to), "r"(value));
    }
}

/* The epilogue of one lane's couple. It is made before the main loop, which hides its loads. */
template <class T> struct CoupleEpilogue {
    int couple; /* within the expert */
    float2 bias = {0, 0};

    /* `first_row` is the warp's, within the expert, and may lie past its end. */
    DEVICE_INLINE CoupleEpilogue(const TiledGemm &gemm, const RowTile &rows, int first_row)
        : couple(first_row / 2 + threadIdx.x % WARP / 4) {
        if (gemm.bias && exists(gemm)) {
            const float *own = gemm.bias + rows.first_weight_row;
            bias = gemm.epilogue == Epilogue::GATED
                       ? float2{__ldg(own + couple), __ldg(own + gemm.outputs + couple)}
                       : float2{__ldg(own + 2 * couple), __ldg(own + 2 * couple + 1)};
        }
    }

    DEVICE_INLINE bool exists(const TiledGemm &gemm) const {
        return 2 * couple < gemm.weights.mxfp4_expert_rows;
    }

    template <int CHUNKS>
    DEVICE_INLINE void run(const TiledGemm &gemm, const RowTile &rows,
                           const float (&sums)[CHUNKS][4]) const {
        if (!exists(gemm)) {
            return;
        }
        if (gemm.epilogue == Epilogue::GATED) {
            store<uint16_t>(gemm, rows, sums, [](float g, float up) {
                return uint16_t(pack_pair<T>(clamped_gate(g, up), 0));
            });
        } else {
            store<uint32_t>(gemm, rows, sums,
                            [](float even, float odd) { return pack_pair<T>(even, odd); });
        }
    }

  private:
    /* Eight lanes store neighbours, and the next warp goes on, so L2 gets whole lines. */
    template <class Stored, int CHUNKS, class Finish>
    DEVICE_INLINE void store(const TiledGemm &gemm, const RowTile &rows,
                             const float (&sums)[CHUNKS][4], Finish finish) const {
        constexpr float UNIT = LaneWeights<T>::SUM_UNIT;
        const int stride = gemm.weights.mxfp4_expert_rows / 2;
        const int first = threadIdx.x % 4 * 2;
        const int count = rows.count - first;
        Stored *to =
            static_cast<Stored *>(gemm.output) + int64_t(rows.first + first) * stride + couple;
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; i++) {
            if (i % 8 == 0 && i / 2 * 8 >= rows.count) {
                break;
            }
            Stored value = finish(fmaf(sums[i / 2][i % 2], UNIT, bias.x),
                                  fmaf(sums[i / 2][2 + i % 2], UNIT, bias.y));
            store_if(i / 2 * 8 + i % 2 < count, to, value);
            to += i % 2 ? 7 * stride : stride;
        }
    }
};

} // namespace gpu

#endif
