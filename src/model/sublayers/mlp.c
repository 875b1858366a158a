/* A gated MLP: SwiGLU or GeGLU. Shards divide its middle columns. */
#include "kinds.h"

enum { MIDDLE_AXIS = FIRST_OWN_AXIS };

static bool can_be_split(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error) {
    int32_t width = sublayer->shape.mlp.width;
    return extent_of_mlp(config, width, (Shard){count - 1, count}).count > 0 ||
           FAIL(error, "the model's MLP of %d is too small to split %d ways", width, count);
}

static void slice_mlp(const ModelConfig *config, Shard shard, SublayerSlice *slice) {
    MlpShape *shape = &slice->shape.mlp;
    slice->axes[MIDDLE_AXIS] = extent_of_mlp(config, shape->width, shard);
    shape->width = (int32_t)slice->axes[MIDDLE_AXIS].padded;
    slice->scratch_widths[0] = shape->width;
}

static void forward(const LoadedSublayer *sublayer, const Pass *pass) {
    const Weight *weights = sublayer->weights;
    GatedLinear gated = {.shape = sublayer->shape.mlp,
                         .gate_up = weights[MLP_GATE_UP].matrix,
                         .bias = weights[MLP_GATE_UP_BIAS].vector};
    void *middle = pass->scratch[0];
    pass->backend->gated_linear(pass->device, pass->step, pass->stream.normed, &gated, middle);
    pass->backend->linear_add_norm(pass->device, pass->step, middle, weights[MLP_DOWN].matrix,
                                   weights[MLP_DOWN_BIAS].vector, &pass->stream);
}

/* clang-format off */
const SublayerType mlp_type = {
    .weights = {
        [INPUT_NORM] = {WEIGHT_NORM,
                        .parts = {{"post_attention_layernorm.weight", HIDDEN_AXIS, NO_AXIS}}},
        [ADDEND_NORM] = {WEIGHT_NORM, {{"post_feedforward_layernorm.weight", HIDDEN_AXIS, NO_AXIS}},
                         .is_optional = true},
        [RESIDUAL_SCALE] = {WEIGHT_NORM, {{"layer_scalar", NO_AXIS, NO_AXIS}}, .is_optional = true},
        [MLP_GATE_UP] = {WEIGHT_MATRIX, {{"mlp.gate_proj.weight", MIDDLE_AXIS, HIDDEN_AXIS},
                                         {"mlp.up_proj.weight", MIDDLE_AXIS, HIDDEN_AXIS}},
                         .use = USE_GATED},
        [MLP_GATE_UP_BIAS] = {WEIGHT_VECTOR, {{"mlp.gate_proj.bias", MIDDLE_AXIS, NO_AXIS},
                                              {"mlp.up_proj.bias", MIDDLE_AXIS, NO_AXIS}},
                              .is_optional = true},
        [MLP_DOWN] = {WEIGHT_MATRIX, {{"mlp.down_proj.weight", HIDDEN_AXIS, MIDDLE_AXIS}},
                      .use = USE_ADDEND},
        [MLP_DOWN_BIAS] = {WEIGHT_VECTOR, {{"mlp.down_proj.bias", HIDDEN_AXIS, NO_AXIS}},
                           .is_optional = true},
    },
    .can_be_split = can_be_split, .slice = slice_mlp, .forward = forward,
};
/* clang-format on */
