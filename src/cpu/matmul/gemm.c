/* A cache-blocked GEMM with packed operands, in the manner of BLIS.
 *
 * The weights are packed once, at loading, into panels of PANEL_WIDTH rows, and stay in their
 * stored type. The input is packed for each call, PACK_DEPTH deep. A task takes TASK_ROWS rows
 * against a few panels. 16-bit weights are converted inside the microkernel, and FP8 and MXFP4 ones
 * a part of a panel at a time, so memory is read at the stored size.
 *
 * Batch invariance: an output is the sum, in order, of chains of PACK_DEPTH multiply-adds, and one
 * thread makes all of it, so its bits depend on its own row and weights alone. */
#include "gemm.h"
#include "llmbatch/base/pulse.h"

enum {
    /* A task's rows stay in the second-level cache while its panels stream past. */
    TASK_ROWS = 96,
    TASKS_PER_THREAD = 8,
    MAX_TASK_PANELS = 16,
    PACKING_ROWS = 16,
    PREFETCH_BYTES = 4096,
};

typedef struct {
    float *packed;
    const float *input;
    int64_t rows, depth;
} Packing;

typedef struct {
    const Device *device;
    const Matrix *weights;
    int64_t first_output, outputs; /* among the weights' rows */
    int64_t rows;
    float *output;
    int64_t output_stride;
    int64_t task_columns, tasks_across;
} Gemm;

void cpu_pack_row(float *packed, int64_t rows, int64_t row, const float *values, int64_t depth) {
    for (int64_t k = 0; k < depth; k += PACK_DEPTH) {
        memcpy(packed + cpu_packed_count(rows, k) + row * PACK_STRIDE, values + k,
               (size_t)MIN(PACK_DEPTH, depth - k) * sizeof *values);
    }
}

static void pack_rows(void *context, int64_t task, int thread) {
    (void)thread;
    const Packing *packing = context;
    int64_t end = MIN((task + 1) * PACKING_ROWS, packing->rows);
    for (int64_t row = task * PACKING_ROWS; row < end; row++) {
        cpu_pack_row(packing->packed, packing->rows, row, packing->input + row * packing->depth,
                     packing->depth);
    }
}

/* `depth` columns of the FP8 panel that starts at `first_row`, from `first` on. */
static void dequantize_panel(const Gemm *gemm, int64_t first_row, int64_t first, int64_t depth,
                             float *dequantized) {
    const Matrix *weights = gemm->weights;
    for (int64_t column = first; column < first + depth;) {
        int64_t end = matrix_tile_end(weights, column, first + depth);
        float scales[PANEL_WIDTH] = {0};
        for (int64_t i = 0; i < MIN(PANEL_WIDTH, weights->rows - first_row); i++) {
            scales[i] =
                matrix_row_scales(weights, first_row + i)[column / weights->fp8.tile_columns];
        }
        const char *bytes = weights->panels + matrix_offset(weights, first_row, column);
        gemm->device->kernels->dequantize(dequantized + (column - first) * PANEL_WIDTH,
                                          (const uint8_t *)bytes, scales, end - column);
        column = end;
    }
}

/* A code, moved to the same bits of an FP8 number, is worth 2^-6 of its value. */
static void dequantize_blocks(const Gemm *gemm, const PanelBlock *blocks, int64_t depth,
                              float *dequantized) {
    for (int64_t column = 0; column < depth; column += MXFP4_BLOCK) {
        const PanelBlock *block = &blocks[column / MXFP4_BLOCK];
        uint8_t bytes[MXFP4_CODE_BYTES][2][PANEL_WIDTH];
        float scales[PANEL_WIDTH];
        for (int pair = 0; pair < MXFP4_CODE_BYTES; pair++) {
            for (int row = 0; row < PANEL_WIDTH; row++) {
                uint8_t codes = block->codes[pair][row];
                bytes[pair][0][row] = (uint8_t)((codes & 0x08U) << 4 | (codes & 0x07U) << 2);
                bytes[pair][1][row] = (uint8_t)((codes & 0x80U) | (codes & 0x70U) >> 2);
            }
        }
        for (int row = 0; row < PANEL_WIDTH; row++) {
            scales[row] = 0x1p6F * mxfp4_scale(block->exponents[row]);
        }
        gemm->device->kernels->dequantize(dequantized + column * PANEL_WIDTH,
                                          (const uint8_t *)bytes, scales, MXFP4_BLOCK);
    }
}

static void multiply_panel(const Gemm *gemm, int64_t first_row, int64_t rows, int64_t column) {
    const Matrix *weights = gemm->weights;
    const float *packed = gemm->device->work.packed + first_row * PACK_STRIDE;
    float *output = gemm->output + first_row * gemm->output_stride + column;
    /* The last panel may reach past the end of an output row. */
    _Alignas(64) float overhang[TASK_ROWS][PANEL_WIDTH];
    _Alignas(64) float dequantized[PACK_DEPTH * PANEL_WIDTH];
    bool fits = column + PANEL_WIDTH <= gemm->outputs;
    for (int64_t k = 0; k < weights->columns; k += PACK_DEPTH) {
        int64_t row = gemm->first_output + column;
        const char *panel =
            weights->panels + (weights->is_mxfp4 ? matrix_block_offset(weights, row, k)
                                                 : matrix_offset(weights, row, k));
        PanelGemm part = {.input = packed + cpu_packed_count(gemm->rows, k),
                          .rows = rows,
                          .depth = MIN(PACK_DEPTH, weights->columns - k),
                          .weights = panel,
                          .type = weights->type,
                          .weight_stride = PANEL_WIDTH,
                          .output = fits ? output : overhang[0],
                          .output_stride = fits ? gemm->output_stride : PANEL_WIDTH,
                          .accumulate = k > 0,
                          .upcoming = panel + PREFETCH_BYTES};
        if (weights->is_mxfp4) {
            dequantize_blocks(gemm, (const PanelBlock *)panel, part.depth, dequantized);
        } else if (weights->type == TYPE_FLOAT8) {
            dequantize_panel(gemm, row, k, part.depth, dequantized);
        }
        if (weights->is_mxfp4 || weights->type == TYPE_FLOAT8) {
            part.weights = dequantized;
            part.type = TYPE_FLOAT32;
        }
        gemm->device->kernels->microkernel(&part);
    }
    for (int64_t row = 0; !fits && row < rows; row++) {
        memcpy(output + row * gemm->output_stride, overhang[row],
               (size_t)(gemm->outputs - column) * sizeof *output);
    }
}

static void gemm_task(void *context, int64_t task, int thread) {
    (void)thread;
    const Gemm *gemm = context;
    int64_t first_row = task / gemm->tasks_across * TASK_ROWS;
    int64_t rows = MIN(TASK_ROWS, gemm->rows - first_row);
    int64_t column = task % gemm->tasks_across * gemm->task_columns;
    int64_t end = MIN(column + gemm->task_columns, gemm->outputs);
    for (; column < end; column += PANEL_WIDTH) {
        multiply_panel(gemm, first_row, rows, column);
    }
}

void cpu_gemm_packed_part(Device *device, int64_t rows, const Matrix *weights, int64_t first,
                          int64_t count, float *output, int64_t output_stride) {
    REQUIRE(first % PANEL_WIDTH == 0 && first + count <= weights->rows);
    int64_t tasks_down = divide_up(rows, TASK_ROWS);
    int64_t tasks_wanted = (int64_t)thread_pool_size(device->pool) * TASKS_PER_THREAD;
    int64_t panels = divide_up(divide_up(count, PANEL_WIDTH) * tasks_down, tasks_wanted);
    Gemm gemm = {.device = device,
                 .weights = weights,
                 .first_output = first,
                 .outputs = count,
                 .rows = rows,
                 .output_stride = output_stride,
                 .task_columns = MIN(panels, MAX_TASK_PANELS) * PANEL_WIDTH};
    gemm.output = output;
    gemm.tasks_across = divide_up(count, gemm.task_columns);
    thread_pool_run(device->pool, tasks_down * gemm.tasks_across, gemm_task, &gemm);
    pulse_beat(); /* a large model's step may outlast the job's time limit */
}

void cpu_gemm_packed(Device *device, int64_t rows, const Matrix *weights, float *output,
                     int64_t output_stride) {
    cpu_gemm_packed_part(device, rows, weights, 0, weights->rows, output, output_stride);
}

void cpu_gemm(Device *device, const float *input, int64_t rows, const Matrix *weights,
              float *output) {
    for (int64_t first = 0; first < rows; first += CHUNK_ROWS) {
        Packing packing = {device->work.packed, input + first * weights->columns,
                           MIN(CHUNK_ROWS, rows - first), weights->columns};
        thread_pool_run(device->pool, divide_up(packing.rows, PACKING_ROWS), pack_rows, &packing);
        cpu_gemm_packed(device, packing.rows, weights, output + first * weights->rows,
                        weights->rows);
    }
}

void cpu_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                void *output) {
    REQUIRE(weights->use == USE_LINEAR);
    cpu_gemm(device, input, step->host->token_count, weights, output);
}
