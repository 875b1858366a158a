/* Weights and activations for a benchmark, since zeros would draw less power. The device owns them.
 */
#ifndef LLMBATCH_JOBS_BENCH_GPU_RANDOM_DATA_H
#define LLMBATCH_JOBS_BENCH_GPU_RANDOM_DATA_H

#include "timing.h"

/* Near normal, with a deviation of 1. */
void *random_array(Gpu gpu, NumberType type, int64_t count);

/* As --load-format dummy fills it. Unless it is 0, `fp8_side` replaces the spec's type and scales:
 * with square tiles of that side, or if it is 1 with a scale for each row. */
Matrix *random_matrix(Gpu gpu, MatrixSpec spec, int32_t fp8_side, uint64_t key);

#endif
