/* The fused residual add and RMSNorm, which ends the embedding and every sublayer. After the
 * shards' all-reduce, a task takes one token, so its row stays in the first-level cache from the
 * add to the norm. */
#include "../common/rows.h"
#include "../matmul/gemm.h"

typedef struct {
    const Device *device;
    const DeviceStep *step;
    const ResidualNorm *stream;
    const Matrix *table;
    float scale;       /* of the table's rows */
    float *addend;     /* NULL after a look-up */
    const float *bias; /* or NULL */
} Update;

/* The table is sharded by vocabulary. A shard writes zeros for a token that it lacks, so the
 * all-reduce leaves every token's row. */
static void look_up(void *context, int64_t token, int thread) {
    (void)thread;
    const Update *update = context;
    const Device *device = update->device;
    float *residual = update->stream->residual + token * device->blueprint.hidden_size;
    int32_t row = update->step->ids[token] - device->first_id;
    if (row >= 0 && row < device->id_count) {
        cpu_matrix_read_row(update->table, row, residual);

        for (int64_t i = 0; i < device->blueprint.hidden_size; i++) {
            residual[i] *= update->scale;
        }
    } else {
        memset(residual, 0, (size_t)device->blueprint.hidden_size * sizeof *residual);
    }
}

/* Of two sublayers side by side: the first keeps its addend, and the second takes it in. */
static void join_branches(const ResidualNorm *stream, float *addend, int64_t token, int64_t size) {
    float *branch = (float *)stream->branch + token * size;
    if (stream->sum_weight) {
        row_add(addend, branch, size);
        row_norm(addend, addend, stream->sum_weight, size, stream->epsilon);
    } else {
        memcpy(branch, addend, (size_t)size * sizeof *addend);
        memset(addend, 0, (size_t)size * sizeof *addend);
    }
}

static void add_and_norm(void *context, int64_t token, int thread) {
    (void)thread;
    const Update *update = context;
    const ResidualNorm *stream = update->stream;
    int64_t size = update->device->blueprint.hidden_size;
    float *residual = stream->residual + token * size;
    if (update->addend) {
        float *addend = update->addend + token * size;
        row_add(addend, update->bias, size);
        if (stream->addend_weight) {
            row_norm(addend, addend, stream->addend_weight, size, stream->epsilon);
        }
        if (stream->branch) {
            join_branches(stream, addend, token, size);
        }
        row_add(residual, addend, size);
        if (stream->residual_scale) {
            row_scale(residual, residual, *stream->residual_scale, NULL, size);
        }
    }
    float *normed = (float *)stream->normed + token * size;
    if (stream->norm_weight) {
        row_norm(normed, residual, stream->norm_weight, size, stream->epsilon);
    } else {
        memcpy(normed, residual, (size_t)size * sizeof *residual);
    }
}

void cpu_norm(Device *device, const DeviceStep *step, const ResidualNorm *stream) {
    Update update = {.device = device, .stream = stream};
    thread_pool_run(device->pool, step->host->token_count, add_and_norm, &update);
}

void cpu_embed_norm(Device *device, const DeviceStep *step, const Matrix *table, float scale,
                    const ResidualNorm *stream) {
    REQUIRE(table->use == USE_EMBEDDING || table->use == USE_HEAD);
    int64_t tokens = step->host->token_count;
    Update update = {
        .device = device, .step = step, .stream = stream, .table = table, .scale = scale};
    thread_pool_run(device->pool, tokens, look_up, &update);
    group_sum_floats(device->group, stream->residual,
                     (size_t)(tokens * device->blueprint.hidden_size));
    thread_pool_run(device->pool, tokens, add_and_norm, &update);
}

void cpu_add_norm(Device *device, int64_t tokens, float *addend, const float *bias,
                  const ResidualNorm *stream) {
    group_sum_floats(device->group, addend, (size_t)(tokens * device->blueprint.hidden_size));
    Update update = {.device = device, .stream = stream, .addend = addend, .bias = bias};
    thread_pool_run(device->pool, tokens, add_and_norm, &update);
}

void cpu_linear_add_norm(Device *device, const DeviceStep *step, const void *input,
                         const Matrix *weights, const float *bias, const ResidualNorm *stream) {
    REQUIRE(weights->use == (stream->addend_weight ? USE_NORMED_ADDEND : USE_ADDEND));
    int64_t tokens = step->host->token_count;
    Arena scratch = device->work.scratch;
    float *addend = ARENA_ARRAY(&scratch, float, (tokens * weights->rows));
    cpu_gemm(device, input, tokens, weights, addend);
    cpu_add_norm(device, tokens, addend, bias, stream);
}
