/* What an adapter makes of one piece of the model. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_ADAPTER_CHANGE_H
#define LLMBATCH_MODEL_CHECKPOINT_ADAPTER_CHANGE_H

#include "llmbatch/model/adapter.h"
#include "tensors.h"

/* One side of a low-rank update. Its value (i, k) is the tensor's at
 * start + i * stride + k * rank_stride, or 1 without a tensor. */
typedef struct {
    const Tensor *tensor;
    int64_t start, stride, rank_stride;
} Factor;

/* The weight at (r, c) is source(r, c) + scale * sum over k of left(r, k) * right(c, k), in the
 * type of `base`. Rows count from the start of the piece's plane. */
typedef struct {
    const Tensor *base;   /* the checkpoint's; for a head that was tied, the embedding */
    const Tensor *source; /* that, or the adapter's in its place */
    int64_t source_start; /* the index of (0, 0) */
    int64_t rank;         /* 0: no update */
    float scale;
    Factor left, right;
} Change;

/* For any shard's piece. NULL where it stays as it is, and without an adapter. */
const Change *adapter_change(const Adapter *adapter, const Piece *piece);

#endif
