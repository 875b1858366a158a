/* Weights, and the product with them. */
#ifndef LLMBATCH_CPU_MATRIX_H
#define LLMBATCH_CPU_MATRIX_H

#include "device.h"

/* Rows are kept in panels of PANEL_WIDTH, each transposed, so that a product reads the whole
 * matrix in the order of its addresses. Zeros fill the last panel. */
struct Matrix {
    int64_t rows, columns;
    MatrixUse use;
    NumberType type;
    Fp8Scales fp8;               /* for TYPE_FLOAT8 */
    _Alignas(128) char panels[]; /* [panel, column, panel_slot()] */
};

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

/* A product's input is first staged: copied to [depth / STAGE_DEPTH, rows, STAGE_STRIDE]. */
static inline int64_t cpu_staged_count(int64_t rows, int64_t depth) {
    return divide_up(depth, STAGE_DEPTH) * rows * STAGE_STRIDE;
}

void cpu_stage_row(float *staged, int64_t rows, int64_t row, const float *values, int64_t depth);

/* output = input * weights', for at most CHUNK_ROWS that the device's workspace has staged. */
void cpu_multiply_staged(Device *device, int64_t rows, const Matrix *weights, float *output,
                         int64_t output_stride);

/* The same with only `count` of the weights' rows, from the first of a panel on. */
void cpu_multiply_staged_part(Device *device, int64_t rows, const Matrix *weights, int64_t first,
                              int64_t count, float *output, int64_t output_stride);

/* The whole product for any number of rows, with neither input nor output padded. */
void cpu_multiply(Device *device, const float *input, int64_t rows, const Matrix *weights,
                  float *output);

#endif
