/* SmolLM3: Llama, but some layers have no RoPE, and those may have a window. */
#include "rope.h"
#include "usual_keys.h"

/* Despite its name, the list has 1 for a layer with RoPE. */
static bool layer_has_rope(const Description *model, int32_t layer) {
    const json_t *list = json_member(model->settings, "no_rope_layers");
    if (!list) {
        const char *key = "no_rope_layer_interval";
        return (layer + 1) % config_count(model->reader, model->settings, key, 1, REQUIRED) != 0;
    }
    const json_t *entry = json_array_get(list, (size_t)layer);
    if (!json_is_number(entry) && !json_is_boolean(entry)) {
        CONFIG_REFUSE(model->reader, "'no_rope_layers' must have a 0 or a 1 for all %d layers",
                      model->config->layer_count);
    }
    return json_is_true(entry) || json_number_value(entry) != 0;
}

static void describe(const Description *model) {
    Sublayer attention = read_attention(model);
    Sublayer mlp = read_mlp(model);
    const Rope *rope = attention.rope;
    bool uses_window = config_flag(model->reader, model->settings, "use_sliding_window", false);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        bool has_rope = layer_has_rope(model, layer);
        bool slides = read_layer_slides(model, layer, uses_window && !has_rope);
        rope_assign(&attention, has_rope ? rope : NULL);
        attention.shape.attention.window = slides ? read_window(model) : 0;
        add_layer(model, layer, attention, mlp);
    }
}

/* clang-format off */
const Family smollm3_family = {"smollm3", "SmolLM3ForCausalLM", JSON(
    "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
    "tie_word_embeddings": true, "eos_token_id": 128001, "attention_bias": false, "mlp_bias": false,
    "no_rope_layers": null, "no_rope_layer_interval": 4,
    "use_sliding_window": false, "sliding_window": null, "layer_types": null),
    .describe = describe};
/* clang-format on */
