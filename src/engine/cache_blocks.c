/* Region 0 has the blocks before the slabs, and each slab is one more. Single blocks come from the
 * lowest region and slabs from the highest, so that few slabs are broken into, and those empty
 * again as their rows end. */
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
    Slabs slabs;
    /* A stack for each region, from its first block's index. So a CPU's cache touches few pages. */
    int32_t *unused, *unused_counts;
    int32_t unused_count;
    int32_t lowest_region; /* none below it has an unused block */
    int32_t idle_count, idle_limit;
};

static int32_t first_of_region(const CacheBlocks *blocks, int32_t region) {
    int32_t slabs_from_there = blocks->slabs.count + 1 - region;
    return region == 0 ? NO_BLOCK + 1 : blocks->count - slabs_from_there * blocks->slabs.blocks;
}

static void push_unused(CacheBlocks *blocks, int32_t block) {
    int32_t into_slabs = block - first_of_region(blocks, 1);
    int32_t region = into_slabs < 0 ? 0 : 1 + into_slabs / blocks->slabs.blocks;
    blocks->unused[first_of_region(blocks, region) + blocks->unused_counts[region]++] = block;
    blocks->unused_count++;
    blocks->lowest_region = MIN(blocks->lowest_region, region);
}

CacheBlocks *cache_blocks_create(int32_t count, int32_t idle_limit, Slabs slabs) {
    REQUIRE(slabs.count * slabs.blocks < count);
    CacheBlocks *blocks = NEW(CacheBlocks);
    *blocks = (CacheBlocks){.all = NEW_ARRAY(Block, count),
                            .count = count,
                            .buckets = NEW_ARRAY(int32_t, count),
                            .slabs = slabs,
                            .unused = NEW_ARRAY(int32_t, count),
                            .unused_counts = NEW_ARRAY(int32_t, slabs.count + 1),
                            .idle_limit = idle_limit};
    for (int32_t block = count - 1; block > NO_BLOCK; block--) {
        push_unused(blocks, block);
    }
    return blocks;
}

void cache_blocks_free(CacheBlocks *blocks) {
    if (blocks) {
        free(blocks->all);
        free(blocks->buckets);
        free(blocks->unused);
        free(blocks->unused_counts);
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

static void forget_idle(CacheBlocks *blocks, int32_t block) {
    leave_idle_ring(blocks, block);
    *find_link(blocks, blocks->all[block].name) = blocks->all[block].next_in_bucket;
    blocks->all[block].published = false;
    push_unused(blocks, block);
}

static void forget_oldest_idle(CacheBlocks *blocks) {
    int32_t block = blocks->all[NO_BLOCK].newer;
    REQUIRE(block != NO_BLOCK);
    forget_idle(blocks, block);
}

/* The lowest with an unused block, of which there must be one. */
static int32_t next_region(CacheBlocks *blocks) {
    while (blocks->unused_counts[blocks->lowest_region] == 0) {
        blocks->lowest_region++;
    }
    return blocks->lowest_region;
}

static bool is_unheld_slab(const CacheBlocks *blocks, int32_t region) {
    const Block *first = &blocks->all[first_of_region(blocks, region)];
    bool is_unheld = region > 0;
    for (int32_t i = 0; is_unheld && i < blocks->slabs.blocks; i++) {
        is_unheld = first[i].holders == 0;
    }
    return is_unheld;
}

/* Idle blocks push held ones into slabs, so they may have only half of the room that is left. */
int32_t cache_blocks_take(CacheBlocks *blocks) {
    while (blocks->unused_count == 0 || (blocks->idle_count > blocks->unused_count &&
                                         is_unheld_slab(blocks, next_region(blocks)))) {
        forget_oldest_idle(blocks);
    }
    int32_t region = next_region(blocks);
    int32_t block =
        blocks->unused[first_of_region(blocks, region) + --blocks->unused_counts[region]];
    blocks->unused_count--;
    blocks->all[block].holders = 1;
    return block;
}

int32_t cache_blocks_take_slab(CacheBlocks *blocks) {
    int32_t region = blocks->slabs.count;
    while (region > 0 && !is_unheld_slab(blocks, region)) {
        region--;
    }
    if (region == 0) {
        return NO_BLOCK;
    }
    int32_t first = first_of_region(blocks, region);
    for (int32_t block = first; block < first + blocks->slabs.blocks; block++) {
        if (blocks->all[block].published) {
            forget_idle(blocks, block);
        }
        blocks->all[block].holders = 1;
    }
    blocks->unused_count -= blocks->slabs.blocks;
    blocks->unused_counts[region] = 0;
    return first;
}

void cache_blocks_release(CacheBlocks *blocks, int32_t block) {
    Block *released = &blocks->all[block];
    if (--released->holders > 0) {
        return;
    }
    if (!released->published) {
        push_unused(blocks, block);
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
