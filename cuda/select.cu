#include "communicator.h"
#include "operations.h"
#include "product.h"
#include "select_weights.cuh"

namespace gpu {

constexpr int THREADS = 256;

static __global__ void gather_sources(const StepTarget *targets, const uint4 *normed, int vectors,
                                      uint4 *rows) {
    int64_t source = targets[blockIdx.x].source;
    for (int i = threadIdx.x; i < vectors; i += THREADS) {
        rows[int64_t(blockIdx.x) * vectors + i] = normed[source * vectors + i];
    }
}

static Chunk describe_chunk(const Device *device, const DeviceStep &step,
                            const SelectScratch &scratch, int32_t first) {
    const Blueprint &blueprint = device->blueprint;
    Chunk chunk = {};
    chunk.first = first;
    chunk.count = MIN(select_chunk_targets(&blueprint), step.shape.targets - first);
    chunk.targets = step.targets + first;
    chunk.shards = blueprint.shards;
    chunk.shard = device->shard;
    chunk.vocab_size = blueprint.head.vocab_size;
    chunk.vocab_stride = blueprint.head.vocab_stride;
    chunk.top_count = blueprint.report.top_count;
    chunk.vocab = vocab_range(device);
    chunk.logits = scratch.logits;
    if (blueprint.report.top_count == 0) {
        chunk.logits += int64_t(device->shard) * chunk.count * blueprint.head.vocab_stride;
    }
    chunk.summaries = scratch.summaries;
    chunk.summary_bytes = scratch.summary_bytes;
    chunk.maxima = scratch.maxima;
    chunk.searches = scratch.searches;
    chunk.histograms = scratch.histograms;
    return chunk;
}

static Weighing describe_weighing(const Device *device, const SelectScratch &scratch) {
    const Blueprint &blueprint = device->blueprint;
    Weighing weighing = {};
    weighing.temperature_count = blueprint.report.temperatures.count;
    weighing.draw_count = blueprint.report.draw_count;
    weighing.total_count = weight_totals_per_target(&blueprint);
    weighing.run_count = int32_t(divide_up(vocab_range(device).count, RUN_LOGITS));
    for (int32_t i = 0; i < blueprint.report.temperatures.count; i++) {
        weighing.scales[i] = float(M_LOG2E / blueprint.report.temperatures.values[i]);
    }
    weighing.draw_scale = LOG2_E;
    weighing.all_totals = scratch.weight_totals;
    weighing.all_run_totals = scratch.run_totals;
    weighing.all_draws = scratch.draws;
    return weighing;
}

/* Collective. Leaves all shards' summaries, and the totals of weights if any are wanted. */
static void measure_logits(Device *device, const Chunk &chunk, const Weighing &weighing) {
    if (weighing.total_count && chunk.shards == 1) {
        scan_and_weigh_logits(device, chunk, weighing);
        return;
    }
    scan_logits(device, chunk);
    all_gather(device, chunk.summaries, chunk.count * chunk.summary_bytes);
    if (weighing.total_count) {
        weigh_logits(device, chunk, weighing);
    }
}

void select(Device *device, const DeviceStep &step, const void *normed, const Matrix *head) {
    REQUIRE(head->rows >= vocab_range(device).count);
    expect_use(device, head, USE_HEAD);
    Arena arena = device->work.scratch;
    const SelectScratch scratch = take_select_scratch(&arena, &device->blueprint);
    const Weighing weighing = describe_weighing(device, scratch);
    const int32_t chunk_targets = select_chunk_targets(&device->blueprint);
    for (int32_t first = 0; first < step.shape.targets; first += chunk_targets) {
        Chunk chunk = describe_chunk(device, step, scratch, first);
        auto *sources = static_cast<uint4 *>(scratch.sources);
        launch(device, gather_sources, {chunk.count, THREADS}, chunk.targets,
               static_cast<const uint4 *>(normed), device->blueprint.hidden_size / VECTOR_VALUES,
               sources);
        multiply(device, head_shape(device), chunk.count, sources, head->data, chunk.logits);
        if (float cap = device->blueprint.head.logit_cap; cap != 0) {
            cap_logits(device, chunk, cap);
        }
        if (step.shape.filters) {
            find_filter_floors(device, chunk, step.shape.filters);
        }
        measure_logits(device, chunk, weighing);
        if (chunk.top_count == 0) {
            all_gather(device, scratch.logits,
                       int64_t(chunk.count) * chunk.vocab_stride * sizeof(float));
        }
        merge_summaries(device, step, chunk, scratch.logits);
        if (weighing.total_count) {
            report_weighed(device, step, chunk, weighing);
        }
    }
}

} // namespace gpu
