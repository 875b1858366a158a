/* Finds, for each piece of the model, the tensors of an adapter that change it. */
#include <inttypes.h>

#include "../sublayers/kinds.h"
#include "adapter_change.h"
#include "adapter_names.h"
#include "adapter_settings.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/pulse.h"
#include "match.h"

struct Adapter {
    Checkpoint *file;
    ARRAY(Change) changes;
    json_t *indices; /* of the changes, by piece_key() */
    bool unties_head;
};

typedef struct {
    Adapter *adapter;
    ModelConfig *config;
    const Checkpoint *base;
    AdapterSettings settings;
    AdapterNames names;
    Error *error;
} Placing;

/* A piece as the adapter may hold it, which for an expert need not be as the checkpoint does. */
typedef struct {
    const Piece *piece;
    char *module;
    const char *parameter;
    int64_t row_shift; /* from a row of the checkpoint's plane to the same of this one's */
} View;

/* The same for every shard. The caller frees it. */
static char *piece_key(const Piece *piece) {
    return string_format("%s %" PRId64 " %" PRId64, piece->name, piece->plane,
                         piece->planes > 0 ? piece->plane_row : 0);
}

const Change *adapter_change(const Adapter *adapter, const Piece *piece) {
    if (!adapter) {
        return NULL;
    }
    char *key = piece_key(piece);
    const json_t *index = json_object_get(adapter->indices, key);
    free(key);
    return index ? &adapter->changes.items[json_integer_value(index)] : NULL;
}

static void add_change(Adapter *adapter, const Piece *piece, const Change *change) {
    char *key = piece_key(piece);
    json_put(adapter->indices, key, json_integer((json_int_t)adapter->changes.count));
    ARRAY_PUSH(&adapter->changes, *change);
    free(key);
}

/* A module of modules_to_save, a trained bias, or an embedding that was saved whole. */
static bool place_replacement(Placing *placing, const View *view, Change *change) {
    char *wrapped = string_format("base_layer.%s", view->parameter);
    const Tensor *tensor = adapter_names_find(&placing->names, view->module, view->parameter);
    tensor = tensor ? tensor : adapter_names_find(&placing->names, view->module, wrapped);
    free(wrapped);
    if (!tensor) {
        return true;
    }
    const Piece *piece = view->piece;
    change->source = tensor;
    change->source_start =
        (piece->plane * piece->plane_rows + view->row_shift) * piece->columns.size;
    return adapter_names_place(&placing->names, tensor, placing->error) &&
           piece_check_shape(piece, tensor, placing->error);
}

static bool is_matrix_of(const Tensor *tensor, int64_t rows, int64_t columns) {
    return tensor->rank == 2 && tensor->shape[0] == rows && tensor->shape[1] == columns;
}

static bool place_factor(Placing *placing, const Tensor *tensor, int64_t rows, int64_t columns) {
    return adapter_names_place(&placing->names, tensor, placing->error) &&
           (is_matrix_of(tensor, rows, columns) ||
            FAIL(placing->error,
                 "the tensor %s is not %" PRId64 " x %" PRId64
                 ", as the model and the rank in " ADAPTER_CONFIG " make it",
                 tensor->name, rows, columns));
}

static void read_scale(const Placing *placing, const Tensor *factor, const char *parameter,
                       Change *change) {
    char *module = adapter_names_module(factor);
    change->scale = adapter_settings_scale(&placing->settings, module, parameter, &change->rank);
    free(module);
}

/* Finds both of `prefix`A`suffix` and `prefix`B`suffix`, or neither. */
static bool find_pair(const Placing *placing, const View *view, const char *prefix,
                      const char *suffix, const Tensor *pair[2]) {
    for (int i = 0; i < 2; i++) {
        char *end = string_format("%s%c%s", prefix, "AB"[i], suffix);
        pair[i] = adapter_names_find(&placing->names, view->module, end);
        free(end);
    }
    const Tensor *found = pair[0] ? pair[0] : pair[1];
    return !found || (pair[0] && pair[1]) ||
           FAIL(placing->error, "the tensor %s lacks the other of its pair", found->name);
}

/* B * A. Fused experts share one pair: A has each expert's rows in turn, while in a row of B the
 * experts alternate. */
static bool place_product(Placing *placing, const View *view, const Tensor *a, const Tensor *b,
                          Change *change) {
    const Piece *piece = view->piece;
    read_scale(placing, a, view->parameter, change);
    int64_t planes = MAX(piece->planes, 1);
    int64_t ranks = planes * change->rank;
    int64_t columns = piece->columns.size;
    change->left = (Factor){b, view->row_shift * ranks + piece->plane, ranks, planes};
    change->right = (Factor){a, piece->plane * change->rank * columns, 1, columns};
    return place_factor(placing, a, ranks, columns) &&
           place_factor(placing, b, piece->plane_rows, ranks);
}

static bool place_linear(Placing *placing, const View *view, Change *change) {
    const Tensor *pair[2];
    return find_pair(placing, view, "lora_", ".weight", pair) &&
           (!pair[0] || place_product(placing, view, pair[0], pair[1], change));
}

/* PEFT wraps the experts' module once for each parameter, and only shapes tell the pairs apart. */
static bool place_fused_experts(Placing *placing, const View *view, Change *change) {
    static const char *const prefixes[] = {"lora_", "base_layer.lora_"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        const Tensor *pair[2];
        if (!find_pair(placing, view, prefixes[i], ".weight", pair)) {
            return false;
        }
        if (pair[0] && pair[0]->shape[1] == view->piece->columns.size &&
            pair[1]->shape[0] == view->piece->plane_rows) {
            return place_product(placing, view, pair[0], pair[1], change);
        }
    }
    return true;
}

/* The transpose of B * A. */
static bool place_embedding(Placing *placing, const View *view, Change *change) {
    const Tensor *pair[2];
    if (!find_pair(placing, view, "lora_embedding_", "", pair)) {
        return false;
    }
    if (!pair[0]) {
        return true;
    }
    const Piece *piece = view->piece;
    read_scale(placing, pair[0], view->parameter, change);
    change->left = (Factor){pair[0], 0, 1, piece->plane_rows};
    change->right = (Factor){pair[1], 0, change->rank, 1};
    return place_factor(placing, pair[0], change->rank, piece->plane_rows) &&
           place_factor(placing, pair[1], piece->columns.size, change->rank);
}

/* With lora_bias, B has a bias, which is scaled as the product is. */
static bool place_bias(Placing *placing, const View *view, Change *change) {
    const Tensor *bias = adapter_names_find(&placing->names, view->module, "lora_B.bias");
    if (!bias) {
        return true;
    }
    read_scale(placing, bias, "weight", change);
    change->rank = 1;
    change->left = (Factor){.tensor = bias, .stride = 1};
    return adapter_names_place(&placing->names, bias, placing->error) &&
           piece_check_shape(view->piece, bias, placing->error);
}

static bool place_update(Placing *placing, const View *view, const WeightKind *kind,
                         Change *change) {
    if (kind->form != WEIGHT_MATRIX) {
        return strcmp(view->parameter, "bias") != 0 || place_bias(placing, view, change);
    }
    if (kind->use == USE_EMBEDDING) {
        return place_embedding(placing, view, change);
    }
    return view->piece->planes > 0 ? place_fused_experts(placing, view, change)
                                   : place_linear(placing, view, change);
}

/* Adds to `change` what the adapter holds for the checkpoint's `piece` when spelt as `spelt`. */
static bool place_spelling(Placing *placing, const WeightKind *kind, const Piece *piece,
                           const Piece *spelt, Change *change) {
    const char *dot = strrchr(spelt->name, '.');
    View view = {spelt, string_format("%.*s", (int)(dot - spelt->name), spelt->name), dot + 1,
                 spelt->plane_row - piece->plane_row};
    /* What a second spelling holds stays unplaced, and so is refused. */
    bool ok = (change->source || place_replacement(placing, &view, change)) &&
              (change->rank > 0 || place_update(placing, &view, kind, change));
    free(view.module);
    return ok;
}

static bool keep_change(Placing *placing, const Piece *piece, const char *base_name,
                        Change *change) {
    change->base = placing->base ? checkpoint_find(placing->base, base_name) : NULL;
    if (!change->source) {
        change->source = change->base;
        change->source_start = piece->plane * piece->plane_rows * piece->columns.size;
    }
    add_change(placing->adapter, piece, change);
    if (piece->format.is_mxfp4) {
        return FAIL(placing->error,
                    "it cannot be merged into the MXFP4 experts of %s; use a 16-bit copy of the "
                    "model",
                    base_name);
    }
    return !change->base || change->base->type != TYPE_FLOAT8 ||
           FAIL(placing->error, "it cannot be merged into the FP8 tensor %s", base_name);
}

static bool changes_anything(const Change *change) {
    return change->source || change->rank > 0;
}

static bool place_weight(Placing *placing, const Sublayer *sublayer, int weight) {
    const WeightKind *kind = &sublayer->type->weights[weight];
    Stack stack = stack_describe(placing->config, sublayer, weight, WHOLE_MODEL);
    Stack other = {0}; /* experts fused if the checkpoint has them apart, and apart if not */
    bool has_two_spellings = kind->is_per_expert && kind->form == WEIGHT_MATRIX &&
                             !sublayer->formats[weight].has_alternating_parts;
    if (has_two_spellings && stack.pieces.count > 0) {
        Sublayer spelt = *sublayer;
        sublayer_enable(&spelt, weight);
        if (stack.pieces.items[0].planes == 0) {
            sublayer_name(&spelt, weight,
                          kind->use == USE_EXPERT_DOWN ? "mlp.experts.down_proj"
                                                       : "mlp.experts.gate_up_proj");
        }
        other = stack_describe(placing->config, &spelt, weight, WHOLE_MODEL);
    }
    bool ok = true;
    for (size_t i = 0; ok && i < stack.pieces.count; i++) {
        const Piece *piece = &stack.pieces.items[i];
        Change change = {0};
        ok = place_spelling(placing, kind, piece, piece, &change) &&
             (i >= other.pieces.count ||
              place_spelling(placing, kind, piece, &other.pieces.items[i], &change)) &&
             (!changes_anything(&change) || keep_change(placing, piece, piece->name, &change));
    }
    stack_free(&other);
    stack_free(&stack);
    return ok;
}

/* In training, what an adapter does to the embedding does not reach a tied head, nor the reverse.
 */
static bool place_tied_head(Placing *placing) {
    ModelConfig *config = placing->config;
    Sublayer untied = *model_head(config);
    sublayer_enable(&untied, VOCAB_MATRIX);
    Stack heads = stack_describe(config, &untied, VOCAB_MATRIX, WHOLE_MODEL);
    Stack tables = stack_describe(config, &config->sublayers.items[0], VOCAB_MATRIX, WHOLE_MODEL);
    const Piece *head = &heads.pieces.items[0];
    const Piece *table = &tables.pieces.items[0];
    Change change = {0};
    bool ok = place_spelling(placing, &untied.type->weights[VOCAB_MATRIX], head, head, &change);
    bool parts_ways = changes_anything(&change) || (adapter_change(placing->adapter, table) &&
                                                    !placing->settings.keeps_head_tied);
    if (ok && parts_ways) {
        if (!change.source) { /* the one tensor that both stand on, if the adapter saved it */
            change.source =
                adapter_names_find(&placing->names, "embed_tokens", "base_layer.weight");
        }
        *model_head(config) = untied;
        placing->adapter->unties_head = true;
        ok = keep_change(placing, head, table->name, &change);
    }
    stack_free(&tables);
    stack_free(&heads);
    return ok;
}

static bool place_all(Placing *placing) {
    ModelConfig *config = placing->config;
    bool ok = !config->has_fp8_weights ||
              FAIL(placing->error, "it cannot be merged into an FP8 checkpoint; use the 16-bit one "
                                   "with --quantization fp8");
    for (size_t i = 0; ok && i < config->sublayers.count; i++) {
        for (int weight = 0; ok && weight < MAX_WEIGHTS; weight++) {
            ok = place_weight(placing, &config->sublayers.items[i], weight);
        }
        pulse_beat();
    }
    return ok && (sublayer_has(model_head(config), VOCAB_MATRIX) || place_tied_head(placing)) &&
           adapter_names_check_placed(&placing->names, placing->error);
}

Adapter *adapter_open(const char *directory, ModelConfig *config, const Checkpoint *base,
                      Error *error) {
    Adapter *adapter = NEW(Adapter);
    adapter->indices = json_object();
    Placing placing = {.adapter = adapter, .config = config, .base = base, .error = error};
    if (adapter_settings_read(directory, &placing.settings, error)) {
        adapter->file = checkpoint_open_file(directory, "adapter_model.safetensors", error);
    }
    bool ok = adapter->file != NULL;
    if (ok) {
        placing.names = adapter_names_create(checkpoint_tensors(adapter->file));
        ok = place_all(&placing) || FAIL_WITHIN(error, "the adapter in %s", directory);
        adapter_names_free(&placing.names);
    }
    json_decref(placing.settings.source);
    if (!ok) {
        adapter_close(adapter);
        return NULL;
    }
    return adapter;
}

void adapter_close(Adapter *adapter) {
    if (adapter) {
        checkpoint_close(adapter->file);
        json_decref(adapter->indices);
        free(adapter->changes.items);
        free(adapter);
    }
}

uint64_t adapter_hash(const Adapter *adapter) {
    /* Each module's scale counts once, in the file's order, however the model is cut into pieces.
     */
    const TensorList *tensors = checkpoint_tensors(adapter->file);
    float *scales = NEW_ARRAY(float, tensors->count);
    for (size_t i = 0; i < adapter->changes.count; i++) {
        const Change *change = &adapter->changes.items[i];
        if (change->rank > 0) {
            scales[change->left.tensor - tensors->items] = change->scale;
        }
    }
    uint64_t hash = hash_more(checkpoint_hash(adapter->file),
                              (Text){(const char *)scales, tensors->count * sizeof *scales});
    free(scales);
    return hash_more(hash, text_of(adapter->unties_head ? "untied" : ""));
}
