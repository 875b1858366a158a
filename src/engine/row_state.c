#include "row_state.h"

#include <string.h>

#include "cache_blocks.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"
#include "snapshots.h"

typedef struct {
    const Sequence *sequence;
    TokenList blocks;   /* as in Step.blocks: a row of all tables for every BLOCK_TOKENS */
    int32_t trimmed_at; /* the position from which its windows were last measured */
    /* In rows of `blocks`: those that the prefix cache may hold, and those that it was offered. */
    int32_t shareable, named;
    PrefixName last_name;
    int32_t shared; /* in rows of `blocks`: those that came from the prefix cache */
    /* With recurrent state. That is in its slab, or until its next span in a snapshot that it
     * holds. */
    int32_t slab, snapshot;
    int32_t forks[3]; /* positions at which other rows are expected to leave its tokens */
    /* While it is swapped out: like `blocks`, but in the swap space; and the tokens in them. */
    TokenList swapped;
    int32_t swapped_length;
    TokenList swapped_slab;
} RowState;

struct RowStates {
    StatePlan plan;
    StepLimits limits;
    bool shares_prefixes;
    CacheBlocks *cache, *swap;
    Snapshots *snapshots;
    int32_t usable_blocks;
    RowState *rows;
    int32_t unshared_blocks; /* that rows took, and still hold */
    ARRAY(PrefixName) names;
};

RowStates *row_states_create(const SchedulerOptions *options) {
    const StepLimits *limits = &options->limits;
    /* Enough for one longest prefix or several short ones a row. Keeping all that the cache could
     * hold would touch every page of a CPU's. */
    int64_t idle_limit = limits->block_tables * MAX(divide_up(limits->max_length, BLOCK_TOKENS),
                                                    4 * (int64_t)limits->slots);
    Slabs slabs = {.blocks = options->state.slab_blocks};
    if (slabs.blocks > 0) {
        slabs.count = MIN(limits->slots, (options->cache_blocks - 1) / slabs.blocks);
    }
    RowStates *states = NEW(RowStates);
    *states = (RowStates){
        .plan = options->state,
        .limits = *limits,
        .shares_prefixes = options->share_prefixes,
        .cache = cache_blocks_create(options->cache_blocks, (int32_t)idle_limit, slabs),
        .swap = cache_blocks_create(MAX(options->swap_blocks, 1), 0, (Slabs){0}),
        .snapshots = snapshots_create(limits->snapshots),
        .usable_blocks = options->cache_blocks - 1,
        .rows = NEW_ARRAY(RowState, limits->slots),
    };
    return states;
}

void row_states_free(RowStates *states) {
    for (int32_t slot = 0; slot < states->limits.slots; slot++) {
        free(states->rows[slot].blocks.items);
        free(states->rows[slot].swapped.items);
        free(states->rows[slot].swapped_slab.items);
    }
    free(states->rows);
    free(states->names.items);
    cache_blocks_free(states->cache);
    cache_blocks_free(states->swap);
    snapshots_free(states->snapshots);
    free(states);
}

int32_t row_states_used_blocks(const RowStates *states) {
    return states->usable_blocks - cache_blocks_available(states->cache);
}

int32_t row_states_capacity(const RowStates *states) {
    return states->unshared_blocks + cache_blocks_available(states->cache);
}

/* The first of a row's blocks that the token at `position` reads in this table. */
static int32_t first_visible(const RowStates *states, int32_t table, int32_t position) {
    StatePool pool = states->plan.tables[table];
    return pool.kind == STATE_WINDOW ? MAX(position - pool.window + 1, 0) / BLOCK_TOKENS : 0;
}

static int32_t *entry(const RowStates *states, const RowState *row, int32_t index, int32_t table) {
    return &row->blocks.items[index * states->plan.table_count + table];
}

static int32_t listed_rows(const RowStates *states, const RowState *row) {
    return (int32_t)row->blocks.count / states->plan.table_count;
}

static PrefixName name_block(const RowState *row, int32_t index, PrefixName before) {
    return prefix_name_after(before, row->sequence->tokens + (ptrdiff_t)index * BLOCK_TOKENS);
}

static bool is_recurrent(const RowStates *states) {
    return states->plan.slab_blocks > 0;
}

/* In blocks. */
typedef struct {
    int32_t cached; /* the most after which every table has all that the next token reads */
    int32_t usable; /* the most that the row can skip: any recurrent state is known there too */
} Prefix;

/* Leaves the blocks' names in `names`. */
static Prefix longest_prefix(RowStates *states, const RowState *row) {
    int32_t cached_from[MAX_BLOCK_TABLES] = {0}; /* where each table's unbroken run starts */
    Prefix longest = {0};
    PrefixName name = {0};
    states->names.count = 0;
    for (int32_t count = 1; count <= row->shareable; count++) {
        name = name_block(row, count - 1, name);
        ARRAY_PUSH(&states->names, name);
        bool suffices = true;
        for (int32_t table = 0; table < states->plan.table_count; table++) {
            if (!cache_blocks_has(states->cache, prefix_name_in_table(name, table))) {
                cached_from[table] = count;
            }
            if (cached_from[table] > 0 && states->plan.tables[table].kind == STATE_PAGED) {
                return longest;
            }
            suffices &= cached_from[table] <= first_visible(states, table, count * BLOCK_TOKENS);
        }
        if (suffices) {
            longest.cached = count;
            bool has_state = !is_recurrent(states) || snapshots_have(states->snapshots, name);
            longest.usable = has_state ? count : longest.usable;
        }
    }
    return longest;
}

static bool take_slab(RowStates *states, RowState *row) {
    row->slab = cache_blocks_take_slab(states->cache);
    states->unshared_blocks += row->slab == NO_BLOCK ? 0 : states->plan.slab_blocks;
    return row->slab != NO_BLOCK;
}

static void drop_slab(RowStates *states, RowState *row) {
    for (int32_t i = 0; row->slab != NO_BLOCK && i < states->plan.slab_blocks; i++) {
        cache_blocks_release(states->cache, row->slab + i);
        states->unshared_blocks--;
    }
    row->slab = NO_BLOCK;
}

bool row_state_open(RowStates *states, int32_t slot, const Sequence *sequence, int32_t *shared) {
    RowState *row = &states->rows[slot];
    /* First, since the row's own prefix might lie in every slab. */
    if (is_recurrent(states) && !take_slab(states, row)) {
        return false;
    }
    row->sequence = sequence;
    row->shareable =
        states->shares_prefixes ? (sequence_first_target(sequence) - 1) / BLOCK_TOKENS : 0;
    Prefix prefix = longest_prefix(states, row);
    row->named = prefix.usable;
    row->last_name = row->named > 0 ? states->names.items[row->named - 1] : (PrefixName){0};
    row->trimmed_at = row->named * BLOCK_TOKENS;
    for (int32_t index = 0; index < row->named; index++) {
        for (int32_t table = 0; table < states->plan.table_count; table++) {
            PrefixName name = prefix_name_in_table(states->names.items[index], table);
            bool is_visible = index >= first_visible(states, table, row->trimmed_at);
            ARRAY_PUSH(&row->blocks,
                       is_visible ? cache_blocks_share(states->cache, name) : NO_BLOCK);
        }
    }
    row->shared = row->named;
    if (is_recurrent(states)) {
        row->snapshot = snapshots_share(states->snapshots, row->last_name);
        /* Where it parts from an earlier row, as after a system prompt, more are likely to. */
        row->forks[0] = prefix.cached * BLOCK_TOKENS;
        row->forks[1] = MIN(sequence->common_tokens / BLOCK_TOKENS, row->shareable) * BLOCK_TOKENS;
        row->forks[2] = MIN(sequence->stem_tokens / BLOCK_TOKENS, row->shareable) * BLOCK_TOKENS;
    }
    *shared = row->trimmed_at;
    return true;
}

int32_t row_state_shared_blocks(const RowStates *states, int32_t slot) {
    return states->rows[slot].shared * state_paged_tables(&states->plan);
}

static int32_t take_block(RowStates *states) {
    states->unshared_blocks++;
    return cache_blocks_take(states->cache);
}

static void drop_block(RowStates *states, RowState *row, int32_t index, int32_t table) {
    int32_t *block = entry(states, row, index, table);
    if (*block != NO_BLOCK) {
        if (index >= row->shared) {
            states->unshared_blocks--;
        }
        cache_blocks_release(states->cache, *block);
        *block = NO_BLOCK;
    }
}

bool row_state_grow(RowStates *states, int32_t slot, int32_t length) {
    RowState *row = &states->rows[slot];
    int64_t more = MAX(divide_up(length, BLOCK_TOKENS) - listed_rows(states, row), 0);
    int64_t blocks = more * states->plan.table_count;
    if (blocks > cache_blocks_available(states->cache)) {
        return false;
    }
    for (int64_t i = 0; i < blocks; i++) {
        ARRAY_PUSH(&row->blocks, take_block(states));
    }
    return true;
}

static void publish_prefix(RowStates *states, RowState *row, int32_t end) {
    for (; row->named < MIN(row->shareable, end / BLOCK_TOKENS); row->named++) {
        row->last_name = name_block(row, row->named, row->last_name);
        for (int32_t table = 0; table < states->plan.table_count; table++) {
            int32_t block = *entry(states, row, row->named, table);
            if (block != NO_BLOCK) {
                cache_blocks_publish(states->cache, block,
                                     prefix_name_in_table(row->last_name, table));
            }
        }
    }
}

int32_t row_state_span_end(const RowStates *states, int32_t slot, int32_t position, int32_t end) {
    const RowState *row = &states->rows[slot];
    for (size_t i = 0; snapshots_have_spare(states->snapshots) && i < COUNT_OF(row->forks); i++) {
        end = row->forks[i] > position ? MIN(end, row->forks[i]) : end;
    }
    return snapshots_have_wave(states->snapshots) ? end : position;
}

static void leave_snapshot(RowStates *states, RowState *row) {
    snapshots_release(states->snapshots, row->snapshot);
    row->snapshot = NO_SNAPSHOT;
}

/* The first block of the row's recurrent state. */
static int32_t find_state(const RowStates *states, const RowState *row) {
    int32_t after_cache = states->usable_blocks + 1;
    return row->snapshot == NO_SNAPSHOT
               ? row->slab
               : after_cache + (row->snapshot - 1) * states->plan.slab_blocks;
}

/* The row's prefix is named up to `end`, if that is a fork. */
static void route_state(RowStates *states, RowState *row, int32_t end, StepSpan *span) {
    bool is_fork = false;
    for (size_t i = 0; i < COUNT_OF(row->forks); i++) {
        is_fork |= end == row->forks[i];
    }
    int32_t written = NO_SNAPSHOT;
    if (is_fork && snapshots_have_spare(states->snapshots)) {
        written = snapshots_take(states->snapshots, row->last_name);
    }
    span->wave = snapshots_place(states->snapshots, row->snapshot, written);
    span->from_state = find_state(states, row);
    leave_snapshot(states, row);
    row->snapshot = written;
    span->to_state = find_state(states, row);
}

void row_state_list(RowStates *states, StepSpan *span, Step *step) {
    RowState *row = &states->rows[span->slot];
    int32_t end = span->first_position + span->token_count;
    int64_t tables = states->plan.table_count;
    int64_t count = divide_up(end, BLOCK_TOKENS);
    span->first_block = step->block_count;
    memcpy(step->blocks + span->first_block * tables, row->blocks.items,
           (size_t)(count * tables) * sizeof *step->blocks);
    step->block_count += (int32_t)count;
    publish_prefix(states, row, end);
    route_state(states, row, end, span);
}

void row_states_end_step(RowStates *states) {
    snapshots_end_step(states->snapshots);
}

void row_state_trim(RowStates *states, int32_t slot, int32_t position) {
    RowState *row = &states->rows[slot];
    for (int32_t table = 0; table < states->plan.table_count; table++) {
        int32_t end = MIN(first_visible(states, table, position), listed_rows(states, row));
        for (int32_t index = first_visible(states, table, row->trimmed_at); index < end; index++) {
            drop_block(states, row, index, table);
        }
    }
    row->trimmed_at = position;
}

void row_state_close(RowStates *states, int32_t slot) {
    RowState *row = &states->rows[slot];
    /* From the end, so that a prefix's later blocks are forgotten before its earlier ones. */
    for (int32_t index = listed_rows(states, row) - 1; index >= 0; index--) {
        for (int32_t table = 0; table < states->plan.table_count; table++) {
            drop_block(states, row, index, table);
        }
    }
    row->blocks.count = 0;
    drop_slab(states, row);
    leave_snapshot(states, row);
}

static void empty_swapped(RowStates *states, TokenList *swapped) {
    for (size_t i = 0; i < swapped->count; i++) {
        if (swapped->items[i] != NO_BLOCK) {
            cache_blocks_release(states->swap, swapped->items[i]);
        }
    }
    swapped->count = 0;
}

static void forget_swapped(RowStates *states, RowState *row) {
    empty_swapped(states, &row->swapped);
    empty_swapped(states, &row->swapped_slab);
    row->swapped_length = 0;
}

void row_state_release(RowStates *states, int32_t slot) {
    row_state_close(states, slot);
    forget_swapped(states, &states->rows[slot]);
}

static int32_t count_blocks(const TokenList *blocks, size_t first) {
    int32_t count = 0;
    for (size_t i = first; i < blocks->count; i++) {
        count += blocks->items[i] != NO_BLOCK;
    }
    return count;
}

/* Returns its place in the swap space. */
static int32_t move_out(RowStates *states, int32_t block, Step *step) {
    BlockMove move = {.cache_block = block, .swap_block = cache_blocks_take(states->swap)};
    step->moves[step->swap_in_count + step->swap_out_count++] = move;
    return move.swap_block;
}

static void move_in(BlockMove move, Step *step) {
    REQUIRE(step->swap_out_count == 0);
    step->moves[step->swap_in_count++] = move;
}

/* What is shared goes too, since it may be forgotten when the row comes back. */
bool row_state_swap_out(RowStates *states, int32_t slot, int32_t length, Step *step) {
    RowState *row = &states->rows[slot];
    int32_t count = count_blocks(&row->blocks, 0);
    if (count == 0 || count + states->plan.slab_blocks > cache_blocks_available(states->swap)) {
        return false;
    }
    for (size_t i = 0; i < row->blocks.count; i++) {
        int32_t block = row->blocks.items[i];
        ARRAY_PUSH(&row->swapped, block == NO_BLOCK ? NO_BLOCK : move_out(states, block, step));
    }
    for (int32_t i = 0; i < states->plan.slab_blocks; i++) {
        ARRAY_PUSH(&row->swapped_slab, move_out(states, find_state(states, row) + i, step));
    }
    row->swapped_length = length;
    return true;
}

bool row_state_swap_in(RowStates *states, int32_t slot, int32_t shared, Step *step,
                       int32_t *length) {
    RowState *row = &states->rows[slot];
    *length = MAX(shared, row->swapped_length);
    row_state_trim(states, slot, *length);
    if (count_blocks(&row->swapped, row->blocks.count) > cache_blocks_available(states->cache)) {
        return false;
    }
    for (size_t i = row->blocks.count; i < row->swapped.count; i++) {
        BlockMove move = {.cache_block = NO_BLOCK, .swap_block = row->swapped.items[i]};
        if (move.swap_block != NO_BLOCK) {
            move.cache_block = take_block(states);
            move_in(move, step);
        }
        ARRAY_PUSH(&row->blocks, move.cache_block);
    }
    if (*length > shared) {
        leave_snapshot(states, row);
        for (size_t i = 0; i < row->swapped_slab.count; i++) {
            move_in((BlockMove){row->slab + (int32_t)i, row->swapped_slab.items[i]}, step);
        }
    }
    forget_swapped(states, row);
    return true;
}
