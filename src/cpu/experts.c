/* A mixture of experts. They take their turns by index, each with the tokens that chose it, so a
 * token's sum has one order whatever the other tokens chose. */
#include <math.h>

#include "matrix.h"

_Static_assert(2 * MLP_ALIGNMENT % PANEL_WIDTH == 0 && EXPERT_ROW_ALIGNMENT % PANEL_WIDTH == 0,
               "each expert's rows start a panel");

/* One expert and a chunk of its tokens, which the workspace lists. */
typedef struct {
    Device *device;
    const Experts *experts;
    const float *input;
    int64_t expert, count;
} Turn;

ExpertMemory cpu_expert_memory(Arena *arena, const Geometry *geometry) {
    int64_t experts = geometry->arithmetic.expert_count;
    int64_t rows = experts > 0 ? MIN(CHUNK_ROWS, geometry->max_tokens) : 0;
    ExpertMemory memory;
    memory.shares = ARENA_ARRAY(arena, float, (geometry->max_tokens * experts));
    memory.chosen = ARENA_ARRAY(arena, bool, (geometry->max_tokens * experts));
    memory.tokens = ARENA_ARRAY(arena, int32_t, rows);
    memory.gate_and_up = ARENA_ARRAY(arena, float, (rows * 2 * geometry->expert_size));
    memory.outputs = ARENA_ARRAY(arena, float, (rows * geometry->hidden_size));
    return memory;
}

static int64_t best_unchosen(const float *logits, const bool *chosen, int64_t count) {
    int64_t best = -1;
    for (int64_t expert = 0; expert < count; expert++) {
        if (!chosen[expert] && (best < 0 || logits[expert] > logits[best])) {
            best = expert;
        }
    }
    return best;
}

static void route_token(void *context, int64_t token, int thread) {
    (void)thread;
    const Device *device = context;
    const Arithmetic *arithmetic = &device->geometry.arithmetic;
    int64_t count = arithmetic->expert_count;
    float *shares = device->work.experts.shares + token * count;
    bool *chosen = device->work.experts.chosen + token * count;
    memset(chosen, 0, (size_t)count * sizeof *chosen);
    float greatest = shares[best_unchosen(shares, chosen, count)];
    for (int32_t i = 0; i < arithmetic->experts_per_token; i++) {
        chosen[best_unchosen(shares, chosen, count)] = true;
    }
    float sum = 0;
    for (int64_t expert = 0; expert < count; expert++) {
        shares[expert] = expf(shares[expert] - greatest);
        sum += chosen[expert] || !arithmetic->renormalises_shares ? shares[expert] : 0;
    }
    for (int64_t expert = 0; expert < count; expert++) {
        shares[expert] /= sum;
    }
}

static void stage_input(void *context, int64_t row, int thread) {
    (void)thread;
    const Turn *turn = context;
    const Workspace *work = &turn->device->work;
    int64_t size = turn->device->geometry.hidden_size;
    cpu_stage_row(work->staged, turn->count, row, turn->input + work->experts.tokens[row] * size,
                  size);
}

static void gate_and_stage(void *context, int64_t row, int thread) {
    (void)thread;
    const Turn *turn = context;
    const Device *device = turn->device;
    int64_t size = device->geometry.expert_size;
    float *gate = device->work.experts.gate_and_up + row * 2 * size;
    device->kernels->gate(gate, gate, gate + size, size, device->geometry.arithmetic.gate);
    cpu_stage_row(device->work.staged, turn->count, row, gate, size);
}

static void add_share(void *context, int64_t row, int thread) {
    (void)thread;
    const Turn *turn = context;
    const Device *device = turn->device;
    const ExpertMemory *memory = &device->work.experts;
    int64_t size = device->geometry.hidden_size;
    int64_t token = memory->tokens[row];
    float share = memory->shares[token * device->geometry.arithmetic.expert_count + turn->expert];
    float *sum = device->work.product + token * size;
    for (int64_t i = 0; i < size; i++) {
        sum[i] += share * memory->outputs[row * size + i];
    }
}

static void take_turn(Turn *turn) {
    Device *device = turn->device;
    const ExpertMemory *memory = &device->work.experts;
    int64_t both = 2 * (int64_t)device->geometry.expert_size;
    int64_t hidden = device->geometry.hidden_size;
    thread_pool_run(device->pool, turn->count, stage_input, turn);
    cpu_multiply_staged_part(device, turn->count, turn->experts->gate_up, turn->expert * both, both,
                             memory->gate_and_up, both);
    thread_pool_run(device->pool, turn->count, gate_and_stage, turn);
    cpu_multiply_staged_part(device, turn->count, turn->experts->down,
                             turn->expert * round_up(hidden, EXPERT_ROW_ALIGNMENT), hidden,
                             memory->outputs, hidden);
    thread_pool_run(device->pool, turn->count, add_share, turn);
}

void cpu_experts_add_norm(Device *device, const DeviceStep *step, const Experts *experts,
                          const ResidualNorm *stream) {
    const ExpertMemory *memory = &device->work.experts;
    int64_t tokens = step->host->token_count;
    int64_t count = device->geometry.arithmetic.expert_count;
    REQUIRE(experts->router->rows == count);
    cpu_multiply(device, stream->normed, tokens, experts->router, memory->shares);
    thread_pool_run(device->pool, tokens, route_token, device);

    memset(device->work.product, 0,
           (size_t)(tokens * device->geometry.hidden_size) * sizeof(float));
    for (int64_t expert = 0; expert < count; expert++) {
        Turn turn = {device, experts, stream->normed, expert, 0};
        for (int32_t token = 0; token < tokens; token++) {
            if (memory->chosen[token * count + expert]) {
                memory->tokens[turn.count++] = token;
            }
            if (turn.count == CHUNK_ROWS || (token == tokens - 1 && turn.count > 0)) {
                take_turn(&turn);
                turn.count = 0;
            }
        }
    }
    cpu_add_norm(device, tokens, NULL, stream);
}
