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
    const AttentionShape &shape = attention->shape;
    if (device->is_hopper && shape.head_size >= MAX_HEAD_SLICE && !shape.has_fp8_cache &&
        shape.score_cap == 0) {
        attend_prefill_wide_sm90(device, step, attention, output);
        return;
    }
#endif
    if (attention->shape.head_size > MAX_HEAD_SLICE) {
        attend_prefill_sliced(device, step, attention, output);
        return;
    }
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
