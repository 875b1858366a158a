/* Grouped-query attention (GQA) with RoPE, over a paged KV cache. Shards divide the heads. */
#include "kinds.h"

enum { QUERY_AXIS = FIRST_OWN_AXIS, KV_AXIS, QUERY_NORM_AXIS, KEY_NORM_AXIS, SINK_AXIS };
enum { QUERY_PART = 0, VALUE_PART = 2, GATE_PART = 3 };

void attention_add_output_gate(Sublayer *attention) {
    attention->shape.attention.has_output_gate = true;
    for (int weight = ATTENTION_QKV; weight <= ATTENTION_QKV_BIAS; weight++) {
        attention->names[weight][GATE_PART] = attention->names[weight][QUERY_PART];
        attention->is_interleaved[weight] = true;
    }
}

void attention_norm_across_heads(Sublayer *attention) {
    AttentionShape *shape = &attention->shape.attention;
    shape->across_heads =
        (NormAcrossHeads){.query_heads = shape->query_heads, .kv_heads = shape->kv_heads};
    sublayer_enable(attention, ATTENTION_QUERY_NORM);
    sublayer_enable(attention, ATTENTION_KEY_NORM);
}

void attention_take_values_from_keys(Sublayer *attention) {
    attention->shape.attention.values_are_keys = true;
    attention->names[ATTENTION_QKV][VALUE_PART] = NULL;
    attention->names[ATTENTION_QKV_BIAS][VALUE_PART] = NULL;
}

static bool can_be_split(const ModelConfig *config, const Sublayer *sublayer, int32_t count,
                         Error *error) {
    (void)config;
    int32_t heads = sublayer->shape.attention.query_heads;
    return count <= heads ||
           FAIL(error, "the model's %d attention heads cannot be split %d ways", heads, count);
}

/* In heads. Every query head stays with its KV head. */
static void split_heads(const AttentionShape *whole, Shard shard, Extent *queries, Extent *kv) {
    int32_t group = whole->query_heads / whole->kv_heads;
    if (shard.count <= whole->kv_heads) {
        *kv = extent_dealt(whole->kv_heads, shard);
        *queries = extent_times(*kv, group);
        return;
    }
    /* Each KV head is copied to a run of shards, which divide its query heads. */
    Shard head = {0, whole->kv_heads};
    Extent holders = extent_dealt(shard.count, head);
    while (shard.index >= holders.start + holders.count) {
        head.index++;
        holders = extent_dealt(shard.count, head);
    }
    *kv = extent_dealt(whole->kv_heads, head);
    Shard holder = {shard.index - (int32_t)holders.start, (int32_t)holders.count};
    *queries = extent_dealt(group, holder);
    queries->size = whole->query_heads;
    queries->start += (int64_t)head.index * group;
}

static void slice_attention(const ModelConfig *config, Shard shard, SublayerSlice *slice) {
    (void)config;
    AttentionShape *shape = &slice->shape.attention;
    Extent queries;
    Extent kv;
    split_heads(shape, shard, &queries, &kv);
    slice->interleaved_heads = shape->query_heads;
    bool is_across = shape->across_heads.query_heads > 0;
    shape->across_heads.has_copied_keys =
        is_across && queries.start % (shape->query_heads / shape->kv_heads) != 0;
    shape->query_heads = (int32_t)queries.count;
    shape->kv_heads = (int32_t)kv.count;
    slice->axes[QUERY_AXIS] = extent_times(queries, shape->head_size);
    slice->axes[KV_AXIS] = extent_times(kv, shape->head_size);
    slice->axes[SINK_AXIS] = queries;
    Extent head = extent_whole(shape->head_size);
    slice->axes[QUERY_NORM_AXIS] = is_across ? slice->axes[QUERY_AXIS] : head;
    slice->axes[KEY_NORM_AXIS] = is_across ? slice->axes[KV_AXIS] : head;
    slice->scratch_widths[0] = attention_qkv_width(shape);
    slice->scratch_widths[1] = attention_output_width(shape);
    slice->pool = (StatePool){shape->window > 0 ? STATE_WINDOW : STATE_PAGED, shape->window};
    slice->state_values = attention_block_values(shape);
    slice->is_state_fp8 = shape->has_fp8_cache;
}

static SublayerCost cost(const ModelConfig *config, const Sublayer *sublayer, double tokens) {
    (void)config, (void)tokens;
    const AttentionShape *shape = &sublayer->shape.attention;
    double values = (double)attention_block_values(shape) / BLOCK_TOKENS;
    /* A multiplication and an addition for each value of q, and again for each of the output. */
    return (SublayerCost){.pair_flops = 4 * (double)attention_output_width(shape),
                          .pair_values = shape->has_fp8_cache ? values / 2 : values};
}

static void forward(const LoadedSublayer *sublayer, const Pass *pass) {
    const Backend *backend = pass->backend;
    const Weight *weights = sublayer->weights;
    const Rope *rope = sublayer->described->rope;
    Attention attention = {.shape = sublayer->shape.attention,
                           .qkv = pass->scratch[0],
                           .kv_cache = sublayer->state,
                           .cache_blocks = pass->cache_blocks,
                           .block_table = sublayer->block_table,
                           .block_gap = sublayer->block_stride -
                                        attention_block_values(&sublayer->shape.attention),
                           .bias = weights[ATTENTION_QKV_BIAS].vector,
                           .query_norm = weights[ATTENTION_QUERY_NORM].vector,
                           .key_norm = weights[ATTENTION_KEY_NORM].vector,
                           .sinks = weights[ATTENTION_SINKS].vector,
                           .epsilon = pass->stream.epsilon,
                           .rope_frequencies = sublayer->rope_frequencies,
                           .rope_scale = rope ? rope->scale : 1};
    void *attended = pass->scratch[1];
    backend->linear(pass->device, pass->step, pass->stream.normed, weights[ATTENTION_QKV].matrix,
                    attention.qkv);
    backend->rope_store(pass->device, pass->step, &attention);
    backend->attend(pass->device, pass->step, &attention, attended);
    backend->linear_add_norm(pass->device, pass->step, attended, weights[ATTENTION_OUTPUT].matrix,
                             weights[ATTENTION_OUTPUT_BIAS].vector, &pass->stream);
}

/* clang-format off */
const SublayerType attention_type = {
    .weights = {
        [INPUT_NORM] = {WEIGHT_NORM, .parts = {{"input_layernorm.weight", HIDDEN_AXIS, NO_AXIS}}},
        [ADDEND_NORM] = {WEIGHT_NORM, {{"post_attention_layernorm.weight", HIDDEN_AXIS, NO_AXIS}},
                         .is_optional = true},
        [ATTENTION_QKV] = {WEIGHT_MATRIX, {{"self_attn.q_proj.weight", QUERY_AXIS, HIDDEN_AXIS},
                                           {"self_attn.k_proj.weight", KV_AXIS, HIDDEN_AXIS},
                                           {"self_attn.v_proj.weight", KV_AXIS, HIDDEN_AXIS},
                                           [GATE_PART] = {NULL, QUERY_AXIS, HIDDEN_AXIS}},
                           .use = USE_LINEAR},
        [ATTENTION_QKV_BIAS] = {WEIGHT_VECTOR, {{"self_attn.q_proj.bias", QUERY_AXIS, NO_AXIS},
                                                {"self_attn.k_proj.bias", KV_AXIS, NO_AXIS},
                                                {"self_attn.v_proj.bias", KV_AXIS, NO_AXIS},
                                                [GATE_PART] = {NULL, QUERY_AXIS, NO_AXIS}},
                                .is_optional = true},
        [ATTENTION_QUERY_NORM] = {WEIGHT_NORM,
                                  {{"self_attn.q_norm.weight", QUERY_NORM_AXIS, NO_AXIS}},
                                  .is_optional = true},
        [ATTENTION_KEY_NORM] = {WEIGHT_NORM, {{"self_attn.k_norm.weight", KEY_NORM_AXIS, NO_AXIS}},
                                .is_optional = true},
        [ATTENTION_OUTPUT] = {WEIGHT_MATRIX, {{"self_attn.o_proj.weight", HIDDEN_AXIS, QUERY_AXIS}},
                              .use = USE_ADDEND},
        [ATTENTION_OUTPUT_BIAS] = {WEIGHT_VECTOR, {{"self_attn.o_proj.bias", HIDDEN_AXIS, NO_AXIS}},
                                   .is_optional = true},
        [ATTENTION_SINKS] = {WEIGHT_VECTOR, {{"self_attn.sinks", SINK_AXIS, NO_AXIS}},
                             .is_optional = true},
    },
    .can_be_split = can_be_split, .slice = slice_attention, .forward = forward, .cost = cost,
};
/* clang-format on */
