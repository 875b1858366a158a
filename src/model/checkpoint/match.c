/* A checkpoint against the model that its config describes. */
#include "match.h"

#include <inttypes.h>

#include "../sublayers/kinds.h"
#include "packed.h"
#include "scales.h"

typedef struct {
    const ModelConfig *config;
    const Checkpoint *checkpoint;
    bool *used; /* for each tensor */
} Matching;

static bool starts_with(const char *name, const char *start) {
    return text_starts_with(text_of(name), text_of(start));
}

/* Versions of Transformers, and the tools around it, name one model's tensors in several ways. */
static void learn_names(ModelConfig *config, const Checkpoint *checkpoint) {
    static const char *const bodies[] = {"model.", "language_model.model.", "model.language_model.",
                                         "model.language_model.model."};
    static const char *const heads[] = {"", "language_model."};
    const TensorList *tensors = checkpoint_tensors(checkpoint);
    for (size_t t = 0; t < tensors->count; t++) {
        const char *name = tensors->items[t].name;
        for (size_t i = 0; i < COUNT_OF(bodies); i++) {
            if (starts_with(name, bodies[i]) &&
                strcmp(name + strlen(bodies[i]), "embed_tokens.weight") == 0) {
                config->body_prefix = bodies[i];
            }
        }
        for (size_t i = 0; i < COUNT_OF(heads); i++) {
            if (starts_with(name, heads[i]) &&
                strcmp(name + strlen(heads[i]), "lm_head.weight") == 0) {
                config->head_prefix = heads[i];
                sublayer_enable(model_head(config), VOCAB_MATRIX);
            }
        }
    }
    for (size_t i = 0; i < config->sublayers.count; i++) {
        Sublayer *sublayer = &config->sublayers.items[i];
        if (sublayer->type->learn_names) {
            sublayer->type->learn_names(config, checkpoint, sublayer);
        }
    }
}

static void describe_shape(Buffer *text, const int64_t *shape, int32_t rank) {
    buffer_printf(text, "%s", rank == 0 ? "one number" : "");
    for (int32_t axis = 0; axis < rank; axis++) {
        buffer_printf(text, "%s%" PRId64, axis > 0 ? " x " : "", shape[axis]);
    }
}

/* Returns the rank. */
static int32_t stored_shape(const Piece *piece, int64_t *shape) {
    int32_t rank = 0;
    if (piece->planes > 0) {
        shape[rank++] = piece->planes;
    }
    if (piece->format.is_transposed) {
        shape[rank++] = piece->columns.size;
        shape[rank++] = piece->plane_rows;
        return rank;
    }
    shape[rank++] = piece->plane_rows;
    if (piece->form == WEIGHT_FILTERS) {
        shape[rank++] = 1;
    }
    if (piece->form == WEIGHT_MATRIX || piece->form == WEIGHT_FILTERS) {
        shape[rank++] = piece->columns.size;
    }
    return rank;
}

bool tensor_check_shape(const Tensor *tensor, const int64_t *shape, int32_t rank, Error *error) {
    if (tensor->rank == rank && memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) == 0) {
        return true;
    }
    Buffer text = {0};
    describe_shape(&text, tensor->shape, tensor->rank);
    buffer_printf(&text, ", but config.json makes it ");
    describe_shape(&text, shape, rank);
    error_set(error, "the tensor %s is %s", tensor->name, text.data);
    buffer_free(&text);
    return false;
}

bool piece_check_shape(const Piece *piece, const Tensor *tensor, Error *error) {
    int64_t shape[MAX_TENSOR_RANK];
    int32_t rank = stored_shape(piece, shape);
    return tensor_check_shape(tensor, shape, rank, error);
}

static bool match_packed_piece(const Matching *matching, const Piece *piece, Error *error) {
    const Tensor *all = checkpoint_tensors(matching->checkpoint)->items;
    PackedTensors packed;
    if (!packed_find(matching->checkpoint, piece, &packed, error)) {
        return false;
    }
    matching->used[packed.codes - all] = matching->used[packed.exponents - all] = true;
    return true;
}

static bool match_piece(const Matching *matching, const Piece *piece, Error *error) {
    const Tensor *all = checkpoint_tensors(matching->checkpoint)->items;
    const Tensor *tensor = checkpoint_find(matching->checkpoint, piece->name);
    if (!tensor) {
        return FAIL(error, "the tensor %s is missing", piece->name);
    }
    if (!tensor->is_float || (tensor->type == TYPE_FLOAT8 && piece->form != WEIGHT_MATRIX)) {
        return FAIL(error,
                    "the tensor %s is of type %s; only BF16, F16, F32 and, for a matrix, F8_E4M3 "
                    "are supported",
                    tensor->name, tensor->type_name);
    }
    if (tensor->type == TYPE_FLOAT8 && piece->format.is_transposed) {
        return FAIL(error, "the tensor %s is FP8, which is not supported for these experts",
                    tensor->name);
    }
    if (!piece_check_shape(piece, tensor, error)) {
        return false;
    }
    matching->used[tensor - all] = true;
    if (tensor->type == TYPE_FLOAT8) {
        StoredScales scales;
        if (!scales_find(matching->config, matching->checkpoint, piece, &scales, error)) {
            return false;
        }
        matching->used[scales.tensor - all] = true;
    }
    return true;
}

static bool match_sublayer(const Matching *matching, const Sublayer *sublayer, Error *error) {
    bool ok = true;
    for (int weight = 0; ok && weight < MAX_WEIGHTS; weight++) {
        Stack stack = stack_describe(matching->config, sublayer, weight, WHOLE_MODEL);
        for (size_t i = 0; ok && i < stack.pieces.count; i++) {
            const Piece *piece = &stack.pieces.items[i];
            ok = piece->format.is_mxfp4 ? match_packed_piece(matching, piece, error)
                                        : match_piece(matching, piece, error);
        }
        stack_free(&stack);
    }
    return ok;
}

static bool is_in_mtp_layer(const ModelConfig *config, const char *name) {
    char *layers = string_format("%slayers.", config->body_prefix);
    long layer = starts_with(name, layers) ? strtol(name + strlen(layers), NULL, 10) : -1;
    free(layers);
    return layer >= config->layer_count && layer - config->layer_count < config->mtp_layer_count;
}

/* Old checkpoints store RoPE's frequencies. Beside the text model there may be a vision tower, or a
 * head that a trainer added. */
static bool may_go_unused(const ModelConfig *config, const Tensor *tensor) {
    const char *name = tensor->name;
    bool is_ours = starts_with(name, config->body_prefix) ||
                   (starts_with(name, config->head_prefix) &&
                    starts_with(name + strlen(config->head_prefix), "lm_head."));
    return !is_ours || strstr(name, ".rotary_emb.") || scales_are_optional(tensor) ||
           is_in_mtp_layer(config, name);
}

static bool is_stored_as_fp8(const Piece *piece, const void *checkpoint) {
    return checkpoint_find(checkpoint, piece->name)->type == TYPE_FLOAT8;
}

bool model_match_checkpoint(ModelConfig *config, const Checkpoint *checkpoint, Error *error) {
    learn_names(config, checkpoint);
    const TensorList *tensors = checkpoint_tensors(checkpoint);
    Matching matching = {config, checkpoint, NEW_ARRAY(bool, tensors->count)};
    bool ok = true;
    for (size_t i = 0; ok && i < config->sublayers.count; i++) {
        ok = match_sublayer(&matching, &config->sublayers.items[i], error);
    }
    for (size_t i = 0; ok && i < tensors->count; i++) {
        ok = matching.used[i] || may_go_unused(config, &tensors->items[i]) ||
             FAIL(error, "the tensor %s has no place in the model that config.json describes",
                  tensors->items[i].name);
    }
    if (ok) {
        tensors_mark_fp8(config, is_stored_as_fp8, checkpoint);
    }
    free(matching.used);
    return ok;
}
