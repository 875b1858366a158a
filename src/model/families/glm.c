/* GLM-4.5 to 4.7: partial RoPE, a few dense layers, and then experts with DeepSeek-V3's sigmoid
 * router and a shared one that has no gate. */
#include "deepseek_moe.h"
#include "rope.h"
#include "usual_keys.h"

static Sublayer read_glm_attention(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    sublayer_name(&attention, ATTENTION_OUTPUT_BIAS, NULL); /* attention_bias is for q, k and v */
    RopeSource rope = rope_usual_source(model);
    rope.may_be_partial = true;
    rope_read_for_model(model, rope, &attention);
    if (config_flag(model->reader, model->settings, "use_qk_norm", false)) {
        sublayer_enable(&attention, ATTENTION_QUERY_NORM);
        sublayer_enable(&attention, ATTENTION_KEY_NORM);
    }
    return attention;
}

static void describe_glm4_moe(const Description *model) {
    Sublayer attention = read_glm_attention(model);
    Sublayer mlp = read_mlp(model);
    Sublayer moe = read_deepseek_moe(model);
    int32_t dense_layers = read_dense_layer_count(model);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        add_layer(model, layer, attention, layer < dense_layers ? mlp : moe);
    }
    read_mtp_layers(model);
}

/* clang-format off */
const Family glm4_moe_family = {"glm4_moe", "Glm4MoeForCausalLM", JSON(
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5, "attention_bias": false, "use_qk_norm": false,
    "n_routed_experts": 128, "num_local_experts": null, "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408, "n_shared_experts": 1, "norm_topk_prob": true,
    "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "first_k_dense_replace": 1,
    "num_nextn_predict_layers": null, "num_mtp_layers": 1),
    .describe = describe_glm4_moe};
/* clang-format on */
