/* What each running row holds of the model's pools of state (model/state.h): blocks of the KV cache
 * in paged and window pools, and its slot's state in a pool with one a row. The scheduler speaks to
 * it in slots and positions, and never sees a block. Belongs to one thread. */
#ifndef LLMBATCH_ENGINE_ROW_STATE_H
#define LLMBATCH_ENGINE_ROW_STATE_H

#include "llmbatch/engine/scheduler.h"

typedef struct RowStates RowStates;

RowStates *row_states_create(const SchedulerOptions *options);
void row_states_free(RowStates *states);

/* Starts a row in an empty slot, with what the prefix cache has of the tokens before the one that
 * predicts its first target. Returns how many tokens that covers. */
int32_t row_state_open(RowStates *states, int32_t slot, const Sequence *sequence);

/* Makes room for the row's first `length` tokens. If there is too little, it takes none. */
MUST_CHECK bool row_state_grow(RowStates *states, int32_t slot, int32_t length);

/* Appends the block tables of a span that ends before position `end`, and returns its first_block.
 * Rows that open later may share the given tokens up to there. */
int32_t row_state_list(RowStates *states, int32_t slot, int32_t end, Step *step);

/* Gives up what a window hides from `position` on. Not while a step with the row is being built:
 * another of its spans would write to a block that this row still reads. */
void row_state_trim(RowStates *states, int32_t slot, int32_t position);

/* Empties the slot; the same caution holds. */
void row_state_release(RowStates *states, int32_t slot);

#endif
