/* The two operations that write the residual stream, and then its norm. */
#include "matrix.h"
#include "rows.h"

typedef struct {
    const Device *device;
    const DeviceStep *step;
    const ResidualNorm *stream;
    const Matrix *table;
    const float *addend, *bias; /* either may be NULL */
} Update;

static void look_up(void *context, int64_t token, int thread) {
    (void)thread;
    const Update *update = context;
    const Device *device = update->device;
    float *residual = update->stream->residual + token * device->geometry.hidden_size;
    int32_t row = update->step->ids[token] - device->first_id;
    if (row >= 0 && row < device->id_count) {
        cpu_matrix_read_row(update->table, row, residual);
    } else {
        memset(residual, 0, (size_t)device->geometry.hidden_size * sizeof *residual);
    }
}

static void add_and_norm(void *context, int64_t token, int thread) {
    (void)thread;
    const Update *update = context;
    const ResidualNorm *stream = update->stream;
    int64_t size = update->device->geometry.hidden_size;
    float *residual = stream->residual + token * size;
    row_add(residual, update->addend ? update->addend + token * size : NULL, size);
    row_add(residual, update->bias, size);
    row_norm((float *)stream->normed + token * size, residual, stream->norm_weight, size,
             stream->epsilon);
}

void cpu_embed_norm(Device *device, const DeviceStep *step, const Matrix *table,
                    const ResidualNorm *stream) {
    int64_t tokens = step->host->token_count;
    Update update = {.device = device, .step = step, .stream = stream, .table = table};
    thread_pool_run(device->pool, tokens, look_up, &update);
    group_sum_floats(device->group, stream->residual,
                     (size_t)(tokens * device->geometry.hidden_size));
    thread_pool_run(device->pool, tokens, add_and_norm, &update);
}

void cpu_linear_add_norm(Device *device, const DeviceStep *step, const void *input,
                         const Matrix *weights, const float *bias, const ResidualNorm *stream) {
    int64_t tokens = step->host->token_count;
    float *product = device->work.product;
    cpu_multiply(device, input, tokens, weights, product);
    group_sum_floats(device->group, product, (size_t)(tokens * device->geometry.hidden_size));
    Update update = {.device = device, .stream = stream, .addend = product, .bias = bias};
    thread_pool_run(device->pool, tokens, add_and_norm, &update);
}
