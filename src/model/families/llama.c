/* Llama 2 and 3, and SmolLM2. */
#include "usual_keys.h"

static void describe(const Description *model) {
    Sublayer attention = read_attention(model);
    add_layers(model, attention, read_mlp(model));
}

/* clang-format off */
const Family llama_family = {"llama", "LlamaForCausalLM", JSON(
    "max_position_embeddings": 2048, "attention_bias": false, "mlp_bias": false),
    .describe = describe};
/* clang-format on */
