/* A GPU's working memory, all of it taken by prepare(). Plain C, so that a build without CUDA can
 * plan a job. Every pointer here leads to device memory. */
#ifndef LLMBATCH_CUDA_PLAN_WORKSPACE_H
#define LLMBATCH_CUDA_PLAN_WORKSPACE_H

#include "scratch.h"

/* Too small for the partial tiles of a split-K or stream-K GEMM. */
enum { CUBLAS_WORKSPACE_BYTES = 256 * 1024 };

/* In bytes, where the arrays of StepResults lie in one step's results. The summaries are at 0. */
typedef struct {
    int64_t top_ids, logprobs, draw_ids, draw_logprobs, log_normalizers, query_logprobs, end;
} ResultOffsets;

/* Of a persistent kernel that takes its work as it comes; zeros between kernels. */
typedef struct {
    uint32_t dealt, ended;
} WorkCounters;

typedef struct {
    char *step;     /* see packed_step.h */
    int32_t *slots; /* the token last drawn for each row */
    char *results[STEPS_IN_FLIGHT];
    ResultOffsets result_offsets;

    /* These two are not scratch, as an all-reduce may use them while the next operation runs. */
    void *addend; /* this shard's, to the residual stream */
    void *slices; /* every shard's addend to the slice that this shard sums */

    void *cublas_workspace;
    WorkCounters *counters; /* only latent attention has them */

    /* Whoever uses one of these takes its arrays from a copy. */
    Arena expert_counts; /* the tokens that chose each expert; zeros between operations */
    Arena fp8_input;     /* for take_fp8_input() */
    Arena scratch;       /* for one operation at a time: the most that any takes */
} Workspace;

Workspace take_workspace(Arena *arena, const Blueprint *blueprint);

/* The values of an all-reduce of `count` that each shard adds up. */
static inline int64_t slice_values(int64_t count, int32_t shards) {
    return round_up(divide_up(count, shards), VECTOR_VALUES);
}

#endif
