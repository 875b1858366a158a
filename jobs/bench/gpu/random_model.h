/* Layers of a published model's shape with random weights, whose operations can run apart. */
#ifndef LLMBATCH_JOBS_BENCH_GPU_RANDOM_MODEL_H
#define LLMBATCH_JOBS_BENCH_GPU_RANDOM_MODEL_H

#include "timing.h"

/* The last of every `period` layers has the global shape. */
typedef struct {
    int32_t period;
    AttentionShape local, global;
} Alternation;

typedef struct {
    const char *name;
    int32_t layers, hidden, kv_heads, mlp, vocab;
    int32_t fp8_side; /* of its tiles; 1 for a scale a row, and 0 for bfloat16 */
    int32_t experts, experts_per_token;
    bool has_fp8_cache;
    bool is_hybrid;  /* three layers of four are Gated DeltaNet; attention is Qwen3.5-27B's */
    bool is_gpt_oss; /* sinks, and biased experts in MXFP4 */
    const Alternation *alternation;
} Shape;

/* In the order of a pass. */
typedef enum {
    LINEAR,
    ROPE,
    ATTEND,
    DELTA_INPUTS,
    DELTA_GATES,
    DELTA_RULE,
    OUT,
    GATED,
    DOWN,
    EXPERTS,
    SELECT,
    WHOLE,
    OPERATIONS
} Operation;

bool shape_has_operation(const Shape *shape, Operation operation);

typedef struct RandomModel RandomModel;

/* Opens the GPU, and prints how long that and the weights took. The cache has the limits'
 * max_blocks, and `shape` must outlive the model. */
RandomModel *random_model_create(const Shape *shape, const StepLimits *limits);
void random_model_free(RandomModel *model);

/* That operation, in every layer that has it. The second is as gpu_time_steps(). */
void random_model_run(RandomModel *model, const Step *step, Operation operation);
double random_model_time(RandomModel *model, const Step *step, Operation operation, double seconds);

#endif
