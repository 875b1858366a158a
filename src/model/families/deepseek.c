/* DeepSeek-V3, V3.1 and R1, and GLM-4.7-Flash: latent attention, a few dense layers, and then
 * experts with a sigmoid router. */
#include <math.h>

#include "deepseek_moe.h"
#include "rope.h"
#include "usual_keys.h"

enum { MAX_HEADS = 1024, MAX_RANK = 1 << 16 };

static int32_t size_of(const Description *model, const char *key, int32_t most) {
    int32_t size = config_count(model->reader, model->settings, key, 1, REQUIRED);
    if (size > most) {
        CONFIG_REFUSE(model->reader, "'%s' must be at most %d", key, most);
    }
    return MIN(size, most);
}

static LatentShape read_latent_sizes(const Description *model) {
    bool has_query_latent = json_member(model->settings, "q_lora_rank") != NULL;
    LatentShape shape = {
        .heads = size_of(model, "num_attention_heads", MAX_HEADS),
        .key_size = size_of(model, "qk_nope_head_dim", MAX_HEAD_SIZE),
        .rotary_size = size_of(model, "qk_rope_head_dim", MAX_HEAD_SIZE),
        .value_size = size_of(model, "v_head_dim", MAX_HEAD_SIZE),
        .latent_size = size_of(model, "kv_lora_rank", MAX_HEAD_SIZE),
        .query_rank = has_query_latent ? size_of(model, "q_lora_rank", MAX_RANK) : 0,
        .rotates_neighbours = config_flag(model->reader, model->settings, "rope_interleave", false),
    };
    if (shape.rotary_size % 2 != 0) {
        CONFIG_REFUSE(model->reader, "RoPE needs an even 'qk_rope_head_dim', not %d",
                      shape.rotary_size);
    }
    return shape;
}

static Sublayer read_latent_attention(const Description *model) {
    LatentShape shape = read_latent_sizes(model);
    if (config_flag(model->reader, model->settings, "attention_bias", false)) {
        CONFIG_REFUSE(model->reader, "'attention_bias' is not supported in latent attention");
    }
    RopeSource rope = rope_usual_source(model);
    shape.score_scale =
        (float)(rope_score_gain(model, rope) / sqrt(shape.key_size + shape.rotary_size));
    Sublayer attention = sublayer_create(&latent_attention_type);
    attention.shape = (SublayerShape){.kind = SUBLAYER_LATENT_ATTENTION, .latent = shape};
    attention.rope = rope_read(model, rope, shape.rotary_size);
    model->config->max_length = attention.rope->max_length;
    latent_attention_name_queries(&attention);
    return attention;
}

/* Transformers ignores these keys, but the publishers' own code does not. */
static void refuse_other_models(const Description *model) {
    ConfigReader *reader = model->reader;
    if (json_member(model->settings, "index_topk")) {
        CONFIG_REFUSE(reader, "'index_topk' calls for sparse attention with an indexer (DSA), "
                              "which is not supported");
    }
    refuse_other_word(model, "scoring_func", "sigmoid");
    refuse_other_word(model, "topk_method", "noaux_tc");
}

static bool layer_has_experts(const Description *model, int32_t layer) {
    const json_t *types = json_member(model->settings, "mlp_layer_types");
    if (!types) {
        return layer >= read_dense_layer_count(model);
    }
    Text type = json_text(json_array_get(types, (size_t)layer));
    bool is_sparse = text_equal(type, text_of("sparse"));
    if (!is_sparse && !text_equal(type, text_of("dense"))) {
        CONFIG_REFUSE(model->reader, "'mlp_layer_types' must say dense or sparse for all %d layers",
                      model->config->layer_count);
    }
    return is_sparse;
}

static void describe_deepseek(const Description *model) {
    refuse_other_models(model);
    Sublayer attention = read_latent_attention(model);
    Sublayer mlp = read_mlp(model);
    Sublayer moe = read_deepseek_moe(model);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        add_layer(model, layer, attention, layer_has_experts(model, layer) ? moe : mlp);
    }
    read_mtp_layers(model);
    model->config->may_deal_experts = true;
}

/* clang-format off */
#define COMMON_KEYS MEMBERS(                                                                       \
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": true, "attention_bias": false, \
    "num_local_experts": null, "n_shared_experts": 1, "norm_topk_prob": true,                      \
    "num_nextn_predict_layers": null, "num_mtp_layers": 1,                                         \
    "index_topk": null, "scoring_func": null, "topk_method": null,)

const Family deepseek_v3_family = {"deepseek_v3", "DeepseekV3ForCausalLM", "{" COMMON_KEYS MEMBERS(
    "max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
    "v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3) "}",
    .describe = describe_deepseek};

const Family glm4_moe_lite_family = {"glm4_moe_lite", "Glm4MoeLiteForCausalLM",
    "{" COMMON_KEYS MEMBERS(
    "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768,
    "qk_nope_head_dim": 192, "v_head_dim": 256, "n_routed_experts": 64, "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8,
    "mlp_layer_types": null) "}",
    .fixed = JSON("first_k_dense_replace": 1), .describe = describe_deepseek};
/* clang-format on */
