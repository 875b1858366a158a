/* MXFP4: a row's weights lie in blocks of 32 that share a power of two. Each is a code of four bits
 * (E2M1): a sign, then the index of a magnitude among 0, 0.5, 1, 1.5, 2, 3, 4 and 6. */
#ifndef LLMBATCH_BACKEND_MXFP4_H
#define LLMBATCH_BACKEND_MXFP4_H

#include "llmbatch/base/random.h"

enum {
    MXFP4_BLOCK = 32,
    MXFP4_CODE_BYTES = MXFP4_BLOCK / 2,
    /* Of a matrix's columns on a device: what a GPU thread takes with one load. */
    MXFP4_ALIGNMENT = 2 * MXFP4_BLOCK,
};

typedef struct {
    uint8_t codes[MXFP4_CODE_BYTES]; /* two to a byte, the earlier in the low bits */
    uint8_t exponent;                /* the scale is 2^(exponent - 127) */
} Mxfp4Block;

PORTABLE int64_t mxfp4_bytes(int64_t weights) {
    return weights / MXFP4_BLOCK * (int64_t)sizeof(Mxfp4Block);
}

/* The least exponent counts as a scale of 0, and the greatest as infinity. */
PORTABLE float mxfp4_scale(uint8_t exponent) {
    return float_from_bits((uint32_t)exponent << 23);
}

/* For --load-format dummy: all codes alike, with a deviation of 0.023. */
PORTABLE Mxfp4Block mxfp4_random_block(uint64_t key, uint64_t index) {
    const uint64_t bits[] = {random_key(key, 2 * index), random_key(key, 2 * index + 1)};
    Mxfp4Block block;
    memcpy(block.codes, bits, sizeof block.codes);
    block.exponent = 127 - 7;
    return block;
}

#endif
