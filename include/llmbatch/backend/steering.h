/* Steering: what changes a draw before temperature and the filters do. That is penalties, biases,
 * banned tokens and forced ones. It changes nothing else that a step reports.
 *
 * A device keeps no state for it. Each step brings all that the host knows of the row, which is all
 * but perhaps its last token; that one the device takes from the row's slot. */
#ifndef LLMBATCH_BACKEND_STEERING_H
#define LLMBATCH_BACKEND_STEERING_H

#include "llmbatch/base/common.h"

typedef struct {
    float repetition;          /* 1: off */
    float frequency, presence; /* 0: off */
} Penalties;

enum { NOT_IN_ROW = -1 };

/* What is done to one id's logit. */
typedef struct {
    int32_t id;
    int32_t count; /* in the answer; 0 if only the prompt has it, or NOT_IN_ROW */
    float bias;    /* -inf bans it */
} LogitEdit;

/* Of one target. Below, the last token is the one in the target's slot. */
typedef struct {
    Penalties penalties;
    int32_t first_edit, edit_count; /* of Step.edits; no id has two */
    bool counts_last;               /* the edits' counts lack the last token */
    /* The token to take in place of a draw: the second if the last token is `trigger`, and else the
     * first. Each of the three may be NO_TOKEN. */
    int32_t forced, forced_by_trigger, trigger;
} TargetSteering;

PORTABLE int32_t steering_forced_token(const TargetSteering *steering, int32_t last_token) {
    return last_token == steering->trigger ? steering->forced_by_trigger : steering->forced;
}

/* `uncounted` is a token of the answer that the edit's count lacks, or NO_TOKEN. */
PORTABLE float edited_logit(float logit, LogitEdit edit, int32_t uncounted, Penalties penalties) {
    int32_t count = edit.id == uncounted ? MAX(edit.count, 0) + 1 : edit.count;
    logit += edit.bias;
    if (count != NOT_IN_ROW) {
        logit = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
    }
    if (count > 0) {
        logit -= penalties.frequency * (float)count;
        logit -= penalties.presence;
    }
    return logit;
}

#endif
