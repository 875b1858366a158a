/* The check of one tensor against the config, which an adapter's tensors must pass too. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_MATCH_H
#define LLMBATCH_MODEL_CHECKPOINT_MATCH_H

#include "tensors.h"

/* Fails unless the tensor has the shape of the one that holds the piece. */
MUST_CHECK bool piece_check_shape(const Piece *piece, const Tensor *tensor, Error *error);
MUST_CHECK bool tensor_check_shape(const Tensor *tensor, const int64_t *shape, int32_t rank,
                                   Error *error);

#endif
