#include "llmbatch/model/config.h"

#include <math.h>

#include "architectures.h"
#include "quantization.h"
#include "rope.h"

/* Far above any model, and low enough that no product of sizes overflows. */
enum { MAX_LAYERS = 4096, MAX_HEAD_SIZE = 4096, MAX_WIDTH = 1 << 22, MAX_EXPERTS = 4096 };
static const double max_layer_weights = 0x1p44;

static void read_sizes(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    config->vocab_size = config_count(reader, settings, "vocab_size", 1, REQUIRED);
    config->hidden_size = config_count(reader, settings, "hidden_size", 1, REQUIRED);
    config->mlp_size = config_count(reader, settings, "intermediate_size", 1, REQUIRED);
    config->layer_count = config_count(reader, settings, "num_hidden_layers", 1, REQUIRED);
    config->query_heads = config_count(reader, settings, "num_attention_heads", 1, REQUIRED);
    config->kv_heads =
        config_count(reader, settings, "num_key_value_heads", 1, config->query_heads);
    config->head_size =
        config_count(reader, settings, "head_dim", 1, config->hidden_size / config->query_heads);
    config->max_length = config_count(reader, settings, "max_position_embeddings", 1, REQUIRED);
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

static void read_features(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    if (!config_flag(reader, settings, "tie_word_embeddings", false)) {
        config->features |= HAS_OWN_HEAD;
    }
    if (config_flag(reader, settings, "attention_bias", false)) {
        config->features |= HAS_QKV_BIAS | HAS_OUTPUT_BIAS;
    }
    if (config_flag(reader, settings, "mlp_bias", false)) {
        config->features |= HAS_MLP_BIAS;
    }
    if (config_flag(reader, settings, "use_bidirectional_attention", false)) {
        CONFIG_REFUSE(reader, "with 'use_bidirectional_attention' it does not predict next tokens");
    }
    const char *type =
        config_word(reader, settings, "dtype", config_word(reader, settings, "torch_dtype", ""));
    config->weight_type = strcmp(type, "float16") == 0   ? TYPE_FLOAT16
                          : strcmp(type, "float32") == 0 ? TYPE_FLOAT32
                                                         : TYPE_BFLOAT16;
}

static GateFunction read_gate(ConfigReader *reader, const json_t *settings) {
    static const char gelu[] = "gelu_pytorch_tanh";
    const char *name = json_object_get(settings, "hidden_activation")
                           ? config_word(reader, settings, "hidden_activation", gelu)
                           : config_word(reader, settings, "hidden_act", "silu");
    if (strcmp(name, gelu) == 0) {
        return GATE_GELU_TANH;
    }
    if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0) {
        CONFIG_REFUSE(reader, "the activation '%s' is not supported; silu and %s are", name, gelu);
    }
    return GATE_SILU;
}

static void read_arithmetic(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    Arithmetic *arithmetic = &config->arithmetic;
    arithmetic->gate = read_gate(reader, settings);
    arithmetic->has_addend_norms = config->features & HAS_ADDEND_NORMS;
    if (config->features & HAS_SCALED_EMBEDDINGS) {
        arithmetic->embedding_scale = (float)sqrt(config->hidden_size);
    }
    arithmetic->score_cap = (float)config_positive(reader, settings, "attn_logit_softcapping", 0);
    arithmetic->logit_cap = (float)config_positive(reader, settings, "final_logit_softcapping", 0);
    config->norm_epsilon = (float)config_positive(reader, settings, "rms_norm_eps", REQUIRED);
    config->score_scale =
        (float)(1 / sqrt(config_positive(reader, settings, "query_pre_attn_scalar",
                                         config->head_size)));
}

static void read_windows(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    bool used = config_flag(reader, settings, "use_sliding_window",
                            !json_object_get(settings, "use_sliding_window"));
    int32_t window = used ? config_count(reader, settings, "sliding_window", 1, 0) : 0;
    int32_t first = config_count(reader, settings, "max_window_layers", 0, 0);
    int32_t period = config_count(reader, settings, "sliding_window_pattern", 1, MAX_LAYERS + 1);
    const json_t *types = json_member(settings, "layer_types");
    if (types && json_array_size(types) != (size_t)config->layer_count) {
        CONFIG_REFUSE(reader, "'layer_types' must list all %d layers", config->layer_count);
    }
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        Text type = json_text(json_array_get(types, (size_t)layer));
        bool slides = types ? text_equal(type, text_of("sliding_attention"))
                            : layer >= first && (layer + 1) % period != 0;
        if (types && !slides && !text_equal(type, text_of("full_attention"))) {
            CONFIG_REFUSE(reader, "the layer type '%s' is not supported", type.data);
        }
        config->layers[layer].window = slides ? window : 0;
        config->layers[layer].rope =
            slides && config->features & HAS_LOCAL_ROPE ? ROPE_LOCAL : ROPE_GLOBAL;
    }
}

/* Returns how many layers have experts. */
static int32_t place_experts(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    int32_t period = config_count(reader, settings, "decoder_sparse_step", 1, 1);
    const json_t *dense = json_member(settings, "mlp_only_layers");
    int32_t count = 0;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        bool has_experts = (layer + 1) % period == 0;
        bool is_list = !dense || json_is_array(dense);
        for (size_t i = 0; i < json_array_size(dense); i++) {
            is_list &= json_is_number(json_array_get(dense, i));
            has_experts &= json_number_value(json_array_get(dense, i)) != layer;
        }
        if (!is_list) {
            CONFIG_REFUSE(reader, "'mlp_only_layers' must be a list of layers' numbers");
        }
        config->layers[layer].has_experts = has_experts;
        count += has_experts;
    }
    return count;
}

static void read_experts(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    const char *key =
        json_member(settings, "num_local_experts") ? "num_local_experts" : "num_experts";
    int32_t count = config_count(reader, settings, key, 0, REQUIRED);
    int32_t layers = count > 0 ? place_experts(reader, settings, config) : 0;
    if (layers == 0) {
        return;
    }
    Arithmetic *arithmetic = &config->arithmetic;
    arithmetic->expert_count = count;
    arithmetic->experts_per_token =
        config_count(reader, settings, "num_experts_per_tok", 1, REQUIRED);
    arithmetic->renormalises_shares = config_flag(reader, settings, "norm_topk_prob", false);
    config->expert_size =
        config_count(reader, settings, "moe_intermediate_size", 1, config->mlp_size);
    config->mlp_size = layers < config->layer_count ? config->mlp_size : 0;
    if (arithmetic->experts_per_token > count) {
        CONFIG_REFUSE(reader, "a token cannot take %d of %d experts", arithmetic->experts_per_token,
                      count);
    }
    if (count > MAX_EXPERTS || config->expert_size > MAX_WIDTH ||
        (double)count * config->expert_size * config->hidden_size > max_layer_weights) {
        CONFIG_REFUSE(reader, "%d experts with a width of %d are too large", count,
                      config->expert_size);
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

static void read_settings(ConfigReader *reader, const json_t *settings, ModelConfig *config) {
    read_sizes(reader, settings, config);
    if (reader->failed) {
        return;
    }
    config->layers = NEW_ARRAY(LayerConfig, config->layer_count);
    read_features(reader, settings, config);
    read_arithmetic(reader, settings, config);
    read_windows(reader, settings, config);
    if (config->features & HAS_EXPERTS) {
        read_experts(reader, settings, config);
    }
    rope_read(reader, settings, config);
    read_end_tokens(reader, settings, config);
    read_end_tokens(reader, config->source, config); /* not the same in a multimodal config */
    read_end_tokens(reader, config->generation, config);
}

static bool interpret(const char *directory, ModelConfig *config, Error *error) {
    ConfigReader reader = {.error = error};
    json_t *settings = architecture_settings(&reader, config);
    if (settings) {
        read_settings(&reader, settings, config);
    }
    bool ok = reader.failed ? FAIL_WITHIN(error, "%s/config.json", directory)
                            : quantization_read(directory, settings, config, error);
    json_decref(settings);
    return ok;
}

ModelConfig *model_config_load(const char *directory, Error *error) {
    ModelConfig *config = NEW(ModelConfig);
    config->source = json_read_model_file(directory, "config.json", true, error);
    if (config->source) {
        config->generation =
            json_read_model_file(directory, "generation_config.json", false, error);
    }
    if (!config->generation || !interpret(directory, config, error)) {
        model_config_free(config);
        config = NULL;
    }
    return config;
}

void model_config_free(ModelConfig *config) {
    if (config) {
        free(config->layers);
        free(config->ropes[ROPE_GLOBAL].frequencies);
        free(config->ropes[ROPE_LOCAL].frequencies);
        free(config->end_tokens.items);
        json_decref(config->source);
        json_decref(config->generation);
        free(config);
    }
}
