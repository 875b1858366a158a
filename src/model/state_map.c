/* All layers that keep blocks share one block table, and each has an array of its own. */
#include "state_map.h"

#include "sublayers/sublayer.h"

StateMap state_map_create(const ModelConfig *config, Shard shard, NumberType type) {
    StateMap map = {.plan = {.tables = {{.kind = STATE_PAGED}}, .table_count = 1},
                    .places = NEW_ARRAY(StatePlace, config->sublayers.count)};
    for (size_t i = 0; i < config->sublayers.count; i++) {
        SublayerSlice slice = sublayer_slice(config, &config->sublayers.items[i], shard);
        if (slice.pool.kind == STATE_NONE) {
            map.places[i].array = NO_STATE;
            continue;
        }
        StateArray array = {.unit_bytes = slice.state_values * number_type_size(type),
                            .is_per_row = slice.pool.kind == STATE_PER_ROW};
        map.places[i].array = (int32_t)map.arrays.count;
        ARRAY_PUSH(&map.arrays, array);
        if (array.is_per_row) {
            map.plan.row_bytes += array.unit_bytes;
        } else {
            map.plan.block_bytes += array.unit_bytes;
        }
    }
    return map;
}

void state_map_free(StateMap *map) {
    free(map->arrays.items);
    free(map->places);
}

StatePlan model_state_plan(const ModelConfig *config, Shard shard, NumberType type) {
    StateMap map = state_map_create(config, shard, type);
    state_map_free(&map);
    return map.plan;
}
