/* The state of a CPU device, and the functions of its Backend, which backend.h describes. */
#ifndef LLMBATCH_CPU_RUNTIME_DEVICE_H
#define LLMBATCH_CPU_RUNTIME_DEVICE_H

#include "../kernels/kernels.h"
#include "llmbatch/backend/arena.h"
#include "llmbatch/backend/backend.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread_pool.h"

enum {
    /* The rows that go through a GEMM together. It bounds the working memory. */
    CHUNK_ROWS = 384,
    PIECE_TOKENS = 16,
};

struct DeviceStep {
    const Step *host;
    int32_t *ids; /* with the drawn tokens in place of their slots */
    /* The spans, cut to at most PIECE_TOKENS: what a thread takes at a time. */
    StepSpan *pieces;
    int32_t piece_count;
};

typedef struct {
    TargetSummary *summaries;
    int32_t *top_ids;
    float *logprobs;
    int32_t *draw_ids;
    float *draw_logprobs, *log_normalizers, *query_logprobs;
} ResultArrays;

typedef struct SelectMemory SelectMemory;

/* What prepare() takes. */
typedef struct {
    DeviceStep step;
    int32_t *slots;
    float *packed; /* a chunk of a GEMM's input */
    /* For the arrays of one operation at a time, which takes them from a copy of this. */
    Arena scratch;
    SelectMemory *select;
    ResultArrays results[STEPS_IN_FLIGHT];
} Workspace;

typedef struct {
    void *start;
    size_t bytes;
} Mapping;

struct Device {
    const CpuKernels *kernels;
    ThreadPool *pool;
    Group *group, *stages;
    bool failed;
    Error failure;
    ARRAY(Mapping) mappings;
    int64_t free_bytes;

    Blueprint blueprint;
    int32_t first_id, id_count; /* this shard's part of the vocabulary */
    Workspace work;
    char *thread_memory;  /* attention's, for each thread */
    int64_t thread_bytes; /* of each */
    int64_t steps_submitted, steps_awaited;
};

void *cpu_allocate(Device *device, int64_t bytes);
void cpu_prepare(Device *device, const Blueprint *blueprint);
void cpu_swap_blocks(Device *device, const BlockSwap *swap);
void cpu_submit(Device *device, const Step *step, ForwardPass *pass, void *context);
bool cpu_synchronize(Device *device, Error *error);
bool cpu_wait(Device *device, StepResults *results, Error *error);

void cpu_embed_norm(Device *device, const DeviceStep *step, const Matrix *table, float scale,
                    const ResidualNorm *stream);
void cpu_norm(Device *device, const DeviceStep *step, const ResidualNorm *stream);
void cpu_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                void *output);
void cpu_rope_store(Device *device, const DeviceStep *step, const Attention *attention);
void cpu_attend(Device *device, const DeviceStep *step, const Attention *attention, void *output);
void cpu_latent_store(Device *device, const DeviceStep *step, const LatentAttention *layer);
void cpu_latent_attend(Device *device, const DeviceStep *step, const LatentAttention *layer,
                       void *output);
void cpu_delta_rule(Device *device, const DeviceStep *step, const DeltaNet *layer, void *output);
void cpu_gated_linear(Device *device, const DeviceStep *step, const void *input,
                      const GatedLinear *gated, void *output);
void cpu_linear_add_norm(Device *device, const DeviceStep *step, const void *input,
                         const Matrix *weights, const float *bias, const ResidualNorm *stream);
void cpu_moe_add_norm(Device *device, const DeviceStep *step, const Moe *moe,
                      const ResidualNorm *stream);
void cpu_select(Device *device, const DeviceStep *step, const void *normed, const Matrix *head);

/* Collective. The end of linear_add_norm(), for this shard's `addend`, which it overwrites. */
void cpu_add_norm(Device *device, int64_t tokens, float *addend, const float *bias,
                  const ResidualNorm *stream);

/* The scratch that each operation takes: attention's for each thread, and the others' once. */
int64_t cpu_attend_bytes(const AttentionShape *shape);
int64_t cpu_latent_thread_bytes(const LatentShape *shape);
int64_t cpu_latent_bytes(const Blueprint *blueprint, const LatentShape *shape);
int64_t cpu_gated_linear_bytes(const Blueprint *blueprint, const MlpShape *shape);
int64_t cpu_moe_bytes(const Blueprint *blueprint, const MoeShape *shape);
SelectMemory *cpu_select_memory(Arena *arena, const Blueprint *blueprint);

#endif
