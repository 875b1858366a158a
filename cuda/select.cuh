/* What the stages of select() share. In each, a block takes one target of a chunk. */
#ifndef LLMBATCH_CUDA_SELECT_CUH
#define LLMBATCH_CUDA_SELECT_CUH

#include "keys.cuh"

namespace gpu {

struct Chunk {
    int32_t first, count; /* of the step's targets */
    const StepTarget *targets;
    int32_t shards, shard, vocab_size, vocab_stride, top_count;
    VocabRange vocab;
    float *logits;   /* this shard's, [count, vocab_stride] */
    char *summaries; /* [shards, count] */
    int64_t summary_bytes;
    float *maxima; /* over all shards; only for the filters */
    FilterSearch *searches;
    uint64_t *histograms;

    DEVICE_INLINE ShardSummary *summary(int of_shard) const {
        return reinterpret_cast<ShardSummary *>(
            summaries + (int64_t(of_shard) * count + blockIdx.x) * summary_bytes);
    }

    DEVICE_INLINE uint64_t *top_keys(int of_shard) const {
        return reinterpret_cast<uint64_t *>(summary(of_shard) + 1);
    }

    DEVICE_INLINE const float *row() const {
        return logits + int64_t(blockIdx.x) * vocab_stride;
    }
};

void cap_logits(Device *device, const Chunk &chunk, float cap);
/* Collective. Leaves the maxima, and the floors of top-k and top-p, for the targets with filters.
 */
void find_filter_floors(Device *device, const Chunk &chunk, int32_t filters);
/* This shard's summaries. */
void scan_logits(Device *device, const Chunk &chunk);
/* From all shards' summaries, the results and the slots. */
void merge_summaries(Device *device, const DeviceStep &step, const Chunk &chunk,
                     const float *all_logits);

DEVICE_INLINE float exponential(float exponent) {
    return power_of_two(exponent * LOG2_E);
}

struct Distribution {
    float maximum, log_mass, entropy;
    bool is_finite;

    DEVICE_INLINE float logprob(float logit) const {
        return (logit - maximum) - log_mass;
    }
};

DEVICE_INLINE Distribution combine_summaries(const Chunk &chunk) {
    Distribution whole = {-INFINITY, 0, 0, true};
    for (int shard = 0; shard < chunk.shards; shard++) {
        whole.maximum = fmaxf(whole.maximum, chunk.summary(shard)->maximum);
        whole.is_finite &= !isnan(chunk.summary(shard)->maximum);
    }
    float mass = 0;
    float moment = 0;
    for (int shard = 0; shard < chunk.shards; shard++) {
        const ShardSummary *part = chunk.summary(shard);
        float shift = part->maximum - whole.maximum;
        mass = fmaf(expf(shift), part->mass, mass);
        moment = fmaf(expf(shift), fmaf(shift, part->mass, part->moment), moment);
    }
    whole.log_mass = logf(mass);
    whole.entropy = whole.log_mass - moment / mass;
    return whole;
}

constexpr int PASS_THREADS = 512;
constexpr int PASS_BATCH = 16; /* logits that a thread has in flight */

/* One pass of a block over its row: visit(logit, id, place in the batch), and after each batch
 * between(), which all threads reach together. */
template <class Visit, class Between>
DEVICE_INLINE void pass_over_logits(const Chunk &chunk, Visit visit, Between between) {
    constexpr int STRIDE = PASS_THREADS * 4;
    constexpr int SWEEP = PASS_THREADS * PASS_BATCH;
    const float *row = chunk.row();
    auto sweep = [&](int first, auto is_whole) {
        Floats<4> batch[PASS_BATCH / 4];
#pragma unroll
        for (int i = 0; i < PASS_BATCH / 4; i++) {
            if (is_whole.value || first + i * STRIDE < chunk.vocab.count) {
                batch[i] = Floats<4>::load(row + first + i * STRIDE);
            }
        }
#pragma unroll
        for (int i = 0; i < PASS_BATCH; i++) {
            int at = first + i / 4 * STRIDE + i % 4;
            if (is_whole.value || at < chunk.vocab.count) {
                visit(batch[i / 4][i % 4], chunk.vocab.first + at, i);
            }
        }
        between();
    };
    int start = 0;
#pragma unroll 1
    for (; start + SWEEP <= chunk.vocab.count; start += SWEEP) {
        sweep(start + threadIdx.x * 4, std::true_type());
    }
    sweep(start + threadIdx.x * 4, std::false_type());
}

template <class Visit> DEVICE_INLINE void pass_over_logits(const Chunk &chunk, Visit visit) {
    pass_over_logits(chunk, visit, [] {});
}

/* Bitonic, by a block of PASS_THREADS. `keys` has room up to a power of two. Also a barrier. */
DEVICE_INLINE void sort_descending(uint64_t *keys, int count) {
    int size = 1 << (32 - __clz(count - 1));
    for (int i = count + threadIdx.x; i < size; i += PASS_THREADS) {
        keys[i] = 0;
    }
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int distance = run / 2; distance > 0; distance /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += PASS_THREADS) {
                int low = 2 * pair - (pair & (distance - 1));
                uint64_t a = keys[low];
                uint64_t b = keys[low + distance];
                if ((a < b) == ((low & run) == 0)) {
                    keys[low] = b;
                    keys[low + distance] = a;
                }
            }
            __syncthreads();
        }
    }
}

} // namespace gpu

#endif
