/* Where a device's memory goes. Pure arithmetic: the job and `llmbatch plan` share it. */
#ifndef LLMBATCH_ENGINE_MEMORY_PLAN_H
#define LLMBATCH_ENGINE_MEMORY_PLAN_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/cluster/layout.h"
#include "llmbatch/model/shard.h"

typedef struct {
    const ModelConfig *config;
    bool on_gpu;
    NumberType weight_type, activation_type;
    Report report;
    int32_t max_length;
    ReplicaSize size;                  /* either may be 0: planned */
    int32_t max_rows, max_step_tokens; /* 0: planned */
    int64_t max_cache_bytes;           /* 0: no cap */
    double memory_utilization;         /* the fraction of a device that may be in use */
} PlanRequest;

typedef struct {
    ReplicaSize size;
    Blueprint blueprint;
    StatePlan state;
    int64_t weight_bytes;
    int64_t working_bytes; /* activations, logits, snapshots of states, and the back end's */
    int32_t cache_blocks;
} MemoryPlan;

/* The plan for one worker of a replica of the request's size, that may take `budget` bytes. */
MemoryPlan memory_plan(const PlanRequest *request, Stage stage, Shard shard, int64_t budget);

/* The plan of the worker that has room for the fewest blocks. */
MemoryPlan memory_plan_tightest(const PlanRequest *request, ReplicaSize size, int64_t budget);

bool memory_plan_fits(const MemoryPlan *plan);

/* Whether the cache has room for a batch that keeps the device busy. */
bool memory_plan_is_roomy(const MemoryPlan *plan);

/* Of rows too short for any window to hide a block; longer rows get more from it. */
int64_t memory_plan_cache_tokens(const MemoryPlan *plan);
int64_t memory_plan_cache_bytes(const MemoryPlan *plan);

/* How many of those tokens a row's recurrent state takes the place of. */
int64_t memory_plan_slab_tokens(const MemoryPlan *plan);

/* Such as "15.0 GiB of weights, 1.9 GiB to work in, ...". */
void memory_plan_describe(const MemoryPlan *plan, Buffer *text);

#endif
