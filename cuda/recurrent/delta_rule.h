/* The kernels behind delta_rule(). Each writes the rows of `output` for the tokens of its runs. */
#ifndef LLMBATCH_CUDA_RECURRENT_DELTA_RULE_H
#define LLMBATCH_CUDA_RECURRENT_DELTA_RULE_H

#include "../runtime/device.h"

namespace gpu {

/* A part of the packed step's list. */
struct Runs {
    const RecurrentRun *first;
    int32_t count;
};

/* Prefill: all that does not depend on the state, and then the rest. */
void prepare_chunks(Device *device, Runs chunks, const DeltaNet *layer, void *output);
void scan_chunks(Device *device, Runs spans, const DeltaNet *layer, void *output);

void decode_delta_rule(Device *device, Runs tokens, const DeltaNet *layer, void *output);

} // namespace gpu

#endif
