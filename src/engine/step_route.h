/* How a step gets from the leader to every worker of its replica.
 *
 * The leader is the first shard of the last stage, where the results are. It sends a step to the
 * first stage, and each stage hands it on once it has started it. So a stage that is behind holds
 * up only the one before it. Within a stage, the first shard broadcasts it. */
#ifndef LLMBATCH_ENGINE_STEP_ROUTE_H
#define LLMBATCH_ENGINE_STEP_ROUTE_H

#include "llmbatch/engine/engine.h"

/* A step without tokens or moves tells the followers to stop. */
static inline bool step_is_empty(const Step *step) {
    return step->token_count == 0 && step->swap_in_count == 0 && step->swap_out_count == 0;
}

/* For the leader. The first is collective over its stage, and the second needs several stages. */
void step_share_with_shards(const Engine *engine, Step *step);
void step_send_to_first_stage(const Engine *engine, Step *step);

/* For a follower: fills in the next step, and later hands it on if another stage awaits it. */
void step_take(const Engine *engine, Step *step);
void step_hand_on(const Engine *engine, Step *step);

#endif
