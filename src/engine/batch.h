/* The rows under way, and how their tokens enter a step. When they do is the policy's choice, in
 * scheduler.c. Belongs to one thread.
 *
 * A row first feeds its given tokens, cut wherever a step is full (chunked prefill), or with
 * recurrent state at the block's edge before that. Then it decodes, one generated token a step. It
 * takes cache as it grows. When there is none, the youngest running row is evicted: its state is
 * swapped to the host if there is room, and else dropped. It keeps its slot, and waits. A dropped
 * state is later rebuilt from the row's tokens, each with the arithmetic that it had the first
 * time, so no bit changes.
 *
 * Three things always hold. Every waiting row is younger than every running one. Only the youngest
 * running row can be prefilling. And any row fits the cache alone, so the oldest always advances.
 */
#ifndef LLMBATCH_ENGINE_BATCH_H
#define LLMBATCH_ENGINE_BATCH_H

#include "llmbatch/engine/scheduler.h"

typedef struct Batch Batch;

Batch *batch_create(const SchedulerOptions *options, SequenceSupply *supply, void *context);
void batch_free(Batch *batch);

bool batch_is_prefilling(const Batch *batch);

/* Whether a row waits, or has tokens left to generate after its given ones. */
bool batch_is_generating(const Batch *batch);

/* A step is built by these, in this order. */

/* Lets the oldest waiting rows run again, as far as the cache is expected to have room. */
void batch_resume(Batch *batch, ScheduledStep *scheduled);

/* Adds a token of every decoding row, or with stages of one step's share of them, and more of those
 * being rebuilt. It may evict rows. */
void batch_add_decode(Batch *batch, ScheduledStep *scheduled);

/* Makes the supply's next row the prefilling one. False if there is none, if a row waits or is
 * prefilling, or if the cache is not expected to have room. */
MUST_CHECK bool batch_admit(Batch *batch, ScheduledStep *scheduled);

/* Adds as many of the prefilling row's given tokens as there is room for, perhaps none. */
void batch_add_prefill(Batch *batch, ScheduledStep *scheduled);

/* Frees what no later step will read, and the rows that this one completes. */
void batch_end_step(Batch *batch, ScheduledStep *scheduled);

bool batch_step_has_room(const Batch *batch, const Step *step);

/* As in scheduler.h. */
void batch_note_drawn(Batch *batch, const Sequence *sequence, int32_t token);
void batch_remove(Batch *batch, Sequence *sequence);

#endif
