#include "llmbatch/model/shard.h"

/* The earlier pieces get the remainder. */
static Range split(int32_t total, int32_t index, int32_t count) {
    int32_t least = total / count;
    int32_t longer = total % count;
    return (Range){index * least + MIN(index, longer), least + (index < longer)};
}

static void split_heads(const ModelConfig *config, int32_t index, ModelShard *shard) {
    int32_t group = config->query_heads / config->kv_heads;
    if (shard->count <= config->kv_heads) {
        shard->kv_heads = split(config->kv_heads, index, shard->count);
        shard->query_heads = (Range){shard->kv_heads.start * group, shard->kv_heads.count * group};
        return;
    }
    /* Each key-value head is copied to a run of shards, which divide its query heads. */
    for (int32_t head = 0; head < config->kv_heads; head++) {
        Range holders = split(shard->count, head, config->kv_heads);
        if (index >= holders.start && index < holders.start + holders.count) {
            shard->kv_heads = (Range){head, 1};
            shard->query_heads = split(group, index - holders.start, holders.count);
            shard->query_heads.start += head * group;
        }
    }
}

/* Cuts between any two columns would leave FP8 blocks in slivers that no tensor core can scale. */
static Range split_columns(const ModelConfig *config, int32_t total, int32_t index, int32_t count) {
    int32_t unit = config->arithmetic.has_fp8_weights ? FP8_ALIGNMENT : 1;
    Range units = split((int32_t)divide_up(total, unit), index, count);
    int32_t start = MIN(units.start * unit, total);
    return (Range){start, MIN(units.count * unit, total - start)};
}

int32_t shard_padded_columns(const ModelConfig *config, Range columns) {
    return (int32_t)round_up(columns.count,
                             config->arithmetic.has_fp8_weights ? FP8_ALIGNMENT : MLP_ALIGNMENT);
}

ModelShard model_shard(const ModelConfig *config, int32_t index, int32_t count) {
    ModelShard shard = {.count = count,
                        .mlp = split_columns(config, config->mlp_size, index, count),
                        .expert = split_columns(config, config->expert_size, index, count)};
    split_heads(config, index, &shard);
    shard.vocab_stride = (int32_t)round_up(divide_up(config->vocab_size, count), 8);
    shard.vocab.start = index * shard.vocab_stride;
    shard.vocab.count = MIN(shard.vocab_stride, config->vocab_size - shard.vocab.start);
    return shard;
}

bool model_can_be_split(const ModelConfig *config, int32_t count, Error *error) {
    if (count > config->query_heads) {
        return FAIL(error, "the model's %d attention heads cannot be split %d ways",
                    config->query_heads, count);
    }
    ModelShard last = model_shard(config, count - 1, count);
    if (config->expert_size > 0 && last.expert.count == 0) {
        return FAIL(error, "the model's experts of %d are too small to split %d ways",
                    config->expert_size, count);
    }
    if (config->mlp_size > 0 && last.mlp.count == 0) {
        return FAIL(error, "the model's MLP of %d is too small to split %d ways", config->mlp_size,
                    count);
    }
    return last.vocab.count > 0 ||
           FAIL(error, "the model's vocabulary of %d is too small to split %d ways",
                config->vocab_size, count);
}

Geometry shard_geometry(const ModelConfig *config, const ModelShard *shard, Geometry limits) {
    limits.shards = shard->count;
    limits.hidden_size = config->hidden_size;
    limits.query_heads = shard->query_heads.count;
    limits.kv_heads = shard->kv_heads.count;
    limits.head_size = config->head_size;
    limits.mlp_size = shard_padded_columns(config, shard->mlp);
    limits.expert_size = shard_padded_columns(config, shard->expert);
    limits.arithmetic = config->arithmetic;
    limits.vocab_size = config->vocab_size;
    limits.vocab_stride = shard->vocab_stride;
    return limits;
}
