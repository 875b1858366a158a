/* The first half of a gated MLP (SwiGLU or GeGLU). The GEMM and the gate alternate over CHUNK_ROWS
 * tokens at a time, so the gate and up of the whole step never exist at once. A task of the gate
 * takes one token. */
#include "../common/rows.h"
#include "gemm.h"

_Static_assert(MLP_ALIGNMENT % SUM_LANES == 0, "the gate's kernel takes whole vectors");

typedef struct {
    const Device *device;
    const GatedLinear *gated;
    float *gate_and_up, *output;
} Gating;

static void gate_row(void *context, int64_t row, int thread) {
    (void)thread;
    const Gating *gating = context;
    const MlpShape *shape = &gating->gated->shape;
    int64_t width = shape->width;
    float *gate = gating->gate_and_up + row * 2 * width;
    row_add(gate, gating->gated->bias, 2 * width);
    gating->device->kernels->gate(gating->output + row * width, gate, gate + width, width,
                                  shape->gate);
}

static float *take_gate_and_up(Arena *arena, const Blueprint *blueprint, const MlpShape *shape) {
    int64_t rows = MIN(CHUNK_ROWS, blueprint->limits.max_tokens);
    return ARENA_ARRAY(arena, float, (rows * 2 * shape->width));
}

int64_t cpu_gated_linear_bytes(const Blueprint *blueprint, const MlpShape *shape) {
    Arena counter = {0};
    (void)take_gate_and_up(&counter, blueprint, shape);
    return counter.used;
}

void cpu_gated_linear(Device *device, const DeviceStep *step, const void *input,
                      const GatedLinear *gated, void *output) {
    const Matrix *weights = gated->gate_up;
    int64_t width = gated->shape.width;
    REQUIRE(weights->use == USE_GATED && weights->rows == 2 * width);
    Arena scratch = device->work.scratch;
    float *gate_and_up = take_gate_and_up(&scratch, &device->blueprint, &gated->shape);
    for (int64_t first = 0; first < step->host->token_count; first += CHUNK_ROWS) {
        int64_t rows = MIN(CHUNK_ROWS, step->host->token_count - first);
        cpu_gemm(device, (const float *)input + first * weights->columns, rows, weights,
                 gate_and_up);
        Gating gating = {device, gated, gate_and_up, (float *)output + first * width};
        thread_pool_run(device->pool, rows, gate_row, &gating);
    }
}
