/* Arithmetic on one row of activations. */
#ifndef LLMBATCH_CPU_COMMON_ROWS_H
#define LLMBATCH_CPU_COMMON_ROWS_H

#include <math.h>

#include "llmbatch/base/common.h"

/* Accepts NULL for `addend`. */
static inline void row_add(float *row, const float *addend, int64_t size) {
    for (int64_t i = 0; addend && i < size; i++) {
        row[i] += addend[i];
    }
}

static inline double row_sum_of_squares(const float *row, int64_t size) {
    enum { CHAINS = 8 }; /* independent sums, for the compiler to vectorise */
    double squares[CHAINS] = {0};
    int64_t done = 0;
    for (; done + CHAINS <= size; done += CHAINS) {
        for (int chain = 0; chain < CHAINS; chain++) {
            squares[chain] += (double)row[done + chain] * row[done + chain];
        }
    }
    double sum = 0;
    for (int chain = 0; chain < CHAINS; chain++) {
        sum += squares[chain];
    }
    for (; done < size; done++) {
        sum += (double)row[done] * row[done];
    }
    return sum;
}

static inline float inverse_rms(double sum_of_squares, int64_t count, float epsilon) {
    return (float)(1 / sqrt(sum_of_squares / (double)count + epsilon));
}

/* `scaled` may be `row`, and `weight` NULL. */
static inline void row_scale(float *scaled, const float *row, float scale, const float *weight,
                             int64_t size) {
    for (int64_t i = 0; i < size; i++) {
        scaled[i] = weight ? weight[i] * (row[i] * scale) : row[i] * scale;
    }
}

/* The RMS norm; `normed` may be `row`, and `weight` NULL. */
static inline void row_norm(float *normed, const float *row, const float *weight, int64_t size,
                            float epsilon) {
    row_scale(normed, row, inverse_rms(row_sum_of_squares(row, size), size, epsilon), weight, size);
}

#endif
