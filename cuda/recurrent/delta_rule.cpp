/* Walks the step's runs, in the order of recurrent_pack(). */
#include "delta_rule.h"

#include "../runtime/operations.h"

namespace gpu {

void delta_rule(Device *device, const DeviceStep &step, const DeltaNet *layer, void *output) {
    const RecurrentCounts &counts = step.shape.recurrent;
    Runs tokens = {step.runs, step.shape.decode_tokens};
    decode_delta_rule(device, tokens, layer, output);
    const RecurrentRun *next = tokens.first + tokens.count;
    for (int wave = 0; wave < MAX_WAVES; wave++) {
        Runs spans = {next, counts.spans[wave]};
        Runs chunks = {spans.first + spans.count, counts.chunks[wave]};
        prepare_chunks(device, chunks, layer, output);
        scan_chunks(device, spans, layer, output);
        next = chunks.first + chunks.count;
    }
}

} // namespace gpu
