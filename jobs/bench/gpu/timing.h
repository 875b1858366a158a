/* What the benchmarks of operations share: the first GPU in bfloat16, steps of like rows, and their
 * time. Any failure ends the process. */
#ifndef LLMBATCH_JOBS_BENCH_GPU_TIMING_H
#define LLMBATCH_JOBS_BENCH_GPU_TIMING_H

#include "llmbatch/backend/backend.h"

typedef struct {
    const Backend *backend;
    Device *device; /* the caller closes it */
} Gpu;

/* A program's first call. */
void gpu_print_name(void);

/* Connected and prepared, as a lone shard. A blueprint without a head gets a tiny one. */
Gpu gpu_open(Blueprint blueprint, bool use_graphs);
void gpu_synchronize(Gpu gpu);

/* Each row adds `count` tokens, and then has `length`. One token is a generated one. */
typedef struct {
    int32_t rows, count, length;
} Batch;

/* Full of zeros, with room for all that the limits allow. */
Step batch_step_create(const StepLimits *limits);
void batch_step_free(Step *step);

/* Sets the spans, and the blocks from `first_block` on, round the cache. Only generated tokens
 * count as targets, and tokens and targets stay as they were. */
void batch_lay_out(Batch batch, int32_t first_block, int32_t cache_blocks, Step *step);

void gpu_run_step(Gpu gpu, const Step *step, ForwardPass *pass, void *context);

/* The mean seconds of as many steps as fill `seconds`, after one to warm up. */
double gpu_time_steps(Gpu gpu, const Step *step, ForwardPass *pass, void *context, double seconds);

#endif
