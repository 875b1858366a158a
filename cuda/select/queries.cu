/* The logprobs at the ids that a target asks for. A block takes a target. Each shard gives the bits
 * of the logits that it has and zeros for the others, so that a sum of integers brings them
 * together unchanged. */
#include "../collectives/communicator.h"
#include "select.cuh"

namespace gpu {

constexpr int THREADS = 128;

struct Queries {
    const int32_t *ids; /* [count, width], like `bits` */
    uint64_t *bits;
    int32_t width;
};

static __global__ void __launch_bounds__(THREADS) read_queries(Chunk chunk, Queries queries) {
    const int64_t first = int64_t(blockIdx.x) * queries.width;
    for (int i = threadIdx.x; i < queries.width; i += THREADS) {
        const int32_t at = queries.ids[first + i] - chunk.vocab.first;
        const bool is_own = at >= 0 && at < chunk.vocab.count;
        queries.bits[first + i] = is_own ? __float_as_uint(chunk.row()[at]) : 0;
    }
}

static __global__ void __launch_bounds__(THREADS)
    write_queries(Chunk chunk, Queries queries, char *const *results, int64_t offset) {
    const Distribution whole = combine_statistics(chunk);
    if (!whole.is_finite) {
        return;
    }
    const int64_t first = int64_t(blockIdx.x) * queries.width;
    auto *logprobs =
        reinterpret_cast<float *>(*results + offset) + int64_t(chunk.first) * queries.width;
    for (int i = threadIdx.x; i < queries.width; i += THREADS) {
        const float logit = __uint_as_float(uint32_t(queries.bits[first + i]));
        logprobs[first + i] = queries.ids[first + i] == NO_TOKEN ? -INFINITY : whole.logprob(logit);
    }
}

void report_queries(Device *device, const DeviceStep &step, const Chunk &chunk, uint64_t *bits) {
    const int32_t width = step.shape.query_count;
    const Queries queries = {step.query_ids + int64_t(chunk.first) * width, bits, width};
    launch(device, read_queries, {chunk.count, THREADS}, chunk, queries);
    all_sum_integers(device, bits, int64_t(chunk.count) * width);
    if (chunk.shard == 0) {
        launch(device, write_queries, {chunk.count, THREADS}, chunk, queries, step.results,
               device->work.result_offsets.query_logprobs);
    }
}

} // namespace gpu
