/* OLMo 3: a norm after each sublayer and none before it, norms of q and k across all heads, and
 * local layers, whose RoPE is not scaled. */
#include "rope.h"
#include "usual_keys.h"

enum { GLOBAL_PERIOD = 4 };

static void move_norm_after(Sublayer *sublayer) {
    sublayer_name(sublayer, INPUT_NORM, NULL);
    sublayer_enable(sublayer, ADDEND_NORM);
}

static void describe_olmo3(const Description *model) {
    Sublayer global = read_attention_without_rope(model);
    move_norm_after(&global);
    attention_norm_across_heads(&global);
    Sublayer local = global;
    local.shape.attention.window = read_window(model);
    rope_read_by_layer_type(model, "rope_theta", &global, &local);
    Sublayer mlp = read_mlp(model);
    move_norm_after(&mlp);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        bool slides = read_layer_slides(model, layer, (layer + 1) % GLOBAL_PERIOD != 0);
        add_layer(model, layer, slides ? local : global, mlp);
    }
}

/* clang-format off */
const Family olmo3_family = {"olmo3", "Olmo3ForCausalLM", JSON(
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
    "eos_token_id": 50279, "attention_bias": false, "sliding_window": 4096, "layer_types": null),
    .describe = describe_olmo3};
/* clang-format on */
