/* The output head, and everything from its logits to a step's results, for a chunk of targets at a
 * time, so that the [tokens, vocabulary] logits never exist whole. Each shard has a range of ids.
 *
 *     gather, GEMM     the targets' rows times this shard's head, to float32 logits
 *     soft_cap.cu      the soft cap, if the model has one
 *     steering.cu      the edits to the logits, if a target is steered
 *     filter.cu        the thresholds of top-k and top-p, if a target uses them
 *     steering.cu      the steered targets' draws, after which the edits are undone
 *     statistics.cu    each shard's top logits, softmax sums and sampled token
 *     merge.cu         the results, from all shards' statistics
 *     draws.cu         the stored draws and the normalisers, if the job wants them
 *     queries.cu       the logprobs at given ids, likewise
 *
 * Shards exchange statistics, and logits only for a report of the whole vocabulary. */
#include "../collectives/communicator.h"
#include "../matmul/gemm.h"
#include "../runtime/operations.h"
#include "token_weights.cuh"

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
    chunk.all_statistics = scratch.all_statistics;
    chunk.statistics_bytes = scratch.statistics_bytes;
    chunk.maxima = scratch.maxima;
    chunk.searches = scratch.searches;
    chunk.histograms = scratch.histograms;
    chunk.steered_draws = scratch.steered_draws;
    int32_t blocks = MIN(device->multiprocessors, int32_t(MAX_PIECE_BLOCKS));
    auto sweeps = int32_t(divide_up(chunk.vocab.count, SWEEP_LOGITS));
    chunk.pieces = MAX(MIN(blocks / chunk.count, MIN(sweeps, int32_t(MAX_ROW_PIECES))), 1);
    chunk.piece_maxima = scratch.piece_maxima;
    chunk.piece_draws = scratch.piece_draws;
    return chunk;
}

static TokenWeights describe_token_weights(const Device *device, const SelectScratch &scratch) {
    const Blueprint &blueprint = device->blueprint;
    TokenWeights token_weights = {};
    token_weights.temperature_count = blueprint.report.temperatures.count;
    token_weights.draw_count = blueprint.report.draw_count;
    token_weights.total_count = weight_totals_per_target(&blueprint);
    token_weights.run_count = int32_t(divide_up(vocab_range(device).count, RUN_LOGITS));
    for (int32_t i = 0; i < blueprint.report.temperatures.count; i++) {
        token_weights.scales[i] = float(M_LOG2E / blueprint.report.temperatures.values[i]);
    }
    token_weights.draw_scale = LOG2_E;
    token_weights.all_totals = scratch.weight_totals;
    token_weights.all_run_totals = scratch.run_totals;
    token_weights.all_draws = scratch.draws;
    return token_weights;
}

/* Collective. Leaves all shards' statistics, and the sums of token weights if any are wanted. */
static void measure_logits(Device *device, const Chunk &chunk, const TokenWeights &token_weights) {
    if (token_weights.total_count && chunk.shards == 1) {
        measure_and_weigh(device, chunk, token_weights);
        return;
    }
    measure_statistics(device, chunk);
    all_gather(device, chunk.all_statistics, chunk.count * chunk.statistics_bytes);
    if (token_weights.total_count) {
        weigh_logits(device, chunk, token_weights);
    }
}

void select(Device *device, const DeviceStep &step, const void *normed, const Matrix *head) {
    REQUIRE(head->rows >= vocab_range(device).count);
    expect_use(device, head, USE_HEAD);
    Arena arena = device->work.scratch;
    const SelectScratch scratch = take_select_scratch(&arena, &device->blueprint);
    const TokenWeights token_weights = describe_token_weights(device, scratch);
    const int32_t chunk_targets = select_chunk_targets(&device->blueprint);
    for (int32_t first = 0; first < step.shape.targets; first += chunk_targets) {
        Chunk chunk = describe_chunk(device, step, scratch, first);
        auto *sources = static_cast<uint4 *>(scratch.sources);
        launch(device, gather_sources, {chunk.count, THREADS}, chunk.targets,
               static_cast<const uint4 *>(normed), device->blueprint.hidden_size / VECTOR_VALUES,
               sources);
        cublas_gemm(device, head_shape(device), chunk.count, sources, head->data, chunk.logits);
        if (float cap = device->blueprint.head.logit_cap; cap != 0) {
            cap_logits(device, chunk, cap);
        }
        if (step.shape.is_steered) {
            edit_logits(device, step, chunk, scratch);
        }
        if (step.shape.filters) {
            find_filter_floors(device, chunk, step.shape.filters);
        }
        if (step.shape.is_steered) {
            draw_and_restore(device, step, chunk, scratch);
        }
        measure_logits(device, chunk, token_weights);
        if (chunk.top_count == 0) {
            all_gather(device, scratch.logits,
                       int64_t(chunk.count) * chunk.vocab_stride * sizeof(float));
        }
        merge_statistics(device, step, chunk, scratch.logits);
        if (token_weights.total_count) {
            report_weighed(device, step, chunk, token_weights);
        }
        if (step.shape.query_count) {
            report_queries(device, step, chunk, scratch.query_bits);
        }
    }
}

} // namespace gpu
