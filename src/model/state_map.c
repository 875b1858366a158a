/* Layers that keep their state alike are dealt into block tables, the same number to each. The nth
 * layer of every table uses the nth array. So a block is as large in one table as in any other, and
 * a block that a window gives up can serve any table next. */
#include "state_map.h"

#include "sublayers/sublayer.h"

/* The layers that have one pool. */
typedef struct {
    StatePool pool;
    int32_t layers;
    int32_t first_table, placed;
} PoolGroup;

typedef struct {
    PoolGroup groups[MAX_SHAPES];
    int32_t count;
    bool has_windows;
} Pools;

static bool keeps_blocks(StatePool pool) {
    return pool.kind == STATE_PAGED || pool.kind == STATE_WINDOW;
}

static PoolGroup *find_or_add_group(Pools *pools, StatePool pool) {
    if (!pools->has_windows) {
        pool = (StatePool){.kind = STATE_PAGED};
    }
    for (PoolGroup *group = pools->groups; group < pools->groups + pools->count; group++) {
        if (group->pool.kind == pool.kind && group->pool.window == pool.window) {
            return group;
        }
    }
    REQUIRE(pools->count < MAX_SHAPES);
    pools->groups[pools->count] = (PoolGroup){.pool = pool};
    return &pools->groups[pools->count++];
}

/* Layers can share arrays only if their blocks are of one size on every shard. */
static bool blocks_are_alike(const ModelConfig *config, int32_t shards) {
    for (Shard shard = {0, shards}; shard.index < shards; shard.index++) {
        int64_t values = 0;
        for (size_t i = 0; i < config->sublayers.count; i++) {
            SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
            if (keeps_blocks(slice.pool) && values != 0 && values != slice.state_values) {
                return false;
            }
            values = keeps_blocks(slice.pool) ? slice.state_values : values;
        }
    }
    return true;
}

/* Whether rows can grow so long that some window would give up a block. */
static bool windows_pay(const ModelConfig *config, int32_t max_length) {
    for (size_t i = 0; i < config->sublayers.count; i++) {
        StatePool pool = sublayer_slice(config, &config->sublayers.items[i], WHOLE_MODEL).pool;
        if (pool.kind == STATE_WINDOW && pool.window + BLOCK_TOKENS < max_length) {
            return true;
        }
    }
    return false;
}

static Pools gather_pools(const ModelConfig *config, int32_t shards, int32_t max_length) {
    Pools pools = {.has_windows =
                       windows_pay(config, max_length) && blocks_are_alike(config, shards)};
    for (size_t i = 0; i < config->sublayers.count; i++) {
        StatePool pool = sublayer_slice(config, &config->sublayers.items[i], WHOLE_MODEL).pool;
        if (keeps_blocks(pool)) {
            find_or_add_group(&pools, pool)->layers++;
        }
    }
    return pools;
}

static int64_t count_tables(const Pools *pools, int32_t layers_a_table) {
    int64_t tables = 0;
    for (int32_t i = 0; i < pools->count; i++) {
        tables += divide_up(pools->groups[i].layers, layers_a_table);
    }
    return tables;
}

/* The number that leaves the least room unused in groups' last tables; of those, the greatest. */
static int32_t choose_layers_a_table(const Pools *pools, int32_t most) {
    int32_t best = most;
    for (int32_t layers = most; layers > 0 && count_tables(pools, layers) <= MAX_BLOCK_TABLES;
         layers--) {
        if (layers * count_tables(pools, layers) < best * count_tables(pools, best)) {
            best = layers;
        }
    }
    return best;
}

static void list_tables(Pools *pools, int32_t layers_a_table, StatePlan *plan) {
    for (PoolGroup *group = pools->groups; group < pools->groups + pools->count; group++) {
        group->first_table = plan->table_count;
        for (int32_t layer = 0; layer < group->layers; layer += layers_a_table) {
            plan->tables[plan->table_count++] = group->pool;
        }
    }
}

static NumberType state_type(const SublayerSlice *slice, NumberType activation_type) {
    if (slice->pool.kind == STATE_PER_ROW) {
        return TYPE_FLOAT32; /* a recurrent state adds up a whole row */
    }
    return slice->is_state_fp8 ? TYPE_FLOAT8 : activation_type;
}

StateMap state_map_create(const ModelConfig *config, Shard shard, NumberType type,
                          int32_t max_length) {
    StateMap map = {.places = NEW_ARRAY(StatePlace, config->sublayers.count)};
    Pools pools = gather_pools(config, shard.count, max_length);
    int32_t layers_a_table = choose_layers_a_table(&pools, (int32_t)config->sublayers.count);
    list_tables(&pools, layers_a_table, &map.plan);
    for (int32_t i = 0; i < layers_a_table; i++) {
        ARRAY_PUSH(&map.arrays, (StateArray){0});
    }
    for (size_t i = 0; i < config->sublayers.count; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        int64_t bytes = slice.state_values * number_type_size(state_type(&slice, type));
        StatePlace *place = &map.places[i];
        place->array = NO_STATE;
        if (keeps_blocks(slice.pool)) {
            PoolGroup *group = find_or_add_group(&pools, slice.pool);
            place->array = group->placed % layers_a_table;
            place->block_table = group->first_table + group->placed++ / layers_a_table;
            map.arrays.items[place->array].unit_bytes = bytes;
        } else if (slice.pool.kind == STATE_PER_ROW) {
            place->array = (int32_t)map.arrays.count;
            ARRAY_PUSH(&map.arrays, (StateArray){.unit_bytes = bytes, .is_per_row = true});
            map.plan.row_bytes += bytes;
        }
    }
    for (int32_t i = 0; i < layers_a_table; i++) {
        map.plan.block_bytes += map.arrays.items[i].unit_bytes;
    }
    return map;
}

void state_map_free(StateMap *map) {
    free(map->arrays.items);
    free(map->places);
}

StatePlan model_state_plan(const ModelConfig *config, Shard shard, NumberType type,
                           int32_t max_length) {
    StateMap map = state_map_create(config, shard, type, max_length);
    state_map_free(&map);
    return map.plan;
}
