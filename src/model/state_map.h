/* Where each sublayer's state lies in a shard's memory. Pure arithmetic. */
#ifndef LLMBATCH_MODEL_STATE_MAP_H
#define LLMBATCH_MODEL_STATE_MAP_H

#include "llmbatch/model/shard.h"

enum { NO_STATE = -1 };

typedef struct {
    int32_t array; /* or NO_STATE */
    int32_t block_table;
    int64_t offset;       /* in bytes, into a block's unit or a slab's units */
    int64_t block_stride; /* a unit, in the layer's values */
} StatePlace;

typedef struct {
    StatePlan plan;
    ARRAY(int64_t) unit_bytes; /* of each array: an allocation with a unit for every block */
    StatePlace *places;        /* for each of the model's sublayers; only the stage's are set */
} StateMap;

StateMap state_map_create(const ModelConfig *config, Stage stage, Shard shard, NumberType type,
                          int32_t max_length);
void state_map_free(StateMap *map);

#endif
