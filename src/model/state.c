#include "llmbatch/model/state.h"

int32_t state_paged_tables(const StatePlan *plan) {
    int32_t count = 0;
    for (int32_t table = 0; table < plan->table_count; table++) {
        count += plan->tables[table].kind == STATE_PAGED;
    }
    return count;
}

int64_t state_row_blocks(const StatePlan *plan, int64_t length) {
    int64_t whole_row = divide_up(length, BLOCK_TOKENS);
    int64_t blocks = plan->slab_blocks;
    for (int32_t table = 0; table < plan->table_count; table++) {
        StatePool pool = plan->tables[table];
        /* The token's own block, and those of the tokens before it. */
        int64_t in_window = 1 + divide_up(pool.window - 1, BLOCK_TOKENS);
        blocks += pool.kind == STATE_WINDOW ? MIN(whole_row, in_window) : whole_row;
    }
    return blocks;
}

int64_t state_longest_row(const StatePlan *plan, int32_t cache_blocks) {
    int64_t fitting = 0;
    for (int64_t stride = 1 << 30; stride > 0; stride /= 2) {
        if (state_row_blocks(plan, fitting + stride) < cache_blocks) {
            fitting += stride;
        }
    }
    return fitting;
}
