/* A layer's non-linear functions, a vector at a time: SwiGLU and GeGLU, the soft cap, and the
 * online softmax. Each exponentiates only numbers up to 0, so none can overflow. */
#ifndef LLMBATCH_CPU_KERNELS_ACTIVATIONS_H
#define LLMBATCH_CPU_KERNELS_ACTIVATIONS_H

#include <math.h>

#include "vector.h"

KERNEL Floats times_sigmoid(Floats x, Floats z) {
    Floats small = exp_nonpositive(choose(z < 0, z, -z));
    return choose(z < 0, x * small, x) / (1 + small);
}

/* NaN stays. */
KERNEL Floats at_most_limit(Floats x) {
    return choose(x > GATE_LIMIT, splat(GATE_LIMIT), x);
}

KERNEL void clamped_gate(float *output, const float *gates, const float *up, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = at_most_limit(load(gates + i));
        Floats factor = 1 - at_most_limit(-at_most_limit(load(up + i)));
        store(output + i, times_sigmoid(x, GATE_SLOPE * x) * factor);
    }
}

KERNEL void gate(float *output, const float *gates, const float *up, int64_t count,
                 GateFunction function) {
    if (function == GATE_CLAMPED) {
        clamped_gate(output, gates, up, count);
        return;
    }
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = load(gates + i);
        Floats z = function == GATE_SILU ? x : 1.59576912F * (x + 0.044715F * (x * x * x));
        store(output + i, times_sigmoid(x, z) * load(up + i));
    }
}

KERNEL void soft_cap(float *values, int64_t count, float scale, float cap) {
    for (int64_t i = 0; i < count; i += LANES) {
        Floats z = load(values + i) * (2 * scale / cap);
        Floats small = exp_nonpositive(choose(z < 0, z, -z));
        Floats magnitude = cap * (1 - small) / (1 + small);
        /* An overflow must stay visible: z * 0 is NaN unless z is finite. */
        store(values + i, choose(z < 0, -magnitude, magnitude) + z * 0);
    }
}

KERNEL void online_softmax(OnlineSoftmax *softmax, float *scores, int32_t first, int32_t end,
                           float scale, float *output, int64_t size) {
    static const int32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Floats scaled[BLOCK_TOKENS / LANES];
    Floats peaks = splat(softmax->maximum);
    UNROLLED
    for (int32_t i = 0; i < BLOCK_TOKENS; i += LANES) {
        /* Unsigned, so that a place before `first` wraps and fails the same test. */
        Words from_first = (Words)((Integers)load(counting) + (i - first));
        Integers is_seen = from_first < (uint32_t)(end - first);
        scaled[i / LANES] = choose(is_seen, load(scores + i) * scale, splat(-INFINITY));
        peaks = larger(scaled[i / LANES], peaks);
    }
    float maximum = largest_lane(peaks);
    if (maximum > softmax->maximum) {
        Floats rescale = exp_nonpositive(splat(softmax->maximum - maximum));
        for (int64_t i = 0; i < SUM_LANES; i += LANES) {
            store(softmax->sums + i, load(softmax->sums + i) * rescale);
        }
        for (int64_t i = 0; i < size; i += LANES) {
            store(output + i, load(output + i) * rescale);
        }
        softmax->maximum = maximum;
    }
    UNROLLED
    for (int32_t i = 0; i < BLOCK_TOKENS; i += LANES) {
        Floats weights = exp_nonpositive(scaled[i / LANES] - maximum);
        float *sums = softmax->sums + i % SUM_LANES;
        store(sums, load(sums) + weights);
        store(scores + i, weights);
    }
}

#endif
