/* Qwen1.5 to 2.5 have biases on q, k and v. Qwen3 norms each head of q and k instead, and the MoE
 * models have experts in some layers or in all; Qwen2's also have a gated shared one. For text,
 * Qwen3-VL is Qwen3: its three kinds of position are equal, so its mrope settings change nothing.
 */
#include "usual_keys.h"

/* Without layer_types, the window is for the layers from max_window_layers on, or else, where it
 * `alternates`, for every other one below. */
static int32_t layer_window(const Description *model, int32_t layer, bool alternates) {
    bool is_used = config_flag(model->reader, model->settings, "use_sliding_window", false);
    int32_t first = config_count(model->reader, model->settings, "max_window_layers", 0, 0);
    bool by_default = alternates ? layer < first && layer % 2 == 0 : layer >= first;
    return read_layer_slides(model, layer, by_default) && is_used ? read_window(model) : 0;
}

/* `moe` may be NULL. */
static void add_qwen_layers(const Description *model, Sublayer attention, const Sublayer *moe) {
    Sublayer mlp = read_mlp(model);
    bool alternates = strcmp(model->config->architecture, qwen2_moe_family.class_name) == 0;
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        attention.shape.attention.window = layer_window(model, layer, alternates);
        add_layer(model, layer, attention,
                  moe && read_layer_has_experts(model, layer) ? *moe : mlp);
    }
}

static void describe_qwen2(const Description *model) {
    Sublayer attention = read_attention(model);
    sublayer_enable(&attention, ATTENTION_QKV_BIAS);
    add_qwen_layers(model, attention, NULL);
}

static void describe_qwen2_moe(const Description *model) {
    Sublayer attention = read_attention(model);
    if (config_flag(model->reader, model->settings, "qkv_bias", false)) {
        sublayer_enable(&attention, ATTENTION_QKV_BIAS);
    }
    Sublayer moe = read_moe(model);
    read_shared_expert(model, &moe);
    add_qwen_layers(model, attention, moe.shape.moe.expert_count > 0 ? &moe : NULL);
}

static Sublayer read_qwen3_attention(const Description *model) {
    Sublayer attention = read_attention(model);
    sublayer_enable(&attention, ATTENTION_QUERY_NORM);
    sublayer_enable(&attention, ATTENTION_KEY_NORM);
    return attention;
}

static void describe_qwen3(const Description *model) {
    name_text_model(model);
    add_qwen_layers(model, read_qwen3_attention(model), NULL);
}

static void describe_qwen3_moe(const Description *model) {
    name_text_model(model);
    Sublayer attention = read_qwen3_attention(model);
    Sublayer moe = read_moe(model);
    add_qwen_layers(model, attention, moe.shape.moe.expert_count > 0 ? &moe : NULL);
}

/* clang-format off */
const Family qwen2_family = {"qwen2", "Qwen2ForCausalLM", JSON(
    "num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": false,
    "sliding_window": 4096, "max_window_layers": 28, "layer_types": null),
    .describe = describe_qwen2};

const Family qwen2_moe_family = {"qwen2_moe", "Qwen2MoeForCausalLM", JSON(
    "num_key_value_heads": 16, "max_position_embeddings": 32768, "qkv_bias": true,
    "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
    "layer_types": null, "num_experts": 60, "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
    "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null),
    .describe = describe_qwen2_moe};

const Family qwen3_family = {"qwen3", "Qwen3ForCausalLM", JSON(
    "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
    "attention_bias": false, "use_sliding_window": false,
    "sliding_window": 4096, "max_window_layers": 28, "layer_types": null),
    .describe = describe_qwen3};

const Family qwen3_moe_family = {"qwen3_moe", "Qwen3MoeForCausalLM", JSON(
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "attention_bias": false,
    "use_sliding_window": false, "sliding_window": 4096,
    "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": false,
    "decoder_sparse_step": 1, "mlp_only_layers": null),
    .describe = describe_qwen3_moe};

const Family qwen3_vl_family = {"qwen3_vl", "Qwen3VLForConditionalGeneration", JSON(
    "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 128000,
    "rope_theta": 5e5, "attention_bias": false),
    .section = "text_config", .describe = describe_qwen3};

const Family qwen3_vl_moe_family = {"qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", JSON(
    "num_key_value_heads": 16, "max_position_embeddings": 128000, "rope_theta": 5e5,
    "attention_bias": false, "intermediate_size": 5632, "num_experts": 60,
    "num_local_experts": null, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
    "decoder_sparse_step": 1, "mlp_only_layers": null),
    .fixed = JSON("norm_topk_prob": true), .section = "text_config",
    .describe = describe_qwen3_moe};
/* clang-format on */
