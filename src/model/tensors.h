/* The table of a checkpoint's tensors: their names, their shapes and each shard's part of them. */
#ifndef LLMBATCH_MODEL_TENSORS_H
#define LLMBATCH_MODEL_TENSORS_H

#include "llmbatch/model/shard.h"

/* What the forward pass reads. Tensors of one role are stacked into one weight. */
typedef enum {
    EMBEDDING,
    HEAD,
    FINAL_NORM,
    /* One in each layer: */
    ATTENTION_NORM,
    QKV,
    QKV_BIAS,
    QUERY_NORM,
    KEY_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    ATTENTION_ADDEND_NORM,
    MLP_NORM,
    MLP_ADDEND_NORM,
    /* In a layer without experts: */
    GATE_UP,
    GATE_UP_BIAS,
    DOWN,
    DOWN_BIAS,
    /* In a layer with them: */
    ROUTER,
    EXPERT_GATE_UP,
    EXPERT_DOWN,
    ROLE_COUNT,
    FIRST_LAYER_ROLE = ATTENTION_NORM,
} WeightRole;

enum {
    /* Rounding the others would cost much accuracy and save little. */
    FP8_ROLES =
        1 << QKV | 1 << OUTPUT | 1 << GATE_UP | 1 << DOWN | 1 << EXPERT_GATE_UP | 1 << EXPERT_DOWN,
};

/* A shard's stretch of an axis of `size`, and the room that it gets on the device. */
typedef struct {
    int64_t size, start, count, padded;
} Extent;

/* One matrix or vector of the model, as a part of a role's stack. */
typedef struct {
    char *name;           /* of the tensor that holds it */
    Extent rows, columns; /* a vector has one column */
    bool is_vector, is_norm;
    int32_t expert;    /* 0 outside a mixture */
    int64_t stack_row; /* where the shard's rows go */
    /* The tensor is [planes, plane_rows, columns.size], and this starts at row `plane_row` of
     * `plane`. Only fused experts have that first axis; without it, `planes` is 0. */
    int64_t planes, plane, plane_rows, plane_row;
} Piece;

/* The index in its tensor of column 0 of one of the shard's rows. */
static inline int64_t piece_row_start(const Piece *piece, int64_t row) {
    return (piece->plane * piece->plane_rows + piece->plane_row + piece->rows.start + row) *
           piece->columns.size;
}

typedef struct {
    ARRAY(Piece) pieces; /* none where the layer lacks the role */
    int64_t rows, columns;
} Stack;

/* `layer` is 0 for a role outside the layers. */
Stack stack_describe(const ModelConfig *config, const ModelShard *shard, WeightRole role,
                     int32_t layer);
void stack_free(Stack *stack);

static inline int32_t role_layers(const ModelConfig *config, WeightRole role) {
    return role >= FIRST_LAYER_ROLE ? config->layer_count : 1;
}

static inline bool role_is_fp8(const ModelConfig *config, WeightRole role, int32_t layer) {
    return config->layers[layer].fp8_roles >> role & 1;
}

/* Marks as FP8 just the roles, of FP8_ROLES, for all of whose pieces `is_fp8` holds. */
void tensors_mark_fp8(ModelConfig *config, bool (*is_fp8)(const Piece *piece, const void *context),
                      const void *context);

/* The greatest tile side that divides `side` and has an edge at `edge`. */
int64_t common_side(int64_t side, int64_t edge);

#endif
