/* Mistral, whose layers may have a window; Mixtral, which has experts; and Ministral 3, whose
 * queries grow with their position. Mistral 3 has the first or the last beside a vision tower. */
#include "rope.h"
#include "usual_keys.h"

static void add_windowed_layers(const Description *model, Sublayer attention,
                                Sublayer feed_forward) {
    int32_t window = read_window(model);
    for (int32_t layer = 0; layer < model->config->layer_count; layer++) {
        attention.shape.attention.window = read_layer_slides(model, layer, true) ? window : 0;
        add_layer(model, layer, attention, feed_forward);
    }
}

static void describe_mistral(const Description *model) {
    Sublayer attention = read_attention(model);
    add_windowed_layers(model, attention, read_mlp(model));
}

static void describe_mixtral(const Description *model) {
    Sublayer attention = read_attention(model);
    Sublayer moe = read_moe(model);
    moe.shape.moe.renormalises = true;
    moe_name_as_mixtral(&moe);
    add_windowed_layers(model, attention, moe.shape.moe.expert_count > 0 ? moe : read_mlp(model));
}

static QueryGrowth read_query_growth(const Description *model) {
    const json_t *rope = rope_usual_source(model).parameters;
    const json_t *beta = json_member(rope, "llama_4_scaling_beta");
    if (!beta || (json_is_number(beta) && json_number_value(beta) == 0)) {
        return (QueryGrowth){0};
    }
    QueryGrowth growth;
    growth.rate = (float)config_positive(model->reader, rope, "llama_4_scaling_beta", REQUIRED);
    growth.period =
        config_count(model->reader, rope, "original_max_position_embeddings", 1, REQUIRED);
    return growth;
}

static void describe_ministral3(const Description *model) {
    Sublayer attention = read_attention(model);
    attention.shape.attention.query_growth = read_query_growth(model);
    add_windowed_layers(model, attention, read_mlp(model));
}

/* clang-format off */
const Family mistral_family = {"mistral", "MistralForCausalLM", JSON(
    "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "sliding_window": 4096, "layer_types": null),
    .describe = describe_mistral};

const Family mixtral_family = {"mixtral", "MixtralForCausalLM", JSON(
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": null,
    "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 2),
    .describe = describe_mixtral};

const Family ministral3_family = {"ministral3", "Ministral3ForCausalLM", JSON(
    "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5, "eos_token_id": 2, "sliding_window": null,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
        "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
        "llama_4_scaling_beta": 0.1}),
    .describe = describe_ministral3};

const Family mistral3_family = {"mistral3", "Mistral3ForConditionalGeneration",
    .section = "text_config", .text_families = {&mistral_family, &ministral3_family}};
/* clang-format on */
