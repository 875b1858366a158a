/* The rows that are running, and how their tokens enter a step. When they do is the policy's
 * choice, in scheduler.c. Belongs to one thread.
 *
 * A row is admitted with all the state that it can ever need. It first feeds its given tokens, cut
 * wherever a step is full (chunked prefill), and then decodes, one generated token a step. */
#ifndef LLMBATCH_ENGINE_BATCH_H
#define LLMBATCH_ENGINE_BATCH_H

#include "llmbatch/engine/scheduler.h"

typedef struct Batch Batch;

Batch *batch_create(const SchedulerOptions *options, SequenceSupply *supply, void *context);
void batch_free(Batch *batch);

/* At most one row has given tokens left. */
bool batch_is_prefilling(const Batch *batch);
int32_t batch_decoding_rows(const Batch *batch);

/* While no row is prefilling: makes the supply's next row do so, if there is one and it has room.
 */
MUST_CHECK bool batch_admit(Batch *batch, ScheduledStep *scheduled);

bool batch_step_has_room(const Batch *batch, const Step *step);

/* Adds as many of the prefilling row's given tokens as the step has room for. */
void batch_add_prefill(Batch *batch, ScheduledStep *scheduled);

/* Adds a token of every decoding row, to a step that is still empty. */
void batch_add_decode(Batch *batch, ScheduledStep *scheduled);

/* Once the step is whole: frees what no later step will read, and the rows that it completes. */
void batch_end_step(Batch *batch, const Step *step);

/* As scheduler_remove(). */
void batch_remove(Batch *batch, Sequence *sequence);

#endif
