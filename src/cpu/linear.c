/* The matrix product. An output is the sum, in order, of chains of STAGE_DEPTH multiply-adds, and
 * one thread makes all of it, so its bits depend on its own row and weights alone. */
#include "llmbatch/base/pulse.h"
#include "matrix.h"

enum {
    /* A task's rows stay in the second-level cache while its panels stream past. */
    TASK_ROWS = 96,
    TASKS_PER_THREAD = 8,
    MAX_TASK_PANELS = 16,
    STAGING_ROWS = 16,
    PREFETCH_BYTES = 4096,
};

typedef struct {
    float *staged;
    const float *input;
    int64_t rows, depth;
} Staging;

typedef struct {
    const Device *device;
    const Matrix *weights;
    int64_t first_output, outputs; /* among the weights' rows */
    int64_t rows;
    float *output;
    int64_t output_stride;
    int64_t task_columns, tasks_across;
} Product;

void cpu_stage_row(float *staged, int64_t rows, int64_t row, const float *values, int64_t depth) {
    for (int64_t k = 0; k < depth; k += STAGE_DEPTH) {
        memcpy(staged + cpu_staged_count(rows, k) + row * STAGE_STRIDE, values + k,
               (size_t)MIN(STAGE_DEPTH, depth - k) * sizeof *values);
    }
}

static void stage_rows(void *context, int64_t task, int thread) {
    (void)thread;
    const Staging *staging = context;
    int64_t end = MIN((task + 1) * STAGING_ROWS, staging->rows);
    for (int64_t row = task * STAGING_ROWS; row < end; row++) {
        cpu_stage_row(staging->staged, staging->rows, row, staging->input + row * staging->depth,
                      staging->depth);
    }
}

/* `depth` columns of the FP8 panel that starts at `first_row`, from `first` on. */
static void widen_panel(const Product *product, int64_t first_row, int64_t first, int64_t depth,
                        float *widened) {
    const Matrix *weights = product->weights;
    for (int64_t column = first; column < first + depth;) {
        int64_t end = matrix_tile_end(weights, column, first + depth);
        float scales[PANEL_WIDTH] = {0};
        for (int64_t i = 0; i < MIN(PANEL_WIDTH, weights->rows - first_row); i++) {
            scales[i] =
                matrix_row_scales(weights, first_row + i)[column / weights->fp8.tile_columns];
        }
        const char *bytes = weights->panels + matrix_offset(weights, first_row, column);
        product->device->kernels->widen(widened + (column - first) * PANEL_WIDTH,
                                        (const uint8_t *)bytes, scales, end - column);
        column = end;
    }
}

static void multiply_panel(const Product *product, int64_t first_row, int64_t rows,
                           int64_t column) {
    const Matrix *weights = product->weights;
    const float *staged = product->device->work.staged + first_row * STAGE_STRIDE;
    float *output = product->output + first_row * product->output_stride + column;
    /* The last panel may reach past the end of an output row. */
    _Alignas(64) float overhang[TASK_ROWS][PANEL_WIDTH];
    _Alignas(64) float widened[STAGE_DEPTH * PANEL_WIDTH];
    bool fits = column + PANEL_WIDTH <= product->outputs;
    for (int64_t k = 0; k < weights->columns; k += STAGE_DEPTH) {
        const char *panel =
            weights->panels + matrix_offset(weights, product->first_output + column, k);
        PanelProduct part = {.input = staged + cpu_staged_count(product->rows, k),
                             .rows = rows,
                             .depth = MIN(STAGE_DEPTH, weights->columns - k),
                             .weights = panel,
                             .type = weights->type,
                             .weight_stride = PANEL_WIDTH,
                             .output = fits ? output : overhang[0],
                             .output_stride = fits ? product->output_stride : PANEL_WIDTH,
                             .accumulate = k > 0,
                             .upcoming = panel + PREFETCH_BYTES};
        if (weights->type == TYPE_FLOAT8) {
            widen_panel(product, product->first_output + column, k, part.depth, widened);
            part.weights = widened;
            part.type = TYPE_FLOAT32;
        }
        product->device->kernels->multiply(&part);
    }
    for (int64_t row = 0; !fits && row < rows; row++) {
        memcpy(output + row * product->output_stride, overhang[row],
               (size_t)(product->outputs - column) * sizeof *output);
    }
}

static void multiply_task(void *context, int64_t task, int thread) {
    (void)thread;
    const Product *product = context;
    int64_t first_row = task / product->tasks_across * TASK_ROWS;
    int64_t rows = MIN(TASK_ROWS, product->rows - first_row);
    int64_t column = task % product->tasks_across * product->task_columns;
    int64_t end = MIN(column + product->task_columns, product->outputs);
    for (; column < end; column += PANEL_WIDTH) {
        multiply_panel(product, first_row, rows, column);
    }
}

void cpu_multiply_staged_part(Device *device, int64_t rows, const Matrix *weights, int64_t first,
                              int64_t count, float *output, int64_t output_stride) {
    REQUIRE(first % PANEL_WIDTH == 0 && first + count <= weights->rows);
    int64_t tasks_down = divide_up(rows, TASK_ROWS);
    int64_t tasks_wanted = (int64_t)thread_pool_size(device->pool) * TASKS_PER_THREAD;
    int64_t panels = divide_up(divide_up(count, PANEL_WIDTH) * tasks_down, tasks_wanted);
    Product product = {.device = device,
                       .weights = weights,
                       .first_output = first,
                       .outputs = count,
                       .rows = rows,
                       .output_stride = output_stride,
                       .task_columns = MIN(panels, MAX_TASK_PANELS) * PANEL_WIDTH};
    product.output = output;
    product.tasks_across = divide_up(count, product.task_columns);
    thread_pool_run(device->pool, tasks_down * product.tasks_across, multiply_task, &product);
    pulse_beat(); /* a large model's step may outlast the job's time limit */
}

void cpu_multiply_staged(Device *device, int64_t rows, const Matrix *weights, float *output,
                         int64_t output_stride) {
    cpu_multiply_staged_part(device, rows, weights, 0, weights->rows, output, output_stride);
}

void cpu_multiply(Device *device, const float *input, int64_t rows, const Matrix *weights,
                  float *output) {
    for (int64_t first = 0; first < rows; first += CHUNK_ROWS) {
        Staging staging = {device->work.staged, input + first * weights->columns,
                           MIN(CHUNK_ROWS, rows - first), weights->columns};
        thread_pool_run(device->pool, divide_up(staging.rows, STAGING_ROWS), stage_rows, &staging);
        cpu_multiply_staged(device, staging.rows, weights, output + first * weights->rows,
                            weights->rows);
    }
}

void cpu_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                void *output) {
    REQUIRE(weights->use == USE_LINEAR);
    cpu_multiply(device, input, step->host->token_count, weights, output);
}
