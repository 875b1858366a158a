/* Phi-3 and Phi-4: Llama with q, k and v in one tensor, and gate and up in another. The mini models
 * have LongRoPE, in Phi-4-mini on a part of each head. */
#include "rope.h"
#include "usual_keys.h"

static void describe(const Description *model) {
    Sublayer attention = read_attention_without_rope(model);
    RopeSource rope = rope_usual_source(model);
    rope.may_be_partial = true;
    rope.has_longrope = true;
    rope_read_for_model(model, rope, &attention);
    attention.shape.attention.window = read_window(model);
    sublayer_name(&attention, ATTENTION_QKV, "self_attn.qkv_proj.weight");

    Sublayer mlp = read_mlp(model);
    sublayer_name(&mlp, MLP_GATE_UP, "mlp.gate_up_proj.weight");
    add_layers(model, attention, mlp);
}

/* clang-format off */
const Family phi3_family = {"phi3", "Phi3ForCausalLM", JSON(
    "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5, "eos_token_id": 32000, "sliding_window": null),
    .describe = describe};
/* clang-format on */
