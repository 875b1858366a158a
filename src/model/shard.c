/* Adds up the sublayers' slices. */
#include "llmbatch/model/shard.h"

#include "activations.h"
#include "checkpoint/tensors.h"
#include "sublayers/kinds.h"

bool model_can_be_split(const ModelConfig *config, int32_t count, Error *error) {
    for (size_t i = 0; i < config->sublayers.count; i++) {
        const Sublayer *sublayer = &config->sublayers.items[i];
        if (sublayer->type->can_be_split &&
            !sublayer->type->can_be_split(config, sublayer, count, error)) {
            return false;
        }
    }
    return true;
}

static bool mlps_are_equal(const MlpShape *a, const MlpShape *b) {
    return a->width == b->width && a->gate == b->gate;
}

static bool shapes_are_equal(const SublayerShape *a, const SublayerShape *b) {
    if (a->kind != b->kind) {
        return false;
    }
    switch (a->kind) {
    case SUBLAYER_ATTENTION:
        return a->attention.query_heads == b->attention.query_heads &&
               a->attention.kv_heads == b->attention.kv_heads &&
               a->attention.head_size == b->attention.head_size &&
               a->attention.rotary_size == b->attention.rotary_size &&
               a->attention.window == b->attention.window &&
               a->attention.score_scale == b->attention.score_scale &&
               a->attention.score_cap == b->attention.score_cap &&
               a->attention.has_output_gate == b->attention.has_output_gate &&
               a->attention.has_value_norm == b->attention.has_value_norm &&
               a->attention.values_are_keys == b->attention.values_are_keys &&
               a->attention.across_heads.query_heads == b->attention.across_heads.query_heads &&
               a->attention.query_growth.rate == b->attention.query_growth.rate &&
               a->attention.has_fp8_cache == b->attention.has_fp8_cache;
    case SUBLAYER_MLP:
        return mlps_are_equal(&a->mlp, &b->mlp);
    case SUBLAYER_MOE:
        return mlps_are_equal(&a->moe.expert, &b->moe.expert) &&
               a->moe.expert_count == b->moe.expert_count &&
               a->moe.experts_per_token == b->moe.experts_per_token &&
               a->moe.is_mxfp4 == b->moe.is_mxfp4 && a->moe.renormalises == b->moe.renormalises &&
               a->moe.shared_width == b->moe.shared_width &&
               a->moe.sigmoid.group_count == b->moe.sigmoid.group_count &&
               a->moe.sigmoid.groups_per_token == b->moe.sigmoid.groups_per_token &&
               a->moe.sigmoid.scale == b->moe.sigmoid.scale;
    case SUBLAYER_DELTA_NET:
        return memcmp(&a->delta_net, &b->delta_net, sizeof a->delta_net) == 0;
    case SUBLAYER_LATENT_ATTENTION:
        return true; /* a model has only one */
    }
    return false;
}

static SublayerShape *find_or_add_shape(Blueprint *blueprint, const SublayerShape *shape) {
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        if (shapes_are_equal(&blueprint->shapes[i], shape)) {
            return &blueprint->shapes[i];
        }
    }
    REQUIRE(blueprint->shape_count < MAX_SHAPES);
    blueprint->shapes[blueprint->shape_count] = *shape;
    return &blueprint->shapes[blueprint->shape_count++];
}

Blueprint model_blueprint(const ModelConfig *config, Stage stage, Shard shard, const Report *report,
                          const StepLimits *limits) {
    Blueprint blueprint = {.shards = shard.count,
                           .hidden_size = config->hidden_size,
                           .head = head_shape(config, shard.count),
                           .report = *report,
                           .limits = *limits};
    for (size_t i = stage.first; i < stage.end; i++) {
        const Sublayer *sublayer = &config->sublayers.items[i];
        if (sublayer->layer == NO_LAYER) {
            continue;
        }
        SublayerSlice slice = sublayer_slice(config, sublayer, shard);
        SublayerShape *shape = find_or_add_shape(&blueprint, &slice.shape);
        for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
            Extent columns = slice.axes[sublayer->type->weights[weight].parts[0].columns];
            if (sublayer->is_fp8[weight]) {
                shape->fp8_columns = MAX(shape->fp8_columns, (int32_t)columns.padded);
            }
        }
    }
    return blueprint;
}

static int64_t weight_bytes(const ModelConfig *config, const Sublayer *sublayer,
                            const SublayerSlice *slice, int weight, NumberType type) {
    const WeightKind *kind = &sublayer->type->weights[weight];
    int64_t bytes = 0;
    for (int part = 0; part < MAX_WEIGHT_PARTS && sublayer->names[weight][part]; part++) {
        Extent rows = slice->axes[kind->parts[part].rows];
        Extent columns = slice->axes[kind->parts[part].columns];
        int64_t values = rows.padded * columns.padded;
        if (sublayer->is_fp8[weight]) {
            bytes += values + fp8_scale_count(config, rows, columns) * (int64_t)sizeof(float);
        } else if (sublayer->formats[weight].is_mxfp4) {
            bytes += mxfp4_bytes(values);
        } else {
            bytes += values * number_type_size(kind->form == WEIGHT_MATRIX ? type : TYPE_FLOAT32);
        }
    }
    return kind->is_per_expert ? slice->experts.count * bytes : bytes;
}

int64_t model_weight_bytes(const ModelConfig *config, Stage stage, Shard shard, NumberType type) {
    int64_t bytes = 0;
    for (size_t i = stage.first; i < stage.end; i++) {
        const Sublayer *sublayer = &config->sublayers.items[i];
        SublayerSlice slice = sublayer_slice(config, sublayer, shard);
        for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
            bytes += weight_bytes(config, sublayer, &slice, weight, type);
        }
    }
    bool is_tied =
        !sublayer_has(&config->sublayers.items[config->sublayers.count - 1], VOCAB_MATRIX);
    if (is_tied && stage.first > 0 && stage_has_head(config, stage)) {
        const Sublayer *embedding = config->sublayers.items;
        SublayerSlice slice = sublayer_slice(config, embedding, shard);
        bytes += weight_bytes(config, embedding, &slice, VOCAB_MATRIX, type);
    }
    return bytes;
}

ActivationSizes activation_sizes(const ModelConfig *config, Stage stage, Shard shard,
                                 NumberType type, int32_t tokens) {
    int64_t rows = round_up(tokens, shard.count); /* as may_divide_rows asks */
    int64_t column_bytes = rows * number_type_size(type);
    ActivationSizes sizes = {.residual_bytes =
                                 rows * config->hidden_size * number_type_size(TYPE_FLOAT32),
                             .normed_bytes = config->hidden_size * column_bytes};
    for (size_t i = stage.first; i < stage.end; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        for (int array = 0; array < MAX_SCRATCH_ARRAYS; array++) {
            sizes.scratch_bytes[array] =
                MAX(sizes.scratch_bytes[array], slice.scratch_widths[array] * column_bytes);
        }
    }
    return sizes;
}

int64_t model_activation_bytes(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                               int32_t tokens) {
    ActivationSizes sizes = activation_sizes(config, stage, shard, type, tokens);
    int64_t bytes = sizes.residual_bytes + sizes.normed_bytes;
    for (int array = 0; array < MAX_SCRATCH_ARRAYS; array++) {
        bytes += sizes.scratch_bytes[array];
    }
    return bytes;
}
