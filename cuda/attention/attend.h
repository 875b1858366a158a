/* The kernels behind attend(). Each writes the rows of `output` for its own kind of token. */
#ifndef LLMBATCH_CUDA_ATTENTION_ATTEND_H
#define LLMBATCH_CUDA_ATTENTION_ATTEND_H

#include "../runtime/device.h"

namespace gpu {

void attend_decode(Device *device, const DeviceStep &step, const Attention *attention,
                   void *output);
void attend_prefill(Device *device, const DeviceStep &step, const Attention *attention,
                    void *output);

/* For heads of two slices, without a soft cap. */
void attend_prefill_sliced(Device *device, const DeviceStep &step, const Attention *attention,
                           void *output);

/* For a device that is_hopper, and heads of 128. */
void attend_prefill_sm90(Device *device, const DeviceStep &step, const Attention *attention,
                         void *output);

/* For a device that is_hopper, and heads of 256 or 512 with a 16-bit cache and no soft cap. */
void attend_prefill_wide_sm90(Device *device, const DeviceStep &step, const Attention *attention,
                              void *output);

/* After those, for all tokens of a shape that has_output_gate. */
void apply_output_gate(Device *device, const DeviceStep &step, const Attention *attention,
                       void *output);

/* Collective; for rope_store(), with a norm across_heads. Returns [shards, tokens]. */
const QkSquares *gather_qk_squares(Device *device, const DeviceStep &step,
                                   const Attention *attention);

} // namespace gpu

#endif
