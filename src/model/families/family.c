/* Finds a config's family, and fills in the family's defaults. */
#include "family.h"

#include "lacking.h"
#include "usual_keys.h"

static const Family *const families[] = {
    &llama_family,
    &mistral_family,
    &mixtral_family,
    &qwen2_family,
    &qwen3_family,
    &qwen3_moe_family,
    &gemma2_family,
    &gemma3_text_family,
    &gemma3_family,
    &smollm3_family,
    &granite_family,
    &phi3_family,
    &qwen3_5_family,
    &qwen3_5_text_family,
    &qwen3_5_moe_family,
    &qwen3_5_moe_text_family,
    &qwen3_next_family,
    &gpt_oss_family,
    &qwen2_moe_family,
    &glm4_moe_family,
    &minimax_m2_family,
    &gemma4_family,
    &gemma4_text_family,
    &gemma4_unified_family,
    &gemma4_unified_text_family,
    &qwen3_vl_family,
    &qwen3_vl_moe_family,
    &ministral3_family,
    &mistral3_family,
    &olmo3_family,
    &deepseek_v3_family,
    &glm4_moe_lite_family,
};

/* clang-format off */
static const char common_defaults[] = JSON(
    "vocab_size": null, "hidden_size": null, "intermediate_size": null, "num_hidden_layers": null,
    "num_attention_heads": null, "num_key_value_heads": null, "head_dim": null,
    "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "eos_token_id": null,
    "rope_theta": 1e4, "rope_scaling": null, "rope_parameters": null, "partial_rotary_factor": 1,
    "original_max_position_embeddings": null, "dtype": null, "torch_dtype": null,
    "quantization_config": null, "compression_config": null);
/* clang-format on */

/* A text model that was cut out of a multimodal one often keeps the whole one's class, or the
 * reverse. Any other class has another head. */
static bool is_class_of(const Family *family, const char *class_name) {
    const char *task = strstr(family->class_name, "For");
    size_t stem = (size_t)(task - family->class_name);
    return strncasecmp(class_name, family->class_name, stem) == 0 &&
           (strcasecmp(class_name + stem, "ForCausalLM") == 0 ||
            strcasecmp(class_name + stem, "ForConditionalGeneration") == 0);
}

static const Family *find_family(ConfigReader *reader, const json_t *source) {
    const char *type = config_word(reader, source, "model_type", "");
    const char *class_name =
        json_string_value(json_array_get(json_member(source, "architectures"), 0));
    Buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const Family *next = families[i];
        if (strcmp(type, next->model_type) == 0 && (!class_name || is_class_of(next, class_name))) {
            buffer_free(&known);
            return next;
        }
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", next->class_name);
    }
    char *lacking = lacking_features(source);
    CONFIG_REFUSE(reader, "the architecture %s (model_type '%s') is not supported; %s %s",
                  class_name ? class_name : "of this model", type,
                  lacking ? "it needs" : "these are:", lacking ? lacking : known.data);
    free(lacking);
    buffer_free(&known);
    return NULL;
}

/* The family that describes the settings in `own`. */
static const Family *find_text_family(ConfigReader *reader, const Family *whole,
                                      const json_t *own) {
    if (whole->describe) {
        return whole;
    }
    const char *type = config_word(reader, own, "model_type", whole->text_families[0]->model_type);
    for (size_t i = 0; i < COUNT_OF(whole->text_families); i++) {
        if (strcmp(type, whole->text_families[i]->model_type) == 0) {
            return whole->text_families[i];
        }
    }
    CONFIG_REFUSE(reader, "%s with a text model of type '%s' is not supported", whole->class_name,
                  type);
    return whole->text_families[0];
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

static void list_sublayers(ConfigReader *reader, const Family *family, const json_t *settings,
                           ModelConfig *config) {
    Sublayer head = sublayer_create(&head_type);
    Description model = {.reader = reader, .settings = settings, .config = config, .head = &head};
    read_model_settings(&model);
    if (!reader->failed) {
        ARRAY_PUSH(&config->sublayers, sublayer_create(&embedding_type));
        family->describe(&model);
        ARRAY_PUSH(&config->sublayers, head);
    }
}

json_t *family_describe(ConfigReader *reader, ModelConfig *config) {
    const Family *family = find_family(reader, config->source);
    if (!family) {
        return NULL;
    }
    json_t *own = family->section ? json_member(config->source, family->section) : config->source;
    if (!json_is_object(own)) {
        CONFIG_REFUSE(reader, "'%s' must be an object", family->section);
        return NULL;
    }
    config->architecture = family->class_name;
    config->body_prefix = family->section ? "language_model.model." : "model.";
    config->head_prefix = family->section ? "language_model." : "";
    family = find_text_family(reader, family, own);
    json_t *settings = json_object();
    overlay(settings, common_defaults);
    overlay(settings, family->defaults);
    REQUIRE(json_object_update_existing(settings, own) == 0);
    inherit(settings, config->source);
    overlay(settings, family->fixed);
    list_sublayers(reader, family, settings, config);
    return settings;
}
