#include "packed.h"

#include "match.h"

static bool find_bytes(const Checkpoint *checkpoint, const char *name, const int64_t *shape,
                       int32_t rank, const Tensor **tensor, Error *error) {
    *tensor = checkpoint_find(checkpoint, name);
    if (!*tensor) {
        return FAIL(error, "the tensor %s is missing", name);
    }
    if (strcmp((*tensor)->type_name, "U8") != 0) {
        return FAIL(error, "the tensor %s is of type %s, but MXFP4 is stored as U8", name,
                    (*tensor)->type_name);
    }
    return tensor_check_shape(*tensor, shape, rank, error);
}

bool packed_find(const Checkpoint *checkpoint, const Piece *piece, PackedTensors *tensors,
                 Error *error) {
    if (piece->columns.size % MXFP4_BLOCK != 0) {
        return FAIL(error, "config.json makes the rows of %s no whole MXFP4 blocks", piece->name);
    }
    const int64_t shape[] = {piece->planes, piece->plane_rows, piece->columns.size / MXFP4_BLOCK,
                             MXFP4_CODE_BYTES};
    int stem = (int)(strlen(piece->name) - strlen("_blocks"));
    char *exponents = string_format("%.*s_scales", stem, piece->name);
    bool ok = find_bytes(checkpoint, piece->name, shape, 4, &tensors->codes, error) &&
              find_bytes(checkpoint, exponents, shape, 3, &tensors->exponents, error);
    free(exponents);
    return ok;
}
