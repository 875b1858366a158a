/* gpt-oss has attention sinks, a window in every other layer, and experts with biases and a clamped
 * gate. */
#include "rope.h"
#include "usual_keys.h"

/* clang-format off */
static const char default_rope[] = JSON(
    "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false);
/* clang-format on */

static Sublayer read_attention_with_sinks(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    sublayer_enable(&attention, ATTENTION_SINKS);
    json_t *fallback = json_loads(default_rope, 0, NULL);
    RopeSource source = rope_usual_source(model);
    source.parameters = source.parameters ? source.parameters : fallback;
    rope_read_for_model(model, source, &attention);
    json_decref(fallback);
    return attention;
}

static Sublayer read_biased_experts(const Description *model) {
    Sublayer moe = read_moe(model);
    if (moe.shape.moe.expert_count == 0) {
        CONFIG_REFUSE(model->reader, "'num_local_experts' must be at least 1");
    }
    refuse_other_number(model, "swiglu_limit", GATE_LIMIT);
    refuse_other_number(model, "swiglu_alpha", GATE_SLOPE);
    moe.shape.moe.expert.gate = GATE_CLAMPED;
    moe.shape.moe.renormalises = true;
    moe_store_as_gpt_oss(&moe, false);
    return moe;
}

static void describe(const Description *model) {
    model->config->overflows_float16 = true;
    Sublayer attention = read_attention_with_sinks(model);
    Sublayer moe = read_biased_experts(model);
    int32_t window = read_window(model);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        attention.shape.attention.window =
            read_layer_slides(model, layer, layer % 2 == 0) ? window : 0;
        add_layer(model, layer, attention, moe);
    }
}

/* clang-format off */
const Family gpt_oss_family = {"gpt_oss", "GptOssForCausalLM", JSON(
    "head_dim": 64, "num_key_value_heads": 8, "attention_bias": true, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072, "rope_theta": 1.5e5, "sliding_window": 128,
    "layer_types": null, "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 4,
    "swiglu_limit": null, "swiglu_alpha": null),
    .fixed = JSON("hidden_act": "silu"), .describe = describe};
/* clang-format on */
