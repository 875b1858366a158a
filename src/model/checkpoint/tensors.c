#include "tensors.h"

/* Finds a part among those that share its tensor. */
static void place_in_tensor(const Sublayer *sublayer, const SublayerSlice *slice, int weight,
                            int part, Piece *piece) {
    const WeightKind *kind = &sublayer->type->weights[weight];
    const char *const *names = sublayer->names[weight];
    for (int other = 0; other < MAX_WEIGHT_PARTS && names[other]; other++) {
        if (strcmp(names[other], names[part]) == 0) {
            int64_t rows = slice->axes[kind->parts[other].rows].size;
            piece->plane_row += other < part ? rows : 0;
            piece->plane_rows += rows;
        }
    }
    if (kind->is_per_expert && !strchr(names[part], '#')) {
        piece->planes = slice->experts;
        piece->plane = piece->expert;
    }
}

Stack stack_describe(const ModelConfig *config, const Sublayer *sublayer, int weight, Shard shard) {
    const WeightKind *kind = &sublayer->type->weights[weight];
    SublayerSlice slice = sublayer_slice(config, sublayer, shard);
    Stack stack = {0};
    for (int32_t expert = 0; expert < (kind->is_per_expert ? slice.experts : 1); expert++) {
        for (int part = 0; part < MAX_WEIGHT_PARTS && sublayer->names[weight][part]; part++) {
            Piece piece = {.name = sublayer_tensor_name(config, sublayer, weight, part, expert),
                           .rows = slice.axes[kind->parts[part].rows],
                           .columns = slice.axes[kind->parts[part].columns],
                           .is_vector = kind->form != WEIGHT_MATRIX,
                           .expert = expert,
                           .stack_row = stack.rows};
            place_in_tensor(sublayer, &slice, weight, part, &piece);
            ARRAY_PUSH(&stack.pieces, piece);
            stack.rows += piece.rows.padded;
            stack.columns = piece.columns.padded;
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
    return kind->form == WEIGHT_MATRIX && kind->use != USE_EMBEDDING && kind->use != USE_HEAD &&
           kind->use != USE_ROUTER;
}

void tensors_mark_fp8(ModelConfig *config, bool (*is_fp8)(const Piece *piece, const void *context),
                      const void *context) {
    config->has_fp8_weights = false;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        Sublayer *sublayer = &config->sublayers.items[i];
        for (int weight = 0; weight < MAX_WEIGHTS; weight++) {
            Stack stack = stack_describe(config, sublayer, weight, WHOLE_MODEL);
            bool all = stack.pieces.count > 0 && may_be_fp8(&sublayer->type->weights[weight]);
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
