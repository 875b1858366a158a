/* From a router's logits to each token's experts, and to the row tiles of the grouped GEMMs. */
#ifndef LLMBATCH_CUDA_EXPERTS_ROUTING_CUH
#define LLMBATCH_CUDA_EXPERTS_ROUTING_CUH

#include "../common/kernel.cuh"

namespace gpu {

struct Routes {
    int experts, per_token;
    Choice *choices;      /* [tokens, per_token], by ascending expert */
    int32_t *counts;      /* zeros between layers */
    int32_t *first_pairs; /* each expert's first pair */
    int first_held, held; /* the shard's experts; a choice of another makes no pair */

    DEVICE_INLINE bool holds(int expert) const {
        return uint32_t(expert - first_held) < uint32_t(held);
    }

    DEVICE_INLINE Choice choice(int64_t token, int i) const {
        return choices[token * per_token + i];
    }

    DEVICE_INLINE int64_t pair_of(Choice choice) const {
        return first_pairs[choice.expert] + choice.rank;
    }
};

/* Where the plan goes. The two GEMMs' tiles differ in where an expert's weights start. */
struct Tiling {
    int tile_rows;
    RowTile *gate_up_tiles, *down_tiles;
    int gate_up_rows, down_rows; /* of an expert's weights */
    int32_t *tile_count, *pair_count;
};

DEVICE_INLINE float router_sigmoid(float logit) {
    return 1 / (1 + expf(-logit));
}

/* Reads the scratch's router_logits, and fills in what `routes` and `tiling` point to. */
void route_tokens(Device *device, int64_t tokens, const Moe *moe, const MoeScratch &scratch,
                  const Routes &routes, const Tiling &tiling);

} // namespace gpu

#endif
