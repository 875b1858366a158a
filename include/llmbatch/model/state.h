/* What a model keeps of a row between steps, such as its KV cache.
 *
 * Sublayers that keep their state alike form a pool. A paged or a window pool has a block table for
 * each row. The blocks of all pools have one size and come from one supply, so no memory is set
 * aside for a kind of layer before the rows' lengths are known. */
#ifndef LLMBATCH_MODEL_STATE_H
#define LLMBATCH_MODEL_STATE_H

#include "llmbatch/backend/step.h"

typedef enum {
    STATE_NONE,
    STATE_PAGED,   /* something of every token, in blocks */
    STATE_WINDOW,  /* the same, but only of the last `window` tokens */
    STATE_PER_ROW, /* a fixed amount, in the row's slot */
} StateKind;

typedef struct {
    StateKind kind;
    int32_t window;
} StatePool;

enum { MAX_BLOCK_TABLES = 16 };

/* The pools are the same on every worker of a replica, and the bytes are one worker's. A stage that
 * has no layer in a pool still counts a byte for it. */
typedef struct {
    StatePool tables[MAX_BLOCK_TABLES]; /* the paged and window pools, as in Step.blocks */
    int32_t table_count;
    int64_t block_bytes;
    int64_t row_bytes; /* of the pool that has one state a row; 0 without it */
} StatePlan;

int32_t state_paged_tables(const StatePlan *plan);

/* The most blocks that a row holds while it decodes up to that length. */
int64_t state_row_blocks(const StatePlan *plan, int64_t length);

/* The most tokens that one row can have in a cache of that many blocks, NO_BLOCK included. With
 * windows alone it may be INT32_MAX. */
int64_t state_longest_row(const StatePlan *plan, int32_t cache_blocks);

#endif
