/* Which heads, MLP columns and token ids each of a replica's workers holds. Pure arithmetic. */
#ifndef LLMBATCH_MODEL_SHARD_H
#define LLMBATCH_MODEL_SHARD_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/model/config.h"

typedef struct {
    int32_t start, count;
} Range;

typedef struct {
    int32_t count; /* of shards */
    Range query_heads, kv_heads, mlp, expert, vocab;
    int32_t vocab_stride;
} ModelShard;

/* Fails if one of `count` shards would be left without a head, an MLP column or a token. */
MUST_CHECK bool model_can_be_split(const ModelConfig *config, int32_t count, Error *error);

ModelShard model_shard(const ModelConfig *config, int32_t index, int32_t count);

/* The room that a device gives to these columns of an MLP or an expert. */
int32_t shard_padded_columns(const ModelConfig *config, Range columns);

/* `limits` with the shard's sizes filled in. */
Geometry shard_geometry(const ModelConfig *config, const ModelShard *shard, Geometry limits);

#endif
