#include "llmbatch/engine/memory_plan.h"

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/log.h"

/* Past these, GEMMs gain no speed and steps only take more memory. A GPU's step is
 * 64 tokens for each of Hopper's 132 multiprocessors, so that its GEMMs end on a full wave. */
enum { GPU_STEP_TOKENS = 8448, GPU_ROWS = 1024, CPU_STEP_TOKENS = 512, CPU_ROWS = 64 };

/* The generated tokens of evicted rows that a full batch can feed again in one step. */
enum { SPARE_SPANS = 256 };

/* Stages divide the rows among their steps, so there are more rows, up to this many times. */
enum { MOST_BATCHES = 4 };

/* Of recurrent state. A row may read one and write another. With each, a step can run three or four
 * prompts that have several completions. */
enum { FEWEST_SNAPSHOTS = 2, MOST_SNAPSHOTS = 16, ROWS_A_SNAPSHOT = 16 };

static const int64_t step_result_bytes = 256 * MIB;
static const int64_t listed_blocks_limit = 1 << 20;
/* A step's rows have an edit for each distinct token that is penalised. Rows past this wait. */
static const int64_t step_edits_limit = 1 << 20;
static const int64_t roomy_cache_tokens = 65536;
static const int64_t roomy_slabs = 32;
/* For a stage without the output head. */
static const Report least_report = {.top_count = 1};

static StepLimits plan_limits(const PlanRequest *request, const StatePlan *state, int64_t rows) {
    const Report *report = &request->report;
    int64_t tokens = request->max_step_tokens > 0
                         ? request->max_step_tokens
                         : MAX(rows, request->on_gpu ? GPU_STEP_TOKENS : CPU_STEP_TOKENS);
    int64_t least = state->slab_blocks > 0 ? BLOCK_TOKENS : 1; /* where a prompt can be cut */
    tokens = MAX(tokens, least);
    int64_t target_bytes = report->top_count > 0 ? 8 * (int64_t)report->top_count
                                                 : 4 * (int64_t)request->config->vocab_size;
    target_bytes += 8 * ((int64_t)report->draw_count + report->query_count);
    int64_t targets = MIN(tokens, MAX(step_result_bytes / target_bytes, least));
    rows = MIN(rows, targets); /* a decode step has a token and a target for every row */
    int64_t spans = MIN(rows + SPARE_SPANS, tokens);
    int64_t row_blocks = divide_up(request->max_length, BLOCK_TOKENS);
    int64_t snapshots = MAX(MIN(rows / ROWS_A_SNAPSHOT, MOST_SNAPSHOTS), FEWEST_SNAPSHOTS);
    int64_t row_edits = request->config->vocab_size;
    return (StepLimits){
        .max_tokens = (int32_t)tokens,
        .max_spans = (int32_t)spans,
        .max_blocks = (int32_t)MAX(row_blocks, MIN(spans * row_blocks, listed_blocks_limit)),
        .max_targets = (int32_t)targets,
        .max_edits = (int32_t)MAX(row_edits, MIN(rows * row_edits, step_edits_limit)),
        .max_length = request->max_length,
        .slots = (int32_t)rows,
        .block_tables = state->table_count,
        .snapshots = state->slab_blocks > 0 ? (int32_t)snapshots : 0,
    };
}

static int64_t most_cached_tokens(const StepLimits *limits) {
    return MIN(limits->slots * round_up(limits->max_length, BLOCK_TOKENS),
               (int64_t)limits->max_blocks * BLOCK_TOKENS);
}

static int64_t spare_bytes(const PlanRequest *request, const MemoryPlan *plan, int64_t budget) {
    int64_t spare = MAX(budget - plan->weight_bytes - plan->working_bytes, 0);
    /* On the CPU, the queues and the page cache live in the same memory. */
    return request->on_gpu ? spare : spare / 2;
}

static MemoryPlan plan_for_rows(const PlanRequest *request, Stage stage, Shard shard,
                                int64_t budget, int64_t rows) {
    const ModelConfig *config = request->config;
    MemoryPlan plan = {
        .size = request->size,
        .state =
            model_state_plan(config, stage, shard, request->activation_type, request->max_length),
        .weight_bytes = model_weight_bytes(config, stage, shard, request->weight_type)};
    StepLimits limits = plan_limits(request, &plan.state, rows);
    Report report = stage_has_head(config, stage) ? request->report : least_report;
    plan.blueprint = model_blueprint(config, stage, shard, &report, &limits);
    plan.working_bytes =
        model_activation_bytes(config, stage, shard, request->activation_type, limits.max_tokens) +
        (int64_t)limits.snapshots * plan.state.slab_blocks * plan.state.block_bytes +
        (request->on_gpu ? cuda_working_bytes(&plan.blueprint)
                         : cpu_working_bytes(&plan.blueprint));
    int64_t spare = spare_bytes(request, &plan, budget);
    if (request->max_cache_bytes > 0) {
        spare = MIN(spare, request->max_cache_bytes);
    }
    int64_t usable_blocks = most_cached_tokens(&limits) / BLOCK_TOKENS * limits.block_tables +
                            (int64_t)limits.slots * plan.state.slab_blocks + 1;
    plan.cache_blocks = (int32_t)MIN(spare / plan.state.block_bytes, usable_blocks);
    return plan;
}

/* With recurrent layers, no more than the cache has slabs for, so that snapshots take a small part
 * of it. */
static int64_t plan_rows(const PlanRequest *request, Stage stage, Shard shard, int64_t budget) {
    int64_t batches = MIN(request->size.stages, MOST_BATCHES);
    int64_t most = batches * (request->on_gpu ? GPU_ROWS : CPU_ROWS);
    MemoryPlan least = plan_for_rows(request, stage, shard, budget, 1);
    const StatePlan *state = &least.state;
    if (state->slab_blocks == 0) {
        return most;
    }
    int64_t slab_bytes = state->slab_blocks * state->block_bytes;
    int64_t rows =
        spare_bytes(request, &least, budget) / (slab_bytes + slab_bytes / ROWS_A_SNAPSHOT);
    if (request->max_cache_bytes > 0) {
        rows = MIN(rows, request->max_cache_bytes / slab_bytes);
    }
    return MAX(MIN(rows, most), 1);
}

MemoryPlan memory_plan(const PlanRequest *request, Stage stage, Shard shard, int64_t budget) {
    int64_t rows =
        request->max_rows > 0 ? request->max_rows : plan_rows(request, stage, shard, budget);
    return plan_for_rows(request, stage, shard, budget, rows);
}

static bool is_tighter(const MemoryPlan *a, const MemoryPlan *b) {
    return a->cache_blocks != b->cache_blocks
               ? a->cache_blocks < b->cache_blocks
               : a->weight_bytes + a->working_bytes > b->weight_bytes + b->working_bytes;
}

MemoryPlan memory_plan_tightest(const PlanRequest *request, ReplicaSize size, int64_t budget) {
    PlanRequest sized = *request;
    sized.size = size;
    Stage *stages = model_cut_into_stages(request->config, size.stages);
    int64_t rows = request->max_rows > 0 ? request->max_rows : INT64_MAX;
    for (int32_t i = 0; request->max_rows == 0 && i < replica_workers(size); i++) {
        Shard shard = {i % size.shards, size.shards};
        int64_t own_rows = plan_rows(&sized, stages[i / size.shards], shard, budget);
        rows = MIN(rows, own_rows);
    }
    MemoryPlan tightest = {0};
    for (int32_t i = 0; i < replica_workers(size); i++) {
        Shard shard = {i % size.shards, size.shards};
        MemoryPlan plan = plan_for_rows(&sized, stages[i / size.shards], shard, budget, rows);
        if (i == 0 || is_tighter(&plan, &tightest)) {
            tightest = plan;
        }
    }
    free(stages);
    return tightest;
}

int64_t memory_plan_cache_tokens(const MemoryPlan *plan) {
    return (int64_t)(MAX(plan->cache_blocks - 1, 0) / plan->state.table_count) * BLOCK_TOKENS;
}

int64_t memory_plan_cache_bytes(const MemoryPlan *plan) {
    return plan->cache_blocks * plan->state.block_bytes;
}

int64_t memory_plan_slab_tokens(const MemoryPlan *plan) {
    return divide_up(plan->state.slab_blocks, plan->state.table_count) * BLOCK_TOKENS;
}

bool memory_plan_fits(const MemoryPlan *plan) {
    return plan->cache_blocks > state_row_blocks(&plan->state, 1);
}

bool memory_plan_is_roomy(const MemoryPlan *plan) {
    const StepLimits *limits = &plan->blueprint.limits;
    int64_t for_states = MIN(roomy_slabs, limits->slots) * memory_plan_slab_tokens(plan);
    return memory_plan_cache_tokens(plan) - for_states >=
           MIN(roomy_cache_tokens, most_cached_tokens(limits));
}

void memory_plan_describe(const MemoryPlan *plan, Buffer *text) {
    buffer_printf(text, "%s of weights, %s to work in, %s of cache for %s tokens",
                  readable_bytes(plan->weight_bytes).text, readable_bytes(plan->working_bytes).text,
                  readable_bytes(memory_plan_cache_bytes(plan)).text,
                  readable_count(memory_plan_cache_tokens(plan)).text);
    if (plan->state.slab_blocks > 0) {
        buffer_printf(text, ", less %s for each row's recurrent state",
                      readable_count(memory_plan_slab_tokens(plan)).text);
    }
    buffer_printf(text, "; up to %s row%s at once and %s tokens a step",
                  readable_count(plan->blueprint.limits.slots).text,
                  plural(plan->blueprint.limits.slots),
                  readable_count(plan->blueprint.limits.max_tokens).text);
}
