/* moe_add_norm, against its definition in double precision. */
#include "cpu_rig.h"
#include "members.h"

/* Some experts get more tokens than a chunk holds. */
enum { HIDDEN = 37, DOWN_ROWS = 64, SIZE = 16, EXPERTS = 5, CHOSEN = 3, TOKENS = 2 * CHUNK_ROWS };

typedef struct {
    float *router, *gate_up, *down;
} Weights;

/* Experts 1 and 3 tie for every token. */
static Weights weights_create(int shard) {
    Weights weights = {
        rig_random(1, EXPERTS * HIDDEN, 1, TYPE_BFLOAT16),
        rig_random(10 + (uint64_t)shard, EXPERTS * 2 * SIZE * HIDDEN, 0.5F, TYPE_BFLOAT16),
        rig_random(20 + (uint64_t)shard, EXPERTS * DOWN_ROWS * SIZE, 0.5F, TYPE_BFLOAT16)};
    memcpy(weights.router + 3 * HIDDEN, weights.router + HIDDEN, HIDDEN * sizeof(float));
    return weights;
}

static void weights_free(Weights *weights) {
    free(weights->router), free(weights->gate_up), free(weights->down);
}

typedef struct {
    Device *device;
    Moe moe;
    ResidualNorm stream;
} Call;

static void call_experts(void *context, const DeviceStep *step) {
    const Call *call = context;
    cpu_backend()->moe_add_norm(call->device, step, &call->moe, &call->stream);
}

/* Returns the residual, which starts as the input. */
static float *mix(Group *group, int set, int threads, bool renormalises, const float *input,
                  int32_t tokens) {
    MoeShape shape = {{SIZE, GATE_SILU}, EXPERTS, CHOSEN, .renormalises = renormalises};
    MoeShape smaller = {{SIZE, GATE_GELU_TANH}, 2, .experts_per_token = 1};
    Blueprint blueprint = {.hidden_size = HIDDEN,
                           .shapes = {{SUBLAYER_MOE, .moe = smaller}, {SUBLAYER_MOE, .moe = shape}},
                           .shape_count = 2,
                           .limits.max_tokens = tokens};
    Device *device = rig_open(set, threads, group, blueprint);
    Weights weights = weights_create(group_index(group));
    size_t bytes = (size_t)tokens * HIDDEN * sizeof *input;
    Call call = {
        device,
        {shape,
         .router = rig_matrix(device, USE_ROUTER, weights.router, EXPERTS, HIDDEN, TYPE_BFLOAT16),
         .gate_up = rig_matrix(device, USE_EXPERT_GATE_UP, weights.gate_up, EXPERTS * 2 * SIZE,
                               HIDDEN, TYPE_BFLOAT16),
         .down = rig_matrix(device, USE_EXPERT_DOWN, weights.down, EXPERTS * DOWN_ROWS, SIZE,
                            TYPE_BFLOAT16)},
        {.residual = duplicate(input, bytes),
         .normed = duplicate(input, bytes),
         .norm_weight = weights.router}};
    rig_run_tokens(device, NULL, tokens, call_experts, &call);
    cpu_backend()->close(device);
    free(call.stream.normed);
    weights_free(&weights);
    return call.stream.residual;
}

static double dot(const float *a, const float *b) {
    double sum = 0;
    for (int i = 0; i < HIDDEN; i++) {
        sum += (double)a[i] * b[i];
    }
    return sum;
}

static void find_routing_weights(const Weights *weights, const float *input, bool renormalises,
                                 double *routing) {
    double odds[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++) {
        odds[expert] = exp(dot(input, weights->router + expert * HIDDEN));
    }
    double total = 0;
    for (int expert = 0; expert < EXPERTS; expert++) {
        int better = 0;
        for (int other = 0; other < EXPERTS; other++) {
            better += other < expert ? odds[other] >= odds[expert] : odds[other] > odds[expert];
        }
        routing[expert] = better < CHOSEN ? odds[expert] : 0;
        total += renormalises ? routing[expert] : odds[expert];
    }
    for (int expert = 0; expert < EXPERTS; expert++) {
        routing[expert] /= total;
    }
}

static void add_experts(const Weights *weights, const float *input, bool renormalises,
                        double *sum) {
    double routing[EXPERTS];
    find_routing_weights(weights, input, renormalises, routing);
    for (int at = 0; at < EXPERTS * SIZE; at++) {
        int expert = at / SIZE;
        const float *gate_row = weights->gate_up + (expert * SIZE + at) * HIDDEN;
        double gate = dot(input, gate_row);
        double gated = gate / (1 + exp(-gate)) * dot(input, gate_row + SIZE * HIDDEN);
        for (int i = 0; i < HIDDEN; i++) {
            sum[i] += routing[expert] * gated *
                      weights->down[(expert * DOWN_ROWS + i) * SIZE + at % SIZE];
        }
    }
}

static void check_shard(Group *group, void *context) {
    bool renormalises = *(bool *)context;
    float *input = rig_random(2, TOKENS * HIDDEN, 1, TYPE_FLOAT32);
    float *residual = mix(group, 0, 2, renormalises, input, TOKENS);
    double *expected = NEW_ARRAY(double, TOKENS *HIDDEN);
    for (int shard = 0; shard < group_size(group); shard++) {
        Weights weights = weights_create(shard);
        for (int token = 0; token < TOKENS; token++) {
            add_experts(&weights, input + token * HIDDEN, renormalises, expected + token * HIDDEN);
        }
        weights_free(&weights);
    }
    for (int at = 0; at < TOKENS * HIDDEN; at++) {
        assert_near(residual[at], input[at] + expected[at], 1e-5);
    }
    free(expected), free(residual), free(input);
}

START_TEST(experts_match_double_precision_and_ties_go_to_the_lower_index) {
    members_run(1 + _i / 2, check_shard, &(bool){_i % 2});
}
END_TEST

START_TEST(a_token_gets_the_same_bits_in_any_company) {
    float *input = rig_random(2, TOKENS * HIDDEN, 1, TYPE_FLOAT32);
    float *expected = mix(NULL, rig_set_is_fused(_i) ? 0 : _i, 1, true, input, TOKENS);
    for (int32_t tokens = 1; tokens < 40; tokens += 6) {
        int first = TOKENS - tokens * 17;
        float *residual = mix(NULL, _i, 1 + tokens % 3, true, input + first * HIDDEN, tokens);
        ck_assert(same_bits(residual, expected + first * HIDDEN, tokens * HIDDEN));
        free(residual);
    }
    free(expected), free(input);
}
END_TEST

START_TEST(a_broken_token_reaches_no_other) {
    enum { COUNT = 9, BROKEN = 4 };
    float *input = rig_random(2, COUNT * HIDDEN, 1, TYPE_FLOAT32);
    float *clean = mix(NULL, 0, 1, true, input, COUNT);
    input[BROKEN * HIDDEN] = _i ? INFINITY : NAN;
    float *residual = mix(NULL, 0, 1, true, input, COUNT);
    for (int at = 0; at < COUNT * HIDDEN; at++) {
        assert_that(at / HIDDEN == BROKEN ? isnan(residual[at]) : residual[at] == clean[at]);
    }
    free(residual), free(clean), free(input);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_loop_test(tests, experts_match_double_precision_and_ties_go_to_the_lower_index, 0, 6);
    tcase_add_loop_test(tests, a_token_gets_the_same_bits_in_any_company, 0, rig_set_count());
    tcase_add_loop_test(tests, a_broken_token_reaches_no_other, 0, 2);
    return "cpu experts";
}
