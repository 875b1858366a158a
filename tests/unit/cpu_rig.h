/* What the tests of the CPU back end share. Its device memory is host memory, so they pass it
 * arrays from the heap, whose ends the address sanitizer guards. */
#ifndef LLMBATCH_TESTS_CPU_RIG_H
#define LLMBATCH_TESTS_CPU_RIG_H

#include "../../src/cpu/runtime/device.h"
#include "unit.h"

/* The instruction sets of this machine, for a loop test; an index is cpu_kernels()'s. */
int rig_set_count(void);

/* Whether a set has a fused multiply-add, and so must match the bits of set 0. */
bool rig_set_is_fused(int set);

/* Connected and prepared. Sizes and limits that `blueprint` leaves at 0 get small values. */
Device *rig_open(int set, int threads, Group *group, Blueprint blueprint);

/* Uniform within +-`bound`, and exact in `type`. The caller frees them. */
float *rig_random(uint64_t key, int64_t count, float bound, NumberType type);

Matrix *rig_matrix(Device *device, MatrixUse use, const float *values, int64_t rows,
                   int64_t columns, NumberType type);

StepResults rig_run(Device *device, const Step *step, ForwardPass *pass, void *context);

/* Runs one span of given tokens, all id 0 if `tokens` is NULL, without blocks or targets. */
void rig_run_tokens(Device *device, const int32_t *tokens, int32_t count, ForwardPass *pass,
                    void *context);

/* The expected value of an RMS norm, in place. */
void rig_norm(double *row, const float *weight, int64_t size, double epsilon);

static inline bool same_bits(const void *a, const void *b, int64_t words) {
    return memcmp(a, b, (size_t)words * 4) == 0;
}

#endif
