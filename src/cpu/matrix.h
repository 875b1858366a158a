/* Weights, and the product with them. */
#ifndef LLMBATCH_CPU_MATRIX_H
#define LLMBATCH_CPU_MATRIX_H

#include "device.h"

/* Rows are kept in panels of PANEL_WIDTH, each transposed, so that a product reads the whole
 * matrix in the order of its addresses. Zeros fill the last panel. */
struct Matrix {
    int64_t rows, columns;
    NumberType type;
    _Alignas(128) char panels[]; /* [panel, column, panel_slot()] */
};

/* The offset in `panels` of an element. */
static inline int64_t matrix_offset(const Matrix *matrix, int64_t row, int64_t column) {
    int64_t panel_row = row / PANEL_WIDTH * matrix->columns + column;
    int64_t slot = panel_slot(matrix->type, row % PANEL_WIDTH);
    return (panel_row * PANEL_WIDTH + slot) * number_type_size(matrix->type);
}

Matrix *cpu_matrix_create(Device *device, int64_t rows, int64_t columns, NumberType stored_type);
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

/* The same for any number of rows, with neither input nor output padded. */
void cpu_multiply(Device *device, const float *input, int64_t rows, const Matrix *weights,
                  float *output);

#endif
