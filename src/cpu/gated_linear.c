#include "matrix.h"
#include "rows.h"

_Static_assert(MLP_ALIGNMENT % SUM_LANES == 0, "the gate's kernel takes whole vectors");

typedef struct {
    const Device *device;
    const float *bias;
    float *output;
} Gating;

static void gate_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Gating *gating = context;
    int64_t size = gating->device->geometry.mlp_size;
    float *both = gating->device->work.product + row * 2 * size;
    row_add(both, gating->bias, 2 * size);
    gating->device->kernels->gate(gating->output + row * size, both, both + size, size,
                                  gating->device->geometry.arithmetic.gate);
}

void cpu_gated_linear(Device *device, const DeviceStep *step, const void *input,
                      const Matrix *weights, const float *bias, void *output) {
    int64_t size = device->geometry.mlp_size;
    REQUIRE(weights->rows == 2 * size);
    for (int64_t first = 0; first < step->host->token_count; first += CHUNK_ROWS) {
        int64_t rows = MIN(CHUNK_ROWS, step->host->token_count - first);
        cpu_multiply(device, (const float *)input + first * weights->columns, rows, weights,
                     device->work.product);
        Gating gating = {device, bias, (float *)output + first * size};
        thread_pool_run(device->pool, rows, gate_row, &gating);
    }
}
