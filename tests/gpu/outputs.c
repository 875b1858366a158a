#include "outputs.h"

void outputs_compute(const Rig *rig, const int32_t *tokens, ForwardPass *pass, void *context,
                     const Tensor *outputs, int count, float **values) {
    Step step = step_create(&rig->blueprint);
    step_add_span(&step, 0, rig->blueprint.limits.max_tokens, tokens, NULL);
    rig_run(rig, &step, pass, context);
    for (int i = 0; i < count; i++) {
        values[i] = rig_read(rig, outputs[i]);
    }
    step_free(&step);
}

void outputs_expect_close(const OutputCheck *checks, int count, float **found, float **expected,
                          int64_t tokens, NumberType type) {
    for (int i = 0; i < count; i++) {
        expect_close(checks[i].name, found[i], expected[i], tokens, checks[i].width,
                     checks[i].roundings * rounding_of(type));
        free(expected[i]);
        free(found[i]);
    }
}
