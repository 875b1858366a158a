#include "usual_keys.h"

#include <math.h>

#include "rope.h"

/* Far above any model, and low enough that no product of sizes overflows. */
enum { MAX_LAYERS = 4096, MAX_WIDTH = 1 << 22, MAX_EXPERTS = 4096 };
static const double max_layer_weights = 0x1p44;

static int32_t count_of(const Description *model, const char *key, int32_t fallback) {
    return config_count(model->reader, model->settings, key, 1, fallback);
}

static bool is_set(const Description *model, const char *key) {
    return config_flag(model->reader, model->settings, key, false);
}

static void refuse_sizes_unless(const Description *model, bool are_sane) {
    if (!are_sane) {
        CONFIG_REFUSE(model->reader, "the sizes exceed %d layers, heads of %d or a width of %d",
                      MAX_LAYERS, MAX_HEAD_SIZE, MAX_WIDTH);
    }
}

static NumberType read_weight_type(const Description *model) {
    const char *older = config_word(model->reader, model->settings, "torch_dtype", "");
    const char *type = config_word(model->reader, model->settings, "dtype", older);
    if (strcmp(type, "float16") == 0) {
        return TYPE_FLOAT16;
    }
    return strcmp(type, "float32") == 0 ? TYPE_FLOAT32 : TYPE_BFLOAT16;
}

void read_model_settings(const Description *model) {
    ModelConfig *config = model->config;
    config->vocab_size = count_of(model, "vocab_size", REQUIRED);
    config->hidden_size = count_of(model, "hidden_size", REQUIRED);
    config->layer_count = count_of(model, "num_hidden_layers", REQUIRED);
    config->max_length = count_of(model, "max_position_embeddings", REQUIRED);
    refuse_sizes_unless(model, config->layer_count <= MAX_LAYERS &&
                                   MAX(config->hidden_size, config->vocab_size) <= MAX_WIDTH);
    config->embedding_scale = 1;
    config->norm_epsilon =
        (float)config_positive(model->reader, model->settings, "rms_norm_eps", REQUIRED);
    config->weight_type = read_weight_type(model);
    if (!is_set(model, "tie_word_embeddings")) {
        sublayer_enable(model->head, VOCAB_MATRIX);
    }
}

void refuse_other_number(const Description *model, const char *key, double published) {
    if ((float)config_positive(model->reader, model->settings, key, published) !=
        (float)published) {
        CONFIG_REFUSE(model->reader, "'%s' must be %g; no other is supported", key, published);
    }
}

/* SiLU has two names. */
static const char *usual_name(const char *word) {
    return strcmp(word, "swish") == 0 ? "silu" : word;
}

void refuse_other_word(const Description *model, const char *key, const char *published) {
    const char *word = config_word(model->reader, model->settings, key, published);
    if (strcmp(usual_name(word), published) != 0) {
        CONFIG_REFUSE(model->reader, "'%s' must be %s; no other is supported", key, published);
    }
}

void name_text_model(const Description *model) {
    if (json_member(model->config->source, "text_config")) {
        model->config->body_prefix = "model.language_model.";
        model->config->head_prefix = "";
    }
}

Sublayer read_attention_without_rope(const Description *model) {
    AttentionShape shape = {.query_heads = count_of(model, "num_attention_heads", REQUIRED)};
    shape.kv_heads = count_of(model, "num_key_value_heads", shape.query_heads);
    shape.head_size = count_of(model, "head_dim", model->config->hidden_size / shape.query_heads);
    shape.score_scale = (float)(1 / sqrt(MAX(shape.head_size, 1)));
    if (shape.query_heads % shape.kv_heads != 0) {
        CONFIG_REFUSE(model->reader, "%d attention heads cannot share %d key-value heads evenly",
                      shape.query_heads, shape.kv_heads);
    }
    if (shape.head_size < 2 || shape.head_size % 2 != 0) {
        CONFIG_REFUSE(model->reader, "RoPE needs an even head size, not %d", shape.head_size);
    }
    refuse_sizes_unless(model, shape.head_size <= MAX_HEAD_SIZE &&
                                   attention_output_width(&shape) <= MAX_WIDTH);
    Sublayer attention = sublayer_create(&attention_type);
    attention.shape = (SublayerShape){.kind = SUBLAYER_ATTENTION, .attention = shape};
    if (is_set(model, "attention_bias")) {
        sublayer_enable(&attention, ATTENTION_QKV_BIAS);
        sublayer_enable(&attention, ATTENTION_OUTPUT_BIAS);
    }
    return attention;
}

Sublayer read_attention(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    rope_read_for_model(model, rope_usual_source(model), &attention);
    return attention;
}

static GateFunction read_gate(const Description *model) {
    static const char gelu[] = "gelu_pytorch_tanh";
    const char *name = json_object_get(model->settings, "hidden_activation")
                           ? config_word(model->reader, model->settings, "hidden_activation", gelu)
                           : config_word(model->reader, model->settings, "hidden_act", "silu");
    if (strcmp(name, gelu) == 0) {
        return GATE_GELU_TANH;
    }
    if (strcmp(usual_name(name), "silu") != 0) {
        CONFIG_REFUSE(model->reader, "the activation '%s' is not supported; silu and %s are", name,
                      gelu);
    }
    return GATE_SILU;
}

static MlpShape read_mlp_shape(const Description *model) {
    int32_t width = count_of(model, "intermediate_size", REQUIRED);
    refuse_sizes_unless(model, width <= MAX_WIDTH);
    return (MlpShape){.width = width, .gate = read_gate(model)};
}

Sublayer read_mlp(const Description *model) {
    Sublayer mlp = sublayer_create(&mlp_type);
    mlp.shape = (SublayerShape){.kind = SUBLAYER_MLP, .mlp = read_mlp_shape(model)};
    if (is_set(model, "mlp_bias")) {
        sublayer_enable(&mlp, MLP_GATE_UP_BIAS);
        sublayer_enable(&mlp, MLP_DOWN_BIAS);
    }
    return mlp;
}

static void check_moe(const Description *model, const MoeShape *shape) {
    if (shape->experts_per_token > shape->expert_count) {
        CONFIG_REFUSE(model->reader, "a token cannot take %d of %d experts",
                      shape->experts_per_token, shape->expert_count);
    }
    double weights = (double)shape->expert_count * shape->expert.width * model->config->hidden_size;
    if (shape->expert_count > MAX_EXPERTS || shape->expert.width > MAX_WIDTH ||
        weights > max_layer_weights) {
        CONFIG_REFUSE(model->reader, "%d experts with a width of %d are too large",
                      shape->expert_count, shape->expert.width);
    }
}

static const char *expert_count_key(const json_t *settings) {
    if (json_member(settings, "num_local_experts")) {
        return "num_local_experts";
    }
    return json_member(settings, "n_routed_experts") ? "n_routed_experts" : "num_experts";
}

Sublayer read_moe(const Description *model) {
    const char *key = expert_count_key(model->settings);
    MoeShape shape = {.expert = read_mlp_shape(model)};
    shape.expert_count = config_count(model->reader, model->settings, key, 0, REQUIRED);
    if (shape.expert_count > 0) {
        shape.expert.width = count_of(model, "moe_intermediate_size", shape.expert.width);
        shape.experts_per_token = count_of(model, "num_experts_per_tok", REQUIRED);
        shape.renormalises = is_set(model, "norm_topk_prob");
        check_moe(model, &shape);
    }
    Sublayer moe = sublayer_create(&moe_type);
    moe.shape = (SublayerShape){.kind = SUBLAYER_MOE, .moe = shape};
    return moe;
}

void read_shared_expert(const Description *model, Sublayer *moe) {
    int32_t width = count_of(model, "shared_expert_intermediate_size", REQUIRED);
    refuse_sizes_unless(model, width <= MAX_WIDTH);
    moe->shape.moe.shared_width = width;
    sublayer_enable(moe, MOE_SHARED_ROUTER);
    sublayer_enable(moe, MOE_SHARED_GATE_UP);
    sublayer_enable(moe, MOE_SHARED_DOWN);
}

bool read_layer_has_experts(const Description *model, int32_t layer) {
    const json_t *dense = json_member(model->settings, "mlp_only_layers");
    bool is_list = !dense || json_is_array(dense);
    bool is_dense = false;
    for (size_t i = 0; i < json_array_size(dense); i++) {
        is_list &= json_is_number(json_array_get(dense, i));
        is_dense |= json_number_value(json_array_get(dense, i)) == layer;
    }
    if (!is_list) {
        CONFIG_REFUSE(model->reader, "'mlp_only_layers' must be a list of layers' numbers");
    }
    int32_t period = config_count(model->reader, model->settings, "decoder_sparse_step", 1, 1);
    return !is_dense && (layer + 1) % period == 0;
}

int32_t read_window(const Description *model) {
    return count_of(model, "sliding_window", 0);
}

bool read_layer_is(const Description *model, int32_t layer, const char *other_type,
                   bool by_default) {
    const json_t *types = json_member(model->settings, "layer_types");
    if (!types) {
        return by_default;
    }
    if (json_array_size(types) != (size_t)model->config->layer_count) {
        CONFIG_REFUSE(model->reader, "'layer_types' must list all %d layers",
                      model->config->layer_count);
    }
    Text type = json_text(json_array_get(types, (size_t)layer));
    bool is_other = text_equal(type, text_of(other_type));
    if (!is_other && !text_equal(type, text_of("full_attention"))) {
        CONFIG_REFUSE(model->reader, "the layer type '%s' is not supported", type.data);
    }
    return is_other;
}

bool read_layer_slides(const Description *model, int32_t layer, bool by_default) {
    return read_layer_is(model, layer, "sliding_attention", by_default);
}

void add_layer(const Description *model, int32_t layer, Sublayer mixer, Sublayer feed_forward) {
    mixer.layer = layer;
    feed_forward.layer = layer;
    ARRAY_PUSH(&model->config->sublayers, mixer);
    ARRAY_PUSH(&model->config->sublayers, feed_forward);
}

void add_layers(const Description *model, Sublayer mixer, Sublayer feed_forward) {
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        add_layer(model, layer, mixer, feed_forward);
    }
}
