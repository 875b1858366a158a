/* Who holds which block of the KV cache, or of its swap space. Blocks full of given tokens can be
 * published, so that later rows with the same prefix share them. Belongs to one thread. */
#ifndef LLMBATCH_ENGINE_CACHE_BLOCKS_H
#define LLMBATCH_ENGINE_CACHE_BLOCKS_H

#include "llmbatch/backend/step.h"

typedef struct CacheBlocks CacheBlocks;

/* The last blocks may be grouped, so that a group can also be taken whole, for a recurrent state.
 */
typedef struct {
    int32_t count, blocks;
} Slabs;

/* NO_BLOCK is never handed out, nor in a slab. Of the published blocks that nobody holds, at most
 * the `idle_limit` last used stay findable. */
CacheBlocks *cache_blocks_create(int32_t count, int32_t idle_limit, Slabs slabs);
void cache_blocks_free(CacheBlocks *blocks); /* accepts NULL */

/* How many cache_blocks_take() could give. */
int32_t cache_blocks_available(const CacheBlocks *blocks);
int32_t cache_blocks_take(CacheBlocks *blocks);
void cache_blocks_release(CacheBlocks *blocks, int32_t block);

/* Takes every block of a slab, and returns the first; or NO_BLOCK if each slab has one held. */
int32_t cache_blocks_take_slab(CacheBlocks *blocks);

/* Names a block by its tokens and all the tokens before them. All zeros comes before the first. */
typedef struct {
    uint64_t low, high;
} PrefixName;

PrefixName prefix_name_after(PrefixName before, const int32_t *block_tokens);

/* Each block table has its own block for the same tokens. */
static inline PrefixName prefix_name_in_table(PrefixName name, int32_t table) {
    return (PrefixName){name.low + (uint64_t)table, name.high};
}

/* The caller holds `block`, and has scheduled all of its tokens. */
void cache_blocks_publish(CacheBlocks *blocks, int32_t block, PrefixName name);

bool cache_blocks_has(CacheBlocks *blocks, PrefixName name);

/* Holds and returns the block of that name, or returns NO_BLOCK. */
int32_t cache_blocks_share(CacheBlocks *blocks, PrefixName name);

#endif
