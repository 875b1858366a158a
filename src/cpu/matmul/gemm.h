/* A Matrix as packed panels, and the GEMM with it. */
#ifndef LLMBATCH_CPU_MATMUL_GEMM_H
#define LLMBATCH_CPU_MATMUL_GEMM_H

#include "../runtime/device.h"

/* Rows are kept in panels of PANEL_WIDTH, each transposed, so that a GEMM reads the whole
 * matrix in the order of its addresses. Zeros fill the last panel. */
struct Matrix {
    int64_t rows, columns;
    MatrixUse use;
    NumberType type;
    Fp8Scales fp8;               /* for TYPE_FLOAT8 */
    bool is_mxfp4;               /* `panels` then holds a PanelBlock for each [panel, block] */
    _Alignas(128) char panels[]; /* [panel, column, panel_slot()] */
};

/* One MXFP4 block of each row of a panel. */
typedef struct {
    uint8_t codes[MXFP4_CODE_BYTES][PANEL_WIDTH];
    uint8_t exponents[PANEL_WIDTH];
} PanelBlock;

/* The offset in `panels` of the PanelBlock that holds an element. */
static inline int64_t matrix_block_offset(const Matrix *matrix, int64_t row, int64_t column) {
    return (row / PANEL_WIDTH * matrix->columns + column) / MXFP4_BLOCK *
           (int64_t)sizeof(PanelBlock);
}

/* The offset in `panels` of an element. */
static inline int64_t matrix_offset(const Matrix *matrix, int64_t row, int64_t column) {
    int64_t panel_row = row / PANEL_WIDTH * matrix->columns + column;
    int64_t slot = panel_slot(matrix->type, row % PANEL_WIDTH);
    return (panel_row * PANEL_WIDTH + slot) * number_type_size(matrix->type);
}

/* The scales of an FP8 matrix's tiles along a row. */
static inline const float *matrix_row_scales(const Matrix *matrix, int64_t row) {
    const Fp8Scales *fp8 = &matrix->fp8;
    return fp8->scales + row / fp8->tile_rows * divide_up(matrix->columns, fp8->tile_columns);
}

/* Where the columns from `column` up to `end` stop sharing a scale. */
static inline int64_t matrix_tile_end(const Matrix *matrix, int64_t column, int64_t end) {
    int64_t tile_end = round_up(column + 1, matrix->fp8.tile_columns);
    return MIN(tile_end, end);
}

Matrix *cpu_matrix_create(Device *device, const MatrixSpec *spec);
void cpu_matrix_write(Device *device, Matrix *matrix, int64_t first_row, const WeightSlice *slice);
void cpu_matrix_read_row(const Matrix *matrix, int64_t row, float *values);

/* A GEMM's input is first packed as [depth / PACK_DEPTH, rows, PACK_STRIDE]. The floats of that: */
static inline int64_t cpu_packed_count(int64_t rows, int64_t depth) {
    return divide_up(depth, PACK_DEPTH) * rows * PACK_STRIDE;
}

void cpu_pack_row(float *packed, int64_t rows, int64_t row, const float *values, int64_t depth);

/* output = input * weights', for at most CHUNK_ROWS that lie packed in the device's workspace. */
void cpu_gemm_packed(Device *device, int64_t rows, const Matrix *weights, float *output,
                     int64_t output_stride);

/* The same with only `count` of the weights' rows, from the first of a panel on. */
void cpu_gemm_packed_part(Device *device, int64_t rows, const Matrix *weights, int64_t first,
                          int64_t count, float *output, int64_t output_stride);

/* The whole GEMM for any number of rows, with neither input nor output padded. */
void cpu_gemm(Device *device, const float *input, int64_t rows, const Matrix *weights,
              float *output);

#endif
