/* Mistral, whose layers may have a window, and Mixtral, which has experts. */
#include "usual_keys.h"

static void add_windowed_layers(const Description *model, Sublayer feed_forward) {
    Sublayer attention = read_attention(model);
    int32_t window = read_window(model);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        attention.shape.attention.window = read_layer_slides(model, layer, true) ? window : 0;
        add_layer(model, layer, attention, feed_forward);
    }
}

static void describe_mistral(const Description *model) {
    add_windowed_layers(model, read_mlp(model));
}

static void describe_mixtral(const Description *model) {
    Sublayer moe = read_moe(model);
    moe.shape.moe.renormalises = true;
    moe_name_as_mixtral(&moe);
    add_windowed_layers(model, moe.shape.moe.expert_count > 0 ? moe : read_mlp(model));
}

/* clang-format off */
const Family mistral_family = {"mistral", "MistralForCausalLM", JSON(
    "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096, "layer_types": null),
    .describe = describe_mistral};

const Family mixtral_family = {"mixtral", "MixtralForCausalLM", JSON(
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": null,
    "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 2),
    .describe = describe_mixtral};
/* clang-format on */
