/* Rows that a test cuts into steps. It keeps values for the tokens of all rows, one row after the
 * other, and a step's `origins` say where among those each of its tokens is. */
#ifndef LLMBATCH_TESTS_GPU_ROWS_H
#define LLMBATCH_TESTS_GPU_ROWS_H

#include "rig.h"

typedef struct {
    int32_t length, done;
    int64_t first; /* of all rows' tokens */
    int32_t *blocks;
} PagedRow;

/* Frees each one's blocks. */
void rows_free(PagedRow *rows, int count);

/* What a row adds in one step: given tokens, and then generated ones. */
typedef struct {
    int32_t given, decoded;
} RowShare;

/* Makes `step` and its origins of a share for each row, and moves the rows on. */
void rows_fill_step(PagedRow *rows, const RowShare *shares, int count, Step *step,
                    int64_t *origins);

/* The tensor's first `tokens` rows, from and to `values` of all rows' tokens. Uploading NULL makes
 * them NaN, and downloading checks the guards. */
void rows_upload(const Rig *rig, Tensor tensor, const float *values, int64_t width,
                 const int64_t *origins, int64_t tokens);
void rows_download(const Rig *rig, Tensor tensor, float *values, int64_t width,
                   const int64_t *origins, int64_t tokens);

#endif
