/* Attributes and integer helpers that every module uses. Valid as C and as CUDA C++. */
#ifndef LLMBATCH_BASE_COMMON_H
#define LLMBATCH_BASE_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MUST_CHECK __attribute__((warn_unused_result))
#define NO_RETURN __attribute__((noreturn))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Marks a header's function that kernels call too. */
#ifdef __CUDACC__
#define PORTABLE static inline __host__ __device__
#else
#define PORTABLE static inline
#endif

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define KIB ((int64_t)1 << 10)
#define MIB ((int64_t)1 << 20)
#define GIB ((int64_t)1 << 30)

PORTABLE int64_t divide_up(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

PORTABLE int64_t round_up(int64_t value, int64_t unit) {
    return divide_up(value, unit) * unit;
}

#endif
