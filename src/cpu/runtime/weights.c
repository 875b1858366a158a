/* Creates a Matrix, packs weights into its panels, and reads rows back out for the embedding. */
#include "../matmul/gemm.h"

#include "llmbatch/base/random.h"

/* The columns that are converted at a time. A panel's part of them fits the first-level cache. */
enum { RUN_COLUMNS = 128 };

typedef struct {
    Matrix *matrix;
    int64_t first_row;
    const WeightSlice *slice;
} Writing;

static Fp8Scales keep_scales(Device *device, const MatrixSpec *spec) {
    Fp8Scales kept = spec->scales;
    int64_t bytes = divide_up(spec->rows, kept.tile_rows) *
                    divide_up(spec->columns, kept.tile_columns) * (int64_t)sizeof(float);
    float *scales = cpu_allocate(device, bytes);
    kept.scales = scales ? memcpy(scales, spec->scales.scales, (size_t)bytes) : NULL;
    return kept;
}

Matrix *cpu_matrix_create(Device *device, const MatrixSpec *spec) {
    int64_t values = round_up(spec->rows, PANEL_WIDTH) * spec->columns;
    int64_t bytes = spec->is_mxfp4 ? mxfp4_bytes(values) : values * number_type_size(spec->type);
    Matrix *matrix = cpu_allocate(device, (int64_t)sizeof(Matrix) + bytes);
    if (!matrix) {
        return NULL;
    }
    matrix->rows = spec->rows;
    matrix->columns = spec->columns;
    matrix->use = spec->use;
    matrix->type = spec->type;
    matrix->is_mxfp4 = spec->is_mxfp4;
    if (spec->type == TYPE_FLOAT8) {
        matrix->fp8 = keep_scales(device, spec);
    }
    return matrix;
}

/* Copies `count` numbers; the steps between them are in numbers too. */
static void copy_strided(char *to, int64_t to_step, const char *from, int64_t from_step,
                         int64_t count, NumberType type) {
    if (type == TYPE_FLOAT32) {
        for (int64_t i = 0; i < count; i++) {
            memcpy(to + i * to_step * 4, from + i * from_step * 4, 4);
        }
    } else if (type == TYPE_FLOAT8) {
        for (int64_t i = 0; i < count; i++) {
            to[i * to_step] = from[i * from_step];
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            memcpy(to + i * to_step * 2, from + i * from_step * 2, 2);
        }
    }
}

static void divide_by_scales(const Matrix *matrix, int64_t row, int64_t first, int64_t count,
                             float *values) {
    const float *scales = matrix_row_scales(matrix, row);
    for (int64_t column = first; column < first + count;) {
        float scale = scales[column / matrix->fp8.tile_columns];
        for (int64_t end = matrix_tile_end(matrix, column, first + count); column < end; column++) {
            values[column - first] /= scale;
        }
    }
}

/* What the matrix keeps from (row, column) on: in the slice, or else converted into `storage`. */
static const char *read_run(const Writing *writing, int64_t row, int64_t column, int64_t count,
                            char *storage) {
    const WeightSlice *slice = writing->slice;
    NumberType type = writing->matrix->type;
    int64_t index = (row - writing->first_row) * slice->row_stride + column;
    float values[RUN_COLUMNS];
    if (slice->data) {
        const char *from = (const char *)slice->data + index * number_type_size(slice->type);
        if (slice->type == type) {
            return from;
        }
        numbers_to_float(values, from, slice->type, (size_t)count);
    } else {
        for (int64_t i = 0; i < count; i++) {
            values[i] =
                random_weight(slice->random_key, slice->random_start + (uint64_t)(index + i));
        }
    }
    if (type == TYPE_FLOAT8) {
        divide_by_scales(writing->matrix, row, column, count, values);
    }
    numbers_from_float(storage, type, values, (size_t)count);
    return storage;
}

static void write_blocks(const Writing *writing, int64_t row) {
    Matrix *matrix = writing->matrix;
    for (int64_t column = 0; column < writing->slice->columns; column += MXFP4_BLOCK) {
        Mxfp4Block block = weight_slice_block(writing->slice, row - writing->first_row, column);
        PanelBlock *to = (PanelBlock *)(matrix->panels + matrix_block_offset(matrix, row, column));
        for (int pair = 0; pair < MXFP4_CODE_BYTES; pair++) {
            to->codes[pair][row % PANEL_WIDTH] = block.codes[pair];
        }
        to->exponents[row % PANEL_WIDTH] = block.exponent;
    }
}

static void write_panel(void *context, int64_t task, int thread) {
    (void)thread;
    const Writing *writing = context;
    const WeightSlice *slice = writing->slice;
    Matrix *matrix = writing->matrix;
    int64_t panel_start = (writing->first_row / PANEL_WIDTH + task) * PANEL_WIDTH;
    int64_t first = MAX(panel_start, writing->first_row);
    int64_t end = MIN(panel_start + PANEL_WIDTH, writing->first_row + slice->rows);
    if (matrix->is_mxfp4) {
        for (int64_t row = first; row < end; row++) {
            write_blocks(writing, row);
        }
        return;
    }
    for (int64_t column = 0; column < slice->columns; column += RUN_COLUMNS) {
        int64_t count = MIN(RUN_COLUMNS, slice->columns - column);
        for (int64_t row = first; row < end; row++) {
            char storage[RUN_COLUMNS * sizeof(float)];
            copy_strided(matrix->panels + matrix_offset(matrix, row, column), PANEL_WIDTH,
                         read_run(writing, row, column, count, storage), 1, count, matrix->type);
        }
    }
}

void cpu_matrix_write(Device *device, Matrix *matrix, int64_t first_row, const WeightSlice *slice) {
    if (device->failed) {
        return;
    }
    REQUIRE(first_row + slice->rows <= matrix->rows && slice->columns <= matrix->columns);
    REQUIRE(slice->type != TYPE_FLOAT8 || matrix->type == TYPE_FLOAT8);
    Writing writing = {matrix, first_row, slice};
    int64_t panels = divide_up(first_row % PANEL_WIDTH + slice->rows, PANEL_WIDTH);
    thread_pool_run(device->pool, panels, write_panel, &writing);
}

void cpu_matrix_read_row(const Matrix *matrix, int64_t row, float *values) {
    for (int64_t column = 0; column < matrix->columns; column += RUN_COLUMNS) {
        char run[RUN_COLUMNS * sizeof(float)];
        int64_t count = MIN(RUN_COLUMNS, matrix->columns - column);
        copy_strided(run, 1, matrix->panels + matrix_offset(matrix, row, column), PANEL_WIDTH,
                     count, matrix->type);
        numbers_to_float(values + column, run, matrix->type, (size_t)count);
    }
}
