/* Random numbers without state: each is a function of a key and an index, so it is the same on
 * every shard and back end, in every batch and after a resume. Users' seeds depend on these bits.
 */
#ifndef LLMBATCH_BASE_RANDOM_H
#define LLMBATCH_BASE_RANDOM_H

#include <math.h>

#include "llmbatch/base/number_type.h"

/* A new key from a key and a number, by the SplitMix64 finaliser. */
PORTABLE uint64_t random_key(uint64_t key, uint64_t number) {
    uint64_t bits = key + (number + 1) * 0x9e3779b97f4a7c15ULL;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
    return bits ^ bits >> 31;
}

/* Uniform in [0, bound). */
PORTABLE uint64_t random_below(uint64_t key, uint64_t number, uint64_t bound) {
    return (uint64_t)(((__uint128_t)random_key(key, number) * bound) >> 64);
}

/* The MurmurHash3 finaliser: 32-bit products cost a GPU a quarter of what 64-bit ones do. */
PORTABLE uint32_t random_scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bU;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
    return bits ^ bits >> 16;
}

PORTABLE uint32_t random_bits(uint64_t key, uint32_t index) {
    return random_scramble(random_scramble(index ^ (uint32_t)key) + (uint32_t)(key >> 32));
}

/* In (0, 1), with steps of 2^-32 near 0, which is where an unlikely token wins a draw. */
PORTABLE float random_uniform(uint64_t key, uint32_t index) {
    return fminf(((float)random_bits(key, index) + 0.5F) * 2.3283064365386963e-10F, 0.99999994F);
}

/* Gumbel noise, which falls as `uniform` rises and never exceeds -log(uniform). The token with the
 * greatest logit / temperature + noise is an exact draw from the softmax. */
PORTABLE float gumbel_noise(float uniform) {
    return -logf(-log1pf(-uniform));
}

/* A weight for --load-format dummy: near normal with deviation 0.02, and exact in bfloat16. */
PORTABLE float random_weight(uint64_t key, uint64_t index) {
    uint64_t bits = random_key(key, index);
    uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return bfloat16_to_float(bfloat16_from_float((float)((int32_t)sum - 131070) * 5.2858e-7F));
}

#endif
