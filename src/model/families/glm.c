/* GLM-4.5 to 4.7: partial RoPE, a few dense layers, and then experts with DeepSeek-V3's sigmoid
 * router and a shared one that has no gate. */
#include "rope.h"
#include "usual_keys.h"

enum { MAX_SHARED_EXPERTS = 256 };

static int32_t count_of(const Description *model, const char *key, int32_t least) {
    return config_count(model->reader, model->settings, key, least, REQUIRED);
}

static Sublayer read_glm_attention(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    sublayer_name(&attention, ATTENTION_OUTPUT_BIAS, NULL); /* attention_bias is for q, k and v */
    RopeSource rope = rope_usual_source(model);
    rope.may_be_partial = true;
    rope_read_for_model(model, rope, &attention);
    if (config_flag(model->reader, model->settings, "use_qk_norm", false)) {
        sublayer_enable(&attention, ATTENTION_QUERY_NORM);
        sublayer_enable(&attention, ATTENTION_KEY_NORM);
    }
    return attention;
}

static void check_groups(const Description *model, const MoeShape *shape) {
    const SigmoidRouter *router = &shape->sigmoid;
    int32_t group_size = shape->expert_count / router->group_count;
    if (router->group_count > MAX_EXPERT_GROUPS || group_size < 2 ||
        shape->expert_count % router->group_count != 0) {
        CONFIG_REFUSE(model->reader,
                      "'n_group' must divide the %d experts into at most %d equal groups of two "
                      "or more",
                      shape->expert_count, MAX_EXPERT_GROUPS);
    } else if (router->groups_per_token > router->group_count ||
               router->groups_per_token * group_size < shape->experts_per_token) {
        CONFIG_REFUSE(model->reader, "a token cannot take %d experts from %d of %d groups of %d",
                      shape->experts_per_token, router->groups_per_token, router->group_count,
                      group_size);
    }
}

static void read_sigmoid_router(const Description *model, Sublayer *moe) {
    SigmoidRouter *router = &moe->shape.moe.sigmoid;
    router->group_count = count_of(model, "n_group", 1);
    router->groups_per_token = count_of(model, "topk_group", 1);
    router->scale =
        (float)config_positive(model->reader, model->settings, "routed_scaling_factor", REQUIRED);
    check_groups(model, &moe->shape.moe);
    sublayer_enable(moe, MOE_CORRECTION_BIAS);
}

/* They are stored as one that is so many times as wide. */
static void read_shared_experts(const Description *model, Sublayer *moe) {
    int32_t count = config_count(model->reader, model->settings, "n_shared_experts", 0, 0);
    if (count > MAX_SHARED_EXPERTS) {
        CONFIG_REFUSE(model->reader, "%d shared experts are too many", count);
    }
    if (count > 0 && !model->reader->failed) {
        moe_add_ungated_shared_expert(moe, count * moe->shape.moe.expert.width);
    }
}

static void describe_glm4_moe(const Description *model) {
    Sublayer attention = read_glm_attention(model);
    Sublayer mlp = read_mlp(model);
    Sublayer moe = read_moe(model);
    read_sigmoid_router(model, &moe);
    read_shared_experts(model, &moe);
    int32_t dense_layers = count_of(model, "first_k_dense_replace", 0);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        add_layer(model, layer, attention, layer < dense_layers ? mlp : moe);
    }
    model->config->mtp_layer_count =
        config_count(model->reader, model->settings, "num_nextn_predict_layers", 0,
                     count_of(model, "num_mtp_layers", 0));
}

/* clang-format off */
const Family glm4_moe_family = {"glm4_moe", "Glm4MoeForCausalLM", JSON(
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5, "attention_bias": false, "use_qk_norm": false,
    "n_routed_experts": 128, "num_local_experts": null, "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408, "n_shared_experts": 1, "norm_topk_prob": true,
    "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "first_k_dense_replace": 1,
    "num_nextn_predict_layers": null, "num_mtp_layers": 1),
    .describe = describe_glm4_moe};
/* clang-format on */
