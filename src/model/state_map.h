/* Where each sublayer's state lies in a shard's memory. Pure arithmetic. */
#ifndef LLMBATCH_MODEL_STATE_MAP_H
#define LLMBATCH_MODEL_STATE_MAP_H

#include "llmbatch/model/shard.h"

/* One allocation: a unit for every block of the cache, or for every slot. */
typedef struct {
    int64_t unit_bytes;
    bool is_per_row;
} StateArray;

enum { NO_STATE = -1 };

typedef struct {
    int32_t array; /* or NO_STATE */
    int32_t block_table;
    /* Of a layer that fills only a part of each unit: its start in bytes, and the rest. */
    int64_t offset, gap_values;
} StatePlace;

typedef struct {
    StatePlan plan;
    ARRAY(StateArray) arrays;
    StatePlace *places; /* for each of the model's sublayers; only the stage's are set */
} StateMap;

StateMap state_map_create(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                          int32_t max_length);
void state_map_free(StateMap *map);

#endif
