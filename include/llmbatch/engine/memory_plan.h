/* Where a device's memory goes. Pure arithmetic: the job and `llmbatch plan` share it. */
#ifndef LLMBATCH_ENGINE_MEMORY_PLAN_H
#define LLMBATCH_ENGINE_MEMORY_PLAN_H

#include "llmbatch/model/shard.h"

typedef struct {
    const ModelConfig *config;
    bool on_gpu;
    NumberType weight_type, activation_type;
    int32_t top_count, draw_count, max_length;
    Temperatures temperatures;
    int32_t max_rows, max_step_tokens; /* 0: planned */
} PlanRequest;

typedef struct {
    ModelShard shard;
    Geometry geometry;
    int64_t weight_bytes;
    int64_t working_bytes; /* activations, logits and the back end's own */
    int64_t block_bytes;
    int32_t cache_blocks; /* fewer than 2: the shard does not fit */
} MemoryPlan;

/* The plan for one shard that may take `budget` bytes. */
MemoryPlan memory_plan(const PlanRequest *request, int32_t shard, int32_t shards, int64_t budget);

/* The plan of the shard that has room for the fewest blocks. */
MemoryPlan memory_plan_tightest(const PlanRequest *request, int32_t shards, int64_t budget);

bool memory_plan_fits(const MemoryPlan *plan);

/* Whether the cache has room for a batch that keeps the device busy. */
bool memory_plan_is_roomy(const MemoryPlan *plan);

int64_t memory_plan_cache_tokens(const MemoryPlan *plan);

#endif
