/* MiniMax-M2: q and k are normed across all heads, RoPE is partial, and every layer has experts
 * with a sigmoid router. */
#include "rope.h"
#include "usual_keys.h"

static void describe_minimax_m2(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    attention_norm_across_heads(&attention);
    RopeSource rope = rope_usual_source(model);
    rope.may_be_partial = true;
    rope.rotary_size = config_count(model->reader, model->settings, "rotary_dim", 1, 0);
    rope_read_for_model(model, rope, &attention);

    Sublayer moe = read_moe(model);
    if (moe.shape.moe.expert_count == 0) {
        CONFIG_REFUSE(model->reader, "'num_local_experts' must be at least 1");
    }
    refuse_other_word(model, "scoring_func", "sigmoid");
    moe.shape.moe.renormalises = true;
    moe.shape.moe.sigmoid = (SigmoidRouter){.group_count = 1, .groups_per_token = 1, .scale = 1};
    moe_name_as_mixtral(&moe);
    sublayer_name(&moe, MOE_CORRECTION_BIAS, "block_sparse_moe.e_score_correction_bias");
    add_layers(model, attention, moe);
    model->config->mtp_layer_count =
        config_count(model->reader, model->settings, "num_mtp_modules", 0, 0);
}

/* clang-format off */
const Family minimax_m2_family = {"minimax_m2", "MiniMaxM2ForCausalLM", JSON(
    "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608,
    "rope_theta": 5e6, "rotary_dim": null, "partial_rotary_factor": null,
    "num_experts": null, "num_local_experts": null, "num_experts_per_tok": 8,
    "num_mtp_modules": null, "scoring_func": null),
    .describe = describe_minimax_m2};
/* clang-format on */
