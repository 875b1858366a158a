/* Hashes that tell a job's inputs and model from another's. Not proof against forgery. */
#ifndef LLMBATCH_BASE_HASH_H
#define LLMBATCH_BASE_HASH_H

#include <xxhash.h>

#include "llmbatch/base/buffer.h"

/* The hash of all that `hash` covers, and then `text`. Start from 0. */
static inline uint64_t hash_more(uint64_t hash, Text text) {
    return XXH3_64bits_withSeed(text.data, text.size, hash);
}

#endif
