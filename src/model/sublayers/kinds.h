/* The kinds of sublayer, and the weights of each, by which a family enables or renames them. */
#ifndef LLMBATCH_MODEL_SUBLAYERS_KINDS_H
#define LLMBATCH_MODEL_SUBLAYERS_KINDS_H

#include "sublayer.h"

extern const SublayerType embedding_type, attention_type, latent_attention_type, delta_net_type,
    mlp_type, moe_type, head_type;

/* Of the embedding and of the head. A head that lacks it is tied to the embedding. */
enum { VOCAB_MATRIX = FIRST_OWN_WEIGHT };

enum {
    ATTENTION_QKV = FIRST_OWN_WEIGHT,
    ATTENTION_QKV_BIAS,
    ATTENTION_QUERY_NORM,
    ATTENTION_KEY_NORM,
    ATTENTION_OUTPUT,
    ATTENTION_OUTPUT_BIAS,
    ATTENTION_SINKS,
};

/* Its gates lie in q_proj, after each head's queries. Comes after any bias is enabled. */
void attention_add_output_gate(Sublayer *attention);

/* q_norm and k_norm each span all heads. */
void attention_norm_across_heads(Sublayer *attention);

/* It has no v_proj. Comes after any bias is enabled. */
void attention_take_values_from_keys(Sublayer *attention);

enum {
    LATENT_DOWN = FIRST_OWN_WEIGHT,
    LATENT_QUERY_NORM,
    LATENT_QUERY_UP,
    LATENT_NORM,
    LATENT_UP,
    LATENT_OUTPUT,
    /* In place of the first three, where the queries have no latent. */
    LATENT_DOWN_ALONE,
    LATENT_QUERIES,
};

/* Gives it the weights that its shape's query_rank calls for. */
void latent_attention_name_queries(Sublayer *attention);

enum {
    DELTA_NET_QKVZ = FIRST_OWN_WEIGHT,
    DELTA_NET_GATES,
    DELTA_NET_CONV,
    DELTA_NET_DECAY,
    DELTA_NET_STEP_BIAS,
    DELTA_NET_NORM,
    DELTA_NET_OUTPUT,
};

/* Its input projections are two tensors, each ordered by key head. */
void delta_net_name_as_qwen3_next(Sublayer *delta_net);

enum { MLP_GATE_UP = FIRST_OWN_WEIGHT, MLP_GATE_UP_BIAS, MLP_DOWN, MLP_DOWN_BIAS };

enum {
    MOE_ROUTER = FIRST_OWN_WEIGHT,
    MOE_GATE_UP,
    MOE_DOWN,
    MOE_ROUTER_BIAS,
    MOE_GATE_UP_BIAS,
    MOE_DOWN_BIAS,
    MOE_SHARED_ROUTER,
    MOE_SHARED_GATE_UP,
    MOE_SHARED_DOWN,
    MOE_CORRECTION_BIAS,
    MOE_EXPERT_NORM,
    MOE_EXPERT_SCALES,
};

/* Names its tensors block_sparse_moe.experts.N.w1 and so on. */
void moe_name_as_mixtral(Sublayer *moe);

/* Gives it the norms and scales of experts that run beside a dense MLP. */
void moe_name_as_gemma4(Sublayer *moe);

/* Gives it biases, and fused experts whose gate and up alternate: in MXFP4, or else transposed. */
void moe_store_as_gpt_oss(Sublayer *moe, bool is_mxfp4);

/* Its tensors are mlp.shared_experts.up_proj and so on. */
void moe_add_ungated_shared_expert(Sublayer *moe, int32_t width);

HeadShape head_shape(const ModelConfig *config, int32_t shards);

static inline Sublayer *model_head(const ModelConfig *config) {
    return &config->sublayers.items[config->sublayers.count - 1];
}

#endif
