#include "rows.h"

void rows_free(PagedRow *rows, int count) {
    for (int i = 0; i < count; i++) {
        free(rows[i].blocks);
    }
}

static void add_span(Step *step, const PagedRow *row, int32_t position, int32_t count,
                     int64_t *origins) {
    int32_t first = step_add_span(step, position, count, NULL, row->blocks);
    for (int32_t token = 0; token < count; token++) {
        origins[first + token] = row->first + position + token;
    }
}

void rows_fill_step(PagedRow *rows, const RowShare *shares, int count, Step *step,
                    int64_t *origins) {
    step_clear(step);
    for (int i = 0; i < count; i++) {
        for (int32_t token = 0; token < shares[i].decoded; token++) {
            add_span(step, &rows[i], rows[i].done + shares[i].given + token, 1, origins);
        }
    }
    step->decode_count = step->span_count;
    for (int i = 0; i < count; i++) {
        if (shares[i].given > 0) {
            add_span(step, &rows[i], rows[i].done, shares[i].given, origins);
        }
        rows[i].done += shares[i].given + shares[i].decoded;
    }
}

void rows_upload(const Rig *rig, Tensor tensor, const float *values, int64_t width,
                 const int64_t *origins, int64_t tokens) {
    const int64_t row_bytes = width * number_type_size(tensor.type);
    const int64_t bytes = tokens * row_bytes;
    char *staged = memset(NEW_ARRAY(char, bytes), 0xff, (size_t)bytes);
    for (int64_t i = 0; values && i < tokens; i++) {
        numbers_from_float(staged + i * row_bytes, tensor.type, values + origins[i] * width,
                           (size_t)width);
    }
    rig->backend->upload(rig->device, tensor.data, staged, bytes);
    free(staged);
}

void rows_download(const Rig *rig, Tensor tensor, float *values, int64_t width,
                   const int64_t *origins, int64_t tokens) {
    float *found = rig_read(rig, tensor);
    for (int64_t i = 0; i < tokens; i++) {
        memcpy(values + origins[i] * width, found + i * width, (size_t)width * sizeof *found);
    }
    free(found);
}
