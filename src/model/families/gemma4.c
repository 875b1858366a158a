/* Gemma 4 has Gemma 3's layer, with plain norms, unscaled scores, a norm on v, and a stored scale
 * of the residual. Its global layers have wider heads, and may take v from k. In the mixture,
 * experts run beside each dense MLP. */
#include <math.h>

#include "rope.h"
#include "usual_keys.h"

enum { GLOBAL_PERIOD = 6 };

static bool is_set(const Description *model, const char *key) {
    return config_flag(model->reader, model->settings, key, false);
}

static void refuse_other_designs(const Description *model) {
    static const char *const small_keys[] = {"hidden_size_per_layer_input", "num_kv_shared_layers"};
    for (size_t i = 0; i < COUNT_OF(small_keys); i++) {
        if (config_count(model->reader, model->settings, small_keys[i], 0, 0) > 0) {
            CONFIG_REFUSE(model->reader,
                          "Gemma 4 E2B and E4B are not supported: they need embeddings for each "
                          "layer and shared KV caches ('%s')",
                          small_keys[i]);
        }
    }
    const char *key = "use_bidirectional_attention";
    if (strcmp(config_word(model->reader, model->settings, key, "vision"), "vision") != 0) {
        CONFIG_REFUSE(model->reader, "with '%s' for text it does not predict next tokens", key);
    }
}

static bool layer_slides(const Description *model, int32_t layer) {
    return read_layer_slides(model, layer, (layer + 1) % GLOBAL_PERIOD != 0) &&
           layer + 1 < model->config->layer_count;
}

/* The keys are layers' numbers, padded with zeros. */
static json_t *layer_entry(json_t *by_layer, int32_t layer) {
    const char *number = NULL;
    json_t *entry = NULL;
    json_object_foreach (by_layer, number, entry) {
        if (strtol(number, NULL, 10) == layer) {
            return entry;
        }
    }
    return NULL;
}

/* Transformers saves the global layers' sizes for each of them. */
static json_t *read_sizes_by_layer(const Description *model, json_t *by_layer) {
    json_t *sizes = layer_entry(by_layer, model->config->layer_count - 1);
    int known = (json_object_get(sizes, "head_dim") != NULL) +
                (json_object_get(sizes, "num_key_value_heads") != NULL);
    bool is_usual = json_object_size(sizes) == (size_t)known;
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        json_t *entry = layer_entry(by_layer, layer);
        is_usual &= layer_slides(model, layer) ? json_object_size(entry) == 0
                                               : entry == sizes || json_equal(entry, sizes);
    }
    if (!is_usual) {
        CONFIG_REFUSE(model->reader, "'per_layer_config' may only give all global layers one "
                                     "'head_dim' and one 'num_key_value_heads'");
    }
    return json_is_object(sizes) ? json_copy(sizes) : json_object();
}

/* The settings that differ in the global layers. The caller releases them. */
static json_t *read_global_sizes(const Description *model) {
    json_t *by_layer = config_object(model->reader, model->settings, "per_layer_config");
    if (by_layer) {
        return read_sizes_by_layer(model, by_layer);
    }
    json_t *sizes = json_object();
    int32_t head = config_count(model->reader, model->settings, "global_head_dim", 1, REQUIRED);
    json_put(sizes, "head_dim", json_integer(head));
    int32_t heads =
        config_count(model->reader, model->settings, "num_global_key_value_heads", 1, 0);
    if (heads > 0 && is_set(model, "attention_k_eq_v")) {
        json_put(sizes, "num_key_value_heads", json_integer(heads));
    }
    return sizes;
}

/* Reads a sublayer as if the config had `changes`, which it releases. */
static Sublayer read_changed(const Description *model, json_t *changes,
                             Sublayer (*read)(const Description *model)) {
    REQUIRE(json_object_update_missing(changes, (json_t *)model->settings) == 0);
    Description changed = *model;
    changed.settings = changes;
    Sublayer sublayer = read(&changed);
    json_decref(changes);
    return sublayer;
}

static void complete_attention(const Description *model, Sublayer *attention,
                               const char *layer_type) {
    attention->shape.attention.score_scale = 1;
    attention->shape.attention.has_value_norm = true;
    sublayer_enable(attention, ADDEND_NORM);
    sublayer_enable(attention, ATTENTION_QUERY_NORM);
    sublayer_enable(attention, ATTENTION_KEY_NORM);
    const json_t *by_type = config_object(model->reader, model->settings, "rope_parameters");
    RopeSource rope = {.parameters = config_object(model->reader, by_type, layer_type),
                       .theta_key = "rope_theta",
                       .may_be_proportional = true};
    if (!rope.parameters) {
        CONFIG_REFUSE(model->reader, "'rope_parameters' must have '%s'", layer_type);
    }
    rope_assign(attention, rope_read(model, rope, attention->shape.attention.head_size));
}

/* The router reads the residual's norm times its own scale, and the experts another norm. */
static Sublayer read_experts(const Description *model) {
    json_t *usual_keys = json_object();
    int32_t chosen = config_count(model->reader, model->settings, "top_k_experts", 1, REQUIRED);
    json_put(usual_keys, "num_experts_per_tok", json_integer(chosen));
    Sublayer moe = read_changed(model, usual_keys, read_moe);
    if (moe.shape.moe.expert_count == 0) {
        CONFIG_REFUSE(model->reader, "'num_experts' must be at least 1");
    }
    moe.shape.moe.renormalises = true;
    moe.is_branch = true;
    moe.input_gain = (float)(1 / sqrt(model->config->hidden_size));
    moe_name_as_gemma4(&moe);
    return moe;
}

static Sublayer read_dense_mlp(const Description *model, bool has_experts) {
    Sublayer mlp = read_mlp(model);
    sublayer_name(&mlp, INPUT_NORM, "pre_feedforward_layernorm.weight");
    mlp.is_branch = has_experts;
    if (has_experts) {
        sublayer_name(&mlp, ADDEND_NORM, "post_feedforward_layernorm_1.weight");
    } else {
        sublayer_enable(&mlp, ADDEND_NORM);
        sublayer_enable(&mlp, RESIDUAL_SCALE);
    }
    return mlp;
}

static void describe_gemma4(const Description *model) {
    ModelConfig *config = model->config;
    refuse_other_designs(model);
    name_text_model(model);
    config->embedding_scale = (float)sqrt(config->hidden_size);
    config->rounds_embedding_scale = true;
    config->logit_cap =
        (float)config_positive(model->reader, model->settings, "final_logit_softcapping", 0);

    Sublayer local = read_attention_without_rope(model);
    local.shape.attention.window = read_window(model);
    complete_attention(model, &local, "sliding_attention");
    Sublayer global = read_changed(model, read_global_sizes(model), read_attention_without_rope);
    complete_attention(model, &global, "full_attention");
    if (is_set(model, "attention_k_eq_v")) {
        attention_take_values_from_keys(&global);
    }
    bool has_experts = is_set(model, "enable_moe_block");
    Sublayer mlp = read_dense_mlp(model, has_experts);
    Sublayer experts = has_experts ? read_experts(model) : mlp;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        add_layer(model, layer, layer_slides(model, layer) ? local : global, mlp);
        if (has_experts) {
            experts.layer = layer;
            ARRAY_PUSH(&config->sublayers, experts);
        }
    }
}

/* clang-format off */
#define GEMMA4_JSON(...) "{" MEMBERS(                                                              \
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, \
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,   \
    "num_global_key_value_heads": null, "per_layer_config": null, "attention_k_eq_v": false,       \
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "eos_token_id": 1,      \
    "attention_bias": false, "final_logit_softcapping": null, "layer_types": null,                 \
    "use_bidirectional_attention": null, "num_kv_shared_layers": 0,                                \
    "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention":                \
        {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})          \
    "," #__VA_ARGS__ "}"

static const char defaults[] = GEMMA4_JSON(
    "max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256,
    "enable_moe_block": false, "num_experts": null, "top_k_experts": null,
    "moe_intermediate_size": null);

static const char unified_defaults[] = GEMMA4_JSON(
    "max_position_embeddings": 262144, "sliding_window": 1024);

const Family gemma4_family = {"gemma4", "Gemma4ForConditionalGeneration", defaults,
    .section = "text_config", .describe = describe_gemma4};
const Family gemma4_text_family = {"gemma4_text", "Gemma4ForCausalLM", defaults,
    .describe = describe_gemma4};
const Family gemma4_unified_family = {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration",
    unified_defaults, .section = "text_config", .describe = describe_gemma4};
const Family gemma4_unified_text_family = {"gemma4_unified_text", "Gemma4UnifiedForCausalLM",
    unified_defaults, .describe = describe_gemma4};
/* clang-format on */
