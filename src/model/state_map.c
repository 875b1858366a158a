/* Layers that keep their state alike are dealt into block tables, the same number to each. The nth
 * layer of every table uses the nth array. So a block is as large in one table as in any other, and
 * a block that a window gives up can serve any table next.
 *
 * Where one pool's layers have smaller blocks than another's, as in Gemma 4, several of them lie
 * side by side in each unit of one array. A *place* is an array in a table.
 *
 * Recurrent layers are dealt among the same arrays. Those of one array lie side by side in a slab's
 * units, which are consecutive there.
 *
 * The tables follow from the whole model, since one scheduler fills them for all stages. A stage
 * has only the arrays that its own layers need. */
#include "state_map.h"

#include "sublayers/sublayer.h"

/* In bytes: that of an allocation. */
enum { STATE_ALIGNMENT = 256 };

/* The layers that have one pool. */
typedef struct {
    StatePool pool;
    int32_t layers, layers_a_place;
    int32_t first_table, placed;
    int64_t place_bytes; /* taken of its last place */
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
    pools->groups[pools->count] = (PoolGroup){.pool = pool, .layers_a_place = INT32_MAX};
    return &pools->groups[pools->count++];
}

static int64_t largest_block_values(const ModelConfig *config, Shard shard) {
    int64_t values = 0;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        values = MAX(values, keeps_blocks(slice.pool) ? slice.state_values : 0);
    }
    return values;
}

/* The tables are the same on every shard, so a place takes as many layers as fit on all. */
static void fit_layers_into_places(Pools *pools, const ModelConfig *config, int32_t shards) {
    const int32_t unlike_shards = pools->has_windows ? shards : 1;
    for (Shard shard = {0, shards}; shard.index < unlike_shards; shard.index++) {
        int64_t room = largest_block_values(config, shard);
        for (size_t i = 0; i < config->sublayers.count; i++) {
            SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
            if (keeps_blocks(slice.pool)) {
                PoolGroup *group = find_or_add_group(pools, slice.pool);
                int64_t fitting = pools->has_windows ? room / slice.state_values : 1;
                group->layers_a_place = (int32_t)MIN(group->layers_a_place, fitting);
            }
        }
    }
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
    Pools pools = {.has_windows = windows_pay(config, max_length)};
    for (size_t i = 0; i < config->sublayers.count; i++) {
        StatePool pool = sublayer_slice(config, &config->sublayers.items[i], WHOLE_MODEL).pool;
        if (keeps_blocks(pool)) {
            find_or_add_group(&pools, pool)->layers++;
        }
    }
    fit_layers_into_places(&pools, config, shards);
    return pools;
}

static int64_t count_group_tables(const PoolGroup *group, int32_t arrays) {
    int64_t layers_a_table = (int64_t)group->layers_a_place * arrays;
    REQUIRE(layers_a_table > 0);
    return divide_up(group->layers, layers_a_table);
}

typedef struct {
    int64_t tables, places, paged_places;
} Room;

static Room count_room(const Pools *pools, int32_t arrays) {
    Room room = {0};
    for (const PoolGroup *group = pools->groups; group < pools->groups + pools->count; group++) {
        int64_t tables = count_group_tables(group, arrays);
        room.tables += tables;
        room.places += tables * arrays;
        room.paged_places += group->pool.kind == STATE_PAGED ? tables * arrays : 0;
    }
    return room;
}

/* The number that leaves the fewest places unused in groups' last tables; then the fewest of those
 * that grow with a row; then the greatest. */
static int32_t choose_array_count(const Pools *pools, int32_t most) {
    int32_t best = most;
    for (int32_t arrays = most; arrays > 0; arrays--) {
        Room room = count_room(pools, arrays);
        Room least = count_room(pools, best);
        bool is_less = room.places < least.places ||
                       (room.places == least.places && room.paged_places < least.paged_places);
        best = is_less && room.tables <= MAX_BLOCK_TABLES ? arrays : best;
    }
    return best;
}

static void list_tables(Pools *pools, int32_t arrays, StatePlan *plan) {
    for (PoolGroup *group = pools->groups; group < pools->groups + pools->count; group++) {
        group->first_table = plan->table_count;
        for (int64_t table = 0; table < count_group_tables(group, arrays); table++) {
            plan->tables[plan->table_count++] = group->pool;
        }
    }
}

static int32_t count_stage_arrays(Pools *pools, const ModelConfig *config, Stage stage,
                                  int32_t model_arrays) {
    int64_t layers[MAX_SHAPES] = {0};
    int64_t arrays = 0;
    for (size_t i = stage.first; i < stage.end; i++) {
        StatePool pool = sublayer_slice(config, &config->sublayers.items[i], WHOLE_MODEL).pool;
        if (keeps_blocks(pool)) {
            const PoolGroup *group = find_or_add_group(pools, pool);
            int64_t layers_an_array =
                group->layers_a_place * count_group_tables(group, model_arrays);
            REQUIRE(layers_an_array > 0);
            int64_t count = ++layers[group - pools->groups];
            arrays = MAX(arrays, divide_up(count, layers_an_array));
        }
    }
    return (int32_t)arrays;
}

static NumberType state_type(const SublayerSlice *slice, NumberType activation_type) {
    if (slice->pool.kind == STATE_PER_ROW) {
        return TYPE_FLOAT32; /* a recurrent state adds up a whole row */
    }
    return slice->is_state_fp8 ? TYPE_FLOAT8 : activation_type;
}

/* Gives a layer the group's next place, or the next part of its last. */
static StatePlace place_layer(PoolGroup *group, int32_t arrays, int64_t bytes) {
    REQUIRE(arrays > 0);
    int32_t place = group->placed / group->layers_a_place;
    group->place_bytes = group->placed++ % group->layers_a_place == 0 ? 0 : group->place_bytes;
    StatePlace placed = {.array = place % arrays,
                         .block_table = group->first_table + place / arrays,
                         .offset = group->place_bytes};
    group->place_bytes += bytes;
    return placed;
}

static int32_t count_recurrent_layers(const ModelConfig *config, Stage stage) {
    int32_t count = 0;
    for (size_t i = stage.first; i < stage.end; i++) {
        StatePool pool = sublayer_slice(config, &config->sublayers.items[i], WHOLE_MODEL).pool;
        count += pool.kind == STATE_PER_ROW;
    }
    return count;
}

static int64_t state_bytes(const SublayerSlice *slice, NumberType activation_type) {
    return slice->state_values * number_type_size(state_type(slice, activation_type));
}

/* The most that one layer of a shard takes: of a block, and for a recurrent state. */
typedef struct {
    int64_t unit, state;
} LayerBytes;

static LayerBytes largest_layer_bytes(const ModelConfig *config, Shard shard, NumberType type) {
    LayerBytes most = {0};
    for (size_t i = 0; i < config->sublayers.count; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        int64_t *bytes = slice.pool.kind == STATE_PER_ROW ? &most.state : &most.unit;
        *bytes = MAX(*bytes, round_up(state_bytes(&slice, type), STATE_ALIGNMENT));
    }
    return most;
}

/* As many as it takes of the largest shard's blocks. */
static int32_t count_slab_blocks(const ModelConfig *config, int32_t shards, NumberType type,
                                 int64_t layers_an_array) {
    LayerBytes most = {0};
    for (Shard shard = {0, shards}; shard.index < shards; shard.index++) {
        LayerBytes bytes = largest_layer_bytes(config, shard, type);
        most = (LayerBytes){MAX(most.unit, bytes.unit), MAX(most.state, bytes.state)};
    }
    REQUIRE(most.unit > 0);
    return (int32_t)divide_up(layers_an_array * most.state, most.unit);
}

/* A shard with smaller blocks pads its units, and a stage with more than its share of these layers
 * gets arrays that only they use. */
static void place_recurrent_layers(StateMap *map, const ModelConfig *config, Stage stage,
                                   Shard shard, NumberType type, int32_t model_arrays) {
    int64_t layers_an_array =
        divide_up(count_recurrent_layers(config, stage_of_whole_model(config)), model_arrays);
    if (layers_an_array == 0) {
        return;
    }
    /* Beside a window, state_row_blocks() would have to allow for prompts cut at a block's edge. */
    REQUIRE(state_paged_tables(&map->plan) == map->plan.table_count);
    map->plan.slab_blocks = count_slab_blocks(config, shard.count, type, layers_an_array);
    int64_t layer_bytes = largest_layer_bytes(config, shard, type).state;
    int64_t placed = 0;
    for (size_t i = stage.first; i < stage.end; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        if (slice.pool.kind == STATE_PER_ROW) {
            StatePlace place = {.array = (int32_t)(placed / layers_an_array),
                                .offset = placed % layers_an_array * layer_bytes};
            if ((size_t)place.array == map->unit_bytes.count) {
                ARRAY_PUSH(&map->unit_bytes, 0);
            }
            int64_t needed = divide_up(place.offset + layer_bytes, map->plan.slab_blocks);
            int64_t *unit_bytes = &map->unit_bytes.items[place.array];
            *unit_bytes = MAX(*unit_bytes, round_up(needed, STATE_ALIGNMENT));
            map->places[i] = place;
            map->plan.row_bytes += state_bytes(&slice, type);
            placed++;
        }
    }
}

static void measure_strides(StateMap *map, const ModelConfig *config, Stage stage, Shard shard,
                            NumberType type) {
    for (size_t i = stage.first; i < stage.end; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        StatePlace *place = &map->places[i];
        if (place->array != NO_STATE) {
            REQUIRE(map->unit_bytes.items);
            place->block_stride =
                map->unit_bytes.items[place->array] / number_type_size(state_type(&slice, type));
        }
    }
}

StateMap state_map_create(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                          int32_t max_length) {
    StateMap map = {.places = NEW_ARRAY(StatePlace, config->sublayers.count)};
    Pools pools = gather_pools(config, shard.count, max_length);
    int32_t model_arrays = choose_array_count(&pools, (int32_t)config->sublayers.count);
    REQUIRE(model_arrays > 0);
    list_tables(&pools, model_arrays, &map.plan);
    int32_t arrays = count_stage_arrays(&pools, config, stage, model_arrays);
    for (int32_t i = 0; i < arrays; i++) {
        ARRAY_PUSH(&map.unit_bytes, 0);
    }
    for (size_t i = stage.first; i < stage.end; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        StatePlace *place = &map.places[i];
        place->array = NO_STATE;
        if (keeps_blocks(slice.pool)) {
            int64_t bytes = state_bytes(&slice, type);
            *place = place_layer(find_or_add_group(&pools, slice.pool), arrays, bytes);
            int64_t *unit_bytes = &map.unit_bytes.items[place->array];
            *unit_bytes = MAX(*unit_bytes, place->offset + bytes);
        }
    }
    place_recurrent_layers(&map, config, stage, shard, type, model_arrays);
    for (size_t i = 0; i < map.unit_bytes.count; i++) {
        map.plan.block_bytes += map.unit_bytes.items[i];
    }
    map.plan.block_bytes = MAX(map.plan.block_bytes, 1);
    measure_strides(&map, config, stage, shard, type);
    return map;
}

void state_map_free(StateMap *map) {
    free(map->unit_bytes.items);
    free(map->places);
}

StatePlan model_state_plan(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                           int32_t max_length) {
    StateMap map = state_map_create(config, stage, shard, type, max_length);
    state_map_free(&map);
    return map.plan;
}
