/* A mixture of experts (MoE), each a gated MLP. Every shard has the whole router, and its own
 * middle columns of a shared expert. Of the others it has its columns too, or some of them whole.
 */
#include <math.h>

#include "kinds.h"

enum { EXPERTS_AXIS = FIRST_OWN_AXIS, MIDDLE_AXIS, OUTPUT_AXIS, OUTPUT_BIAS_AXIS, SHARED_AXIS };

/* With a narrower slice, copying each token to and from its experts, which every shard then does
 * for all of them, takes about as long as the shard's part of their GEMMs. */
enum { LEAST_SLICE_WIDTH = 512 };

typedef struct {
    const char *router, *gate, *up, *down;
} MoeNames;

#define NAMES(module, gate, up, down)                                                              \
    {                                                                                              \
        module ".gate.weight", module ".experts." gate, module ".experts." up,                     \
            module ".experts." down                                                                \
    }

/* Publishers store each expert apart, and Transformers 5 saves them in two tensors. */
static const MoeNames spellings[] = {
    NAMES("block_sparse_moe", "#.w1.weight", "#.w3.weight", "#.w2.weight"),
    NAMES("block_sparse_moe", "#.gate_proj.weight", "#.up_proj.weight", "#.down_proj.weight"),
    NAMES("block_sparse_moe", "gate_up_proj", "gate_up_proj", "down_proj"),
    NAMES("mlp", "#.w1.weight", "#.w3.weight", "#.w2.weight"),
    NAMES("mlp", "#.gate_proj.weight", "#.up_proj.weight", "#.down_proj.weight"),
    NAMES("mlp", "gate_up_proj", "gate_up_proj", "down_proj"),
    /* Gemma 4's have no module of their own. */
    {"router.proj.weight", "experts.#.gate_proj.weight", "experts.#.up_proj.weight",
     "experts.#.down_proj.weight"},
    {"router.proj.weight", "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"},
};

static void take_names(Sublayer *moe, const MoeNames *names) {
    moe->names[MOE_ROUTER][0] = names->router;
    moe->names[MOE_GATE_UP][0] = names->gate;
    moe->names[MOE_GATE_UP][1] = names->up;
    moe->names[MOE_DOWN][0] = names->down;
}

void moe_name_as_mixtral(Sublayer *moe) {
    take_names(moe, &spellings[0]);
}

void moe_name_as_gemma4(Sublayer *moe) {
    static const int own_weights[] = {ADDEND_NORM, SUM_NORM, RESIDUAL_SCALE, MOE_EXPERT_NORM,
                                      MOE_EXPERT_SCALES};
    take_names(moe, &spellings[COUNT_OF(spellings) - 1]);
    sublayer_name(moe, INPUT_NORM, "router.scale");
    for (size_t i = 0; i < COUNT_OF(own_weights); i++) {
        sublayer_enable(moe, own_weights[i]);
    }
}

void moe_store_as_gpt_oss(Sublayer *moe, bool is_mxfp4) {
    static const MoeNames plain = {"mlp.router.weight", "mlp.experts.gate_up_proj",
                                   "mlp.experts.gate_up_proj", "mlp.experts.down_proj"};
    static const MoeNames packed = {"mlp.router.weight", "mlp.experts.gate_up_proj_blocks",
                                    "mlp.experts.gate_up_proj_blocks",
                                    "mlp.experts.down_proj_blocks"};
    take_names(moe, is_mxfp4 ? &packed : &plain);
    for (int weight = MOE_ROUTER_BIAS; weight <= MOE_DOWN_BIAS; weight++) {
        sublayer_enable(moe, weight);
    }
    moe->shape.moe.is_mxfp4 = is_mxfp4;
    moe->formats[MOE_GATE_UP] = moe->formats[MOE_DOWN] =
        (TensorFormat){.is_transposed = !is_mxfp4, .is_mxfp4 = is_mxfp4};
    moe->formats[MOE_GATE_UP].has_alternating_parts = true;
    moe->formats[MOE_GATE_UP_BIAS].has_alternating_parts = true;
}

void moe_add_ungated_shared_expert(Sublayer *moe, int32_t width) {
    moe->shape.moe.shared_width = width;
    moe->names[MOE_SHARED_GATE_UP][0] = "mlp.shared_experts.gate_proj.weight";
    moe->names[MOE_SHARED_GATE_UP][1] = "mlp.shared_experts.up_proj.weight";
    moe->names[MOE_SHARED_DOWN][0] = "mlp.shared_experts.down_proj.weight";
}

static bool first_expert_has(const ModelConfig *config, const Checkpoint *checkpoint,
                             const Sublayer *moe, int weight) {
    char *name = sublayer_tensor_name(config, moe, weight, 0, 0);
    bool is_stored = checkpoint_find(checkpoint, name) != NULL;
    free(name);
    return is_stored;
}

/* MiniMax-M2's, if it was saved as Transformers has it in memory. */
static void learn_correction_bias(const ModelConfig *config, const Checkpoint *checkpoint,
                                  Sublayer *moe) {
    Sublayer spelt = *moe;
    sublayer_name(&spelt, MOE_CORRECTION_BIAS, "mlp.e_score_correction_bias");
    if (first_expert_has(config, checkpoint, &spelt, MOE_CORRECTION_BIAS)) {
        *moe = spelt;
    }
}

/* Whether a fused tensor is [experts, inputs, outputs], and could not be the usual way round. */
static bool is_transposed(const ModelConfig *config, const Checkpoint *checkpoint,
                          const Sublayer *moe, int weight, int64_t outputs, int64_t inputs) {
    char *name = sublayer_tensor_name(config, moe, weight, 0, 0);
    const Tensor *tensor = checkpoint_find(checkpoint, name);
    free(name);
    return tensor && tensor->rank == 3 && inputs != outputs && tensor->shape[1] == inputs &&
           tensor->shape[2] == outputs;
}

/* Qwen3-VL's fused experts are published transposed. One of the two tensors may be square. */
static void learn_transposition(const ModelConfig *config, const Checkpoint *checkpoint,
                                Sublayer *moe) {
    int64_t width = moe->shape.moe.expert.width;
    int64_t hidden = config->hidden_size;
    moe->formats[MOE_GATE_UP].is_transposed = moe->formats[MOE_DOWN].is_transposed =
        is_transposed(config, checkpoint, moe, MOE_GATE_UP, 2 * width, hidden) ||
        is_transposed(config, checkpoint, moe, MOE_DOWN, hidden, width);
}

static void learn_names(const ModelConfig *config, const Checkpoint *checkpoint, Sublayer *moe) {
    if (sublayer_has(moe, MOE_GATE_UP_BIAS)) { /* the tensors overrule config.json */
        Sublayer other = *moe;
        moe_store_as_gpt_oss(&other, !moe->shape.moe.is_mxfp4);
        if (first_expert_has(config, checkpoint, &other, MOE_GATE_UP)) {
            *moe = other;
        }
        return;
    }
    if (sublayer_has(moe, MOE_CORRECTION_BIAS)) {
        learn_correction_bias(config, checkpoint, moe);
    }
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        Sublayer spelt = *moe;
        take_names(&spelt, &spellings[i]);
        if (first_expert_has(config, checkpoint, &spelt, MOE_GATE_UP) ||
            first_expert_has(config, checkpoint, &spelt, MOE_DOWN)) {
            *moe = spelt;
            learn_transposition(config, checkpoint, moe);
            return;
        }
    }
}

static Extent deal_columns(const ModelConfig *config, const MoeShape *shape, int32_t width,
                           Shard shard) {
    return shape->is_mxfp4 ? extent_in_runs(width, MXFP4_BLOCK, MXFP4_ALIGNMENT, shard)
                           : extent_of_mlp(config, width, shard);
}

static bool deals_whole(const ModelConfig *config, const MoeShape *shape, int32_t shards) {
    return config->may_deal_experts && shards > 1 && shape->expert_count % shards == 0 &&
           shape->expert.width / shards < LEAST_SLICE_WIDTH;
}

static bool can_be_split(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error) {
    const MoeShape *shape = &sublayer->shape.moe;
    int32_t width = MIN(deals_whole(config, shape, count) ? INT32_MAX : shape->expert.width,
                        shape->shared_width > 0 ? shape->shared_width : INT32_MAX);
    return deal_columns(config, shape, width, (Shard){count - 1, count}).count > 0 ||
           FAIL(error, "the model's experts of %d are too small to split %d ways", width, count);
}

static void slice_moe(const ModelConfig *config, Shard shard, SublayerSlice *slice) {
    MoeShape *shape = &slice->shape.moe;
    slice->axes[EXPERTS_AXIS] = extent_whole(shape->expert_count);
    bool is_whole = deals_whole(config, shape, shard.count);
    Shard of_columns = is_whole ? WHOLE_MODEL : shard;
    slice->experts = extent_dealt(shape->expert_count, is_whole ? shard : WHOLE_MODEL);
    shape->first_dealt = (int32_t)slice->experts.start;
    shape->dealt_count = is_whole ? (int32_t)slice->experts.count : 0;
    slice->axes[MIDDLE_AXIS] = deal_columns(config, shape, shape->expert.width, of_columns);
    slice->axes[OUTPUT_AXIS] = extent_whole(config->hidden_size);
    slice->axes[OUTPUT_AXIS].padded = round_up(config->hidden_size, EXPERT_ROW_ALIGNMENT);
    /* The shards' addends are summed, so all slices but the first get a bias of zeros. */
    slice->axes[OUTPUT_BIAS_AXIS] = slice->axes[OUTPUT_AXIS];
    slice->axes[OUTPUT_BIAS_AXIS].count = of_columns.index == 0 ? config->hidden_size : 0;
    slice->axes[SHARED_AXIS] = extent_of_mlp(config, shape->shared_width, shard);
    shape->shared_width = (int32_t)slice->axes[SHARED_AXIS].padded;
    shape->expert.width = (int32_t)slice->axes[MIDDLE_AXIS].padded;
}

static SublayerCost cost(const ModelConfig *config, const Sublayer *sublayer, double tokens) {
    double experts = sublayer->shape.moe.expert_count;
    double chosen = sublayer->shape.moe.experts_per_token;
    double row_bytes = 2.0 * config->hidden_size;
    return (SublayerCost){.chosen_experts = chosen,
                          .busy_experts = experts * (1 - pow(1 - chosen / experts, tokens)),
                          .copied_bytes = 2 * tokens * chosen * row_bytes};
}

static void forward(const LoadedSublayer *sublayer, const Pass *pass) {
    Moe moe = {.shape = sublayer->shape.moe,
               .router = sublayer->weights[MOE_ROUTER].matrix,
               .gate_up = sublayer->weights[MOE_GATE_UP].matrix,
               .down = sublayer->weights[MOE_DOWN].matrix,
               .router_bias = sublayer->weights[MOE_ROUTER_BIAS].vector,
               .gate_up_bias = sublayer->weights[MOE_GATE_UP_BIAS].vector,
               .down_bias = sublayer->weights[MOE_DOWN_BIAS].vector,
               .shared_router = sublayer->weights[MOE_SHARED_ROUTER].matrix,
               .shared_gate_up = sublayer->weights[MOE_SHARED_GATE_UP].matrix,
               .shared_down = sublayer->weights[MOE_SHARED_DOWN].matrix,
               .correction_bias = sublayer->weights[MOE_CORRECTION_BIAS].vector,
               .expert_scales = sublayer->weights[MOE_EXPERT_SCALES].vector};
    ResidualNorm own_input = {.residual = pass->stream.residual,
                              .normed = pass->scratch[BRANCH_INPUT],
                              .norm_weight = sublayer->weights[MOE_EXPERT_NORM].vector,
                              .epsilon = pass->stream.epsilon,
                              .may_divide_rows = pass->stream.may_divide_rows};
    if (own_input.norm_weight) {
        pass->backend->norm(pass->device, pass->step, &own_input);
        moe.expert_input = own_input.normed;
    }
    pass->backend->moe_add_norm(pass->device, pass->step, &moe, &pass->stream);
}

/* clang-format off */
const SublayerType moe_type = {
    .weights = {
        [INPUT_NORM] = {WEIGHT_NORM,
                        .parts = {{"post_attention_layernorm.weight", HIDDEN_AXIS, NO_AXIS}}},
        [ADDEND_NORM] = {WEIGHT_NORM,
                         {{"post_feedforward_layernorm_2.weight", HIDDEN_AXIS, NO_AXIS}},
                         .is_optional = true},
        [SUM_NORM] = {WEIGHT_NORM, {{"post_feedforward_layernorm.weight", HIDDEN_AXIS, NO_AXIS}},
                      .is_optional = true},
        [RESIDUAL_SCALE] = {WEIGHT_NORM, {{"layer_scalar", NO_AXIS, NO_AXIS}}, .is_optional = true},
        [MOE_EXPERT_NORM] = {WEIGHT_NORM,
                             {{"pre_feedforward_layernorm_2.weight", HIDDEN_AXIS, NO_AXIS}},
                             .is_optional = true},
        [MOE_EXPERT_SCALES] = {WEIGHT_NORM, {{"router.per_expert_scale", EXPERTS_AXIS, NO_AXIS}},
                               .is_optional = true},
        [MOE_ROUTER] = {WEIGHT_MATRIX, {{"mlp.gate.weight", EXPERTS_AXIS, HIDDEN_AXIS}},
                        .use = USE_ROUTER},
        [MOE_GATE_UP] = {WEIGHT_MATRIX,
                         {{"mlp.experts.#.gate_proj.weight", MIDDLE_AXIS, HIDDEN_AXIS},
                          {"mlp.experts.#.up_proj.weight", MIDDLE_AXIS, HIDDEN_AXIS}},
                         .use = USE_EXPERT_GATE_UP, .is_per_expert = true},
        [MOE_DOWN] = {WEIGHT_MATRIX, {{"mlp.experts.#.down_proj.weight", OUTPUT_AXIS, MIDDLE_AXIS}},
                      .use = USE_EXPERT_DOWN, .is_per_expert = true},
        [MOE_ROUTER_BIAS] = {WEIGHT_VECTOR, {{"mlp.router.bias", EXPERTS_AXIS, NO_AXIS}},
                             .is_optional = true},
        [MOE_GATE_UP_BIAS] = {WEIGHT_VECTOR,
                              {{"mlp.experts.gate_up_proj_bias", MIDDLE_AXIS, NO_AXIS},
                               {"mlp.experts.gate_up_proj_bias", MIDDLE_AXIS, NO_AXIS}},
                              .is_optional = true, .is_per_expert = true},
        [MOE_DOWN_BIAS] = {WEIGHT_VECTOR,
                           {{"mlp.experts.down_proj_bias", OUTPUT_BIAS_AXIS, NO_AXIS}},
                           .is_optional = true, .is_per_expert = true},
        [MOE_SHARED_ROUTER] = {WEIGHT_MATRIX,
                               {{"mlp.shared_expert_gate.weight", NO_AXIS, HIDDEN_AXIS}},
                               .use = USE_ROUTER, .is_optional = true},
        [MOE_SHARED_GATE_UP] = {WEIGHT_MATRIX,
                                {{"mlp.shared_expert.gate_proj.weight", SHARED_AXIS, HIDDEN_AXIS},
                                 {"mlp.shared_expert.up_proj.weight", SHARED_AXIS, HIDDEN_AXIS}},
                                .use = USE_EXPERT_GATE_UP, .is_optional = true},
        [MOE_SHARED_DOWN] = {WEIGHT_MATRIX,
                             {{"mlp.shared_expert.down_proj.weight", HIDDEN_AXIS, SHARED_AXIS}},
                             .use = USE_EXPERT_DOWN, .is_optional = true},
        [MOE_CORRECTION_BIAS] = {WEIGHT_VECTOR,
                                 {{"mlp.gate.e_score_correction_bias", EXPERTS_AXIS, NO_AXIS}},
                                 .is_optional = true},
    },
    .can_be_split = can_be_split, .slice = slice_moe, .forward = forward, .cost = cost,
    .learn_names = learn_names,
};
/* clang-format on */
