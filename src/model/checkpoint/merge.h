/* Merges an adapter into a piece on the host, a band of rows at a time.
 *
 * Each weight is summed in float32 in one fixed order and rounded once, so its bits depend neither
 * on the threads, the shards nor the processor. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_MERGE_H
#define LLMBATCH_MODEL_CHECKPOINT_MERGE_H

#include "adapter_change.h"
#include "llmbatch/base/thread_pool.h"

/* `first_row` counts from the piece's first. The band has no gaps, and lasts until the return. */
typedef void BandReader(void *context, int64_t first_row, const WeightSlice *band);

/* Computes just the piece's own rows and columns, and calls `read` in the caller's thread. */
void merge_piece(ThreadPool *pool, const Change *change, const Piece *piece, BandReader *read,
                 void *context);

#endif
