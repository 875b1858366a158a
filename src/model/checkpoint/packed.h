/* Matrices in MXFP4. A piece's own tensor, NAME_blocks, has its codes, and NAME_scales has its
 * exponents. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_PACKED_H
#define LLMBATCH_MODEL_CHECKPOINT_PACKED_H

#include "tensors.h"

typedef struct {
    const Tensor *codes, *exponents;
} PackedTensors;

/* Fails unless both are there, with the type and the shape that the piece needs. */
MUST_CHECK bool packed_find(const Checkpoint *checkpoint, const Piece *piece,
                            PackedTensors *tensors, Error *error);

#endif
