/* Which experts a token takes, and with what weights, as backend.h defines it for a Moe. */
#ifndef LLMBATCH_CPU_EXPERTS_ROUTING_H
#define LLMBATCH_CPU_EXPERTS_ROUTING_H

#include <math.h>

#include "llmbatch/backend/backend.h"

static inline float router_sigmoid(float logit) {
    return 1 / (1 + expf(-logit));
}

/* Both arrays are [expert_count]. `weights` has the router's logits, and gets the routing weights
 * of the experts that `chosen` then marks. */
void cpu_route_token(const Moe *moe, float *weights, bool *chosen);

#endif
