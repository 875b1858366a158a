#include "timing.h"

#include <stdio.h>

#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"

void gpu_print_name(void) {
    DeviceInfo *devices = NULL;
    int32_t count = 0;
    Error error = {.message = "there is no GPU, or the build has no CUDA"};
    if (!cuda_backend() || !cuda_backend()->list_devices(&devices, &count, &error) || count == 0) {
        die("%s", error.message);
    }
    printf("%s\n", devices[0].name);
    free(devices);
}

Gpu gpu_open(Blueprint blueprint, bool use_graphs) {
    blueprint.shards = 1;
    if (blueprint.head.vocab_size == 0) {
        blueprint.head.vocab_size = blueprint.head.vocab_stride = 64;
        blueprint.report.top_count = 1;
    }
    const DeviceOptions options = {0, usable_cpu_count(), TYPE_BFLOAT16, .use_graphs = use_graphs};
    Error error;
    const Gpu gpu = {cuda_backend(), cuda_backend()->open(&options, &error)};
    if (!gpu.device || !gpu.backend->connect(gpu.device, NULL, 60, &error)) {
        die("%s", error.message);
    }
    gpu.backend->prepare(gpu.device, &blueprint);
    return gpu;
}

void gpu_synchronize(Gpu gpu) {
    Error error;
    if (!gpu.backend->synchronize(gpu.device, &error)) {
        die("%s", error.message);
    }
}

Step batch_step_create(const StepLimits *limits) {
    return (Step){.tokens = NEW_ARRAY(int32_t, limits->max_tokens),
                  .spans = NEW_ARRAY(StepSpan, limits->max_spans),
                  .blocks = NEW_ARRAY(int32_t, limits->max_blocks),
                  .targets = NEW_ARRAY(StepTarget, limits->max_targets)};
}

void batch_step_free(Step *step) {
    free(step->tokens);
    free(step->spans);
    free(step->blocks);
    free(step->targets);
}

void batch_lay_out(Batch batch, int32_t first_block, int32_t cache_blocks, Step *step) {
    const int32_t row_blocks = (int32_t)divide_up(batch.length, BLOCK_TOKENS);
    step->span_count = batch.rows;
    step->token_count = batch.rows * batch.count;
    step->decode_count = step->target_count = batch.count == 1 ? batch.rows : 0;
    step->block_count = batch.rows * row_blocks;
    for (int32_t row = 0; row < batch.rows; row++) {
        step->spans[row] = (StepSpan){row * batch.count, batch.count, batch.length - batch.count,
                                      row * row_blocks,  .slot = row, .from_state = row,
                                      .to_state = row};
    }
    for (int32_t i = 0; i < step->block_count; i++) {
        step->blocks[i] = 1 + (first_block + i) % (cache_blocks - 1);
    }
}

static void await_step(Gpu gpu) {
    StepResults results;
    Error error;
    if (!gpu.backend->wait(gpu.device, &results, &error)) {
        die("%s", error.message);
    }
}

void gpu_run_step(Gpu gpu, const Step *step, ForwardPass *pass, void *context) {
    gpu.backend->submit(gpu.device, step, pass, context);
    await_step(gpu);
}

/* The host stays a step ahead, as in a job. */
double gpu_time_steps(Gpu gpu, const Step *step, ForwardPass *pass, void *context, double seconds) {
    gpu.backend->submit(gpu.device, step, pass, context);
    gpu_run_step(gpu, step, pass, context);
    const double start = clock_seconds();
    int steps = 1;
    for (; clock_seconds() - start < seconds; steps++) {
        gpu_run_step(gpu, step, pass, context);
    }
    await_step(gpu);
    return (clock_seconds() - start) / steps;
}
