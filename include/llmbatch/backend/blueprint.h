/* All that a back end must know of a model's shard before its first step: the shapes of its
 * sublayers and the limits of a step. Plain values, which src/model derives once. */
#ifndef LLMBATCH_BACKEND_BLUEPRINT_H
#define LLMBATCH_BACKEND_BLUEPRINT_H

#include <math.h>

#include "llmbatch/backend/fp8_cache.h"
#include "llmbatch/backend/mxfp4.h"
#include "llmbatch/backend/step.h"

/* The first two are the depth of one tensor-core instruction. */
enum { MLP_ALIGNMENT = 16, FP8_ALIGNMENT = 32, EXPERT_ROW_ALIGNMENT = 32 };

/* The activation of a gated MLP. */
typedef enum {
    GATE_SILU,      /* SwiGLU: g * sigmoid(g) */
    GATE_GELU_TANH, /* GeGLU: g * sigmoid(sqrt(8 / pi) * (g + 0.044715 * g^3)) */
    /* With g at most GATE_LIMIT: g * sigmoid(GATE_SLOPE * g). It multiplies 1 + up, where up is
     * first clamped to that limit on both sides. For experts only. */
    GATE_CLAMPED,
} GateFunction;

#define GATE_LIMIT 7.0F
#define GATE_SLOPE 1.702F

/* A soft cap c makes c * tanh(x / c) of a finite x, in float32, and NaN of any other; 0: none. */

/* An RMS norm of q and one of k that each span all of the model's heads, on every shard. */
typedef struct {
    int32_t query_heads, kv_heads; /* of the whole model; 0: each head has a norm of its own */
    bool has_copied_keys;          /* an earlier shard has the same KV head, and counts it */
} NormAcrossHeads;

/* At position p, q is multiplied by 1 + rate * ln(1 + floor(p / period)). */
typedef struct {
    float rate; /* 0: off */
    int32_t period;
} QueryGrowth;

/* Grouped-query attention (GQA): query_heads is a multiple of kv_heads. */
typedef struct {
    int32_t query_heads, kv_heads, head_size;
    int32_t rotary_size; /* RoPE rotates this many of a head's first values; even, and may be 0 */
    int32_t window;      /* position p sees those above p - window; 0: all up to p */
    float score_scale;
    float score_cap;      /* a soft cap, after score_scale */
    bool has_fp8_cache;   /* see fp8_cache.h; otherwise the cache has the activation type */
    bool has_output_gate; /* the output is multiplied by the sigmoid of a gate that follows v */
    bool has_value_norm;  /* each head of v gets an RMS norm without weights */
    bool values_are_keys; /* qkv has no v: it is k before the norm and RoPE */
    NormAcrossHeads across_heads;
    QueryGrowth query_growth;
} AttentionShape;

/* A GPU cuts a head that is wider than a slice, and gives the slices to different warps. */
enum { MAX_HEAD_SLICE = 256, MAX_HEAD_SIZE = 4096 };

/* Multi-head latent attention (MLA). A head's query and key have key_size values without positions,
 * and then rotary_size with RoPE. */
typedef struct {
    int32_t heads, key_size, rotary_size, value_size;
    int32_t latent_size; /* of what a token's keys and values are all made from */
    int32_t query_rank;  /* of what its queries are made from; 0: the sublayer's input */
    float score_scale;
    bool rotates_neighbours; /* RoPE's pairs; otherwise they are half of rotary_size apart */
} LatentShape;

enum { LATENT_ENTRY_ALIGNMENT = 32 };

enum { MAX_DELTA_HEAD_SIZE = 256, DELTA_GATE_ALIGNMENT = 4 };

/* Gated DeltaNet: value_heads is a multiple of key_heads. */
typedef struct {
    int32_t key_heads, value_heads, key_size, value_size;
    int32_t conv_taps;
} DeltaNetShape;

/* A shard's width is a multiple of MLP_ALIGNMENT, and in a model with FP8 weights of
 * FP8_ALIGNMENT. An MXFP4 expert's is a multiple of MXFP4_ALIGNMENT. */
typedef struct {
    int32_t width;
    GateFunction gate;
} MlpShape;

enum { MAX_EXPERT_GROUPS = 32 };

/* A router whose scores are the sigmoids of its logits, as DeepSeek-V3 has it. The experts fall
 * into groups of equal size, in their order; where a token takes only some, each has two or more.
 */
typedef struct {
    int32_t group_count; /* 0: the router is a softmax instead */
    int32_t groups_per_token;
    float scale; /* of the routing weights */
} SigmoidRouter;

/* A mixture of experts (MoE). */
typedef struct {
    MlpShape expert;
    int32_t expert_count, experts_per_token;
    bool renormalises;    /* the chosen experts' scores are divided by their sum */
    int32_t shared_width; /* of an expert that every token has; 0: none */
    SigmoidRouter sigmoid;
    bool is_mxfp4; /* the experts' matrices are */
    /* Where shards hold whole experts, this one's; with a count of 0 it has columns of all. */
    int32_t first_dealt, dealt_count;
} MoeShape;

typedef enum {
    SUBLAYER_ATTENTION,
    SUBLAYER_MLP,
    SUBLAYER_MOE,
    SUBLAYER_DELTA_NET,
    SUBLAYER_LATENT_ATTENTION,
} SublayerKind;

typedef struct {
    SublayerKind kind;
    union {
        AttentionShape attention;
        MlpShape mlp;
        MoeShape moe;
        DeltaNetShape delta_net;
        LatentShape latent;
    };
    int32_t fp8_columns; /* of the widest FP8 matrix in any sublayer of this shape; 0: none */
} SublayerShape;

/* The output head. Shard s has the ids from s * vocab_stride up to the next shard's or vocab_size:
 * at least one, and perhaps fewer than are reported. */
typedef struct {
    int32_t vocab_size;   /* of the whole model */
    int32_t vocab_stride; /* a multiple of 8 */
    float logit_cap;      /* a soft cap, before anything is measured or drawn */
} HeadShape;

enum { MAX_SHAPES = 8 };

/* All but `shapes` is the same on every shard. */
typedef struct {
    int32_t shards;
    int32_t hidden_size;
    SublayerShape shapes[MAX_SHAPES]; /* the distinct ones, in this shard's sizes */
    int32_t shape_count;
    HeadShape head;
    Report report;
    StepLimits limits;
} Blueprint;

/* Values in a token's row of qkv: its queries, its keys, its values, and any output gates. */
PORTABLE int64_t attention_qkv_width(const AttentionShape *shape) {
    int32_t gates = shape->has_output_gate ? shape->query_heads : 0;
    int32_t values = shape->values_are_keys ? 0 : shape->kv_heads;
    return (int64_t)(shape->query_heads + shape->kv_heads + values + gates) * shape->head_size;
}

PORTABLE int64_t attention_output_width(const AttentionShape *shape) {
    return (int64_t)shape->query_heads * shape->head_size;
}

/* Values in one layer's part of a block of the KV cache. Those of an FP8 cache are bytes, with the
 * scales among them, padded so that a block can be swapped. */
PORTABLE int64_t attention_block_values(const AttentionShape *shape) {
    int64_t scale_bytes = divide_up(shape->head_size, MAX_HEAD_SLICE) * FP8_CACHE_SCALE_BYTES;
    int64_t entry =
        shape->has_fp8_cache ? round_up(shape->head_size, 2) + scale_bytes : shape->head_size;
    return (int64_t)2 * BLOCK_TOKENS * shape->kv_heads * entry;
}

PORTABLE float query_growth_at(QueryGrowth growth, int32_t position) {
    int32_t periods = position / growth.period;
    return 1 + growth.rate * logf((float)(1 + periods));
}

PORTABLE bool moe_has_sigmoid_router(const MoeShape *shape) {
    return shape->sigmoid.group_count > 0;
}

/* Those that the shard's matrices have, from first_dealt on. */
PORTABLE int32_t moe_held_experts(const MoeShape *shape) {
    return shape->dealt_count > 0 ? shape->dealt_count : shape->expert_count;
}

/* Values in a token's row of `compressed`: the queries' latent, its own, and its rotary key. */
PORTABLE int64_t latent_compressed_width(const LatentShape *shape) {
    return (int64_t)shape->query_rank + shape->latent_size + shape->rotary_size;
}

PORTABLE int64_t latent_query_width(const LatentShape *shape) {
    return (int64_t)shape->heads * (shape->key_size + shape->rotary_size);
}

PORTABLE int64_t latent_output_width(const LatentShape *shape) {
    return (int64_t)shape->heads * shape->value_size;
}

/* Of a token in the cache: its latent and its rotary key, padded. */
PORTABLE int64_t latent_entry_values(const LatentShape *shape) {
    return round_up(shape->latent_size + shape->rotary_size, LATENT_ENTRY_ALIGNMENT);
}

PORTABLE int64_t delta_net_key_width(const DeltaNetShape *shape) {
    return (int64_t)shape->key_heads * shape->key_size;
}

PORTABLE int64_t delta_net_output_width(const DeltaNetShape *shape) {
    return (int64_t)shape->value_heads * shape->value_size;
}

/* Those that pass through the convolution: q, k and v. */
PORTABLE int64_t delta_net_channels(const DeltaNetShape *shape) {
    return 2 * delta_net_key_width(shape) + delta_net_output_width(shape);
}

/* Values in a token's row of qkvz. */
PORTABLE int64_t delta_net_input_width(const DeltaNetShape *shape) {
    return delta_net_channels(shape) + delta_net_output_width(shape);
}

/* Room for each of a token's two kinds of gate, so that a GEMM writes whole vectors. */
PORTABLE int64_t delta_net_gate_width(const DeltaNetShape *shape) {
    return round_up(shape->value_heads, DELTA_GATE_ALIGNMENT);
}

/* Floats in a row's state: a matrix for each value head, and the convolution's last inputs. */
PORTABLE int64_t delta_net_state_values(const DeltaNetShape *shape) {
    return delta_net_output_width(shape) * shape->key_size +
           delta_net_channels(shape) * (shape->conv_taps - 1);
}

/* Logprobs that a step reports for each target. */
PORTABLE int64_t blueprint_logprob_count(const Blueprint *blueprint) {
    return blueprint->report.top_count > 0 ? blueprint->report.top_count
                                           : blueprint->head.vocab_size;
}

#endif
