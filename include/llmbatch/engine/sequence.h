/* One row, as the engine sees it: integers only. */
#ifndef LLMBATCH_ENGINE_SEQUENCE_H
#define LLMBATCH_ENGINE_SEQUENCE_H

#include "llmbatch/engine/steering_rules.h"

typedef enum {
    SEQUENCE_RUNNING,
    SEQUENCE_COMPLETE, /* it has all the targets that it asked for */
    SEQUENCE_STOPPED,
    SEQUENCE_NOT_FINITE,
    SEQUENCE_REFUSED, /* it has no token or no target, or is too long; none of it ran */
} SequenceState;

enum { NO_SLOT = -1 };

typedef struct SteeringState SteeringState;

/* The caller fills in the first group, zeroes the rest, and keeps it all alive while the engine
 * holds the sequence. */
typedef struct {
    const int32_t *tokens; /* given */
    const bool *is_target; /* for each given token; the first cannot be one */
    int32_t token_count;
    int32_t max_new_tokens; /* 0: score only */
    bool can_stop; /* before max_new_tokens; a hint for admission, which changes no result */
    int32_t common_tokens; /* that the next sequence is known to start with too; also a hint */
    int32_t stem_tokens;   /* the same for a later one, as a system prompt is */
    Sampling sampling;
    uint64_t key;             /* the draw at position p takes random_key(key, p) */
    const Steering *steering; /* or NULL */
    /* [targets among the given tokens, Report.query_count], or NULL to ask for none. */
    const int32_t *query_ids;

    SequenceState state;
    int32_t slot; /* NO_SLOT once the scheduler is done with it */
    int32_t steps_in_flight;
    SteeringState *steered;
} Sequence;

/* A position; `token_count` if none of the given tokens is a target. */
static inline int32_t sequence_first_target(const Sequence *sequence) {
    int32_t first = 1;
    while (first < sequence->token_count && !sequence->is_target[first]) {
        first++;
    }
    return first;
}

/* The tokens that pass through the model: all before the last target. */
static inline int32_t sequence_fed_tokens(const Sequence *sequence) {
    int32_t last = sequence->token_count + sequence->max_new_tokens - 1;
    while (sequence->max_new_tokens == 0 && last > 0 && !sequence->is_target[last]) {
        last--;
    }
    return last;
}

#endif
