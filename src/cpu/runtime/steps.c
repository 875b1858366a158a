/* Steps in flight. A step runs inside submit(), and its results keep until wait(). */
#include "device.h"

static void cut_into_pieces(DeviceStep *step, const StepSpan *span) {
    for (int32_t done = 0; done < span->token_count; done += PIECE_TOKENS) {
        step->pieces[step->piece_count++] =
            (StepSpan){.first_token = span->first_token + done,
                       .token_count = MIN(PIECE_TOKENS, span->token_count - done),
                       .first_position = span->first_position + done,
                       .first_block = span->first_block,
                       .slot = span->slot};
    }
}

void cpu_submit(Device *device, const Step *step, ForwardPass *pass, void *context) {
    if (device->failed) {
        return;
    }
    const StepLimits *limits = &device->blueprint.limits;
    REQUIRE(device->steps_submitted - device->steps_awaited < STEPS_IN_FLIGHT);
    REQUIRE(step->token_count <= limits->max_tokens && step->span_count <= limits->max_spans &&
            step->block_count <= limits->max_blocks && step->target_count <= limits->max_targets &&
            step->edit_count <= limits->max_edits);
    DeviceStep *running = &device->work.step;
    running->host = step;
    for (int32_t i = 0; i < step->token_count; i++) {
        int32_t token = step->tokens[i];
        running->ids[i] = token < 0 ? device->work.slots[slot_reference(token)] : token;
    }
    running->piece_count = 0;
    for (int32_t i = 0; i < step->span_count; i++) {
        cut_into_pieces(running, &step->spans[i]);
    }
    pass(context, running);
    device->steps_submitted++;
}

bool cpu_wait(Device *device, StepResults *results, Error *error) {
    if (!cpu_synchronize(device, error)) {
        return false;
    }
    REQUIRE(device->steps_awaited < device->steps_submitted);
    const ResultArrays *arrays = &device->work.results[device->steps_awaited % STEPS_IN_FLIGHT];
    device->steps_awaited++;
    *results = (StepResults){arrays->summaries,     arrays->top_ids,       arrays->logprobs,
                             arrays->draw_ids,      arrays->draw_logprobs, arrays->log_normalizers,
                             arrays->query_logprobs};
    return true;
}
