/* What config.json and generation_config.json say, with Transformers' defaults filled in.
 * A ModelConfig owns what it points to; threads share it. */
#ifndef LLMBATCH_MODEL_CONFIG_H
#define LLMBATCH_MODEL_CONFIG_H

#include "llmbatch/base/json.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/number_type.h"

/* The optional weights that a model has. */
typedef enum {
    HAS_OWN_HEAD = 1 << 0, /* else the embedding table serves */
    HAS_QKV_BIAS = 1 << 1,
    HAS_OUTPUT_BIAS = 1 << 2,
    HAS_MLP_BIAS = 1 << 3,
    HAS_HEAD_NORMS = 1 << 4,
} ModelFeature;

typedef struct {
    float *frequencies; /* [head_size / 2] */
    float scale;
} Rope;

typedef struct {
    const char *architecture;
    unsigned features;
    int32_t vocab_size, hidden_size, mlp_size, layer_count;
    int32_t query_heads, kv_heads, head_size;
    int32_t max_length;
    float norm_epsilon;
    int32_t *windows; /* for each layer; 0: none */
    Rope rope;
    NumberType weight_type; /* as declared */
    TokenList end_tokens;   /* of both files */
    json_t *source;         /* config.json */
    json_t *generation;     /* generation_config.json, perhaps empty */
} ModelConfig;

/* Refuses by name any architecture, RoPE type or setting that the forward pass lacks. */
ModelConfig *model_config_load(const char *directory, Error *error);
void model_config_free(ModelConfig *config); /* accepts NULL */

#endif
