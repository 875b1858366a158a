/* The kinds of sublayer, and the weights of each, by which a family enables or renames them. */
#ifndef LLMBATCH_MODEL_SUBLAYERS_KINDS_H
#define LLMBATCH_MODEL_SUBLAYERS_KINDS_H

#include "sublayer.h"

extern const SublayerType embedding_type, attention_type, mlp_type, moe_type, head_type;

/* Of the embedding and of the head. A head that lacks it is tied to the embedding. */
enum { VOCAB_MATRIX = FIRST_OWN_WEIGHT };

enum {
    ATTENTION_QKV = FIRST_OWN_WEIGHT,
    ATTENTION_QKV_BIAS,
    ATTENTION_QUERY_NORM,
    ATTENTION_KEY_NORM,
    ATTENTION_OUTPUT,
    ATTENTION_OUTPUT_BIAS,
};

enum { MLP_GATE_UP = FIRST_OWN_WEIGHT, MLP_GATE_UP_BIAS, MLP_DOWN, MLP_DOWN_BIAS };

enum { MOE_ROUTER = FIRST_OWN_WEIGHT, MOE_GATE_UP, MOE_DOWN };

/* Names its tensors block_sparse_moe.experts.N.w1 and so on. */
void moe_name_as_mixtral(Sublayer *moe);

HeadShape head_shape(const ModelConfig *config, int32_t shards);

static inline Sublayer *model_head(const ModelConfig *config) {
    return &config->sublayers.items[config->sublayers.count - 1];
}

#endif
