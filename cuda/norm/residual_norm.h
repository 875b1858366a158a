/* The end of every operation that adds to the residual. */
#ifndef LLMBATCH_CUDA_NORM_RESIDUAL_NORM_H
#define LLMBATCH_CUDA_NORM_RESIDUAL_NORM_H

#include "../collectives/overlap.h"

namespace gpu {

/* Writes this shard's addend for those rows, as activations. */
using AddendWork = std::function<void(Rows rows, void *addend)>;

/* Collective. residual += the shards' sum of the addends, plus any `bias`; then the norm. */
void produce_add_norm(Device *device, const DeviceStep &step, const AddendWork &produce,
                      const float *bias, const ResidualNorm *stream);

} // namespace gpu

#endif
