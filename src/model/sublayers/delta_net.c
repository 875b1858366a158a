/* Gated DeltaNet: linear attention, whose state has one size however long the row is. Shards divide
 * the key heads, each with its value heads. */
#include "kinds.h"
#include "llmbatch/backend/delta_state.h"

enum { KEY_AXIS = FIRST_OWN_AXIS, VALUE_AXIS, VALUE_HEADS_AXIS, HEAD_AXIS, TAPS_AXIS };

void delta_net_name_as_qwen3_next(Sublayer *delta_net) {
    sublayer_name(delta_net, DELTA_NET_QKVZ, "linear_attn.in_proj_qkvz.weight");
    sublayer_name(delta_net, DELTA_NET_GATES, "linear_attn.in_proj_ba.weight");
    delta_net->is_interleaved[DELTA_NET_QKVZ] = true;
    delta_net->is_interleaved[DELTA_NET_GATES] = true;
}

static bool can_be_split(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error) {
    (void)config;
    int32_t heads = sublayer->shape.delta_net.key_heads;
    return count <= heads ||
           FAIL(error, "the model's %d linear key heads cannot be split %d ways", heads, count);
}

static void slice_delta_net(const ModelConfig *config, Shard shard, SublayerSlice *slice) {
    (void)config;
    DeltaNetShape *shape = &slice->shape.delta_net;
    Extent key_heads = extent_dealt(shape->key_heads, shard);
    Extent value_heads = extent_times(key_heads, shape->value_heads / shape->key_heads);
    slice->interleaved_heads = shape->key_heads;
    shape->key_heads = (int32_t)key_heads.count;
    shape->value_heads = (int32_t)value_heads.count;
    slice->axes[KEY_AXIS] = extent_times(key_heads, shape->key_size);
    slice->axes[VALUE_AXIS] = extent_times(value_heads, shape->value_size);
    slice->axes[VALUE_HEADS_AXIS] = value_heads;
    slice->axes[VALUE_HEADS_AXIS].padded = delta_net_gate_width(shape);
    slice->axes[HEAD_AXIS] = extent_whole(shape->value_size);
    slice->axes[TAPS_AXIS] = extent_whole(shape->conv_taps);
    slice->scratch_widths[0] = delta_net_input_width(shape);
    slice->scratch_widths[1] = delta_net_output_width(shape);
    slice->scratch_widths[2] = 2 * delta_net_gate_width(shape);
    slice->pool = (StatePool){.kind = STATE_PER_ROW};
    slice->state_values = delta_net_state_room(shape);
}

static void forward(const LoadedSublayer *sublayer, const Pass *pass) {
    const Backend *backend = pass->backend;
    const Weight *weights = sublayer->weights;
    void *qkvz = pass->scratch[0];
    void *read = pass->scratch[1];
    void *gates = pass->scratch[2];
    DeltaNet layer = {.shape = sublayer->shape.delta_net,
                      .qkvz = qkvz,
                      .gates = gates,
                      .conv = weights[DELTA_NET_CONV].vector,
                      .log_decay_rates = weights[DELTA_NET_DECAY].vector,
                      .step_bias = weights[DELTA_NET_STEP_BIAS].vector,
                      .norm_weight = weights[DELTA_NET_NORM].vector,
                      .epsilon = pass->stream.epsilon,
                      .state = sublayer->state,
                      .block_stride = sublayer->block_stride};
    const void *normed = pass->stream.normed;
    backend->linear(pass->device, pass->step, normed, weights[DELTA_NET_QKVZ].matrix, qkvz);
    backend->linear(pass->device, pass->step, normed, weights[DELTA_NET_GATES].matrix, gates);
    backend->delta_rule(pass->device, pass->step, &layer, read);
    backend->linear_add_norm(pass->device, pass->step, read, weights[DELTA_NET_OUTPUT].matrix, NULL,
                             &pass->stream);
}

/* clang-format off */
const SublayerType delta_net_type = {
    .weights = {
        [INPUT_NORM] = {WEIGHT_NORM, .parts = {{"input_layernorm.weight", HIDDEN_AXIS, NO_AXIS}}},
        [DELTA_NET_QKVZ] = {WEIGHT_MATRIX,
                            {{"linear_attn.in_proj_qkv.weight", KEY_AXIS, HIDDEN_AXIS},
                             {"linear_attn.in_proj_qkv.weight", KEY_AXIS, HIDDEN_AXIS},
                             {"linear_attn.in_proj_qkv.weight", VALUE_AXIS, HIDDEN_AXIS},
                             {"linear_attn.in_proj_z.weight", VALUE_AXIS, HIDDEN_AXIS}},
                            .use = USE_LINEAR},
        [DELTA_NET_GATES] = {WEIGHT_MATRIX,
                             {{"linear_attn.in_proj_b.weight", VALUE_HEADS_AXIS, HIDDEN_AXIS},
                              {"linear_attn.in_proj_a.weight", VALUE_HEADS_AXIS, HIDDEN_AXIS}},
                             .use = USE_LINEAR, .is_never_fp8 = true},
        [DELTA_NET_CONV] = {WEIGHT_FILTERS,
                            .parts = {{"linear_attn.conv1d.weight", KEY_AXIS, TAPS_AXIS},
                                      {"linear_attn.conv1d.weight", KEY_AXIS, TAPS_AXIS},
                                      {"linear_attn.conv1d.weight", VALUE_AXIS, TAPS_AXIS}}},
        [DELTA_NET_DECAY] = {WEIGHT_VECTOR,
                             .parts = {{"linear_attn.A_log", VALUE_HEADS_AXIS, NO_AXIS}}},
        [DELTA_NET_STEP_BIAS] = {WEIGHT_VECTOR,
                                 .parts = {{"linear_attn.dt_bias", VALUE_HEADS_AXIS, NO_AXIS}}},
        [DELTA_NET_NORM] = {WEIGHT_PLAIN_NORM,
                            .parts = {{"linear_attn.norm.weight", HEAD_AXIS, NO_AXIS}}},
        [DELTA_NET_OUTPUT] = {WEIGHT_MATRIX,
                              {{"linear_attn.out_proj.weight", HIDDEN_AXIS, VALUE_AXIS}},
                              .use = USE_ADDEND},
    },
    .can_be_split = can_be_split, .slice = slice_delta_net, .forward = forward,
};
/* clang-format on */
