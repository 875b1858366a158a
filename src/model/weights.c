#include "weights.h"

#include <inttypes.h>
#include <stdio.h>

#include "llmbatch/base/hash.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/random.h"

typedef enum { NO_AXIS, HIDDEN, ONE_HEAD, QUERIES, KEYS, MLP, VOCAB } Axis;

typedef struct {
    WeightRole role;
    const char *name;   /* in a layer, after "model.layers.N." */
    Axis rows, columns; /* a vector has only rows */
    unsigned needs;     /* ModelFeatures */
} TensorKind;

static const TensorKind kinds[] = {
    {EMBEDDING, "model.embed_tokens.weight", VOCAB, HIDDEN, 0},
    {HEAD, "lm_head.weight", VOCAB, HIDDEN, HAS_OWN_HEAD},
    {FINAL_NORM, "model.norm.weight", HIDDEN, NO_AXIS, 0},
    {ATTENTION_NORM, "input_layernorm.weight", HIDDEN, NO_AXIS, 0},
    {QKV, "self_attn.q_proj.weight", QUERIES, HIDDEN, 0},
    {QKV, "self_attn.k_proj.weight", KEYS, HIDDEN, 0},
    {QKV, "self_attn.v_proj.weight", KEYS, HIDDEN, 0},
    {QKV_BIAS, "self_attn.q_proj.bias", QUERIES, NO_AXIS, HAS_QKV_BIAS},
    {QKV_BIAS, "self_attn.k_proj.bias", KEYS, NO_AXIS, HAS_QKV_BIAS},
    {QKV_BIAS, "self_attn.v_proj.bias", KEYS, NO_AXIS, HAS_QKV_BIAS},
    {QUERY_NORM, "self_attn.q_norm.weight", ONE_HEAD, NO_AXIS, HAS_HEAD_NORMS},
    {KEY_NORM, "self_attn.k_norm.weight", ONE_HEAD, NO_AXIS, HAS_HEAD_NORMS},
    {OUTPUT, "self_attn.o_proj.weight", HIDDEN, QUERIES, 0},
    {OUTPUT_BIAS, "self_attn.o_proj.bias", HIDDEN, NO_AXIS, HAS_OUTPUT_BIAS},
    {MLP_NORM, "post_attention_layernorm.weight", HIDDEN, NO_AXIS, 0},
    {GATE_UP, "mlp.gate_proj.weight", MLP, HIDDEN, 0},
    {GATE_UP, "mlp.up_proj.weight", MLP, HIDDEN, 0},
    {GATE_UP_BIAS, "mlp.gate_proj.bias", MLP, NO_AXIS, HAS_MLP_BIAS},
    {GATE_UP_BIAS, "mlp.up_proj.bias", MLP, NO_AXIS, HAS_MLP_BIAS},
    {DOWN, "mlp.down_proj.weight", HIDDEN, MLP, 0},
    {DOWN_BIAS, "mlp.down_proj.bias", HIDDEN, NO_AXIS, HAS_MLP_BIAS},
};

/* A shard's stretch of an axis of `size`, and the room that it gets on the device. */
typedef struct {
    int64_t size, start, count, padded;
} Extent;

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
                        round_up(shard->mlp.count, MLP_ALIGNMENT)};
    case VOCAB:
        return extent_of(config->vocab_size, shard->vocab, 1);
    default:
        return extent_of(1, whole, 1);
    }
}

/* How many tensors of this kind the model has. */
static int32_t copies(const ModelConfig *config, const TensorKind *kind) {
    if ((config->features & kind->needs) != kind->needs) {
        return 0;
    }
    return kind->role >= FIRST_LAYER_ROLE ? config->layer_count : 1;
}

static char *tensor_name(const TensorKind *kind, int32_t layer) {
    return kind->role >= FIRST_LAYER_ROLE ? string_format("model.layers.%d.%s", layer, kind->name)
                                          : string_copy(kind->name);
}

int64_t model_weight_bytes(const ModelConfig *config, const ModelShard *shard, NumberType type) {
    int64_t bytes = 0;
    for (const TensorKind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        bytes += copies(config, kind) * extent(config, shard, kind->rows).padded *
                 extent(config, shard, kind->columns).padded *
                 number_type_size(kind->columns == NO_AXIS ? TYPE_FLOAT32 : type);
    }
    return bytes;
}

static bool check_tensor(const ModelConfig *config, const TensorKind *kind, const Tensor *tensor,
                         Error *error) {
    if (!tensor->is_float) {
        return FAIL(error, "the tensor %s is of type %s; only BF16, F16 and F32 are supported",
                    tensor->name, tensor->type_name);
    }
    ModelShard whole = model_shard(config, 0, 1);
    int64_t rows = extent(config, &whole, kind->rows).size;
    int64_t columns = extent(config, &whole, kind->columns).size;
    int32_t rank = kind->columns == NO_AXIS ? 1 : 2;
    int64_t found_columns = tensor->rank > 1 ? tensor->shape[1] : 1;
    return (tensor->rank == rank && tensor->shape[0] == rows && found_columns == columns) ||
           FAIL(error,
                "the tensor %s is %" PRId64 " x %" PRId64 " with %d axes, but config.json makes it "
                "%" PRId64 " x %" PRId64 " with %d",
                tensor->name, tensor->shape[0], found_columns, tensor->rank, rows, columns, rank);
}

/* Old checkpoints store RoPE's frequencies, and trainers add heads of their own beside the model.
 */
static bool may_go_unused(const char *name) {
    return strstr(name, ".rotary_emb.") || !(text_starts_with(text_of(name), text_of("model.")) ||
                                             text_starts_with(text_of(name), text_of("lm_head.")));
}

bool model_match_checkpoint(ModelConfig *config, const Checkpoint *checkpoint, Error *error) {
    if (checkpoint_find(checkpoint, "lm_head.weight")) {
        config->features |= HAS_OWN_HEAD;
    }
    const TensorList *tensors = checkpoint_tensors(checkpoint);
    bool *used = NEW_ARRAY(bool, tensors->count);
    bool ok = true;
    for (const TensorKind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        for (int32_t layer = 0; ok && layer < copies(config, kind); layer++) {
            char *name = tensor_name(kind, layer);
            const Tensor *tensor = checkpoint_find(checkpoint, name);
            ok = tensor ? check_tensor(config, kind, tensor, error)
                        : FAIL(error, "the tensor %s is missing", name);
            if (ok) {
                used[tensor - tensors->items] = true;
            }
            free(name);
        }
    }
    for (size_t i = 0; ok && i < tensors->count; i++) {
        const char *name = tensors->items[i].name;
        ok =
            used[i] || may_go_unused(name) ||
            FAIL(error, "the tensor %s has no place in the model that config.json describes", name);
    }
    free(used);
    return ok;
}

static WeightSlice own_slice(const ModelSetup *setup, const TensorKind *kind, int32_t layer) {
    Extent rows = extent(setup->config, &setup->shard, kind->rows);
    Extent columns = extent(setup->config, &setup->shard, kind->columns);
    int64_t start = rows.start * columns.size + columns.start;
    WeightSlice slice = {.rows = rows.count, .columns = columns.count, .row_stride = columns.size};
    char *name = tensor_name(kind, layer);
    if (setup->checkpoint) {
        const Tensor *tensor = checkpoint_find(setup->checkpoint, name);
        slice.type = tensor->type;
        slice.data = tensor->bytes.data + start * number_type_size(tensor->type);
    } else {
        slice.type = TYPE_BFLOAT16;
        slice.random_key = hash_more(0, text_of(name));
        slice.random_start = (uint64_t)start;
    }
    free(name);
    return slice;
}

/* The slices of one role, one above the other. */
typedef struct {
    WeightSlice slices[3];
    int64_t first_rows[3];
    int32_t count;
    int64_t rows, columns;
    NumberType type;
    bool is_vector, is_norm;
} Stack;

static Stack stack_role(const ModelSetup *setup, WeightRole role, int32_t layer) {
    Stack stack = {0};
    for (const TensorKind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        if (kind->role == role && copies(setup->config, kind) > 0) {
            WeightSlice slice = own_slice(setup, kind, layer);
            stack.type = stack.count == 0 || slice.type == stack.type ? slice.type : TYPE_FLOAT32;
            stack.slices[stack.count] = slice;
            stack.first_rows[stack.count++] = stack.rows;
            stack.rows += extent(setup->config, &setup->shard, kind->rows).padded;
            stack.columns = extent(setup->config, &setup->shard, kind->columns).padded;
            stack.is_vector = kind->columns == NO_AXIS;
            stack.is_norm = strstr(kind->name, "norm.") != NULL;
        }
    }
    return stack;
}

const float *weight_upload(const ModelSetup *setup, const float *values, int64_t count) {
    int64_t bytes = count * (int64_t)sizeof *values;
    float *on_device = setup->backend->allocate(setup->device, bytes);
    setup->backend->upload(setup->device, on_device, values, bytes);
    return on_device;
}

static const float *load_vector(const ModelSetup *setup, const Stack *stack) {
    float *values = NEW_ARRAY(float, stack->rows);
    for (int32_t i = 0; i < stack->count; i++) {
        const WeightSlice *slice = &stack->slices[i];
        float *to = values + stack->first_rows[i];
        if (slice->data) {
            numbers_to_float(to, slice->data, slice->type, (size_t)slice->rows);
            continue;
        }
        for (int64_t row = 0; row < slice->rows; row++) {
            to[row] = (stack->is_norm ? 1.0F : 0.0F) +
                      random_weight(slice->random_key, slice->random_start + (uint64_t)row);
        }
    }
    const float *vector = weight_upload(setup, values, stack->rows);
    free(values);
    return vector;
}

static const Matrix *load_matrix(const ModelSetup *setup, const Stack *stack) {
    const Backend *backend = setup->backend;
    Matrix *matrix =
        backend->matrix_create(setup->device, stack->rows, stack->columns, stack->type);
    for (int32_t i = 0; i < stack->count; i++) {
        backend->matrix_write(setup->device, matrix, stack->first_rows[i], &stack->slices[i]);
        pulse_beat();
    }
    return matrix;
}

Weight weight_load(const ModelSetup *setup, WeightRole role, int32_t layer) {
    Stack stack = stack_role(setup, role, layer);
    if (stack.count == 0) {
        return (Weight){0};
    }
    return stack.is_vector ? (Weight){.vector = load_vector(setup, &stack)}
                           : (Weight){.matrix = load_matrix(setup, &stack)};
}
