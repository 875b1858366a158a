/* What each running row holds of the model's pools of state (model/state.h): blocks of the KV cache
 * in paged and window pools, and a slab of them for its recurrent state.
 * The scheduler speaks to it in slots and positions, and never sees a block. Belongs to one thread.
 */
#ifndef LLMBATCH_ENGINE_ROW_STATE_H
#define LLMBATCH_ENGINE_ROW_STATE_H

#include "llmbatch/engine/scheduler.h"

typedef struct RowStates RowStates;

RowStates *row_states_create(const SchedulerOptions *options);
void row_states_free(RowStates *states);

/* In blocks: what rows hold, and what they hold unshared or could still take. */
int32_t row_states_used_blocks(const RowStates *states);
int32_t row_states_capacity(const RowStates *states);

/* Starts a row that has no blocks, with a slab if it needs one, and with what the prefix cache has
 * of the tokens before the one that predicts its first target. `shared` gets how many tokens that
 * covers. False if no slab is free, which cannot be while no other row is open. */
MUST_CHECK bool row_state_open(RowStates *states, int32_t slot, const Sequence *sequence,
                               int32_t *shared);

/* Those of them that it holds for good. */
int32_t row_state_shared_blocks(const RowStates *states, int32_t slot);

/* Makes room for the row's first `length` tokens. If there is too little, it takes none. */
MUST_CHECK bool row_state_grow(RowStates *states, int32_t slot, int32_t length);

/* Where a prefill span from `position` must end, at `end` or before, so that a snapshot is taken.
 * It is `position` if the row has to wait for the next step. */
int32_t row_state_span_end(const RowStates *states, int32_t slot, int32_t position, int32_t end);

/* Appends the block tables of the step's latest span, and gives it its first_block, its states
 * and its wave. Rows that open later may share the given tokens up to its end. */
void row_state_list(RowStates *states, StepSpan *span, Step *step);

void row_states_end_step(RowStates *states);

/* Gives up what a window hides from `position` on. Not while a step with the row is being built:
 * another of its spans would write to a block that this row still reads. */
void row_state_trim(RowStates *states, int32_t slot, int32_t position);

/* Gives up the row's blocks; the same caution holds. What is swapped out stays. */
void row_state_close(RowStates *states, int32_t slot);

/* Empties the slot, swap space too. */
void row_state_release(RowStates *states, int32_t slot);

/* Has `step` copy the row's `length` tokens and its recurrent state to the swap space. False if
 * that has no room. */
bool row_state_swap_out(RowStates *states, int32_t slot, int32_t length, Step *step);

/* For a row just opened with `shared` tokens: has `step` copy back the rest of what was swapped
 * out, if anything. `length` gets the tokens that the row then has. False if there is no room. */
MUST_CHECK bool row_state_swap_in(RowStates *states, int32_t slot, int32_t shared, Step *step,
                                  int32_t *length);

#endif
