#include "packing.h"

#include <math.h>

static int32_t entries_to_keep(const TargetFormat *format, const float *logprobs) {
    if (format->mass >= 1) {
        return format->top_count; /* however the sum rounds */
    }
    int32_t kept = 0;
    for (double mass = 0; kept < format->top_count && mass < format->mass; kept++) {
        mass += expf(logprobs[kept]);
    }
    return kept;
}

/* Summed relative to the greatest term, so that it stays accurate however small it is. */
static float widen_tail(float tail, const float *cut, int32_t count) {
    float greatest = fmaxf(tail, cut[0]);
    double sum = expf(tail - greatest);
    for (int32_t i = 0; i < count; i++) {
        sum += expf(cut[i] - greatest);
    }
    return (float)(greatest + log(sum));
}

/* Returns the tail's logprob. */
static float pack_top(const TargetFormat *format, const Target *target, int32_t *ids,
                      char *stored) {
    const float none = -INFINITY;
    int32_t count = format->top_count;
    int32_t kept = entries_to_keep(format, target->logprobs);
    memcpy(ids, target->top_ids, (size_t)kept * sizeof *ids);
    numbers_from_float(stored, format->stored_type, target->logprobs, (size_t)kept);
    for (int64_t i = kept; i < count; i++) {
        ids[i] = -1;
        numbers_from_float(stored + i * number_type_size(format->stored_type), format->stored_type,
                           &none, 1);
    }
    float tail = target->summary.tail_logprob;
    return kept < count ? widen_tail(tail, target->logprobs + kept, count - kept) : tail;
}

float pack_target(const TargetFormat *format, const Target *target, char *packed) {
    PackedOffsets at = packed_offsets(format);
    TargetHead head = {target->position, target->summary.logprob, target->summary.entropy,
                       -INFINITY};
    if (format->top_count > 0) {
        head.tail_logprob =
            pack_top(format, target, (void *)(packed + at.top_ids), packed + at.logprobs);
    } else {
        numbers_from_float(packed + at.logprobs, format->stored_type, target->logprobs,
                           (size_t)format->vocab_size);
    }
    if (format->draw_count > 0) {
        memcpy(packed + at.draw_ids, target->draw_ids,
               (size_t)format->draw_count * sizeof(int32_t));
        numbers_from_float(packed + at.draw_logprobs, format->stored_type, target->draw_logprobs,
                           (size_t)format->draw_count);
    }
    if (format->query_count > 0) {
        memcpy(packed + at.query_ids, target->query_ids,
               (size_t)format->query_count * sizeof(int32_t));
        numbers_from_float(packed + at.query_logprobs, format->stored_type, target->query_logprobs,
                           (size_t)format->query_count);
    }
    if (format->temperatures.count > 0) {
        memcpy(packed + at.log_normalizers, target->log_normalizers,
               (size_t)format->temperatures.count * sizeof(float));
    }
    memcpy(packed, &head, sizeof head);
    return expf(head.tail_logprob);
}
