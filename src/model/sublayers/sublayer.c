/* What all kinds of sublayer share: the names of tensors, and the ways to split an axis. */
#include "sublayer.h"

Sublayer sublayer_create(const SublayerType *type) {
    Sublayer sublayer = {.type = type, .layer = NO_LAYER, .input_gain = 1};
    for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
        if (!type->weights[weight].is_optional) {
            sublayer_enable(&sublayer, weight);
        }
    }
    return sublayer;
}

void sublayer_enable(Sublayer *sublayer, int weight) {
    for (int part = 0; part < MAX_WEIGHT_PARTS; part++) {
        sublayer->names[weight][part] = sublayer->type->weights[weight].parts[part].name;
    }
}

void sublayer_name(Sublayer *sublayer, int weight, const char *name) {
    const WeightPart *parts = sublayer->type->weights[weight].parts;
    for (int part = 0; part < MAX_WEIGHT_PARTS && parts[part].name; part++) {
        sublayer->names[weight][part] = name;
    }
}

char *sublayer_tensor_name(const ModelConfig *config, const Sublayer *sublayer, int weight,
                           int part, int32_t expert) {
    bool has_head_prefix = sublayer->type->weights[weight].has_head_prefix;
    Buffer name = {0};
    buffer_printf(&name, "%s", has_head_prefix ? config->head_prefix : config->body_prefix);
    if (sublayer->layer != NO_LAYER) {
        buffer_printf(&name, "layers.%d.", sublayer->layer);
    }
    const char *pattern = sublayer->names[weight][part];
    const char *number = strchr(pattern, '#');
    if (number) {
        buffer_printf(&name, "%.*s%d%s", (int)(number - pattern), pattern, expert, number + 1);
    } else {
        buffer_printf(&name, "%s", pattern);
    }
    return name.data;
}

SublayerSlice sublayer_slice(const ModelConfig *config, const Sublayer *sublayer, Shard shard) {
    SublayerSlice slice = {
        .shape = sublayer->shape,
        .axes = {[NO_AXIS] = extent_whole(1), [HIDDEN_AXIS] = extent_whole(config->hidden_size)},
    };
    sublayer->type->slice(config, shard, &slice);
    if (sublayer->is_branch) {
        slice.scratch_widths[BRANCH_INPUT] = config->hidden_size;
        slice.scratch_widths[BRANCH_ADDEND] = config->hidden_size;
    }
    return slice;
}

Extent extent_whole(int64_t size) {
    return (Extent){.size = size, .count = size, .padded = size};
}

Extent extent_dealt(int64_t size, Shard shard) {
    int64_t least = size / shard.count;
    int64_t remainder = size % shard.count;
    int64_t count = least + (shard.index < remainder);
    return (Extent){size, shard.index * least + MIN(shard.index, remainder), count, count};
}

Extent extent_times(Extent extent, int64_t unit) {
    return (Extent){extent.size * unit, extent.start * unit, extent.count * unit,
                    extent.padded * unit};
}

Extent extent_in_runs(int64_t width, int64_t unit, int64_t alignment, Shard shard) {
    Extent dealt = extent_times(extent_dealt(divide_up(width, unit), shard), unit);
    int64_t start = MIN(dealt.start, width);
    int64_t count = MIN(dealt.count, width - start);
    return (Extent){width, start, count, round_up(count, alignment)};
}

Extent extent_of_mlp(const ModelConfig *config, int64_t width, Shard shard) {
    /* Cuts between any two columns would leave FP8 blocks in slivers that no tensor core scales. */
    return config->has_fp8_weights ? extent_in_runs(width, FP8_ALIGNMENT, FP8_ALIGNMENT, shard)
                                   : extent_in_runs(width, 1, MLP_ALIGNMENT, shard);
}
