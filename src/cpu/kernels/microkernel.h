/* The GEMM's microkernel. It keeps TILE_ROWS rows by two vectors of sums in registers, and for each
 * k broadcasts a row's input against a panel's weights, which it converts to float32 as it loads
 * them. Each lane holds one output, so lanes never add to each other. */
#ifndef LLMBATCH_CPU_KERNELS_MICROKERNEL_H
#define LLMBATCH_CPU_KERNELS_MICROKERNEL_H

#include "vector.h"

enum { HALF_PANEL = PANEL_WIDTH / 2 };

/* The weights of the outputs from `lane` on, and of those half a panel further. */
typedef struct {
    Floats low, high;
} Halves;

INLINE Halves load_weights(const void *panel_row, NumberType type, int64_t lane) {
    if (type == TYPE_BFLOAT16) {
        Words pairs = (Words)load((const uint32_t *)panel_row + lane);
        return (Halves){(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000U)};
    }
    if (type == TYPE_FLOAT16) {
        const uint16_t *halves = (const uint16_t *)panel_row + lane;
        return (Halves){load_float16(halves), load_float16(halves + HALF_PANEL)};
    }
    const float *floats = (const float *)panel_row + lane;
    return (Halves){load(floats), load(floats + HALF_PANEL)};
}

/* `rows` and `type` are constants wherever this is inlined, which keeps the sums in registers. */
INLINE void multiply_tile(const PanelGemm *gemm, NumberType type, int64_t first_row, int64_t rows,
                          int64_t lane) {
    Floats low[TILE_ROWS];
    Floats high[TILE_ROWS];
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        low[row] = high[row] = splat(0);
    }
    const float *input = gemm->input + first_row * PACK_STRIDE;
    const char *panel_row = gemm->weights;
    int64_t row_bytes = gemm->weight_stride * number_type_size(type);
    for (int64_t k = 0; k < gemm->depth; k++, panel_row += row_bytes) {
        const char *upcoming =
            (const char *)gemm->upcoming + k * PANEL_WIDTH * number_type_size(type);
        __builtin_prefetch(upcoming, 0, 2);
        if (type == TYPE_FLOAT32) {
            __builtin_prefetch(upcoming + HALF_PANEL * sizeof(float), 0, 2);
        }
        Halves weights = load_weights(panel_row, type, lane);
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            Floats value = splat(input[row * PACK_STRIDE + k]);
            low[row] = multiply_add(value, weights.low, low[row]);
            high[row] = multiply_add(value, weights.high, high[row]);
        }
    }
    float *output = gemm->output + first_row * gemm->output_stride + lane;
    int64_t stride = gemm->output_stride;
    bool accumulate = gemm->accumulate;
    UNROLLED
    for (int64_t row = 0; row < rows; row++, output += stride) {
        store(output, accumulate ? load(output) + low[row] : low[row]);
        store(output + HALF_PANEL, accumulate ? load(output + HALF_PANEL) + high[row] : high[row]);
    }
}

/* Does all the tiles of `rows` that fit from `row` on, and returns the first row left. */
INLINE int64_t multiply_tiles(const PanelGemm *gemm, NumberType type, int64_t row, int64_t rows) {
    for (; row + rows <= gemm->rows; row += rows) {
        for (int64_t lane = 0; lane < HALF_PANEL; lane += LANES) {
            multiply_tile(gemm, type, row, rows, lane);
        }
    }
    return row;
}

INLINE void multiply_as(const PanelGemm *gemm, NumberType type) {
    int64_t row = multiply_tiles(gemm, type, 0, TILE_ROWS);
    row = multiply_tiles(gemm, type, row, TILE_ROWS * 2 / 3);
    if (TILE_ROWS > 6) {
        row = multiply_tiles(gemm, type, row, 4);
    }
    row = multiply_tiles(gemm, type, row, 3);
    row = multiply_tiles(gemm, type, row, 2);
    multiply_tiles(gemm, type, row, 1);
}

/* E4M3 to float32. A normal number's bits move into place and gain the difference of the exponents'
 * biases, 120; NaN's comparison sets every bit. Subnormals are converted from integers, because a
 * subnormal operand costs a hundred cycles. */
INLINE Floats load_float8(const uint8_t *from) {
    Integers bytes = load_bytes(from);
    Integers magnitudes = bytes & 0x7f;
    Floats subnormal = __builtin_convertvector(magnitudes, Floats) * 0x1p-9F;
    Integers normal = ((magnitudes << 20) + (120 << 23)) | (magnitudes == 0x7f);
    Words values = (Words)choose(magnitudes < 8, subnormal, (Floats)normal);
    return (Floats)(values | (Words)(bytes & 0x80) << 24);
}

KERNEL void dequantize(float *weights, const uint8_t *bytes, const float *scales, int64_t depth) {
    for (int64_t k = 0; k < depth; k++, weights += PANEL_WIDTH, bytes += PANEL_WIDTH) {
        UNROLLED
        for (int64_t lane = 0; lane < PANEL_WIDTH; lane += LANES) {
            store(weights + lane, load_float8(bytes + lane) * load(scales + lane));
        }
    }
}

KERNEL void microkernel(const PanelGemm *gemm) {
    if (gemm->type == TYPE_BFLOAT16) {
        multiply_as(gemm, TYPE_BFLOAT16);
    } else if (gemm->type == TYPE_FLOAT16) {
        multiply_as(gemm, TYPE_FLOAT16);
    } else {
        multiply_as(gemm, TYPE_FLOAT32);
    }
}

#endif
