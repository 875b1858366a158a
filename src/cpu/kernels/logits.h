/* Single passes over a row of logits, for the softmax's sums, top-k and sampling. Sums keep
 * SUM_LANES partial sums. The plain loops are left for the compiler to vectorise. */
#ifndef LLMBATCH_CPU_KERNELS_LOGITS_H
#define LLMBATCH_CPU_KERNELS_LOGITS_H

#include "llmbatch/base/random.h"
#include "vector.h"

KERNEL bool all_finite(const float *values, int64_t count) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t magnitude = float_to_bits(values[i]) & 0x7fffffffU;
        largest = MAX(largest, magnitude);
    }
    return largest < float_to_bits(INFINITY);
}

/* Sums in float32 only over a short run, and counts the best logits apart: their weight of 1 would
 * swallow the small ones that make up a logprob near 0. */
INLINE void add_run(double *sums, double *moments, const float *logits, int64_t count,
                    float maximum) {
    for (int64_t lane = 0; lane < SUM_LANES; lane += LANES) {
        Floats best = splat(0);
        Floats sum = splat(0);
        Floats moment = splat(0);
        for (int64_t i = lane; i < count; i += SUM_LANES) {
            Floats below = larger(load(logits + i) - maximum, splat(-100)); /* 0 * inf is NaN */
            Floats weight = exp_nonpositive(below);
            best += choose(below == 0, weight, splat(0));
            sum += choose(below == 0, splat(0), weight);
            moment = multiply_add(below, weight, moment);
        }
        for (int i = 0; i < LANES; i++) {
            sums[lane + i] += (double)best[i] + sum[i];
            moments[lane + i] += moment[i];
        }
    }
}

KERNEL LogitMass measure_mass(const float *logits, int64_t count) {
    const int64_t run = 256;
    Floats peaks = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) {
        peaks = larger(load(logits + i), peaks);
    }
    LogitMass mass = {.maximum = largest_lane(peaks)};
    if (mass.maximum == -INFINITY) {
        return (LogitMass){0};
    }
    double sums[SUM_LANES] = {0};
    double moments[SUM_LANES] = {0};
    for (int64_t first = 0; first < count; first += run) {
        add_run(sums, moments, logits + first, MIN(run, count - first), mass.maximum);
    }
    for (int lane = 0; lane < SUM_LANES; lane++) {
        mass.sum += sums[lane];
        mass.moment += moments[lane];
    }
    return mass;
}

KERNEL int32_t find_between(const float *values, int32_t count, float floor, float ceiling,
                            int32_t *places) {
    int32_t found = 0;
    int32_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        Floats x = load(values + i);
        uint32_t lanes = lanes_at_least(x, splat(floor)) & lanes_at_least(splat(ceiling), x);
        for (; lanes != 0; lanes &= lanes - 1) { /* clears the lowest bit that is set */
            places[found++] = i + __builtin_ctz(lanes);
        }
    }
    for (; i < count; i++) {
        if (values[i] >= floor && values[i] <= ceiling) {
            places[found++] = i;
        }
    }
    return found;
}

KERNEL void exponentiate(float *logits, int32_t count, float maximum, float temperature) {
    for (int32_t i = 0; i < count; i += LANES) {
        store(logits + i, exp_nonpositive((load(logits + i) - maximum) / temperature));
    }
}

/* Few instruction sets convert floats to 64 bits, so a weight is summed as two halves of 20. */
KERNEL uint64_t total_weight(const float *logits, int32_t count, float maximum, float temperature) {
    enum { HALF = 1 << 20 }; /* the square root of BEST_TOKEN_WEIGHT */
    Integers highs = {0};
    Integers lows = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        Floats scaled = exp_nonpositive((load(logits + i) - maximum) / temperature) * (float)HALF;
        Integers high = __builtin_convertvector(scaled, Integers);
        Floats rest = scaled - __builtin_convertvector(high, Floats);
        highs += high;
        lows += __builtin_convertvector(rest * (float)HALF, Integers);
    }
    uint64_t total = 0;
    for (int lane = 0; lane < LANES; lane++) {
        total += (uint64_t)highs[lane] * HALF + (uint64_t)lows[lane];
    }
    return total;
}

/* Gumbel noise never exceeds -ln(uniform). That is at most ln 2, under 0.7, for each halving from 1
 * down to the uniform, which its exponent counts. */
KERNEL void bound_draws(float *bounds, const float *logits, int32_t count, int32_t first_id,
                        const StepTarget *target) {
    uint64_t key = target->key;
    float temperature = target->sampling.temperature;
    for (int32_t i = 0; i < count; i++) {
        /* The uniform rounded down to 24 bits, which unlike the real one vectorises. */
        float uniform =
            (float)(int32_t)(random_bits(key, (uint32_t)(first_id + i)) >> 8) * 0x1p-24F;
        int32_t halvings = 127 - (int32_t)(float_to_bits(uniform) >> 23);
        bounds[i] = logits[i] / temperature + (float)halvings * 0.7F;
    }
}

#endif
