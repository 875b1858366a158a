/* For tests in which one step of given tokens leaves several tensors to compare. */
#ifndef LLMBATCH_TESTS_GPU_OUTPUTS_H
#define LLMBATCH_TESTS_GPU_OUTPUTS_H

#include "rig.h"

typedef struct {
    const char *name;
    int64_t width;
    double roundings; /* its tolerance, in those of the activation type */
} OutputCheck;

/* Runs one row that fills the rig's step, and reads each of `count` outputs into its `values`.
 * `tokens` may be NULL for zeros. Collective. */
void outputs_compute(const Rig *rig, const int32_t *tokens, ForwardPass *pass, void *context,
                     const Tensor *outputs, int count, float **values);

/* Frees the values of both. */
void outputs_expect_close(const OutputCheck *checks, int count, float **found, float **expected,
                          int64_t tokens, NumberType type);

#endif
