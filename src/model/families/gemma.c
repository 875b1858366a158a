/* Gemma 2 and 3: a norm after each sublayer as well as before it, scaled embeddings, soft caps, and
 * local layers between the global ones. Gemma 3 norms q and k, and has a RoPE for each layer type.
 */
#include <math.h>

#include "rope.h"
#include "usual_keys.h"

static double positive(const Description *model, const char *key, double fallback) {
    return config_positive(model->reader, model->settings, key, fallback);
}

static Sublayer read_gemma_attention(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    AttentionShape *shape = &attention.shape.attention;
    double score_divisor = positive(model, "query_pre_attn_scalar", MAX(shape->head_size, 1));
    shape->score_scale = (float)(1 / sqrt(score_divisor));
    shape->score_cap = (float)positive(model, "attn_logit_softcapping", 0);
    sublayer_enable(&attention, ADDEND_NORM);
    if (config_flag(model->reader, model->settings, "use_bidirectional_attention", false)) {
        CONFIG_REFUSE(model->reader,
                      "with 'use_bidirectional_attention' it does not predict next tokens");
    }
    return attention;
}

static void describe_gemma(const Description *model, Sublayer global, Sublayer local) {
    ModelConfig *config = model->config;
    config->embedding_scale = (float)sqrt(config->hidden_size);
    config->rounds_embedding_scale = true;
    config->norms_add_one = true;
    config->overflows_float16 = true;
    config->logit_cap = (float)positive(model, "final_logit_softcapping", 0);

    local.shape.attention.window = read_window(model);
    Sublayer mlp = read_mlp(model);
    sublayer_name(&mlp, INPUT_NORM, "pre_feedforward_layernorm.weight");
    sublayer_enable(&mlp, ADDEND_NORM);
    int32_t period = config_count(model->reader, model->settings, "sliding_window_pattern", 1,
                                  config->layer_count + 1);
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        bool slides = read_layer_slides(model, layer, (layer + 1) % period != 0);
        add_layer(model, layer, slides ? local : global, mlp);
    }
}

static void describe_gemma2(const Description *model) {
    Sublayer attention = read_gemma_attention(model);
    rope_read_for_model(model, rope_usual_source(model), &attention);
    describe_gemma(model, attention, attention);
}

static void describe_gemma3(const Description *model) {
    Sublayer global = read_gemma_attention(model);
    sublayer_enable(&global, ATTENTION_QUERY_NORM);
    sublayer_enable(&global, ATTENTION_KEY_NORM);
    Sublayer local = global;
    rope_read_by_layer_type(model, "rope_local_base_freq", &global, &local);
    describe_gemma(model, global, local);
}

/* clang-format off */
const Family gemma2_family = {"gemma2", "Gemma2ForCausalLM", JSON(
    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "eos_token_id": 1,
    "attention_bias": false, "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    "sliding_window": 4096, "layer_types": null, "use_bidirectional_attention": false),
    .fixed = JSON("sliding_window_pattern": 2), .describe = describe_gemma2};

/* Published multimodal configs give only what differs from these. */
static const char gemma3_defaults[] = JSON(
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": true, "eos_token_id": 1, "attention_bias": false,
    "query_pre_attn_scalar": 256, "final_logit_softcapping": null,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4, "use_bidirectional_attention": false,
    "sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": null);

const Family gemma3_text_family = {"gemma3_text", "Gemma3ForCausalLM", gemma3_defaults,
    .describe = describe_gemma3};

const Family gemma3_family = {"gemma3", "Gemma3ForConditionalGeneration", gemma3_defaults,
    .fixed = JSON("final_logit_softcapping": null), .section = "text_config",
    .describe = describe_gemma3};
/* clang-format on */
