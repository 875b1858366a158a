#include "architectures.h"

/* A family reads the keys of `common_defaults` and of its own `defaults`, and no others, just as
 * its class in Transformers ignores the rest. Null is for a key that is required, derived from
 * others, or off. */
typedef struct {
    const char *model_type, *class_name;
    unsigned features;
    const char *defaults;
    const char *fixed;   /* settings that no config can change */
    const char *section; /* of a multimodal config, with the text model's keys */
    bool names_experts_as_mixtral;
} Architecture;

#define JSON(...) "{" #__VA_ARGS__ "}"

#define GEMMA_FEATURES                                                                             \
    (HAS_ADDEND_NORMS | HAS_OFFSET_NORMS | HAS_SCALED_EMBEDDINGS | HAS_HUGE_ACTIVATIONS)
#define GEMMA3_FEATURES (GEMMA_FEATURES | HAS_HEAD_NORMS | HAS_LOCAL_ROPE)

/* clang-format off */
static const char common_defaults[] = JSON(
    "vocab_size": null, "hidden_size": null, "intermediate_size": null, "num_hidden_layers": null,
    "num_attention_heads": null, "num_key_value_heads": null, "head_dim": null,
    "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "eos_token_id": null,
    "rope_theta": 1e4, "rope_scaling": null, "rope_parameters": null, "partial_rotary_factor": 1,
    "original_max_position_embeddings": null, "dtype": null, "torch_dtype": null,
    "quantization_config": null, "compression_config": null);

/* Published multimodal configs give only what differs from these. */
static const char gemma3_defaults[] = JSON(
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": true, "eos_token_id": 1, "attention_bias": false,
    "query_pre_attn_scalar": 256, "final_logit_softcapping": null,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4, "use_bidirectional_attention": false,
    "sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": null);

static const Architecture architectures[] = {
    {"llama", "LlamaForCausalLM", .defaults = JSON(
        "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false)},
    {"mistral", "MistralForCausalLM", .defaults = JSON(
        "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "sliding_window": 4096, "layer_types": null)},
    {"mixtral", "MixtralForCausalLM", HAS_EXPERTS, JSON(
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": null,
        "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 2),
     .fixed = JSON("norm_topk_prob": true), .names_experts_as_mixtral = true},
    {"qwen2", "Qwen2ForCausalLM", HAS_QKV_BIAS, .defaults = JSON(
        "num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": false,
        "sliding_window": 4096, "max_window_layers": 28, "layer_types": null)},
    {"qwen3", "Qwen3ForCausalLM", HAS_HEAD_NORMS, .defaults = JSON(
        "num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
        "attention_bias": false, "use_sliding_window": false,
        "sliding_window": 4096, "max_window_layers": 28, "layer_types": null)},
    {"qwen3_moe", "Qwen3MoeForCausalLM", HAS_HEAD_NORMS | HAS_EXPERTS, .defaults = JSON(
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "attention_bias": false,
        "use_sliding_window": false, "sliding_window": 4096,
        "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": false,
        "decoder_sparse_step": 1, "mlp_only_layers": null)},
    {"gemma2", "Gemma2ForCausalLM", GEMMA_FEATURES, JSON(
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "eos_token_id": 1,
        "attention_bias": false, "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        "sliding_window": 4096, "layer_types": null, "use_bidirectional_attention": false),
     .fixed = JSON("sliding_window_pattern": 2)},
    {"gemma3_text", "Gemma3ForCausalLM", GEMMA3_FEATURES, .defaults = gemma3_defaults},
    {"gemma3", "Gemma3ForConditionalGeneration", GEMMA3_FEATURES, gemma3_defaults,
     .fixed = JSON("final_logit_softcapping": null), .section = "text_config"},
};
/* clang-format on */

static const Architecture *find_family(ConfigReader *reader, const json_t *source) {
    const char *type = config_word(reader, source, "model_type", "");
    const char *class_name =
        json_string_value(json_array_get(json_member(source, "architectures"), 0));
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        const Architecture *next = &architectures[i];
        if (strcmp(type, next->model_type) == 0 &&
            (!class_name || strcasecmp(class_name, next->class_name) == 0)) {
            buffer_free(&known);
            return next;
        }
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", next->class_name);
    }
    CONFIG_REFUSE(reader, "the architecture %s (model_type '%s') is not supported; these are: %s",
                  class_name ? class_name : "of this model", type, known.data);
    buffer_free(&known);
    return NULL;
}

static void overlay(json_t *settings, const char *text) {
    REQUIRE(!text || json_object_update_new(settings, json_loads(text, 0, NULL)) == 0);
}

/* What a multimodal config says of the whole also holds for its text model. */
static void inherit(json_t *settings, const json_t *source) {
    static const char *const keys[] = {"tie_word_embeddings", "dtype", "torch_dtype",
                                       "quantization_config", "compression_config"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_t *value = json_member(source, keys[i]);
        if (value) {
            json_put(settings, keys[i], json_incref(value));
        }
    }
}

json_t *architecture_settings(ConfigReader *reader, ModelConfig *config) {
    const Architecture *family = find_family(reader, config->source);
    if (!family) {
        return NULL;
    }
    json_t *own = family->section ? json_member(config->source, family->section) : config->source;
    if (!json_is_object(own)) {
        CONFIG_REFUSE(reader, "'%s' must be an object", family->section);
        return NULL;
    }
    config->architecture = family->class_name;
    config->features = family->features;
    config->spelling = (Spelling){
        .body = family->section ? "language_model.model." : "model.",
        .head = family->section ? "language_model." : "",
        .mixture = family->names_experts_as_mixtral ? "block_sparse_moe" : "mlp",
        .numbers_experts = family->names_experts_as_mixtral,
    };
    json_t *settings = json_object();
    overlay(settings, common_defaults);
    overlay(settings, family->defaults);
    REQUIRE(json_object_update_existing(settings, own) == 0);
    inherit(settings, config->source);
    overlay(settings, family->fixed);
    return settings;
}
