/* The kernels behind attend(). Each writes the rows of `output` for its own kind of token. */
#ifndef LLMBATCH_CUDA_ATTENTION_ATTEND_H
#define LLMBATCH_CUDA_ATTENTION_ATTEND_H

#include "../runtime/device.h"

namespace gpu {

void attend_decode(Device *device, const DeviceStep &step, const Attention *attention,
                   void *output);
void attend_prefill(Device *device, const DeviceStep &step, const Attention *attention,
                    void *output);

/* For a device that is_hopper, and heads of 128. */
void attend_prefill_sm90(Device *device, const DeviceStep &step, const Attention *attention,
                         void *output);

/* After those, for all tokens of a shape that has_output_gate. */
void apply_output_gate(Device *device, const DeviceStep &step, const Attention *attention,
                       void *output);

} // namespace gpu

#endif
