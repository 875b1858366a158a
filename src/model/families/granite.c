/* Granite 3: Llama with multipliers on the embeddings, the attention scores, each addend to the
 * residual, and the logits. */
#include "usual_keys.h"

static double multiplier(const Description *model, const char *key) {
    return config_positive(model->reader, model->settings, key, REQUIRED);
}

static void describe(const Description *model) {
    /* Only RMS norms read the residual, and they ignore its scale but for epsilon. So it is kept
     * divided by the addends' multiplier, and they need none. */
    double residual = multiplier(model, "residual_multiplier");
    ModelConfig *config = model->config;
    config->embedding_scale = (float)(multiplier(model, "embedding_multiplier") / residual);
    config->norm_epsilon = (float)(config->norm_epsilon / (residual * residual));
    model->head->input_gain = (float)(1 / multiplier(model, "logits_scaling"));

    Sublayer attention = read_attention(model);
    attention.shape.attention.score_scale = (float)multiplier(model, "attention_multiplier");
    add_layers(model, attention, read_mlp(model));
}

/* clang-format off */
const Family granite_family = {"granite", "GraniteForCausalLM", JSON(
    "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false,
    "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
    "logits_scaling": 1),
    .describe = describe};
/* clang-format on */
