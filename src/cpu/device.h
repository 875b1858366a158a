/* The state of a CPU device, and the functions of its Backend, which backend.h describes. */
#ifndef LLMBATCH_CPU_DEVICE_H
#define LLMBATCH_CPU_DEVICE_H

#include "kernels.h"
#include "llmbatch/backend/backend.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread_pool.h"

enum {
    /* The rows that go through a matrix product together. It bounds the working memory. */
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
    float *draw_logprobs, *log_normalizers;
} ResultArrays;

typedef struct SelectMemory SelectMemory;

typedef struct {
    /* [tokens, expert_count]: the router's logits, and then the chosen experts' shares. */
    float *shares;
    bool *chosen;
    /* For a chunk of one expert's tokens: */
    int32_t *tokens;
    float *gate_and_up, *outputs;
} ExpertMemory;

/* What prepare() takes. */
typedef struct {
    DeviceStep step;
    int32_t *slots;
    float *staged;  /* a chunk of a product's input */
    float *product; /* an output that is not the caller's to see */
    ExpertMemory experts;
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
    Group *group;
    bool failed;
    Error failure;
    ARRAY(Mapping) mappings;
    int64_t free_bytes;

    Geometry geometry;
    int32_t first_id, id_count; /* this shard's part of the vocabulary */
    Workspace work;
    char *thread_memory; /* cpu_attend_bytes() for each thread */
    int64_t steps_submitted, steps_awaited;
};

/* Hands out consecutive arrays. Without `memory` it only counts their bytes. */
typedef struct {
    char *memory;
    int64_t used;
} Arena;

static inline void *arena_take(Arena *arena, int64_t count, size_t size) {
    void *array = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += round_up(count * (int64_t)size, 64);
    return array;
}

#define ARENA_ARRAY(arena, Type, count) ((Type *)arena_take(arena, count, sizeof(Type)))

void *cpu_allocate(Device *device, int64_t bytes);
void cpu_prepare(Device *device, const Geometry *geometry);
void cpu_submit(Device *device, const Step *step, ForwardPass *pass, void *context);
bool cpu_synchronize(Device *device, Error *error);
bool cpu_wait(Device *device, StepResults *results, Error *error);

void cpu_embed_norm(Device *device, const DeviceStep *step, const Matrix *table,
                    const ResidualNorm *stream);
void cpu_linear(Device *device, const DeviceStep *step, const void *input, const Matrix *weights,
                void *output);
void cpu_rope_store(Device *device, const DeviceStep *step, const Attention *attention);
void cpu_attend(Device *device, const DeviceStep *step, const Attention *attention, void *output);
void cpu_gated_linear(Device *device, const DeviceStep *step, const void *input,
                      const Matrix *weights, const float *bias, void *output);
void cpu_linear_add_norm(Device *device, const DeviceStep *step, const void *input,
                         const Matrix *weights, const float *bias, const ResidualNorm *stream);
void cpu_experts_add_norm(Device *device, const DeviceStep *step, const Experts *experts,
                          const ResidualNorm *stream);
void cpu_select(Device *device, const DeviceStep *step, const void *normed, const Matrix *head);

/* Collective. The end of linear_add_norm, for this shard's addend in the workspace's `product`. */
void cpu_add_norm(Device *device, int64_t tokens, const float *bias, const ResidualNorm *stream);

/* The operations' own working memory. */
ExpertMemory cpu_expert_memory(Arena *arena, const Geometry *geometry);
int64_t cpu_attend_bytes(const Geometry *geometry);
SelectMemory *cpu_select_memory(Arena *arena, const Geometry *geometry);

#endif
