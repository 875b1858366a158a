/* What Gemma 4 and OLMo 3 do with the residual stream, against the CPU: a dense MLP and experts
 * side by side, a scale of the residual, and a sublayer whose input has no norm. */
#include "outputs.h"

typedef struct {
    NumberType type;
    int32_t tokens, hidden_size;
} Case;

/* With shards, the last is long enough to be halved. */
static const Case cases[] = {
    {TYPE_BFLOAT16, 1, 72}, {TYPE_FLOAT16, 70, 4360}, {TYPE_FLOAT16, 2100, 136}};

enum { WIDTH = 64, EXPERTS = 5 };
static const MoeShape moe_shape = {.expert = {WIDTH, GATE_GELU_TANH},
                                   .expert_count = EXPERTS,
                                   .experts_per_token = EXPERTS, /* so that none is a near tie */
                                   .renormalises = true};

/* The residuals come first. */
enum { JOINED, SCALED, BRANCH, EXPERT_INPUT, JOINED_NORM, SCALED_COPY, OUTPUTS };
enum { FIRST_ADDEND, ROUTER_INPUT, EXPERT_NORM, SECOND_ADDEND, SUM, NEXT_INPUT, NORMS };

typedef struct {
    Rig rig;
    Matrix *down;
    Moe moe;
    const float *norms[NORMS], *scale;
    void *input;
    Tensor outputs[OUTPUTS];
} Layer;

static void run_operations(void *context, const DeviceStep *step) {
    const Layer *layer = context;
    const Backend *backend = layer->rig.backend;
    Device *device = layer->rig.device;
    const Tensor *outputs = layer->outputs;
    ResidualNorm stream = {.residual = outputs[JOINED].data,
                           .normed = outputs[JOINED_NORM].data,
                           .norm_weight = layer->norms[ROUTER_INPUT],
                           .epsilon = 1e-3F,
                           .addend_weight = layer->norms[FIRST_ADDEND],
                           .branch = outputs[BRANCH].data};
    backend->linear_add_norm(device, step, layer->input, layer->down, NULL, &stream);
    const ResidualNorm for_experts = {.residual = stream.residual,
                                      .normed = outputs[EXPERT_INPUT].data,
                                      .norm_weight = layer->norms[EXPERT_NORM],
                                      .epsilon = stream.epsilon};
    backend->norm(device, step, &for_experts);
    stream.norm_weight = layer->norms[NEXT_INPUT];
    stream.addend_weight = layer->norms[SECOND_ADDEND];
    stream.sum_weight = layer->norms[SUM];
    stream.residual_scale = layer->scale;
    backend->moe_add_norm(device, step, &layer->moe, &stream);

    const ResidualNorm without_norm = {.residual = outputs[SCALED].data,
                                       .normed = outputs[SCALED_COPY].data,
                                       .epsilon = stream.epsilon,
                                       .addend_weight = layer->norms[FIRST_ADDEND],
                                       .residual_scale = layer->scale};
    backend->linear_add_norm(device, step, layer->input, layer->down, NULL, &without_norm);
}

static const float *near_one(const Rig *rig, uint64_t key, int64_t count) {
    float *values = rig_random(key, count, 0.125F);
    for (int64_t i = 0; i < count; i++) {
        values[i] += 1;
    }
    const float *on_device = rig_tensor(rig, TYPE_FLOAT32, count, values).data;
    free(values);
    return on_device;
}

static Moe create_moe(const Rig *rig, int64_t hidden, const void *input) {
    float *router = rig_random(1, EXPERTS * hidden, 0.5F / sqrtf((float)hidden));
    int64_t down_rows = EXPERTS * round_up(hidden, EXPERT_ROW_ALIGNMENT);
    Moe moe = {.shape = moe_shape,
               .router = rig_matrix(rig, USE_ROUTER, EXPERTS, hidden, router),
               .gate_up =
                   rig_random_matrix(rig, USE_EXPERT_GATE_UP, 2, EXPERTS * 2 * WIDTH, hidden),
               .down = rig_random_matrix(rig, USE_EXPERT_DOWN, 3, down_rows, WIDTH),
               .expert_input = input,
               .expert_scales = near_one(rig, 4, EXPERTS)};
    free(router);
    return moe;
}

static void compute(Side side, const Case *one, float *values[OUTPUTS]) {
    const int64_t hidden = one->hidden_size;
    const int64_t count = one->tokens * hidden;
    Blueprint blueprint = {
        .hidden_size = one->hidden_size,
        .shapes = {{SUBLAYER_MLP, .mlp = moe_shape.expert}, {SUBLAYER_MOE, .moe = moe_shape}},
        .shape_count = 2,
        .limits.max_tokens = one->tokens};
    Layer layer = {.rig = rig_open(side, one->type, blueprint, false)};
    Rig *rig = &layer.rig;
    for (int i = 0; i < OUTPUTS; i++) {
        layer.outputs[i] = i <= SCALED ? rig_random_tensor(rig, TYPE_FLOAT32, 5, count, 1)
                                       : rig_tensor(rig, rig->type, count, NULL);
    }
    for (int i = 0; i < NORMS; i++) {
        layer.norms[i] = near_one(rig, 10 + (uint64_t)i, hidden);
    }
    layer.scale = rig_tensor(rig, TYPE_FLOAT32, 1, &(float){0.3F}).data;
    layer.down = rig_random_matrix(rig, USE_NORMED_ADDEND, 6, hidden, WIDTH);
    layer.input = rig_random_tensor(rig, rig->type, 7, (int64_t)one->tokens * WIDTH, 1).data;
    layer.moe = create_moe(rig, hidden, layer.outputs[EXPERT_INPUT].data);

    outputs_compute(rig, NULL, run_operations, &layer, layer.outputs, OUTPUTS, values);
    rig_close(rig);
}

START_TEST(the_residual_matches_the_cpu) {
    const Case *one = &cases[_i];
    float *values[SIDES][OUTPUTS];
    compute(REFERENCE, one, values[REFERENCE]);
    compute(TESTED, one, values[TESTED]);
    /* Each shard's addend is rounded, and so is their sum. The experts also round their input, the
     * router's, the gate and each one's output, and the branch adds its own. */
    const double addend = 1 + rig_shards();
    const OutputCheck checks[OUTPUTS] = {{"joined", one->hidden_size, 2 * addend + 5},
                                         {"scaled", one->hidden_size, addend},
                                         {"branch", one->hidden_size, addend + 1},
                                         {"the experts' input", one->hidden_size, 1},
                                         {"joined and normed", one->hidden_size, 2 * addend + 6},
                                         {"scaled and copied", one->hidden_size, addend + 1}};
    outputs_expect_close(checks, OUTPUTS, values[TESTED], values[REFERENCE], one->tokens,
                         one->type);
}
END_TEST

const char *rig_suite(TCase *tests) {
    tcase_add_loop_test(tests, the_residual_matches_the_cpu, 0,
                        rig_runs_all() ? COUNT_OF(cases) : 1);
    return "residual";
}
