/* A model as its config.json, generation_config.json and hf_quant_config.json describe it, with
 * Transformers' defaults filled in: a list of sublayers, and what holds for all of them.
 * A ModelConfig owns what it points to; threads share it. */
#ifndef LLMBATCH_MODEL_CONFIG_H
#define LLMBATCH_MODEL_CONFIG_H

#include "llmbatch/backend/blueprint.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/number_type.h"

/* Both are private to src/model. */
typedef struct Sublayer Sublayer;
typedef struct Rope Rope;

typedef struct {
    const char *architecture;
    int32_t vocab_size, hidden_size, layer_count;
    int32_t max_length;
    int32_t mtp_layer_count; /* for multi-token prediction: stored after the others, never run */
    /* In the order of the forward pass: the embedding, those of each layer, and the output head. */
    ARRAY(Sublayer) sublayers;
    ARRAY(Rope *) ropes; /* that the sublayers point to */

    float embedding_scale;
    bool rounds_embedding_scale; /* to the activation type, as Transformers does */
    float norm_epsilon;
    bool norms_add_one; /* a norm multiplies by 1 + its stored weight */
    float logit_cap;    /* a soft cap; 0: none */

    /* In tensors' names, what precedes "layers." and "lm_head.". The strings are static. */
    const char *body_prefix, *head_prefix;
    NumberType weight_type; /* as declared, of the weights that are not FP8 */
    bool overflows_float16; /* its activations are known to */
    bool has_fp8_weights, has_fp8_cache;
    bool may_deal_experts; /* whole, to shards whose slices of them would be narrow */
    /* The FP8 weights that share a scale; both 0 where whole rows or tensors do. */
    int32_t block_rows, block_columns;
    bool is_weight_only; /* its FP8 scheme leaves a GEMM's input as it is */
    float input_limit;   /* FBGEMM's activation_scale_ub; 0: none */

    TokenList end_tokens; /* of both files */
    json_t *source;       /* config.json */
    json_t *generation;   /* generation_config.json, perhaps empty */
} ModelConfig;

/* Refuses by name any family, RoPE type, quantisation or setting that the forward pass lacks. */
ModelConfig *model_config_load(const char *directory, Error *error);
void model_config_free(ModelConfig *config); /* accepts NULL */

/* Has the layers' matrices, but for routers, rounded to FP8 as they are loaded, with a scale for
 * each row. A model that has FP8 weights stays as it is. Comes after model_match_checkpoint(). */
void model_config_quantize(ModelConfig *config);

/* Has every attention layer keep its KV cache in FP8. Fails for latent attention. */
MUST_CHECK bool model_config_quantize_cache(ModelConfig *config, Error *error);

/* The model with only its first layers. It borrows all but sublayers.items, which the caller frees.
 */
ModelConfig model_config_cut(const ModelConfig *config, int32_t layers);

/* What is quantised, to follow the name of the activation type; empty if nothing is. */
const char *model_config_quantization_note(const ModelConfig *config);

/* The shape of its first mixture of experts, or NULL if it has none. */
const MoeShape *model_config_moe(const ModelConfig *config);

#endif
