/* What config.json, generation_config.json and hf_quant_config.json say, with Transformers'
 * defaults filled in. A ModelConfig owns what it points to; threads share it. */
#ifndef LLMBATCH_MODEL_CONFIG_H
#define LLMBATCH_MODEL_CONFIG_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/memory.h"

/* The optional weights that a model has, and how it uses them. */
typedef enum {
    HAS_OWN_HEAD = 1 << 0, /* else the embedding table serves */
    HAS_QKV_BIAS = 1 << 1,
    HAS_OUTPUT_BIAS = 1 << 2,
    HAS_MLP_BIAS = 1 << 3,
    HAS_HEAD_NORMS = 1 << 4,
    HAS_ADDEND_NORMS = 1 << 5, /* attention and the MLP have a norm after them too */
    HAS_OFFSET_NORMS = 1 << 6, /* a norm multiplies by 1 + its stored weight */
    HAS_SCALED_EMBEDDINGS = 1 << 7,
    HAS_LOCAL_ROPE = 1 << 8,        /* sliding layers have RoPE parameters of their own */
    HAS_EXPERTS = 1 << 9,           /* in the layers that say so */
    HAS_HUGE_ACTIVATIONS = 1 << 10, /* they may overflow float16 */
} ModelFeature;

typedef struct {
    float *frequencies; /* [head_size / 2] */
    float scale;
} Rope;

typedef enum { ROPE_GLOBAL, ROPE_LOCAL, ROPE_COUNT } RopeKind;

typedef struct {
    int32_t window; /* 0: none */
    RopeKind rope;
    bool has_experts;   /* in place of the MLP */
    uint32_t fp8_roles; /* a bit for each of its matrices that a device keeps as FP8 */
} LayerConfig;

/* How the tensors are named. The strings are static. */
typedef struct {
    const char *body, *head; /* what precedes "layers." and "lm_head." */
    const char *mixture;     /* the module that holds a router and its experts */
    bool numbers_experts;    /* their matrices are w1, w3 and w2 */
    bool fuses_experts;      /* one tensor holds all of a layer's gates and ups, one its downs */
} Spelling;

typedef struct {
    const char *architecture;
    unsigned features;
    Arithmetic arithmetic;
    int32_t vocab_size, hidden_size, layer_count;
    int32_t mlp_size, expert_size; /* 0 where no layer has one */
    int32_t query_heads, kv_heads, head_size;
    int32_t max_length;
    float norm_epsilon, score_scale;
    LayerConfig *layers;
    Rope ropes[ROPE_COUNT]; /* the second only with HAS_LOCAL_ROPE */
    Spelling spelling;
    NumberType weight_type; /* as declared, of the weights that are not FP8 */
    /* The FP8 weights that share a scale; both 0 where whole rows or tensors do. */
    int32_t block_rows, block_columns;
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

#endif
