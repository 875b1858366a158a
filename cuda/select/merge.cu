/* A target's results from all shards' statistics: its token, logprob, entropy, top-k and tail.
 *
 * A block takes a target. The shards' top lists are sorted, so a thread finds a key's place in the
 * whole by binary search in the others, with no second sort. Every shard stores a sampled token in
 * its slot, where the next step reads it without waiting for the host. */
#include "select.cuh"

namespace gpu {

constexpr int THREADS = 256;

struct Destination {
    char *const *results;
    int64_t ids_offset, logprobs_offset;
    int32_t *slots;
    const float *all_logits; /* [shards, count, vocab_stride], if top_count is 0 */
};

/* The sum of e^(logit - top) over some logits, of which `top` is the greatest. */
struct Tail {
    float top = -INFINITY, mass = 0;

    DEVICE_INLINE float relative_to(float other_top) const {
        return mass > 0 ? mass * expf(top - other_top) : 0;
    }

    DEVICE_INLINE void add(Tail other) {
        float greater = fmaxf(top, other.top);
        *this = {greater, relative_to(greater) + other.relative_to(greater)};
    }
};

static DEVICE_INLINE int count_greater(const uint64_t *descending, int count, uint64_t key) {
    int low = 0;
    while (low < count) {
        int middle = (low + count) / 2;
        if (descending[middle] > key) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

/* A key's place among all is the number of greater keys. Returns the tail's logprob. */
static DEVICE_INLINE float write_top(const Chunk &chunk, const Distribution &whole, int32_t *ids,
                                     float *logprobs) {
    Tail tail;
    for (int shard = threadIdx.x; shard < chunk.shards; shard += THREADS) {
        tail.add({chunk.statistics(shard)->tail_top, chunk.statistics(shard)->tail_mass});
    }
    for (int i = threadIdx.x; i < chunk.shards * chunk.top_count; i += THREADS) {
        int shard = i / chunk.top_count;
        int place = i % chunk.top_count;
        uint64_t key = chunk.top_keys(shard)[place];
        if (key == 0) {
            continue;
        }
        for (int other = 0; other < chunk.shards; other++) {
            place +=
                other == shard ? 0 : count_greater(chunk.top_keys(other), chunk.top_count, key);
        }
        if (place < chunk.top_count) {
            ids[place] = key_id(key);
            logprobs[place] = whole.logprob(key_value(key));
        } else {
            tail.add({key_value(key), 1});
        }
    }
    float top = block_reduce<THREADS>(tail.top, Maximum());
    return whole.logprob(top) + logf(block_reduce<THREADS>(tail.relative_to(top), Sum()));
}

static DEVICE_INLINE void write_all(const Chunk &chunk, const Distribution &whole,
                                    const float *all_logits, float *logprobs) {
    for (int shard = 0; shard < chunk.shards; shard++) {
        const float *row =
            all_logits + (int64_t(shard) * chunk.count + blockIdx.x) * chunk.vocab_stride;
        int first = shard * chunk.vocab_stride;
        for (int i = threadIdx.x; i < min(chunk.vocab_stride, chunk.vocab_size - first);
             i += THREADS) {
            logprobs[first + i] = whole.logprob(row[i]);
        }
    }
}

static DEVICE_INLINE int32_t drawn_token(const Chunk &chunk) {
    uint64_t best = 0;
    for (int shard = 0; shard < chunk.shards; shard++) {
        best = MAX(best, chunk.statistics(shard)->draw);
    }
    return key_id(best);
}

static __global__ void __launch_bounds__(THREADS) merge(Chunk chunk, Destination to) {
    const StepTarget target = chunk.targets[blockIdx.x];
    const int64_t number = chunk.first + blockIdx.x;
    const Distribution whole = combine_statistics(chunk);
    TargetSummary summary = {NO_TOKEN, 0, 0, 0};
    if (whole.is_finite) {
        summary.token = target.token == NO_TOKEN ? drawn_token(chunk) : target.token;
    }
    if (threadIdx.x == 0 && target.token == NO_TOKEN) {
        to.slots[target.slot] = max(summary.token, 0);
    }
    if (chunk.shard != 0) {
        return;
    }

    char *results = *to.results;
    if (summary.token != NO_TOKEN) {
        auto *ids = reinterpret_cast<int32_t *>(results + to.ids_offset);
        auto *logprobs = reinterpret_cast<float *>(results + to.logprobs_offset);
        summary.logprob =
            whole.logprob(chunk.statistics(summary.token / chunk.vocab_stride)->token_logit);
        summary.entropy = whole.entropy;
        if (chunk.top_count) {
            summary.tail_logprob = write_top(chunk, whole, ids + number * chunk.top_count,
                                             logprobs + number * chunk.top_count);
        } else {
            write_all(chunk, whole, to.all_logits, logprobs + number * chunk.vocab_size);
        }
    }
    if (threadIdx.x == 0) {
        reinterpret_cast<TargetSummary *>(results)[number] = summary;
    }
}

void merge_statistics(Device *device, const DeviceStep &step, const Chunk &chunk,
                      const float *all_logits) {
    const ResultOffsets &at = device->work.result_offsets;
    Destination to = {step.results, at.top_ids, at.logprobs, device->work.slots, all_logits};
    launch(device, merge, {chunk.count, THREADS}, chunk, to);
}

} // namespace gpu
