/* A weight as pieces of a checkpoint's tensors: their names, their shapes and a shard's part. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_TENSORS_H
#define LLMBATCH_MODEL_CHECKPOINT_TENSORS_H

#include "../sublayers/sublayer.h"

/* One matrix or vector of the model, as a part of a weight's stack. */
typedef struct {
    char *name;           /* of the tensor that holds it */
    Extent rows, columns; /* a vector has one column */
    WeightForm form;
    int32_t expert;    /* 0 outside a mixture */
    int64_t stack_row; /* where the shard's rows go */
    /* The tensor is [planes, plane_rows, columns.size], and this starts at row `plane_row` of
     * `plane`. Only fused experts have that first axis; without it, `planes` is 0. */
    int64_t planes, plane, plane_rows, plane_row;
    int64_t row_step; /* between its rows there */
    TensorFormat format;
} Piece;

/* The index in its tensor of column 0 of one of the shard's rows, were it not transposed. */
static inline int64_t piece_row_start(const Piece *piece, int64_t row) {
    int64_t plane_row = piece->plane_row + (piece->rows.start + row) * piece->row_step;
    return (piece->plane * piece->plane_rows + plane_row) * piece->columns.size;
}

typedef struct {
    ARRAY(Piece) pieces; /* none where the model lacks the weight */
    int64_t rows, columns;
} Stack;

Stack stack_describe(const ModelConfig *config, const Sublayer *sublayer, int weight, Shard shard);
void stack_free(Stack *stack);

/* Marks as FP8 just the matrices that may be so and for all of whose pieces `is_fp8` holds. */
void tensors_mark_fp8(ModelConfig *config, bool (*is_fp8)(const Piece *piece, const void *context),
                      const void *context);

/* The scales that a device keeps for a shard's part of an FP8 tensor. */
int64_t fp8_scale_count(const ModelConfig *config, Extent rows, Extent columns);

/* The greatest tile side that divides `side` and has an edge at `edge`. */
int64_t common_side(int64_t side, int64_t edge);

#endif
