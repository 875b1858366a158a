/* The room that a row's recurrent state takes in a Gated DeltaNet layer.
 *
 * Moving the matrices is all of a decode step's time there, so a back end may leave them unwritten
 * for a few tokens, and keep those tokens' updates beside them. It may count on a row's prefill
 * spans never following its decode spans. */
#ifndef LLMBATCH_BACKEND_DELTA_STATE_H
#define LLMBATCH_BACKEND_DELTA_STATE_H

#include "llmbatch/backend/blueprint.h"

enum { DELTA_DEFERRED_UPDATES = 3 };

/* In floats. Each value head's deferred updates have a count, and each a decay and two vectors. */
PORTABLE int64_t delta_net_state_room(const DeltaNetShape *shape) {
    int64_t update = 1 + shape->key_size + shape->value_size;
    return delta_net_state_values(shape) +
           shape->value_heads * (1 + DELTA_DEFERRED_UPDATES * update);
}

#endif
