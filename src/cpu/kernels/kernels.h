/* The CPU's SIMD kernels. They are written once, in this folder's headers, and compiled for each
 * instruction set.
 *
 * No sum's order depends on the width of a vector, so every set that has a fused multiply-add
 * gives the same bits. Nothing here needs aligned memory. */
#ifndef LLMBATCH_CPU_KERNELS_KERNELS_H
#define LLMBATCH_CPU_KERNELS_KERNELS_H

#include "llmbatch/backend/backend.h"

enum {
    /* A sum along an array has this many partial sums, whatever the width of a vector. */
    SUM_LANES = 16,
    /* The outputs of a row that one PanelGemm gives. */
    PANEL_WIDTH = 32,
    /* The most terms in one chain of additions. Short chains round less, and stay in the cache. */
    PACK_DEPTH = 256,
    /* Between the rows of a packed input. A constant frees registers, and one that is no power of
     * two spreads the rows over the cache's sets. */
    PACK_STRIDE = PACK_DEPTH + 16,
};

/* output[row][j] = the sum over k, in order, of input[row][k] * weights[k][panel_slot(j)]. */
typedef struct {
    const float *input; /* [rows, PACK_STRIDE] */
    int64_t rows, depth;
    const void *weights; /* [depth, weight_stride] */
    NumberType type;     /* not TYPE_FLOAT8, which is dequantised first */
    int64_t weight_stride;
    float *output; /* [rows, output_stride] */
    int64_t output_stride;
    bool accumulate; /* adds the finished sum to what `output` holds */
    /* What a later call will read. As many bytes as the weights have are prefetched from here. */
    const void *upcoming;
} PanelGemm;

/* Outputs j and j + 16 of bfloat16 lie in one word, so that a shift and a mask convert both. */
static inline int64_t panel_slot(NumberType type, int64_t output) {
    const int64_t half = PANEL_WIDTH / 2;
    return type == TYPE_BFLOAT16 ? output % half * 2 + output / half : output;
}

/* One query's online softmax over the blocks seen so far. It starts with a maximum of -inf. */
typedef struct {
    float maximum;
    float sums[SUM_LANES]; /* of exp(score - maximum) */
} OnlineSoftmax;

/* Of some logits x, with d = x - maximum. All zeros stands for no logits. */
typedef struct {
    float maximum;
    double sum;    /* of exp(d) */
    double moment; /* of d * exp(d) */
} LogitMass;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    double thread_flops; /* roughly */

    void (*microkernel)(const PanelGemm *gemm);
    /* weights[k][j] = the FP8 value bytes[k][j] * scales[j], for j below PANEL_WIDTH. */
    void (*dequantize)(float *weights, const uint8_t *bytes, const float *scales, int64_t depth);
    /* output = function(gate) .* up. `count` is a multiple of SUM_LANES. */
    void (*gate)(float *output, const float *gate, const float *up, int64_t count,
                 GateFunction function);
    /* Replaces each x with the soft cap of x * scale. Works on whole SUM_LANES, even past
     * `count`. */
    void (*soft_cap)(float *values, int64_t count, float scale, float cap);
    /* One step of the online softmax, for a block's BLOCK_TOKENS scores, of which those in
     * [first, end) count. It replaces them with exp(score - maximum). If the maximum rises, it
     * rescales `output`, the sum of values so far, whose `size` is a multiple of SUM_LANES. */
    void (*online_softmax)(OnlineSoftmax *softmax, float *scores, int32_t first, int32_t end,
                           float scale, float *output, int64_t size);

    bool (*all_finite)(const float *values, int64_t count);
    /* `count` is a multiple of SUM_LANES. Logits of -inf count for nothing. */
    LogitMass (*measure_mass)(const float *logits, int64_t count);
    /* Lists in order where the values are within [floor, ceiling], and returns how many are. */
    int32_t (*find_between)(const float *values, int32_t count, float floor, float ceiling,
                            int32_t *places);
    /* Replaces each x <= maximum with exp((x - maximum) / temperature). Works on whole SUM_LANES,
     * also past `count`. */
    void (*exponentiate)(float *logits, int32_t count, float maximum, float temperature);
    /* The sum of those powers as step.h's integer weights. `count` is a multiple of SUM_LANES, and
     * at most 4,096. Logits of -inf count for nothing. */
    uint64_t (*total_weight)(const float *logits, int32_t count, float maximum, float temperature);
    /* A cheap upper bound on each token's score in the target's draw. */
    void (*bound_draws)(float *bounds, const float *logits, int32_t count, int32_t first_id,
                        const StepTarget *target);
} CpuKernels;

#ifdef __x86_64__
extern const CpuKernels cpu_kernels_avx512, cpu_kernels_avx2;
#endif
extern const CpuKernels cpu_kernels_portable;

/* The sets that this processor runs, fastest first; NULL past the last. */
const CpuKernels *cpu_kernels(int rank);

#endif
