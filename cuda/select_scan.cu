/* A shard's summary of a target, in two passes over its logits.
 *
 * The first draws, and keeps the maxima of 4,096 interleaved groups. The n-th greatest of those is
 * a cut that at least n logits reach, and seldom many more. The second sums the masses and collects
 * the logits at or above the cut, which are then sorted. One more than top_count is wanted, so that
 * the tail can be summed relative to its own greatest term and never underflows.
 *
 * The second pass waits for memory, so where it can, it also sums the integer weights. */
#include "select_weights.cuh"

extern "C" {
#include "llmbatch/base/random.h"
}

namespace gpu {

constexpr int THREAD_GROUPS = 8;
constexpr int MAX_CANDIDATES = 2048;
static_assert(MAX_TOP_COUNT < MAX_CANDIDATES && MAX_TOP_COUNT < PASS_THREADS * THREAD_GROUPS);

struct Candidates {
    uint64_t keys[MAX_CANDIDATES];
    int count; /* may pass the room */
};

struct Masses {
    float mass, moment;
    float under_cut; /* relative to the cut */
};

static __device__ __noinline__ uint64_t draw_key(float logit, float temperature, float uniform,
                                                 int id) {
    return make_key(logit / temperature + gumbel_noise(uniform), id);
}

static DEVICE_INLINE float filter_floor(const Chunk &chunk, const StepTarget &target) {
    int32_t filters = target_filters(&target);
    float floor = -INFINITY;
    if (filters & (FILTER_TOP_K | FILTER_TOP_P)) {
        floor = from_ordered(chunk.searches[blockIdx.x].floor);
    }
    if (filters & FILTER_MIN_P) {
        floor = fmaxf(floor, chunk.maxima[blockIdx.x] +
                                 target.sampling.temperature * logf(target.sampling.min_p));
    }
    return floor;
}

/* Returns the thread's best draw. The exact noise is dear, so a token gets it only if a cheap
 * upper bound on its score reaches the best that its warp has seen. */
template <class Note>
static DEVICE_INLINE uint64_t pass_and_draw(const Chunk &chunk, const StepTarget &target,
                                            Note note) {
    const float floor = filter_floor(chunk, target);
    const float temperature = target.sampling.temperature;
    const float coolness = 1 / temperature;
    uint64_t best = 0;
    float to_beat = -INFINITY;
    pass_over_logits(
        chunk,
        [&](float logit, int id, int place) {
            note(logit, place);
            float uniform = random_uniform(target.key, id);
            float bound = fmaf(__log2f(uniform), -LN_2, logit * coolness);
            if (logit >= floor && !(bound < to_beat)) {
                uint64_t key = draw_key(logit, temperature, uniform, id);
                best = MAX(best, key);
            }
        },
        [&] {
            /* Less a margin for the bound's rounding. NaN, before any draw, stops nobody. */
            float score = from_ordered(__reduce_max_sync(ALL_LANES, uint32_t(best >> 32)));
            to_beat = score - fmaf(fabsf(score), 1e-5F, 1e-3F);
        });
    return best;
}

/* A threshold that from `wanted` to `enough` keys reach, or else the greatest that `wanted` do.
 * count(threshold) is this thread's share of them. */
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

/* The mass and the moment take every logit in a fixed order, whatever the cut. */
template <bool WEIGHS>
static DEVICE_INLINE Masses collect(const Chunk &chunk, const Weighing &weighing, float maximum,
                                    uint64_t cut, Candidates &candidates) {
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
        pass_over_logits(chunk, visit, [&] { weigher.end_batch(weighing); });
        weigher.finish(weighing, chunk.shard);
    } else {
        pass_over_logits(chunk, visit);
    }
    return {block_reduce<PASS_THREADS>(sums.mass, Sum()),
            block_reduce<PASS_THREADS>(sums.moment, Sum()),
            block_reduce<PASS_THREADS>(sums.under_cut, Sum())};
}

struct Survey {
    float maximum; /* NaN if a logit is not finite */
    uint64_t draw, cut;
};

static DEVICE_INLINE Survey survey(const Chunk &chunk, const StepTarget &target, int wanted) {
    float maxima[THREAD_GROUPS];
#pragma unroll
    for (float &maximum : maxima) {
        maximum = -INFINITY;
    }
    float zero = 0;
    auto note = [&](float logit, int place) {
        maxima[place % THREAD_GROUPS] = fmaxf(maxima[place % THREAD_GROUPS], logit);
        zero = fmaf(logit, 0, zero);
    };
    Survey found = {-INFINITY, 0, 0};
    if (target.token == NO_TOKEN && target.sampling.temperature > 0) {
        found.draw = block_reduce<PASS_THREADS>(pass_and_draw(chunk, target, note), Maximum());
    } else {
        pass_over_logits(chunk, [&](float logit, int, int place) { note(logit, place); });
    }
    if (__syncthreads_or(zero != 0)) {
        return {NAN, 0, 0};
    }
#pragma unroll
    for (float maximum : maxima) {
        found.maximum = fmaxf(found.maximum, maximum);
    }
    found.maximum = block_reduce<PASS_THREADS>(found.maximum, Maximum());
    uint32_t cut = find_cut<uint32_t>(wanted, wanted + wanted / 4 + 16, [&](uint32_t threshold) {
        int count = 0;
#pragma unroll
        for (float maximum : maxima) {
            count += ordered(maximum) >= threshold;
        }
        return count;
    });
    found.cut = uint64_t(cut) << 32;
    return found;
}

template <bool WEIGHS>
static __global__ void __launch_bounds__(PASS_THREADS, 2)
    scan(Chunk chunk, const __grid_constant__ Weighing weighing) {
    __shared__ Candidates candidates;
    const StepTarget target = chunk.targets[blockIdx.x];
    const int wanted = min(chunk.top_count + 1, chunk.vocab.count);
    Survey found = survey(chunk, target, wanted);
    ShardSummary summary = {found.draw, 0, found.maximum, 0, 0, -INFINITY, 0};
    if (isnan(found.maximum)) {
        if (threadIdx.x == 0) {
            *chunk.summary(chunk.shard) = summary;
        }
        return;
    }

    Masses masses;
    while (masses = collect<WEIGHS>(chunk, weighing, found.maximum, found.cut, candidates),
           candidates.count > MAX_CANDIDATES) {
        found.cut = cut_through_ties(chunk, wanted);
    }
    const int count = candidates.count;
    sort_descending(candidates.keys, count);
    for (int i = threadIdx.x; i < chunk.top_count; i += PASS_THREADS) {
        chunk.top_keys(chunk.shard)[i] = i < count ? candidates.keys[i] : 0;
    }
    if (count > chunk.top_count) {
        summary.tail_top = key_value(candidates.keys[chunk.top_count]);
        float mass = 0;
        for (int i = chunk.top_count + threadIdx.x; i < count; i += PASS_THREADS) {
            mass += exponential(key_value(candidates.keys[i]) - summary.tail_top);
        }
        summary.tail_mass =
            fmaf(masses.under_cut, exponential(key_value(found.cut) - summary.tail_top),
                 block_reduce<PASS_THREADS>(mass, Sum()));
    }
    if (threadIdx.x == 0) {
        if (target.sampling.temperature == 0) {
            summary.draw = candidates.keys[0];
        }
        int own =
            (target.token == NO_TOKEN ? key_id(summary.draw) : target.token) - chunk.vocab.first;
        summary.token_logit = own >= 0 && own < chunk.vocab.count ? chunk.row()[own] : 0;
        summary.mass = masses.mass;
        summary.moment = masses.moment;
        *chunk.summary(chunk.shard) = summary;
    }
}

void scan_logits(Device *device, const Chunk &chunk) {
    launch(device, scan<false>, {chunk.count, PASS_THREADS}, chunk, Weighing());
}

void scan_and_weigh_logits(Device *device, const Chunk &chunk, const Weighing &weighing) {
    launch(device, scan<true>, {chunk.count, PASS_THREADS}, chunk, weighing);
}

} // namespace gpu
