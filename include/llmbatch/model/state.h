/* What a model keeps of a row between steps, such as its KV cache.
 *
 * Sublayers that keep their state alike form a pool. A paged or a window pool has a block table for
 * each row, and a recurrent state fills a *slab* of consecutive blocks. The blocks of all pools
 * have one size and come from one supply, so no memory is set aside for a kind of layer before the
 * rows' lengths are known. */
#ifndef LLMBATCH_MODEL_STATE_H
#define LLMBATCH_MODEL_STATE_H

#include "llmbatch/backend/step.h"

typedef enum {
    STATE_NONE,
    STATE_PAGED,   /* something of every token, in blocks */
    STATE_WINDOW,  /* the same, but only of the last `window` tokens */
    STATE_PER_ROW, /* a fixed amount, in a slab */
} StateKind;

typedef struct {
    StateKind kind;
    int32_t window;
} StatePool;

enum { MAX_BLOCK_TABLES = 16 };

/* The pools and the slab are the same on every worker of a replica, and the bytes are one worker's.
 * A stage that keeps nothing still counts a byte for a block. */
typedef struct {
    StatePool tables[MAX_BLOCK_TABLES]; /* the paged and window pools, as in Step.blocks */
    int32_t table_count;
    int32_t slab_blocks; /* 0 without recurrent layers */
    int64_t block_bytes;
    int64_t row_bytes; /* what its recurrent layers use of a slab */
} StatePlan;

int32_t state_paged_tables(const StatePlan *plan);

/* The most blocks that a row holds while it decodes up to that length, its slab included. */
int64_t state_row_blocks(const StatePlan *plan, int64_t length);

/* The most tokens that one row can have in a cache of that many blocks, NO_BLOCK included. With
 * windows alone it may be INT32_MAX. */
int64_t state_longest_row(const StatePlan *plan, int32_t cache_blocks);

#endif
