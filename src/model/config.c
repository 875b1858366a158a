#include "llmbatch/model/config.h"

#include "config_reader.h"
#include "llmbatch/base/file.h"
#include "rope.h"

typedef enum {
    WINDOW_NEVER,
    WINDOW_UNLESS_NULL, /* sliding_window, in every layer */
    WINDOW_IF_USED,     /* with use_sliding_window, from the layer max_window_layers on */
} WindowRule;

/* A family of models. The last three are Transformers' defaults; 0 derives one from other keys. */
typedef struct {
    const char *model_type, *class_name;
    unsigned features;
    unsigned attention_bias_features, mlp_bias_features; /* what each of these keys turns on */
    WindowRule window_rule;
    int32_t kv_heads, head_size, max_length;
} Architecture;

static const Architecture architectures[] = {
    {"llama", "LlamaForCausalLM", .attention_bias_features = HAS_QKV_BIAS | HAS_OUTPUT_BIAS,
     .mlp_bias_features = HAS_MLP_BIAS, .max_length = 2048},
    {"mistral", "MistralForCausalLM", .window_rule = WINDOW_UNLESS_NULL, .kv_heads = 8,
     .max_length = 131072},
    {"qwen2", "Qwen2ForCausalLM", .features = HAS_QKV_BIAS, .window_rule = WINDOW_IF_USED,
     .kv_heads = 32, .max_length = 32768},
    {"qwen3", "Qwen3ForCausalLM", .features = HAS_HEAD_NORMS,
     .attention_bias_features = HAS_QKV_BIAS | HAS_OUTPUT_BIAS, .window_rule = WINDOW_IF_USED,
     .kv_heads = 32, .head_size = 128, .max_length = 32768},
};

/* Far above any model, and low enough that no product of sizes overflows. */
enum { MAX_LAYERS = 4096, MAX_HEAD_SIZE = 4096, MAX_WIDTH = 1 << 22 };

static const Architecture *find_architecture(ConfigReader *reader, const json_t *source) {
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

/* Absent means the family's default, and null means `if_null`. */
static int32_t nullable_count(ConfigReader *reader, const json_t *source, const char *key,
                              int32_t if_absent, int32_t if_null) {
    bool is_null = json_is_null(json_object_get(source, key));
    return config_count(reader, source, key, 1, is_null || if_absent == 0 ? if_null : if_absent);
}

static void read_sizes(ConfigReader *reader, const Architecture *family, ModelConfig *config) {
    const json_t *source = config->source;
    config->vocab_size = config_count(reader, source, "vocab_size", 1, REQUIRED);
    config->hidden_size = config_count(reader, source, "hidden_size", 1, REQUIRED);
    config->mlp_size = config_count(reader, source, "intermediate_size", 1, REQUIRED);
    config->layer_count = config_count(reader, source, "num_hidden_layers", 1, REQUIRED);
    config->query_heads = config_count(reader, source, "num_attention_heads", 1, REQUIRED);
    config->kv_heads = nullable_count(reader, source, "num_key_value_heads", family->kv_heads,
                                      config->query_heads);
    config->head_size = nullable_count(reader, source, "head_dim", family->head_size,
                                       config->hidden_size / config->query_heads);
    config->max_length =
        config_count(reader, source, "max_position_embeddings", 1, family->max_length);
    if (config->query_heads % config->kv_heads != 0) {
        CONFIG_REFUSE(reader, "%d attention heads cannot share %d key-value heads evenly",
                      config->query_heads, config->kv_heads);
    }
    if (config->head_size < 2 || config->head_size % 2 != 0) {
        CONFIG_REFUSE(reader, "RoPE needs an even head size, not %d", config->head_size);
    }
    if (config->layer_count > MAX_LAYERS || config->head_size > MAX_HEAD_SIZE ||
        MAX(config->hidden_size, MAX(config->mlp_size, config->vocab_size)) > MAX_WIDTH ||
        (int64_t)config->query_heads * config->head_size > MAX_WIDTH) {
        CONFIG_REFUSE(reader, "the sizes exceed %d layers, heads of %d or a width of %d",
                      MAX_LAYERS, MAX_HEAD_SIZE, MAX_WIDTH);
    }
}

static void read_features(ConfigReader *reader, const Architecture *family, ModelConfig *config) {
    const json_t *source = config->source;
    config->features = family->features;
    if (!config_flag(reader, source, "tie_word_embeddings", false)) {
        config->features |= HAS_OWN_HEAD;
    }
    if (config_flag(reader, source, "attention_bias", false)) {
        config->features |= family->attention_bias_features;
    }
    if (config_flag(reader, source, "mlp_bias", false)) {
        config->features |= family->mlp_bias_features;
    }
    config->norm_epsilon = (float)config_positive(reader, source, "rms_norm_eps", 1e-6);

    const char *activation = config_word(reader, source, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0) {
        CONFIG_REFUSE(reader, "the activation '%s' is not supported; silu is", activation);
    }
    const json_t *quantization = json_member(source, "quantization_config");
    if (quantization) {
        CONFIG_REFUSE(reader, "quantised weights (%s) are not supported; use the 16-bit checkpoint",
                      config_word(reader, quantization, "quant_method", "quantization_config"));
    }
    const char *type =
        config_word(reader, source, "dtype", config_word(reader, source, "torch_dtype", ""));
    config->weight_type = strcmp(type, "float16") == 0   ? TYPE_FLOAT16
                          : strcmp(type, "float32") == 0 ? TYPE_FLOAT32
                                                         : TYPE_BFLOAT16;
}

static void read_windows(ConfigReader *reader, const Architecture *family, ModelConfig *config) {
    const json_t *source = config->source;
    config->windows = NEW_ARRAY(int32_t, config->layer_count);
    if (family->window_rule == WINDOW_NEVER) {
        return;
    }
    bool optional = family->window_rule == WINDOW_IF_USED;
    bool used = !optional || config_flag(reader, source, "use_sliding_window", false);
    int32_t window = used ? nullable_count(reader, source, "sliding_window", 4096, 0) : 0;
    int32_t first = optional ? config_count(reader, source, "max_window_layers", 0, 28) : 0;
    const json_t *types = json_member(source, "layer_types");
    if (types && json_array_size(types) != (size_t)config->layer_count) {
        CONFIG_REFUSE(reader, "'layer_types' must list all %d layers", config->layer_count);
    }
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        Text type = json_text(json_array_get(types, (size_t)layer));
        bool slides = types ? text_equal(type, text_of("sliding_attention")) : layer >= first;
        if (types && !slides && !text_equal(type, text_of("full_attention"))) {
            CONFIG_REFUSE(reader, "the layer type '%s' is not supported", type.data);
        }
        config->windows[layer] = slides ? window : 0;
    }
}

static void read_end_tokens(ConfigReader *reader, const json_t *source, ModelConfig *config) {
    const json_t *value = json_member(source, "eos_token_id");
    size_t count = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        int64_t id = 0;
        if (!json_whole_number(json_is_array(value) ? json_array_get(value, i) : value, INT32_MIN,
                               INT32_MAX, &id)) {
            CONFIG_REFUSE(reader, "'eos_token_id', here and in generation_config.json, must be a "
                                  "token id or a list of them");
        }
        ARRAY_PUSH(&config->end_tokens, (int32_t)id);
    }
}

static bool interpret(ModelConfig *config, Error *error) {
    ConfigReader reader = {.error = error};
    const Architecture *family = find_architecture(&reader, config->source);
    if (!family) {
        return false;
    }
    config->architecture = family->class_name;
    read_sizes(&reader, family, config);
    if (reader.failed) {
        return false;
    }
    read_features(&reader, family, config);
    read_windows(&reader, family, config);
    rope_read(&reader, config);
    read_end_tokens(&reader, config->source, config);
    read_end_tokens(&reader, config->generation, config);
    return !reader.failed;
}

ModelConfig *model_config_load(const char *directory, Error *error) {
    ModelConfig *config = NEW(ModelConfig);
    char *path = path_join(directory, "config.json");
    config->source = json_read_model_file(directory, "config.json", true, error);
    if (config->source) {
        config->generation =
            json_read_model_file(directory, "generation_config.json", false, error);
    }
    if (!config->generation || !(interpret(config, error) || FAIL_WITHIN(error, "%s", path))) {
        model_config_free(config);
        config = NULL;
    }
    free(path);
    return config;
}

void model_config_free(ModelConfig *config) {
    if (config) {
        free(config->windows);
        free(config->rope.frequencies);
        free(config->end_tokens.items);
        json_decref(config->source);
        json_decref(config->generation);
        free(config);
    }
}
