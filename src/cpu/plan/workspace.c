/* The working memory: what prepare() takes, from the greatest demand of any sublayer. */
#include "../matmul/gemm.h"

static ResultArrays take_results(Arena *arena, const Blueprint *blueprint) {
    int64_t targets = blueprint->limits.max_targets;
    int64_t width = blueprint_logprob_count(blueprint);
    ResultArrays results;
    results.summaries = ARENA_ARRAY(arena, TargetSummary, targets);
    results.top_ids = ARENA_ARRAY(arena, int32_t, targets * blueprint->report.top_count);
    results.logprobs = ARENA_ARRAY(arena, float, (targets * width));
    results.draw_ids = ARENA_ARRAY(arena, int32_t, targets * blueprint->report.draw_count);
    results.draw_logprobs = ARENA_ARRAY(arena, float, (targets * blueprint->report.draw_count));
    results.log_normalizers =
        ARENA_ARRAY(arena, float, (targets * blueprint->report.temperatures.count));
    results.query_logprobs = ARENA_ARRAY(arena, float, (targets * blueprint->report.query_count));
    return results;
}

/* What the operations of a sublayer take of the working memory. */
typedef struct {
    int64_t depth; /* of its deepest GEMM */
    int64_t scratch_bytes, thread_bytes;
} Demand;

static Demand sublayer_demand(const Blueprint *blueprint, const SublayerShape *shape) {
    switch (shape->kind) {
    case SUBLAYER_ATTENTION:
        return (Demand){attention_output_width(&shape->attention), 0,
                        cpu_attend_bytes(&shape->attention)};
    case SUBLAYER_MLP:
        return (Demand){shape->mlp.width, cpu_gated_linear_bytes(blueprint, &shape->mlp), 0};
    case SUBLAYER_MOE:
        return (Demand){MAX(shape->moe.expert.width, shape->moe.shared_width),
                        cpu_moe_bytes(blueprint, &shape->moe), 0};
    case SUBLAYER_DELTA_NET:
        return (Demand){delta_net_output_width(&shape->delta_net), 0, 0};
    case SUBLAYER_LATENT_ATTENTION:
        return (Demand){MAX(latent_output_width(&shape->latent), shape->latent.query_rank),
                        cpu_latent_bytes(blueprint, &shape->latent),
                        cpu_latent_thread_bytes(&shape->latent)};
    }
    die("internal error: a sublayer of kind %d", shape->kind);
}

/* Any sublayer also reads the residual stream, and makes an addend to it. */
static Demand greatest_demand(const Blueprint *blueprint) {
    int64_t hidden = blueprint->hidden_size;
    Demand most = {hidden, blueprint->limits.max_tokens * hidden * (int64_t)sizeof(float), 0};
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        Demand demand = sublayer_demand(blueprint, &blueprint->shapes[i]);
        most.depth = MAX(most.depth, demand.depth);
        most.scratch_bytes = MAX(most.scratch_bytes, demand.scratch_bytes);
        most.thread_bytes = MAX(most.thread_bytes, demand.thread_bytes);
    }
    return most;
}

static Workspace take_workspace(Arena *arena, const Blueprint *blueprint) {
    int64_t tokens = blueprint->limits.max_tokens;
    int64_t chunk_rows = MIN(CHUNK_ROWS, MAX(tokens, blueprint->limits.max_targets));
    Demand demand = greatest_demand(blueprint);
    Workspace work = {0};
    work.step.ids = ARENA_ARRAY(arena, int32_t, tokens);
    work.step.pieces =
        ARENA_ARRAY(arena, StepSpan, blueprint->limits.max_spans + tokens / PIECE_TOKENS);
    work.slots = ARENA_ARRAY(arena, int32_t, blueprint->limits.slots);
    work.packed = ARENA_ARRAY(arena, float, cpu_packed_count(chunk_rows, demand.depth));
    work.scratch = arena_split(arena, demand.scratch_bytes);
    work.select = cpu_select_memory(arena, blueprint);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        work.results[i] = take_results(arena, blueprint);
    }
    return work;
}

/* Less attention's few hundred KiB a thread, which are small beside the thread's stack. */
int64_t cpu_working_bytes(const Blueprint *blueprint) {
    Arena counter = {0};
    (void)take_workspace(&counter, blueprint);
    return counter.used;
}

void cpu_prepare(Device *device, const Blueprint *blueprint) {
    REQUIRE(blueprint->shards == group_size(device->group));
    device->blueprint = *blueprint;
    device->first_id = group_index(device->group) * blueprint->head.vocab_stride;
    device->id_count =
        MIN(blueprint->head.vocab_stride, blueprint->head.vocab_size - device->first_id);
    int64_t bytes = cpu_working_bytes(blueprint);
    Arena arena = {cpu_allocate(device, bytes), bytes, 0};
    device->work = take_workspace(&arena, blueprint);
    device->thread_bytes = greatest_demand(blueprint).thread_bytes;
    device->thread_memory =
        cpu_allocate(device, thread_pool_size(device->pool) * device->thread_bytes);
}
