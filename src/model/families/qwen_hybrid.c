/* Qwen3.5 and its successors, and Qwen3-Next: most layers are Gated DeltaNet, and the others are
 * attention with an output gate and partial RoPE. A mixture has a gated shared expert. */
#include "rope.h"
#include "usual_keys.h"

enum { MAX_LINEAR_HEADS = 4096, MAX_CONV_TAPS = 64 };

static int32_t count_of(const Description *model, const char *key) {
    return config_count(model->reader, model->settings, key, 1, REQUIRED);
}

static Sublayer read_delta_net(const Description *model) {
    DeltaNetShape shape = {.key_heads = count_of(model, "linear_num_key_heads")};
    shape.value_heads = count_of(model, "linear_num_value_heads");
    shape.key_size = count_of(model, "linear_key_head_dim");
    shape.value_size = count_of(model, "linear_value_head_dim");
    shape.conv_taps = count_of(model, "linear_conv_kernel_dim");
    if (shape.value_heads % shape.key_heads != 0) {
        CONFIG_REFUSE(model->reader, "%d linear value heads cannot share %d key heads evenly",
                      shape.value_heads, shape.key_heads);
    }
    if (MAX(shape.key_size, shape.value_size) > MAX_DELTA_HEAD_SIZE ||
        shape.value_heads > MAX_LINEAR_HEADS || shape.conv_taps > MAX_CONV_TAPS) {
        CONFIG_REFUSE(model->reader, "the linear layers exceed %d heads of %d, or %d taps",
                      MAX_LINEAR_HEADS, MAX_DELTA_HEAD_SIZE, MAX_CONV_TAPS);
    }
    refuse_other_word(model, "hidden_act", "silu"); /* it is the convolution's too */
    refuse_other_word(model, "output_gate_type", "silu");
    Sublayer delta_net = sublayer_create(&delta_net_type);
    delta_net.shape = (SublayerShape){.kind = SUBLAYER_DELTA_NET, .delta_net = shape};
    return delta_net;
}

static Sublayer read_gated_attention(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    RopeSource rope = rope_usual_source(model);
    rope.may_be_partial = true; /* and for text, its mrope settings change nothing */
    rope_read_for_model(model, rope, &attention);
    sublayer_enable(&attention, ATTENTION_QUERY_NORM);
    sublayer_enable(&attention, ATTENTION_KEY_NORM);
    attention_add_output_gate(&attention);
    return attention;
}

static Sublayer read_moe_with_shared_expert(const Description *model) {
    Sublayer moe = read_moe(model);
    if (moe.shape.moe.expert_count == 0) {
        CONFIG_REFUSE(model->reader, "'num_experts' must be at least 1");
    }
    read_shared_expert(model, &moe);
    return moe;
}

static void add_hybrid_layers(const Description *model, Sublayer delta_net, const Sublayer *moe) {
    ModelConfig *config = model->config;
    config->norms_add_one = true;
    Sublayer attention = read_gated_attention(model);
    Sublayer mlp = read_mlp(model);
    int32_t period = count_of(model, "full_attention_interval");
    bool has_attention = false;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        bool is_linear = read_layer_is(model, layer, "linear_attention", (layer + 1) % period != 0);
        has_attention |= !is_linear;
        add_layer(model, layer, is_linear ? delta_net : attention,
                  moe && read_layer_has_experts(model, layer) ? *moe : mlp);
    }
    if (!has_attention) {
        CONFIG_REFUSE(model->reader, "a model without a 'full_attention' layer is not supported");
    }
}

static void describe_dense(const Description *model) {
    name_text_model(model);
    add_hybrid_layers(model, read_delta_net(model), NULL);
}

static void describe_moe(const Description *model) {
    name_text_model(model);
    Sublayer moe = read_moe_with_shared_expert(model);
    moe.shape.moe.renormalises = true;
    add_hybrid_layers(model, read_delta_net(model), &moe);
}

static void describe_next(const Description *model) {
    Sublayer moe = read_moe_with_shared_expert(model);
    Sublayer delta_net = read_delta_net(model);
    delta_net_name_as_qwen3_next(&delta_net);
    add_hybrid_layers(model, delta_net, &moe);
}

/* clang-format off */
#define HYBRID_JSON(...) "{" MEMBERS(                                                              \
    "head_dim": 256, "max_position_embeddings": 32768, "attention_bias": false,                    \
    "partial_rotary_factor": 0.25, "layer_types": null, "full_attention_interval": 4,              \
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,          \
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "output_gate_type": null)           \
    "," #__VA_ARGS__ "}"

static const char dense_defaults[] = HYBRID_JSON("num_key_value_heads": 4);

/* It has no dense layer, and so its configs give no intermediate_size. */
static const char moe_defaults[] = HYBRID_JSON(
    "num_key_value_heads": 2, "intermediate_size": 1, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512);

const Family qwen3_5_family = {"qwen3_5", "Qwen3_5ForConditionalGeneration", dense_defaults,
    .section = "text_config", .describe = describe_dense};
const Family qwen3_5_text_family = {"qwen3_5_text", "Qwen3_5ForCausalLM", dense_defaults,
    .describe = describe_dense};
const Family qwen3_5_moe_family = {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration",
    moe_defaults, .section = "text_config", .describe = describe_moe};
const Family qwen3_5_moe_text_family = {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", moe_defaults,
    .describe = describe_moe};

const Family qwen3_next_family = {"qwen3_next", "Qwen3NextForCausalLM", HYBRID_JSON(
    "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "norm_topk_prob": true,
    "decoder_sparse_step": 1, "mlp_only_layers": null),
    .describe = describe_next};
/* clang-format on */
