/* Multi-head latent attention (MLA), over a paged cache of latents. Shards divide the heads. Each
 * makes the latents itself, and keeps the whole cache. */
#include "kinds.h"

enum {
    QUERY_RANK_AXIS = FIRST_OWN_AXIS,
    ENTRY_AXIS,
    LATENT_AXIS,
    QUERY_AXIS,
    KEY_AND_VALUE_AXIS,
    VALUE_AXIS,
};

/* Of the latents' norms, whatever rms_norm_eps says: so Transformers has it. */
static const float latent_epsilon = 1e-6F;

void latent_attention_name_queries(Sublayer *attention) {
    if (attention->shape.latent.query_rank > 0) {
        sublayer_enable(attention, LATENT_DOWN);
        sublayer_enable(attention, LATENT_QUERY_NORM);
        sublayer_enable(attention, LATENT_QUERY_UP);
    } else {
        sublayer_enable(attention, LATENT_DOWN_ALONE);
        sublayer_enable(attention, LATENT_QUERIES);
    }
}

static bool can_be_split(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error) {
    (void)config;
    int32_t heads = sublayer->shape.latent.heads;
    return count <= heads ||
           FAIL(error, "the model's %d attention heads cannot be split %d ways", heads, count);
}

static void slice_latent_attention(const ModelConfig *config, Shard shard, SublayerSlice *slice) {
    (void)config;
    LatentShape *shape = &slice->shape.latent;
    Extent heads = extent_dealt(shape->heads, shard);
    shape->heads = (int32_t)heads.count;
    slice->axes[QUERY_RANK_AXIS] = extent_whole(shape->query_rank);
    slice->axes[ENTRY_AXIS] = extent_whole(shape->latent_size + shape->rotary_size);
    slice->axes[LATENT_AXIS] = extent_whole(shape->latent_size);
    slice->axes[QUERY_AXIS] = extent_times(heads, shape->key_size + shape->rotary_size);
    slice->axes[KEY_AND_VALUE_AXIS] = extent_times(heads, shape->key_size + shape->value_size);
    slice->axes[VALUE_AXIS] = extent_times(heads, shape->value_size);
    slice->scratch_widths[0] = MAX(latent_compressed_width(shape), latent_query_width(shape));
    slice->scratch_widths[1] = MAX(shape->query_rank, latent_output_width(shape));
    slice->pool = (StatePool){.kind = STATE_PAGED};
    slice->state_values = BLOCK_TOKENS * latent_entry_values(shape);
}

static SublayerCost cost(const ModelConfig *config, const Sublayer *sublayer, double tokens) {
    (void)config, (void)tokens;
    const LatentShape *shape = &sublayer->shape.latent;
    int64_t width = latent_query_width(shape) + latent_output_width(shape);
    double absorbed_width = shape->heads * (2.0 * shape->latent_size + shape->rotary_size);
    return (SublayerCost){.pair_flops = 2 * (double)width,
                          .absorbed_flops = 2 * absorbed_width,
                          .pair_values = (double)latent_entry_values(shape)};
}

static void forward(const LoadedSublayer *sublayer, const Pass *pass) {
    const Backend *backend = pass->backend;
    const Weight *weights = sublayer->weights;
    /* Each scratch array is free again by the time of its second use. */
    void *compressed = pass->scratch[0];
    void *attended = pass->scratch[1];
    LatentAttention layer = {.shape = sublayer->shape.latent,
                             .compressed = compressed,
                             .query_latents = pass->scratch[1],
                             .queries = pass->scratch[0],
                             .query_norm = weights[LATENT_QUERY_NORM].vector,
                             .latent_norm = weights[LATENT_NORM].vector,
                             .epsilon = latent_epsilon,
                             .up = weights[LATENT_UP].matrix,
                             .cache = sublayer->state,
                             .cache_blocks = pass->cache_blocks,
                             .block_table = sublayer->block_table,
                             .rope_frequencies = sublayer->rope_frequencies,
                             .rope_scale = sublayer->described->rope->scale};
    bool has_rank = layer.shape.query_rank > 0;
    backend->linear(pass->device, pass->step, pass->stream.normed,
                    weights[has_rank ? LATENT_DOWN : LATENT_DOWN_ALONE].matrix, compressed);
    backend->latent_store(pass->device, pass->step, &layer);
    backend->linear(pass->device, pass->step, has_rank ? layer.query_latents : pass->stream.normed,
                    weights[has_rank ? LATENT_QUERY_UP : LATENT_QUERIES].matrix, layer.queries);
    backend->latent_attend(pass->device, pass->step, &layer, attended);
    backend->linear_add_norm(pass->device, pass->step, attended, weights[LATENT_OUTPUT].matrix,
                             NULL, &pass->stream);
}

/* clang-format off */
const SublayerType latent_attention_type = {
    .weights = {
        [INPUT_NORM] = {WEIGHT_NORM, .parts = {{"input_layernorm.weight", HIDDEN_AXIS, NO_AXIS}}},
        [LATENT_DOWN] = {WEIGHT_MATRIX,
                         {{"self_attn.q_a_proj.weight", QUERY_RANK_AXIS, HIDDEN_AXIS},
                          {"self_attn.kv_a_proj_with_mqa.weight", ENTRY_AXIS, HIDDEN_AXIS}},
                         .use = USE_LINEAR, .is_optional = true},
        [LATENT_QUERY_NORM] = {WEIGHT_NORM,
                               {{"self_attn.q_a_layernorm.weight", QUERY_RANK_AXIS, NO_AXIS}},
                               .is_optional = true},
        [LATENT_QUERY_UP] = {WEIGHT_MATRIX,
                             {{"self_attn.q_b_proj.weight", QUERY_AXIS, QUERY_RANK_AXIS}},
                             .use = USE_LINEAR, .is_optional = true},
        [LATENT_NORM] = {WEIGHT_NORM,
                         .parts = {{"self_attn.kv_a_layernorm.weight", LATENT_AXIS, NO_AXIS}}},
        /* It is small, and is multiplied from both sides, which FP8's scales do not suit. */
        [LATENT_UP] = {WEIGHT_MATRIX,
                       {{"self_attn.kv_b_proj.weight", KEY_AND_VALUE_AXIS, LATENT_AXIS}},
                       .use = USE_LATENT_UP, .is_never_fp8 = true},
        [LATENT_OUTPUT] = {WEIGHT_MATRIX, {{"self_attn.o_proj.weight", HIDDEN_AXIS, VALUE_AXIS}},
                           .use = USE_ADDEND},
        [LATENT_DOWN_ALONE] = {WEIGHT_MATRIX,
                               {{"self_attn.kv_a_proj_with_mqa.weight", ENTRY_AXIS, HIDDEN_AXIS}},
                               .use = USE_LINEAR, .is_optional = true},
        [LATENT_QUERIES] = {WEIGHT_MATRIX, {{"self_attn.q_proj.weight", QUERY_AXIS, HIDDEN_AXIS}},
                            .use = USE_LINEAR, .is_optional = true},
    },
    .can_be_split = can_be_split, .slice = slice_latent_attention, .forward = forward, .cost = cost,
};
/* clang-format on */
