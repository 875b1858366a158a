/* The two ends of a model: the embedding and the output head. Shards divide the vocabulary. */
#include "kinds.h"

enum { VOCAB_AXIS = FIRST_OWN_AXIS };

HeadShape head_shape(const ModelConfig *config, int32_t shards) {
    return (HeadShape){.vocab_size = config->vocab_size,
                       .vocab_stride = (int32_t)round_up(divide_up(config->vocab_size, shards), 8),
                       .logit_cap = config->logit_cap};
}

static Extent shard_ids(const ModelConfig *config, Shard shard) {
    int64_t stride = head_shape(config, shard.count).vocab_stride;
    int64_t start = shard.index * stride;
    int64_t count = MIN(stride, config->vocab_size - start);
    return (Extent){config->vocab_size, start, count, count};
}

static bool can_be_split(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error) {
    (void)sublayer;
    return shard_ids(config, (Shard){count - 1, count}).count > 0 ||
           FAIL(error, "the model's vocabulary of %d is too small to split %d ways",
                config->vocab_size, count);
}

static void slice_vocabulary(const ModelConfig *config, Shard shard, SublayerSlice *slice) {
    slice->axes[VOCAB_AXIS] = shard_ids(config, shard);
}

static float embedding_scale(const Pass *pass) {
    float scale = pass->config->embedding_scale;
    if (pass->config->rounds_embedding_scale) {
        char rounded[sizeof scale];
        numbers_from_float(rounded, pass->activation_type, &scale, 1);
        numbers_to_float(&scale, rounded, pass->activation_type, 1);
    }
    return scale;
}

static void embed(const LoadedSublayer *sublayer, const Pass *pass) {
    pass->backend->embed_norm(pass->device, pass->step, sublayer->weights[VOCAB_MATRIX].matrix,
                              embedding_scale(pass), &pass->stream);
}

static void predict(const LoadedSublayer *sublayer, const Pass *pass) {
    pass->backend->select(pass->device, pass->step, pass->stream.normed,
                          sublayer->weights[VOCAB_MATRIX].matrix);
}

/* clang-format off */
const SublayerType embedding_type = {
    .weights = {
        [VOCAB_MATRIX] = {WEIGHT_MATRIX, {{"embed_tokens.weight", VOCAB_AXIS, HIDDEN_AXIS}},
                          .use = USE_EMBEDDING},
    },
    .slice = slice_vocabulary, .forward = embed,
};

const SublayerType head_type = {
    .weights = {
        [INPUT_NORM] = {WEIGHT_NORM, .parts = {{"norm.weight", HIDDEN_AXIS, NO_AXIS}}},
        [VOCAB_MATRIX] = {WEIGHT_MATRIX, {{"lm_head.weight", VOCAB_AXIS, HIDDEN_AXIS}},
                          .use = USE_HEAD, .is_optional = true, .has_head_prefix = true},
    },
    .can_be_split = can_be_split, .slice = slice_vocabulary, .forward = predict,
};
/* clang-format on */
