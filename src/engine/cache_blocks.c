#include "cache_blocks.h"

#include <xxhash.h>

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"

typedef struct {
    int32_t holders;
    bool published;
    PrefixName name;
    int32_t next_in_bucket;
    int32_t older, newer; /* in the ring of idle blocks, whose head is block 0 */
} Block;

struct CacheBlocks {
    Block *all;
    int32_t count;
    int32_t *buckets; /* `count` chains of published blocks */
    int32_t *unused;  /* a stack, so that a CPU's cache touches as few pages as it can */
    int32_t unused_count;
    int32_t idle_count, idle_limit;
};

CacheBlocks *cache_blocks_create(int32_t count, int32_t idle_limit) {
    CacheBlocks *blocks = NEW(CacheBlocks);
    *blocks = (CacheBlocks){.all = NEW_ARRAY(Block, count),
                            .count = count,
                            .buckets = NEW_ARRAY(int32_t, count),
                            .unused = NEW_ARRAY(int32_t, count),
                            .idle_limit = idle_limit};
    for (int32_t block = count - 1; block > NO_BLOCK; block--) {
        blocks->unused[blocks->unused_count++] = block;
    }
    return blocks;
}

void cache_blocks_free(CacheBlocks *blocks) {
    if (blocks) {
        free(blocks->all);
        free(blocks->buckets);
        free(blocks->unused);
        free(blocks);
    }
}

int32_t cache_blocks_available(const CacheBlocks *blocks) {
    return blocks->unused_count + blocks->idle_count;
}

/* The link that leads to the block of that name, or the chain's end. */
static int32_t *find_link(CacheBlocks *blocks, PrefixName name) {
    int32_t *link = &blocks->buckets[name.low % (uint64_t)blocks->count];
    while (*link != NO_BLOCK &&
           (blocks->all[*link].name.low != name.low || blocks->all[*link].name.high != name.high)) {
        link = &blocks->all[*link].next_in_bucket;
    }
    return link;
}

static void leave_idle_ring(CacheBlocks *blocks, int32_t block) {
    const Block *leaving = &blocks->all[block];
    blocks->all[leaving->older].newer = leaving->newer;
    blocks->all[leaving->newer].older = leaving->older;
    blocks->idle_count--;
}

static void forget_oldest_idle(CacheBlocks *blocks) {
    int32_t block = blocks->all[NO_BLOCK].newer;
    REQUIRE(block != NO_BLOCK);
    leave_idle_ring(blocks, block);
    *find_link(blocks, blocks->all[block].name) = blocks->all[block].next_in_bucket;
    blocks->all[block].published = false;
    blocks->unused[blocks->unused_count++] = block;
}

int32_t cache_blocks_take(CacheBlocks *blocks) {
    if (blocks->unused_count == 0) {
        forget_oldest_idle(blocks);
    }
    int32_t block = blocks->unused[--blocks->unused_count];
    blocks->all[block].holders = 1;
    return block;
}

void cache_blocks_release(CacheBlocks *blocks, int32_t block) {
    Block *released = &blocks->all[block];
    if (--released->holders > 0) {
        return;
    }
    if (!released->published) {
        blocks->unused[blocks->unused_count++] = block;
        return;
    }
    Block *head = &blocks->all[NO_BLOCK];
    released->older = head->older;
    released->newer = NO_BLOCK;
    blocks->all[head->older].newer = block;
    head->older = block;
    if (++blocks->idle_count > blocks->idle_limit) {
        forget_oldest_idle(blocks);
    }
}

PrefixName prefix_name_after(PrefixName before, const int32_t *block_tokens) {
    char bytes[sizeof before + BLOCK_TOKENS * sizeof *block_tokens];
    memcpy(bytes, &before, sizeof before);
    memcpy(bytes + sizeof before, block_tokens, sizeof bytes - sizeof before);
    XXH128_hash_t hash = XXH3_128bits(bytes, sizeof bytes);
    return (PrefixName){hash.low64, hash.high64};
}

void cache_blocks_publish(CacheBlocks *blocks, int32_t block, PrefixName name) {
    int32_t *link = find_link(blocks, name);
    if (*link == NO_BLOCK) {
        *link = block;
        blocks->all[block].published = true;
        blocks->all[block].name = name;
        blocks->all[block].next_in_bucket = NO_BLOCK;
    }
}

bool cache_blocks_has(CacheBlocks *blocks, PrefixName name) {
    return *find_link(blocks, name) != NO_BLOCK;
}

int32_t cache_blocks_share(CacheBlocks *blocks, PrefixName name) {
    int32_t block = *find_link(blocks, name);
    if (block != NO_BLOCK && blocks->all[block].holders++ == 0) {
        leave_idle_ring(blocks, block);
    }
    return block;
}
