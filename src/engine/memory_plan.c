#include "llmbatch/engine/memory_plan.h"

#include "llmbatch/model/model.h"

/* Past these, matrix products gain no speed and steps only take more memory. A GPU's step is
 * 64 tokens for each of Hopper's 132 multiprocessors, so that its products end on a full wave. */
enum { GPU_STEP_TOKENS = 8448, GPU_ROWS = 1024, CPU_STEP_TOKENS = 512, CPU_ROWS = 64 };

static const int64_t step_result_bytes = 256 * MIB;
static const int64_t listed_blocks_limit = 1 << 20;
static const int64_t roomy_cache_tokens = 65536;

static Geometry plan_limits(const PlanRequest *request) {
    int64_t rows = request->max_rows > 0 ? request->max_rows
                   : request->on_gpu     ? GPU_ROWS
                                         : CPU_ROWS;
    int64_t tokens = request->max_step_tokens > 0
                         ? request->max_step_tokens
                         : MAX(rows, request->on_gpu ? GPU_STEP_TOKENS : CPU_STEP_TOKENS);
    int64_t target_bytes = request->top_count > 0 ? 8 * (int64_t)request->top_count
                                                  : 4 * (int64_t)request->config->vocab_size;
    target_bytes += 8 * (int64_t)request->draw_count;
    int64_t targets = MIN(tokens, step_result_bytes / target_bytes);
    rows = MIN(rows, targets); /* a decode step has a token and a target for every row */
    int64_t row_blocks = divide_up(request->max_length, BLOCK_TOKENS);
    return (Geometry){
        .top_count = request->top_count,
        .draw_count = request->draw_count,
        .temperatures = request->temperatures,
        .max_tokens = (int32_t)tokens,
        .max_spans = (int32_t)rows,
        .max_blocks = (int32_t)MAX(row_blocks, MIN(rows * row_blocks, listed_blocks_limit)),
        .max_targets = (int32_t)targets,
        .max_length = request->max_length,
        .slots = (int32_t)rows,
    };
}

MemoryPlan memory_plan(const PlanRequest *request, int32_t shard, int32_t shards, int64_t budget) {
    const ModelConfig *config = request->config;
    MemoryPlan plan = {.shard = model_shard(config, shard, shards)};
    plan.geometry = shard_geometry(config, &plan.shard, plan_limits(request));
    plan.weight_bytes = model_weight_bytes(config, &plan.shard, request->weight_type);
    plan.working_bytes =
        model_activation_bytes(&plan.geometry, request->activation_type) +
        (request->on_gpu ? cuda_working_bytes(&plan.geometry) : cpu_working_bytes(&plan.geometry));
    plan.block_bytes = model_block_bytes(config, &plan.shard, request->activation_type);
    int64_t spare = MAX(budget - plan.weight_bytes - plan.working_bytes, 0);
    if (!request->on_gpu) {
        spare /= 2; /* the queues and the page cache live in the same memory */
    }
    plan.cache_blocks = (int32_t)MIN(spare / plan.block_bytes, plan.geometry.max_blocks + 1);
    return plan;
}

MemoryPlan memory_plan_tightest(const PlanRequest *request, int32_t shards, int64_t budget) {
    MemoryPlan tightest = memory_plan(request, 0, shards, budget);
    for (int32_t shard = 1; shard < shards; shard++) {
        MemoryPlan plan = memory_plan(request, shard, shards, budget);
        if (plan.cache_blocks < tightest.cache_blocks) {
            tightest = plan;
        }
    }
    return tightest;
}

int64_t memory_plan_cache_tokens(const MemoryPlan *plan) {
    return (int64_t)MAX(plan->cache_blocks - 1, 0) * BLOCK_TOKENS;
}

bool memory_plan_fits(const MemoryPlan *plan) {
    return memory_plan_cache_tokens(plan) > 0;
}

bool memory_plan_is_roomy(const MemoryPlan *plan) {
    return memory_plan_cache_tokens(plan) >=
           MIN(roomy_cache_tokens, (int64_t)plan->geometry.max_blocks * BLOCK_TOKENS);
}
