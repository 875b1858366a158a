/* What the kernels of select() have in common. In each, a block takes one target of a chunk. */
#ifndef LLMBATCH_CUDA_SELECT_SELECT_CUH
#define LLMBATCH_CUDA_SELECT_SELECT_CUH

#include "../common/sort_key.cuh"

namespace gpu {

struct Chunk {
    int32_t first, count; /* of the step's targets */
    const StepTarget *targets;
    int32_t shards, shard, vocab_size, vocab_stride, top_count;
    VocabRange vocab;
    float *logits;        /* this shard's, [count, vocab_stride] */
    char *all_statistics; /* [shards, count] */
    int64_t statistics_bytes;
    float *maxima; /* over all shards; only for the filters */
    FilterSearch *searches;
    uint64_t *histograms;
    uint64_t *steered_draws; /* this shard's, as keys */
    int32_t pieces;          /* of a row, for passes with no sum whose order matters; at least 1 */
    float *piece_maxima;
    uint64_t *piece_draws;

    DEVICE_INLINE ShardStatistics *statistics(int of_shard) const {
        return reinterpret_cast<ShardStatistics *>(
            all_statistics + (int64_t(of_shard) * count + blockIdx.x) * statistics_bytes);
    }

    DEVICE_INLINE uint64_t *top_keys(int of_shard) const {
        return reinterpret_cast<uint64_t *>(statistics(of_shard) + 1);
    }

    DEVICE_INLINE const float *row() const {
        return logits + int64_t(blockIdx.x) * vocab_stride;
    }
};

void cap_logits(Device *device, const Chunk &chunk, float cap);
/* Collective. For targets with filters: their greatest logit, and the least that top-k and top-p
 * keep. */
void find_filter_floors(Device *device, const Chunk &chunk, int32_t filters);
/* For steered targets. The first edits their logits in place; the second draws from those, and
 * restores them. */
void edit_logits(Device *device, const DeviceStep &step, const Chunk &chunk,
                 const SelectScratch &scratch);
void draw_and_restore(Device *device, const DeviceStep &step, const Chunk &chunk,
                      const SelectScratch &scratch);
/* Leaves this shard's statistics. */
void measure_statistics(Device *device, const Chunk &chunk);
/* From all shards' statistics, the results and the slots. */
void merge_statistics(Device *device, const DeviceStep &step, const Chunk &chunk,
                      const float *all_logits);
/* Collective. From those statistics too, the logprobs at the targets' query ids. */
void report_queries(Device *device, const DeviceStep &step, const Chunk &chunk, uint64_t *bits);

DEVICE_INLINE float exponential(float exponent) {
    return power_of_two(exponent * LOG2_E);
}

/* A target's softmax over the whole vocabulary. */
struct Distribution {
    float maximum, log_mass, entropy;
    bool is_finite;

    DEVICE_INLINE float logprob(float logit) const {
        return (logit - maximum) - log_mass;
    }
};

/* The log-sum-exp merge of the shards' sums, in the shards' order. */
DEVICE_INLINE Distribution combine_statistics(const Chunk &chunk) {
    Distribution whole = {-INFINITY, 0, 0, true};
    for (int shard = 0; shard < chunk.shards; shard++) {
        whole.maximum = fmaxf(whole.maximum, chunk.statistics(shard)->maximum);
        whole.is_finite &= !isnan(chunk.statistics(shard)->maximum);
    }
    float mass = 0;
    float moment = 0;
    for (int shard = 0; shard < chunk.shards; shard++) {
        const ShardStatistics *part = chunk.statistics(shard);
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
constexpr int SWEEP_LOGITS = PASS_THREADS * PASS_BATCH;

/* Few targets would leave most multiprocessors idle, so a block may take only the piece blockIdx.y
 * of its row. A piece starts where a sweep of the whole row does. */
DEVICE_INLINE Chunk own_piece(Chunk chunk) {
    const int length = int(round_up(divide_up(chunk.vocab.count, chunk.pieces), SWEEP_LOGITS));
    const int start = min(int(blockIdx.y) * length, chunk.vocab.count);
    chunk.logits += start;
    chunk.vocab = {chunk.vocab.first + start, min(length, chunk.vocab.count - start)};
    return chunk;
}

/* One pass of a block over its row: visit(logit, id, place in the batch), and after each batch
 * between(), which all threads reach together. */
template <class Visit, class Between>
DEVICE_INLINE void pass_over_logits(const Chunk &chunk, Visit visit, Between between) {
    constexpr int STRIDE = PASS_THREADS * 4;
    const float *row = chunk.row();
    /* `is_whole` is a constant, so only the last sweep checks bounds. */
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
    for (; start + SWEEP_LOGITS <= chunk.vocab.count; start += SWEEP_LOGITS) {
        sweep(start + threadIdx.x * 4, std::true_type());
    }
    sweep(start + threadIdx.x * 4, std::false_type());
}

template <class Visit> DEVICE_INLINE void pass_over_logits(const Chunk &chunk, Visit visit) {
    pass_over_logits(chunk, visit, [] {});
}

/* The block's bitonic sort, and a barrier. `keys` has room up to a power of two. */
DEVICE_INLINE void sort_descending(uint64_t *keys, int count) {
    int size = 1 << (32 - __clz(count - 1)); /* the next power of two */
    for (int i = count + threadIdx.x; i < size; i += PASS_THREADS) {
        keys[i] = 0;
    }
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int distance = run / 2; distance > 0; distance /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += PASS_THREADS) {
                /* The pair's number, with a 0 inserted at the bit of `distance`. */
                int low = 2 * pair - (pair & (distance - 1));
                uint64_t a = keys[low];
                uint64_t b = keys[low + distance];
                bool descends = (low & run) == 0;
                if ((a < b) == descends) {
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
