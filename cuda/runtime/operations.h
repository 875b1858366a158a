/* The operations of a ForwardPass, which backend.h describes.
 *
 * When one is called, the all-reduce and the norm of the one before may still be running on the
 * side stream (overlap.h). None of these functions has the type that Backend wants, so each can get
 * into the table only through an adapter in backend.cpp, and the adapters do the waiting. */
#ifndef LLMBATCH_CUDA_RUNTIME_OPERATIONS_H
#define LLMBATCH_CUDA_RUNTIME_OPERATIONS_H

#include "../collectives/overlap.h"

namespace gpu {

/* These get the whole step, once all earlier work is ordered before them. */
void embed_norm(Device *device, const DeviceStep &step, const Matrix *table, float scale,
                const ResidualNorm *stream);
void norm(Device *device, const DeviceStep &step, const ResidualNorm *stream);
void rope_store(Device *device, const DeviceStep &step, const Attention *attention);
void attend(Device *device, const DeviceStep &step, const Attention *attention, void *output);
void latent_store(Device *device, const DeviceStep &step, const LatentAttention *layer);
void latent_attend(Device *device, const DeviceStep &step, const LatentAttention *layer,
                   void *output);
void delta_rule(Device *device, const DeviceStep &step, const DeltaNet *layer, void *output);
void linear_add_norm(Device *device, const DeviceStep &step, const void *input,
                     const Matrix *weights, const float *bias, const ResidualNorm *stream);
void moe_add_norm(Device *device, const DeviceStep &step, const Moe *moe,
                  const ResidualNorm *stream);
void select(Device *device, const DeviceStep &step, const void *normed, const Matrix *head);

/* These are called for each run of rows as soon as it is normed, and may touch no other. */
void linear(Device *device, Rows rows, const void *input, const Matrix *weights, void *output);
void gated_linear(Device *device, Rows rows, const void *input, const GatedLinear *gated,
                  void *output);

} // namespace gpu

#endif
