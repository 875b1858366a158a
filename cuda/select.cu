#include "communicator.h"
#include "overlap.h"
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

static Chunk describe_chunk(const Device *device, const DeviceStep *step, int32_t first) {
    const Geometry &geometry = device->geometry;
    Chunk chunk = {};
    chunk.first = first;
    chunk.count = MIN(device->layout.chunk_targets, step->shape.targets - first);
    chunk.targets = step->targets + first;
    chunk.shards = geometry.shards;
    chunk.shard = device->shard;
    chunk.vocab_size = geometry.vocab_size;
    chunk.vocab_stride = geometry.vocab_stride;
    chunk.top_count = geometry.top_count;
    chunk.vocab = vocab_range(device);
    chunk.logits = area<float>(device, AREA_WIDE);
    if (geometry.top_count == 0) {
        chunk.logits += int64_t(device->shard) * chunk.count * geometry.vocab_stride;
    }
    chunk.summaries = area<char>(device, AREA_SUMMARIES);
    chunk.summary_bytes = device->layout.summary_bytes;
    chunk.maxima = area<float>(device, AREA_MAXIMA);
    chunk.searches = area<FilterSearch>(device, AREA_SEARCHES);
    chunk.histograms = area<uint64_t>(device, AREA_HISTOGRAMS);
    return chunk;
}

static Weighing describe_weighing(const Device *device) {
    const Geometry &geometry = device->geometry;
    Weighing weighing = {};
    weighing.temperature_count = geometry.temperatures.count;
    weighing.draw_count = geometry.draw_count;
    weighing.total_count = weight_totals_per_target(&geometry);
    weighing.run_count = int32_t(divide_up(vocab_range(device).count, RUN_LOGITS));
    for (int32_t i = 0; i < geometry.temperatures.count; i++) {
        weighing.scales[i] = float(M_LOG2E / geometry.temperatures.values[i]);
    }
    weighing.draw_scale = LOG2_E;
    weighing.all_totals = area<uint64_t>(device, AREA_WEIGHT_TOTALS);
    weighing.all_run_totals = area<uint64_t>(device, AREA_RUN_TOTALS);
    weighing.all_draws = area<uint64_t>(device, AREA_DRAWS);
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

void select(Device *device, const DeviceStep *step, const void *normed, const Matrix *head) {
    REQUIRE(head->rows >= vocab_range(device).count);
    await_finished(device);
    const Weighing weighing = describe_weighing(device);
    for (int32_t first = 0; first < step->shape.targets; first += device->layout.chunk_targets) {
        Chunk chunk = describe_chunk(device, step, first);
        auto *sources = area<uint4>(device, AREA_NARROW);
        launch(device, gather_sources, {chunk.count, THREADS}, chunk.targets,
               static_cast<const uint4 *>(normed), device->geometry.hidden_size / VECTOR_VALUES,
               sources);
        multiply(device, head_shape(device), chunk.count, sources, head->data, chunk.logits);
        if (float cap = device->geometry.arithmetic.logit_cap; cap != 0) {
            cap_logits(device, chunk, cap);
        }
        if (step->shape.filters) {
            find_filter_floors(device, chunk, step->shape.filters);
        }
        measure_logits(device, chunk, weighing);
        if (chunk.top_count == 0) {
            all_gather(device, area(device, AREA_WIDE),
                       int64_t(chunk.count) * chunk.vocab_stride * sizeof(float));
        }
        merge_summaries(device, step, chunk);
        if (weighing.total_count) {
            report_weighed(device, step, chunk, weighing);
        }
    }
}

} // namespace gpu
