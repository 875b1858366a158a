/* A mixture of experts (MoE). The experts run one after another, by index. Each gathers the tokens
 * that chose it, CHUNK_ROWS at a time, straight into the GEMM's packed input, and adds its weighted
 * outputs to their addends. So a token's sum has one order whatever the other tokens chose, and no
 * buffer holds all (token, expert) pairs. */
#include "../common/rows.h"
#include "../matmul/gemm.h"
#include "routing.h"

_Static_assert(2 * MLP_ALIGNMENT % PANEL_WIDTH == 0 && EXPERT_ROW_ALIGNMENT % PANEL_WIDTH == 0,
               "each expert's rows start a panel");

typedef struct {
    float *addend; /* [tokens, hidden_size] */
    /* [tokens, expert_count]: the router's logits, and then the routing weights. */
    float *routing_weights;
    bool *chosen;
    float *shared_weights; /* [tokens] */
    /* For one ExpertBatch: */
    int32_t *tokens;
    float *gate_and_up, *outputs;
} MoeScratch;

/* The rows of two matrices that are one expert's, and a column of routing weights. */
typedef struct {
    MlpShape shape;
    const Matrix *gate_up, *down;
    const float *gate_up_bias, *down_bias; /* its own, or NULL */
    int64_t index;
    const float *routing_weights;
    int64_t routing_stride;
} Expert;

/* One expert, and `count` of the tokens that chose it. */
typedef struct {
    Device *device;
    const Moe *moe;
    MoeScratch scratch;
    const float *input;
    Expert expert;
    int64_t count;
} ExpertBatch;

static MoeScratch take_scratch(Arena *arena, const Blueprint *blueprint, const MoeShape *shape) {
    int64_t tokens = blueprint->limits.max_tokens;
    int64_t rows = MIN(CHUNK_ROWS, tokens);
    MoeScratch scratch;
    scratch.addend = ARENA_ARRAY(arena, float, (tokens * blueprint->hidden_size));
    scratch.routing_weights = ARENA_ARRAY(arena, float, (tokens * shape->expert_count));
    scratch.chosen = ARENA_ARRAY(arena, bool, (tokens * shape->expert_count));
    scratch.shared_weights = ARENA_ARRAY(arena, float, tokens);
    scratch.tokens = ARENA_ARRAY(arena, int32_t, rows);
    scratch.gate_and_up =
        ARENA_ARRAY(arena, float, (rows * 2 * MAX(shape->expert.width, shape->shared_width)));
    scratch.outputs = ARENA_ARRAY(arena, float, (rows * blueprint->hidden_size));
    return scratch;
}

int64_t cpu_moe_bytes(const Blueprint *blueprint, const MoeShape *shape) {
    Arena counter = {0};
    (void)take_scratch(&counter, blueprint, shape);
    return counter.used;
}

static void route_token(void *context, int64_t token, int thread) {
    (void)thread;
    const ExpertBatch *batch = context;
    int64_t start = token * batch->moe->shape.expert_count;
    row_add(batch->scratch.routing_weights + start, batch->moe->router_bias,
            batch->moe->shape.expert_count);
    cpu_route_token(batch->moe, batch->scratch.routing_weights + start,
                    batch->scratch.chosen + start);
}

static void pack_input(void *context, int64_t row, int thread) {
    (void)thread;
    const ExpertBatch *batch = context;
    int64_t size = batch->device->blueprint.hidden_size;
    cpu_pack_row(batch->device->work.packed, batch->count, row,
                 batch->input + batch->scratch.tokens[row] * size, size);
}

static void gate_and_pack(void *context, int64_t row, int thread) {
    (void)thread;
    const ExpertBatch *batch = context;
    const MlpShape *shape = &batch->expert.shape;
    float *gate = batch->scratch.gate_and_up + row * 2 * shape->width;
    row_add(gate, batch->expert.gate_up_bias, 2 * (int64_t)shape->width);
    batch->device->kernels->gate(gate, gate, gate + shape->width, shape->width, shape->gate);
    cpu_pack_row(batch->device->work.packed, batch->count, row, gate, shape->width);
}

static void add_weighted_output(void *context, int64_t row, int thread) {
    (void)thread;
    const ExpertBatch *batch = context;
    const MoeScratch *scratch = &batch->scratch;
    int64_t size = batch->device->blueprint.hidden_size;
    int64_t token = scratch->tokens[row];
    float weight = batch->expert.routing_weights[token * batch->expert.routing_stride];
    float *sum = scratch->addend + token * size;
    row_add(scratch->outputs + row * size, batch->expert.down_bias, size);
    for (int64_t i = 0; i < size; i++) {
        sum[i] += weight * scratch->outputs[row * size + i];
    }
}

static void run_expert(ExpertBatch *batch) {
    Device *device = batch->device;
    const Expert *expert = &batch->expert;
    int64_t both = 2 * (int64_t)expert->shape.width;
    int64_t hidden = device->blueprint.hidden_size;
    thread_pool_run(device->pool, batch->count, pack_input, batch);
    cpu_gemm_packed_part(device, batch->count, expert->gate_up, expert->index * both, both,
                         batch->scratch.gate_and_up, both);
    thread_pool_run(device->pool, batch->count, gate_and_pack, batch);
    cpu_gemm_packed_part(device, batch->count, expert->down,
                         expert->index * round_up(hidden, EXPERT_ROW_ALIGNMENT), hidden,
                         batch->scratch.outputs, hidden);
    thread_pool_run(device->pool, batch->count, add_weighted_output, batch);
}

/* `chosen` has the stride of the routing weights; NULL stands for all tokens. */
static void run_on_tokens(ExpertBatch *batch, int64_t tokens, const bool *chosen) {
    for (int32_t token = 0; token < tokens; token++) {
        if (!chosen || chosen[token * batch->expert.routing_stride]) {
            batch->scratch.tokens[batch->count++] = token;
        }
        if (batch->count == CHUNK_ROWS || (token == tokens - 1 && batch->count > 0)) {
            run_expert(batch);
            batch->count = 0;
        }
    }
}

static void run_shared_expert(ExpertBatch *batch, int64_t tokens) {
    const Moe *moe = batch->moe;
    float *weights = batch->scratch.shared_weights;
    if (moe->shared_router) {
        cpu_gemm(batch->device, batch->input, tokens, moe->shared_router, weights);
    }
    for (int64_t token = 0; token < tokens; token++) {
        weights[token] = moe->shared_router ? router_sigmoid(weights[token]) : 1;
    }
    batch->expert = (Expert){.shape = {moe->shape.shared_width, moe->shape.expert.gate},
                             .gate_up = moe->shared_gate_up,
                             .down = moe->shared_down,
                             .routing_weights = weights,
                             .routing_stride = 1};
    run_on_tokens(batch, tokens, NULL);
}

void cpu_moe_add_norm(Device *device, const DeviceStep *step, const Moe *moe,
                      const ResidualNorm *stream) {
    int64_t tokens = step->host->token_count;
    int64_t experts = moe->shape.expert_count;
    REQUIRE(moe->router->use == USE_ROUTER && moe->router->rows == experts);
    REQUIRE(moe->gate_up->use == USE_EXPERT_GATE_UP && moe->down->use == USE_EXPERT_DOWN);
    Arena arena = device->work.scratch;
    REQUIRE(arena.memory);
    MoeScratch scratch = take_scratch(&arena, &device->blueprint, &moe->shape);
    ExpertBatch batch = {.device = device,
                         .moe = moe,
                         .scratch = scratch,
                         .input = moe->expert_input ? moe->expert_input : stream->normed};
    cpu_gemm(device, stream->normed, tokens, moe->router, scratch.routing_weights);
    thread_pool_run(device->pool, tokens, route_token, &batch);

    memset(scratch.addend, 0, (size_t)(tokens * device->blueprint.hidden_size) * sizeof(float));
    int64_t held = moe_held_experts(&moe->shape);
    for (int64_t index = 0; index < held; index++) {
        int64_t column = moe->shape.first_dealt + index;
        batch.expert = (Expert){.shape = moe->shape.expert,
                                .gate_up = moe->gate_up,
                                .down = moe->down,
                                .index = index,
                                .routing_weights = scratch.routing_weights + column,
                                .routing_stride = experts};
        if (moe->gate_up_bias) {
            batch.expert.gate_up_bias = moe->gate_up_bias + index * (moe->gate_up->rows / held);
            batch.expert.down_bias = moe->down_bias + index * (moe->down->rows / held);
        }
        run_on_tokens(&batch, tokens, scratch.chosen + column);
    }
    if (moe->shape.shared_width > 0) {
        run_shared_expert(&batch, tokens);
    }
    cpu_add_norm(device, tokens, scratch.addend, NULL, stream);
}
