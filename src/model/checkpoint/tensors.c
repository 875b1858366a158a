#include "tensors.h"

/* Finds a part among those that share its tensor. */
static void place_in_tensor(const Sublayer *sublayer, const SublayerSlice *slice, int weight,
                            int part, Piece *piece) {
    const WeightKind *kind = &sublayer->type->weights[weight];
    const char *const *names = sublayer->names[weight];
    bool alternates = piece->format.has_alternating_parts;
    piece->row_step = alternates ? 0 : 1;
    for (int other = 0; other < MAX_WEIGHT_PARTS && names[other]; other++) {
        if (strcmp(names[other], names[part]) == 0) {
            int64_t rows = slice->axes[kind->parts[other].rows].size;
            piece->plane_row += other >= part ? 0 : alternates ? 1 : rows;
            piece->row_step += alternates;
            piece->plane_rows += rows;
        }
    }
    if (kind->is_per_expert && !strchr(names[part], '#')) {
        piece->planes = slice->experts.size;
        piece->plane = piece->expert;
    }
}

static void push_piece(Stack *stack, Piece piece, const char *name) {
    piece.name = string_copy(name);
    piece.stack_row = stack->rows;
    ARRAY_PUSH(&stack->pieces, piece);
    stack->rows += piece.rows.padded;
    stack->columns = piece.columns.padded;
}

/* A piece for each of the shard's heads. `whole` is placed as if each part were one run of rows. */
static void push_heads(Stack *stack, Piece whole, const char *name, int64_t heads) {
    int64_t head_rows = whole.rows.size / heads;
    for (int64_t row = whole.rows.start; row < whole.rows.start + whole.rows.count;
         row += head_rows) {
        Piece piece = whole;
        piece.rows = extent_whole(head_rows);
        piece.plane_row = (row / head_rows * whole.plane_rows + whole.plane_row) / heads;
        push_piece(stack, piece, name);
    }
    stack->rows += whole.rows.padded - whole.rows.count;
}

Stack stack_describe(const ModelConfig *config, const Sublayer *sublayer, int weight, Shard shard) {
    const WeightKind *kind = &sublayer->type->weights[weight];
    SublayerSlice slice = sublayer_slice(config, sublayer, shard);
    Stack stack = {0};
    Extent experts = kind->is_per_expert ? slice.experts : extent_whole(1);
    for (int32_t expert = (int32_t)experts.start; expert < experts.start + experts.count;
         expert++) {
        for (int part = 0; part < MAX_WEIGHT_PARTS && sublayer->names[weight][part]; part++) {
            Piece piece = {.rows = slice.axes[kind->parts[part].rows],
                           .columns = slice.axes[kind->parts[part].columns],
                           .form = kind->form,
                           .format = sublayer->formats[weight],
                           .expert = expert};
            place_in_tensor(sublayer, &slice, weight, part, &piece);
            char *name = sublayer_tensor_name(config, sublayer, weight, part, expert);
            if (sublayer->is_interleaved[weight] && piece.plane_rows > piece.rows.size) {
                push_heads(&stack, piece, name, slice.interleaved_heads);
            } else {
                push_piece(&stack, piece, name);
            }
            free(name);
        }
    }
    return stack;
}

void stack_free(Stack *stack) {
    for (size_t i = 0; i < stack->pieces.count; i++) {
        free(stack->pieces.items[i].name);
    }
    free(stack->pieces.items);
}

/* Rounding the others would cost much accuracy and save little. */
static bool may_be_fp8(const WeightKind *kind) {
    return kind->form == WEIGHT_MATRIX && !kind->is_never_fp8 && kind->use != USE_EMBEDDING &&
           kind->use != USE_HEAD && kind->use != USE_ROUTER;
}

void tensors_mark_fp8(ModelConfig *config, bool (*is_fp8)(const Piece *piece, const void *context),
                      const void *context) {
    config->has_fp8_weights = false;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        Sublayer *sublayer = &config->sublayers.items[i];
        for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
            Stack stack = stack_describe(config, sublayer, weight, WHOLE_MODEL);
            TensorFormat format = sublayer->formats[weight];
            bool all = stack.pieces.count > 0 && may_be_fp8(&sublayer->type->weights[weight]) &&
                       !format.is_transposed && !format.is_mxfp4;
            for (size_t piece = 0; all && piece < stack.pieces.count; piece++) {
                all = is_fp8(&stack.pieces.items[piece], context);
            }
            sublayer->is_fp8[weight] = all;
            config->has_fp8_weights |= all;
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

int64_t fp8_scale_count(const ModelConfig *config, Extent rows, Extent columns) {
    if (config->block_rows == 0) {
        return rows.padded;
    }
    return rows.padded / common_side(common_side(config->block_rows, rows.start), rows.padded) *
           divide_up(columns.padded, common_side(config->block_columns, columns.start));
}
