/* The working memory, and steps. A step runs inside submit(), and its results keep until wait(). */
#include "device.h"
#include "matrix.h"

static ResultArrays take_results(Arena *arena, const Geometry *geometry) {
    int64_t targets = geometry->max_targets;
    int64_t width = geometry->top_count > 0 ? geometry->top_count : geometry->vocab_size;
    ResultArrays results;
    results.summaries = ARENA_ARRAY(arena, TargetSummary, targets);
    results.top_ids = ARENA_ARRAY(arena, int32_t, targets * geometry->top_count);
    results.logprobs = ARENA_ARRAY(arena, float, (targets * width));
    results.draw_ids = ARENA_ARRAY(arena, int32_t, targets * geometry->draw_count);
    results.draw_logprobs = ARENA_ARRAY(arena, float, (targets * geometry->draw_count));
    results.log_normalizers = ARENA_ARRAY(arena, float, (targets * geometry->temperatures.count));
    return results;
}

static Workspace take_workspace(Arena *arena, const Geometry *geometry) {
    int64_t tokens = geometry->max_tokens;
    int64_t chunk_rows = MIN(CHUNK_ROWS, MAX(tokens, geometry->max_targets));
    int64_t attended = (int64_t)geometry->query_heads * geometry->head_size;
    int64_t depth = MAX(attended, geometry->hidden_size);
    depth = MAX(depth, MAX(geometry->mlp_size, geometry->expert_size));
    Workspace work = {0};
    work.step.ids = ARENA_ARRAY(arena, int32_t, tokens);
    work.step.pieces = ARENA_ARRAY(arena, StepSpan, geometry->max_spans + tokens / PIECE_TOKENS);
    work.slots = ARENA_ARRAY(arena, int32_t, geometry->slots);
    work.staged = ARENA_ARRAY(arena, float, cpu_staged_count(chunk_rows, depth));
    work.product = ARENA_ARRAY(
        arena, float, MAX(tokens * geometry->hidden_size, chunk_rows * 2 * geometry->mlp_size));
    work.experts = cpu_expert_memory(arena, geometry);
    work.select = cpu_select_memory(arena, geometry);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        work.results[i] = take_results(arena, geometry);
    }
    return work;
}

/* Less attention's few hundred KiB a thread, which are small beside the thread's stack. */
int64_t cpu_working_bytes(const Geometry *geometry) {
    Arena counter = {0};
    (void)take_workspace(&counter, geometry);
    return counter.used;
}

void cpu_prepare(Device *device, const Geometry *geometry) {
    REQUIRE(geometry->shards == group_size(device->group));
    device->geometry = *geometry;
    device->first_id = group_index(device->group) * geometry->vocab_stride;
    device->id_count = MIN(geometry->vocab_stride, geometry->vocab_size - device->first_id);
    Arena arena = {.memory = cpu_allocate(device, cpu_working_bytes(geometry))};
    device->work = take_workspace(&arena, geometry);
    device->thread_memory =
        cpu_allocate(device, thread_pool_size(device->pool) * cpu_attend_bytes(geometry));
}

static void cut_into_pieces(DeviceStep *step, const StepSpan *span) {
    for (int32_t done = 0; done < span->token_count; done += PIECE_TOKENS) {
        step->pieces[step->piece_count++] =
            (StepSpan){.first_token = span->first_token + done,
                       .token_count = MIN(PIECE_TOKENS, span->token_count - done),
                       .first_position = span->first_position + done,
                       .first_block = span->first_block};
    }
}

void cpu_submit(Device *device, const Step *step, ForwardPass *pass, void *context) {
    if (device->failed) {
        return;
    }
    const Geometry *limits = &device->geometry;
    REQUIRE(device->steps_submitted - device->steps_awaited < STEPS_IN_FLIGHT);
    REQUIRE(step->token_count <= limits->max_tokens && step->span_count <= limits->max_spans &&
            step->target_count <= limits->max_targets);
    DeviceStep *running = &device->work.step;
    running->host = step;
    for (int32_t i = 0; i < step->token_count; i++) {
        int32_t token = step->tokens[i];
        running->ids[i] = i < step->decode_count ? device->work.slots[token] : token;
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
    const ResultArrays *arrays = &device->work.results[device->steps_awaited++ % STEPS_IN_FLIGHT];
    *results = (StepResults){arrays->summaries, arrays->top_ids,       arrays->logprobs,
                             arrays->draw_ids,  arrays->draw_logprobs, arrays->log_normalizers};
    return true;
}
