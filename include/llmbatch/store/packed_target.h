/* A target as one run of bytes, which is how it waits between the engine and its part's columns. */
#ifndef LLMBATCH_STORE_PACKED_TARGET_H
#define LLMBATCH_STORE_PACKED_TARGET_H

#include "llmbatch/store/manifest.h"

/* At offset 0. */
typedef struct {
    int32_t position;
    float logprob, entropy, tail_logprob;
} TargetHead;

/* The offsets of the arrays, in the types of their columns. The size keeps the next aligned. */
typedef struct {
    int64_t top_ids, draw_ids, query_ids, log_normalizers, logprobs, draw_logprobs, query_logprobs,
        size;
} PackedOffsets;

static inline int64_t logprobs_per_target(const TargetFormat *format) {
    return format->top_count > 0 ? format->top_count : format->vocab_size;
}

static inline PackedOffsets packed_offsets(const TargetFormat *format) {
    const int64_t word = sizeof(int32_t);
    const int64_t stored = number_type_size(format->stored_type);
    PackedOffsets at = {.top_ids = sizeof(TargetHead)};
    at.draw_ids = at.top_ids + format->top_count * word;
    at.query_ids = at.draw_ids + format->draw_count * word;
    at.log_normalizers = at.query_ids + format->query_count * word;
    at.logprobs = at.log_normalizers + format->temperatures.count * word;
    at.draw_logprobs = at.logprobs + logprobs_per_target(format) * stored;
    at.query_logprobs = at.draw_logprobs + format->draw_count * stored;
    at.size = round_up(at.query_logprobs + format->query_count * stored, word);
    return at;
}

static inline int64_t packed_target_size(const TargetFormat *format) {
    return packed_offsets(format).size;
}

#endif
