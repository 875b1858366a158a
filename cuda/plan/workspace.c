#include "workspace.h"

#include "latent_scratch.h"
#include "packed_step.h"

/* What the operations of a sublayer take of the workspace. */
typedef struct {
    int64_t scratch_bytes, fp8_input_bytes, experts;
} Demand;

/* Of a GEMM's input, for each pair. A shared expert may be far wider, but has one row a token. */
static int64_t fp8_pair_columns(const Blueprint *blueprint, const MoeShape *shape) {
    int64_t routed = MAX(blueprint->hidden_size, shape->expert.width);
    return MAX(routed, divide_up(shape->shared_width, shape->experts_per_token));
}

static Demand sublayer_demand(const Blueprint *blueprint, const SublayerShape *shape) {
    Arena scratch = {0};
    int64_t gemm_rows = blueprint->limits.max_tokens;
    int64_t fp8_columns = shape->fp8_columns;
    int64_t experts = 0;
    switch (shape->kind) {
    case SUBLAYER_ATTENTION:
        (void)take_split_partials(&scratch, blueprint, &shape->attention);
        (void)take_qk_squares(&scratch, blueprint, &shape->attention);
        break;
    case SUBLAYER_MLP:
        (void)take_gate_and_up(&scratch, blueprint, &shape->mlp);
        break;
    case SUBLAYER_MOE:
        (void)take_moe_scratch(&scratch, blueprint, &shape->moe);
        gemm_rows *= shape->moe.experts_per_token;
        fp8_columns = MIN(fp8_columns, fp8_pair_columns(blueprint, &shape->moe));
        experts = shape->moe.expert_count;
        break;
    case SUBLAYER_DELTA_NET:
        (void)take_delta_scratch(&scratch, blueprint, &shape->delta_net);
        break;
    case SUBLAYER_LATENT_ATTENTION:
        (void)arena_split(&scratch, latent_scratch_bytes(blueprint, &shape->latent));
        break;
    }
    Arena fp8_input = {0};
    if (shape->fp8_columns > 0) {
        (void)take_fp8_input(&fp8_input, gemm_rows, fp8_columns);
    }
    return (Demand){scratch.used, fp8_input.used, experts};
}

static Demand greatest_demand(const Blueprint *blueprint) {
    Arena select = {0};
    (void)take_select_scratch(&select, blueprint);
    Demand most = {.scratch_bytes = select.used};
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        Demand demand = sublayer_demand(blueprint, &blueprint->shapes[i]);
        most.scratch_bytes = MAX(most.scratch_bytes, demand.scratch_bytes);
        most.fp8_input_bytes = MAX(most.fp8_input_bytes, demand.fp8_input_bytes);
        most.experts = MAX(most.experts, demand.experts);
    }
    return most;
}

static int64_t after(int64_t offset, int64_t count, size_t size) {
    return offset + round_up(count * (int64_t)size, ARENA_ALIGNMENT);
}

static ResultOffsets result_offsets(const Blueprint *blueprint) {
    const Report *report = &blueprint->report;
    int64_t targets = blueprint->limits.max_targets;
    ResultOffsets at;
    at.top_ids = after(0, targets, sizeof(TargetSummary));
    at.logprobs = after(at.top_ids, targets * report->top_count, sizeof(int32_t));
    at.draw_ids = after(at.logprobs, targets * blueprint_logprob_count(blueprint), sizeof(float));
    at.draw_logprobs = after(at.draw_ids, targets * report->draw_count, sizeof(int32_t));
    at.log_normalizers = after(at.draw_logprobs, targets * report->draw_count, sizeof(float));
    at.query_logprobs =
        after(at.log_normalizers, targets * report->temperatures.count, sizeof(float));
    at.end = after(at.query_logprobs, targets * report->query_count, sizeof(float));
    return at;
}

Workspace take_workspace(Arena *arena, const Blueprint *blueprint) {
    int32_t shards = blueprint->shards;
    int64_t addend_values = round_up(blueprint->limits.max_tokens, shards) * blueprint->hidden_size;
    Demand demand = greatest_demand(blueprint);

    Workspace work = {.result_offsets = result_offsets(blueprint)};
    work.step = ARENA_ARRAY(arena, char, step_packed_capacity(blueprint));
    work.slots = ARENA_ARRAY(arena, int32_t, blueprint->limits.slots);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        work.results[i] = ARENA_ARRAY(arena, char, work.result_offsets.end);
    }
    work.addend = arena_take(arena, addend_values, ACTIVATION_BYTES);
    work.slices = arena_take(arena, shards > 2 ? addend_values : 0, ACTIVATION_BYTES);
    work.cublas_workspace = ARENA_ARRAY(arena, char, CUBLAS_WORKSPACE_BYTES);
    work.counters = ARENA_ARRAY(arena, WorkCounters, latent_most_counts(blueprint).spans > 0);
    work.expert_counts = arena_split(arena, demand.experts * (int64_t)sizeof(int32_t));
    work.fp8_input = arena_split(arena, demand.fp8_input_bytes);
    work.scratch = arena_split(arena, demand.scratch_bytes);
    return work;
}

int64_t cuda_working_bytes(const Blueprint *blueprint) {
    Arena counter = {0};
    (void)take_workspace(&counter, blueprint);
    return counter.used;
}
