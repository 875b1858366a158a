/* Chooses attention's kernels, by the card and the shape alone. */
#include "attend.h"

#include "../runtime/operations.h"

namespace gpu {

static void attend_given(Device *device, const DeviceStep &step, const Attention *attention,
                         void *output) {
#if HOPPER_KERNELS
    if (device->is_hopper && attention->shape.head_size == 128) {
        attend_prefill_sm90(device, step, attention, output);
        return;
    }
#endif
    attend_prefill(device, step, attention, output);
}

void attend(Device *device, const DeviceStep &step, const Attention *attention, void *output) {
    attend_decode(device, step, attention, output);
    attend_given(device, step, attention, output);
    if (attention->shape.has_output_gate) {
        apply_output_gate(device, step, attention, output);
    }
}

} // namespace gpu
