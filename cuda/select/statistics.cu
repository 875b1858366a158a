/* A shard's logit statistics for a target: top-k, the softmax's sums and a sampled token, fused
 * into two passes over its logits. A block of 512 threads takes a target, with 16 logits a thread
 * in flight.
 *
 * The first pass samples by Gumbel-max, and keeps the maxima of 4,096 interleaved groups. The n-th
 * greatest of those is a cut that at least n logits reach, and seldom many more. The second pass
 * sums the softmax and collects the logits at or above the cut, which a bitonic sort then orders. n
 * is top_count + 1, so that the tail can be summed relative to its own greatest term and never
 * underflow.
 *
 * The second pass is bound by memory, so on a lone shard it sums the token weights too.
 *
 * With few targets the first pass runs as a kernel of its own, a block for each piece of a row. */
#include "sample.cuh"
#include "token_weights.cuh"

namespace gpu {

constexpr int THREAD_GROUPS = LOGIT_GROUPS / PASS_THREADS;
constexpr int MAX_CANDIDATES = 2048;
static_assert(MAX_TOP_COUNT < MAX_CANDIDATES && int(MAX_TOP_COUNT) < LOGIT_GROUPS);

struct Candidates {
    uint64_t keys[MAX_CANDIDATES];
    int count; /* of all that reached the cut, which may be more than `keys` holds */
};

struct Masses {
    float mass, moment;
    float under_cut; /* relative to the cut */
};

/* Bisects, a bit at a time, for a threshold that between `wanted` and `enough` keys reach, or else
 * the greatest that `wanted` do. count(threshold) is how many of this thread's keys reach it. */
template <class Key, class Count>
static DEVICE_INLINE Key find_cut(int wanted, int enough, Count count) {
    Key cut = 0;
#pragma unroll 1
    for (Key bit = Key(1) << (8 * sizeof(Key) - 1); bit; bit >>= 1) {
        int reaching = block_reduce<PASS_THREADS>(count(cut | bit), Sum());
        if (reaching >= wanted) {
            cut |= bit;
            if (reaching <= enough) {
                break;
            }
        }
    }
    return cut;
}

/* For a row with more ties at the cut than there is room for. It takes up to 64 passes. */
static DEVICE_INLINE uint64_t cut_through_ties(const Chunk &chunk, int wanted) {
    const float *row = chunk.row();
    return find_cut<uint64_t>(wanted, MAX_CANDIDATES, [&](uint64_t threshold) {
        int count = 0;
        for (int i = threadIdx.x; i < chunk.vocab.count; i += PASS_THREADS) {
            count += make_key(row[i], chunk.vocab.first + i) >= threshold;
        }
        return count;
    });
}

/* The second pass. The softmax's sums take every logit in a fixed order, whatever the cut, so that
 * top_count changes no logprob. */
template <bool WEIGHS>
static DEVICE_INLINE Masses second_pass(const Chunk &chunk, const TokenWeights &token_weights,
                                        float maximum, uint64_t cut, Candidates &candidates) {
    if (threadIdx.x == 0) {
        candidates.count = 0;
    }
    __syncthreads();
    const float cut_logit = key_value(cut);
    Masses sums = {};
    Weigher weigher;
    auto visit = [&](float logit, int id, int batch_place) {
        if constexpr (WEIGHS) {
            weigher.visit(logit - maximum, batch_place);
        }
        float mass = exponential(logit - maximum);
        sums.mass += mass;
        sums.moment = fmaf(mass, logit - maximum, sums.moment);
        float under_cut = exponential(logit - cut_logit);
        if (logit >= cut_logit && make_key(logit, id) >= cut) {
            under_cut = 0;
            int place = atomicAdd(&candidates.count, 1);
            if (place < MAX_CANDIDATES) {
                candidates.keys[place] = make_key(logit, id);
            }
        }
        sums.under_cut += under_cut;
    };
    if constexpr (WEIGHS) {
        pass_over_logits(chunk, visit, [&] { weigher.end_batch(token_weights); });
        weigher.finish(token_weights, chunk.shard);
    } else {
        pass_over_logits(chunk, visit);
    }
    return {block_reduce<PASS_THREADS>(sums.mass, Sum()),
            block_reduce<PASS_THREADS>(sums.moment, Sum()),
            block_reduce<PASS_THREADS>(sums.under_cut, Sum())};
}

struct FirstPass {
    float maximum; /* NaN if a logit is not finite */
    uint64_t draw, cut;
};

/* What a thread knows of its logits after the first pass. */
struct GroupMaxima {
    float values[THREAD_GROUPS];
    uint64_t draw; /* of the whole block; 0 if it draws nothing */
    bool is_finite;
};

static DEVICE_INLINE GroupMaxima find_maxima(const Chunk &chunk, const StepTarget &target) {
    GroupMaxima found = {};
#pragma unroll
    for (float &maximum : found.values) {
        maximum = -INFINITY;
    }
    float zero = 0; /* the sum of logit * 0, which is NaN if any logit is not finite */
    auto note = [&](float logit, int place) {
        found.values[place % THREAD_GROUPS] = fmaxf(found.values[place % THREAD_GROUPS], logit);
        zero = fmaf(logit, 0, zero);
    };
    if (target.token == NO_TOKEN && target.sampling.temperature > 0 &&
        target.steering == NO_STEERING) {
        found.draw = block_reduce<PASS_THREADS>(pass_and_sample(chunk, target, note), Maximum());
    } else {
        pass_over_logits(chunk, [&](float logit, int, int place) { note(logit, place); });
    }
    found.is_finite = zero == 0;
    return found;
}

static DEVICE_INLINE float *piece_maxima(const Chunk &chunk, int piece) {
    return chunk.piece_maxima + (blockIdx.x * chunk.pieces + piece) * LOGIT_GROUPS +
           threadIdx.x * THREAD_GROUPS;
}

/* The first pass over one piece of a row, whose logits fall in the groups that they have in the
 * whole. A NaN among the maxima stands for a logit that is not finite. */
static __global__ void __launch_bounds__(PASS_THREADS, 2) survey_piece(Chunk chunk) {
    GroupMaxima found = find_maxima(own_piece(chunk), chunk.targets[blockIdx.x]);
    Floats<THREAD_GROUPS> maxima;
#pragma unroll
    for (int group = 0; group < THREAD_GROUPS; group++) {
        maxima[group] = found.is_finite ? found.values[group] : NAN;
    }
    maxima.store(piece_maxima(chunk, blockIdx.y));
    if (threadIdx.x == 0) {
        chunk.piece_draws[blockIdx.x * chunk.pieces + blockIdx.y] = found.draw;
    }
}

static DEVICE_INLINE GroupMaxima join_pieces(const Chunk &chunk) {
    GroupMaxima found = {};
#pragma unroll
    for (float &maximum : found.values) {
        maximum = -INFINITY;
    }
    found.is_finite = true;
#pragma unroll 4
    for (int piece = 0; piece < chunk.pieces; piece++) {
        auto maxima = Floats<THREAD_GROUPS>::load(piece_maxima(chunk, piece));
#pragma unroll
        for (int group = 0; group < THREAD_GROUPS; group++) {
            found.values[group] = fmaxf(found.values[group], maxima[group]);
        }
        found.is_finite &= !isnan(maxima[0]);
        uint64_t draw = chunk.piece_draws[blockIdx.x * chunk.pieces + piece];
        found.draw = MAX(found.draw, draw);
    }
    return found;
}

static DEVICE_INLINE FirstPass first_pass(const Chunk &chunk, const StepTarget &target,
                                          int wanted) {
    const GroupMaxima groups = chunk.pieces > 1 ? join_pieces(chunk) : find_maxima(chunk, target);
    if (__syncthreads_or(!groups.is_finite)) {
        return {NAN, 0, 0};
    }
    FirstPass found = {-INFINITY, groups.draw, 0};
#pragma unroll
    for (float maximum : groups.values) {
        found.maximum = fmaxf(found.maximum, maximum);
    }
    found.maximum = block_reduce<PASS_THREADS>(found.maximum, Maximum());
    uint32_t cut = find_cut<uint32_t>(wanted, wanted + wanted / 4 + 16, [&](uint32_t threshold) {
        int count = 0;
#pragma unroll
        for (float maximum : groups.values) {
            count += ordered(maximum) >= threshold;
        }
        return count;
    });
    found.cut = uint64_t(cut) << 32;
    return found;
}

template <bool WEIGHS>
static __global__ void __launch_bounds__(PASS_THREADS, 2)
    measure(Chunk chunk, const __grid_constant__ TokenWeights token_weights) {
    __shared__ Candidates candidates;
    const StepTarget target = chunk.targets[blockIdx.x];
    const int wanted = min(chunk.top_count + 1, chunk.vocab.count);
    FirstPass found = first_pass(chunk, target, wanted);
    ShardStatistics statistics = {found.draw, 0, found.maximum, 0, 0, -INFINITY, 0};
    if (isnan(found.maximum)) {
        if (threadIdx.x == 0) {
            *chunk.statistics(chunk.shard) = statistics;
        }
        return;
    }

    Masses masses;
    for (;;) {
        masses = second_pass<WEIGHS>(chunk, token_weights, found.maximum, found.cut, candidates);
        if (candidates.count <= MAX_CANDIDATES) {
            break;
        }
        found.cut = cut_through_ties(chunk, wanted);
    }
    const int count = candidates.count;
    sort_descending(candidates.keys, count);
    for (int i = threadIdx.x; i < chunk.top_count; i += PASS_THREADS) {
        chunk.top_keys(chunk.shard)[i] = i < count ? candidates.keys[i] : 0;
    }
    /* The tail: the candidates past top_count, and all that was under the cut. */
    if (count > chunk.top_count) {
        statistics.tail_top = key_value(candidates.keys[chunk.top_count]);
        float mass = 0;
        for (int i = chunk.top_count + threadIdx.x; i < count; i += PASS_THREADS) {
            mass += exponential(key_value(candidates.keys[i]) - statistics.tail_top);
        }
        statistics.tail_mass =
            fmaf(masses.under_cut, exponential(key_value(found.cut) - statistics.tail_top),
                 block_reduce<PASS_THREADS>(mass, Sum()));
    }
    if (threadIdx.x == 0) {
        if (target.steering != NO_STEERING) {
            statistics.draw = chunk.steered_draws[blockIdx.x];
        } else if (target.sampling.temperature == 0) {
            statistics.draw = candidates.keys[0];
        }
        int own =
            (target.token == NO_TOKEN ? key_id(statistics.draw) : target.token) - chunk.vocab.first;
        statistics.token_logit = own >= 0 && own < chunk.vocab.count ? chunk.row()[own] : 0;
        statistics.mass = masses.mass;
        statistics.moment = masses.moment;
        *chunk.statistics(chunk.shard) = statistics;
    }
}

static void survey_pieces(Device *device, const Chunk &chunk) {
    if (chunk.pieces > 1) {
        launch(device, survey_piece, {chunk.count, PASS_THREADS, 0, chunk.pieces}, chunk);
    }
}

void measure_statistics(Device *device, const Chunk &chunk) {
    survey_pieces(device, chunk);
    launch(device, measure<false>, {chunk.count, PASS_THREADS}, chunk, TokenWeights());
}

void measure_and_weigh(Device *device, const Chunk &chunk, const TokenWeights &token_weights) {
    survey_pieces(device, chunk);
    launch(device, measure<true>, {chunk.count, PASS_THREADS}, chunk, token_weights);
}

} // namespace gpu
