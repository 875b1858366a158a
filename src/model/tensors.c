#include "tensors.h"

#include "llmbatch/model/model.h"

typedef enum {
    NO_AXIS,
    HIDDEN,
    ONE_HEAD,
    QUERIES,
    KEYS,
    MLP,
    VOCAB,
    EXPERTS,
    EXPERT_MLP,
    EXPERT_OUTPUT,
} Axis;

typedef struct {
    WeightRole role;
    /* After the spelling's prefix; in a layer, after "layers.N."; for a router or an expert, after
     * its module. */
    const char *name;
    Axis rows, columns;                     /* a vector has only rows */
    unsigned needs, lacks;                  /* ModelFeatures */
    const char *numbered_name, *fused_name; /* an expert's other spellings */
} TensorKind;

static const TensorKind kinds[] = {
    {EMBEDDING, "embed_tokens.weight", VOCAB, .columns = HIDDEN},
    {HEAD, "lm_head.weight", VOCAB, HIDDEN, .needs = HAS_OWN_HEAD},
    {FINAL_NORM, "norm.weight", .rows = HIDDEN},
    {ATTENTION_NORM, "input_layernorm.weight", .rows = HIDDEN},
    {QKV, "self_attn.q_proj.weight", QUERIES, .columns = HIDDEN},
    {QKV, "self_attn.k_proj.weight", KEYS, .columns = HIDDEN},
    {QKV, "self_attn.v_proj.weight", KEYS, .columns = HIDDEN},
    {QKV_BIAS, "self_attn.q_proj.bias", QUERIES, .needs = HAS_QKV_BIAS},
    {QKV_BIAS, "self_attn.k_proj.bias", KEYS, .needs = HAS_QKV_BIAS},
    {QKV_BIAS, "self_attn.v_proj.bias", KEYS, .needs = HAS_QKV_BIAS},
    {QUERY_NORM, "self_attn.q_norm.weight", ONE_HEAD, .needs = HAS_HEAD_NORMS},
    {KEY_NORM, "self_attn.k_norm.weight", ONE_HEAD, .needs = HAS_HEAD_NORMS},
    {OUTPUT, "self_attn.o_proj.weight", HIDDEN, .columns = QUERIES},
    {OUTPUT_BIAS, "self_attn.o_proj.bias", HIDDEN, .needs = HAS_OUTPUT_BIAS},
    {ATTENTION_ADDEND_NORM, "post_attention_layernorm.weight", HIDDEN, .needs = HAS_ADDEND_NORMS},
    {MLP_NORM, "post_attention_layernorm.weight", HIDDEN, .lacks = HAS_ADDEND_NORMS},
    {MLP_NORM, "pre_feedforward_layernorm.weight", HIDDEN, .needs = HAS_ADDEND_NORMS},
    {MLP_ADDEND_NORM, "post_feedforward_layernorm.weight", HIDDEN, .needs = HAS_ADDEND_NORMS},
    {GATE_UP, "mlp.gate_proj.weight", MLP, .columns = HIDDEN},
    {GATE_UP, "mlp.up_proj.weight", MLP, .columns = HIDDEN},
    {GATE_UP_BIAS, "mlp.gate_proj.bias", MLP, .needs = HAS_MLP_BIAS},
    {GATE_UP_BIAS, "mlp.up_proj.bias", MLP, .needs = HAS_MLP_BIAS},
    {DOWN, "mlp.down_proj.weight", HIDDEN, .columns = MLP},
    {DOWN_BIAS, "mlp.down_proj.bias", HIDDEN, .needs = HAS_MLP_BIAS},
    {ROUTER, "gate.weight", EXPERTS, .columns = HIDDEN},
    {EXPERT_GATE_UP, "gate_proj.weight", EXPERT_MLP, HIDDEN, 0, 0, "w1.weight", "gate_up_proj"},
    {EXPERT_GATE_UP, "up_proj.weight", EXPERT_MLP, HIDDEN, 0, 0, "w3.weight", "gate_up_proj"},
    {EXPERT_DOWN, "down_proj.weight", EXPERT_OUTPUT, EXPERT_MLP, 0, 0, "w2.weight", "down_proj"},
};

static Extent extent_of(int64_t size, Range range, int64_t unit) {
    return (Extent){size * unit, range.start * unit, range.count * unit, range.count * unit};
}

static Extent extent(const ModelConfig *config, const ModelShard *shard, Axis axis) {
    const Range whole = {0, 1};
    switch (axis) {
    case HIDDEN:
        return extent_of(1, whole, config->hidden_size);
    case ONE_HEAD:
        return extent_of(1, whole, config->head_size);
    case QUERIES:
        return extent_of(config->query_heads, shard->query_heads, config->head_size);
    case KEYS:
        return extent_of(config->kv_heads, shard->kv_heads, config->head_size);
    case MLP:
        return (Extent){config->mlp_size, shard->mlp.start, shard->mlp.count,
                        shard_padded_columns(config, shard->mlp)};
    case VOCAB:
        return extent_of(config->vocab_size, shard->vocab, 1);
    case EXPERTS:
        return extent_of(1, whole, config->arithmetic.expert_count);
    case EXPERT_MLP:
        return (Extent){config->expert_size, shard->expert.start, shard->expert.count,
                        shard_padded_columns(config, shard->expert)};
    case EXPERT_OUTPUT:
        return (Extent){config->hidden_size, 0, config->hidden_size,
                        round_up(config->hidden_size, EXPERT_ROW_ALIGNMENT)};
    default:
        return extent_of(1, whole, 1);
    }
}

/* How many of this kind the layer has. */
static int32_t copies(const ModelConfig *config, const TensorKind *kind, int32_t layer) {
    if ((config->features & (kind->needs | kind->lacks)) != kind->needs ||
        (kind->role >= GATE_UP && config->layers[layer].has_experts != (kind->role >= ROUTER))) {
        return 0;
    }
    return kind->role > ROUTER ? config->arithmetic.expert_count : 1;
}

static char *tensor_name(const Spelling *spelling, const TensorKind *kind, int32_t layer,
                         int32_t expert) {
    if (kind->role < FIRST_LAYER_ROLE) {
        return string_format("%s%s", kind->role == HEAD ? spelling->head : spelling->body,
                             kind->name);
    }
    Buffer name = {0};
    buffer_printf(&name, "%slayers.%d.", spelling->body, layer);
    if (kind->role >= ROUTER) {
        buffer_printf(&name, "%s.", spelling->mixture);
    }
    if (kind->role <= ROUTER) {
        buffer_printf(&name, "%s", kind->name);
    } else if (spelling->fuses_experts) {
        buffer_printf(&name, "experts.%s", kind->fused_name);
    } else {
        buffer_printf(&name, "experts.%d.%s", expert,
                      spelling->numbers_experts ? kind->numbered_name : kind->name);
    }
    return name.data;
}

Stack stack_describe(const ModelConfig *config, const ModelShard *shard, WeightRole role,
                     int32_t layer) {
    const TensorKind *parts[3];
    int32_t count = 0;
    for (const TensorKind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        if (kind->role == role && copies(config, kind, layer) > 0) {
            parts[count++] = kind;
        }
    }
    Stack stack = {0};
    for (int32_t i = 0; count > 0 && i < count * copies(config, parts[0], layer); i++) {
        const TensorKind *kind = parts[i % count];
        Piece piece = {.name = tensor_name(&config->spelling, kind, layer, i / count),
                       .rows = extent(config, shard, kind->rows),
                       .columns = extent(config, shard, kind->columns),
                       .is_vector = kind->columns == NO_AXIS,
                       .is_norm = strstr(kind->name, "norm.") != NULL,
                       .expert = i / count,
                       .stack_row = stack.rows};
        piece.plane_rows = piece.rows.size;
        if (kind->fused_name && config->spelling.fuses_experts) {
            piece.planes = config->arithmetic.expert_count;
            piece.plane = piece.expert;
            piece.plane_rows = count * piece.rows.size;
            piece.plane_row = i % count * piece.rows.size;
        }
        ARRAY_PUSH(&stack.pieces, piece);
        stack.rows += piece.rows.padded;
        stack.columns = piece.columns.padded;
    }
    return stack;
}

void stack_free(Stack *stack) {
    for (size_t i = 0; i < stack->pieces.count; i++) {
        free(stack->pieces.items[i].name);
    }
    free(stack->pieces.items);
}

void tensors_mark_fp8(ModelConfig *config, bool (*is_fp8)(const Piece *piece, const void *context),
                      const void *context) {
    ModelShard whole = model_shard(config, 0, 1);
    config->arithmetic.has_fp8_weights = false;
    for (int32_t layer = 0; layer < config->layer_count; layer++) {
        config->layers[layer].fp8_roles = 0;
        for (WeightRole role = FIRST_LAYER_ROLE; role < ROLE_COUNT; role++) {
            Stack stack = stack_describe(config, &whole, role, layer);
            bool all = (FP8_ROLES >> role & 1) && stack.pieces.count > 0;
            for (size_t i = 0; all && i < stack.pieces.count; i++) {
                all = is_fp8(&stack.pieces.items[i], context);
            }
            config->layers[layer].fp8_roles |= (uint32_t)all << role;
            config->arithmetic.has_fp8_weights |= all;
            stack_free(&stack);
        }
    }
}

int64_t common_side(int64_t side, int64_t edge) {
    while (edge > 0) {
        int64_t rest = side % edge;
        side = edge;
        edge = rest;
    }
    return side;
}

static int64_t scale_count(const ModelConfig *config, Extent rows, Extent columns) {
    if (config->block_rows == 0) {
        return rows.padded;
    }
    return rows.padded / common_side(common_side(config->block_rows, rows.start), rows.padded) *
           divide_up(columns.padded, common_side(config->block_columns, columns.start));
}

int64_t model_weight_bytes(const ModelConfig *config, const ModelShard *shard, NumberType type) {
    int64_t bytes = 0;
    for (const TensorKind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        Extent rows = extent(config, shard, kind->rows);
        Extent columns = extent(config, shard, kind->columns);
        int64_t values = rows.padded * columns.padded;
        int64_t plain = values * number_type_size(kind->columns == NO_AXIS ? TYPE_FLOAT32 : type);
        int64_t fp8 = values + scale_count(config, rows, columns) * (int64_t)sizeof(float);
        for (int32_t layer = 0; layer < role_layers(config, kind->role); layer++) {
            bytes += copies(config, kind, layer) *
                     (role_is_fp8(config, kind->role, layer) ? fp8 : plain);
        }
    }
    return bytes;
}
