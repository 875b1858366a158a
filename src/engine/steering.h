/* What the host knows of a steered row, from its prompt and the drawn tokens that it has seen, and
 * what a step needs of that. No part of it lies on a device, so eviction does not touch it. */
#ifndef LLMBATCH_ENGINE_STEERING_H
#define LLMBATCH_ENGINE_STEERING_H

#include "llmbatch/engine/sequence.h"

/* NULL for a sequence without steering. It borrows from the sequence. */
SteeringState *steering_state_create(const Sequence *sequence);
void steering_state_free(SteeringState *state); /* accepts NULL */

/* Takes the answer's next token, and returns whether that was forced. */
bool steering_note_token(SteeringState *state, int32_t token);

/* The most that steering_add_target() would add to Step.edits. */
int32_t steering_edit_count(const SteeringState *state);

/* Returns StepTarget.steering, for the token that has `earlier` ones before it in the answer. All
 * but the last of those must have been noted. */
int32_t steering_add_target(const SteeringState *state, int32_t earlier, Step *step);

#endif
