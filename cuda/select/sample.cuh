/* Gumbel-max sampling within a block's pass over its logits. */
#ifndef LLMBATCH_CUDA_SELECT_SAMPLE_CUH
#define LLMBATCH_CUDA_SELECT_SAMPLE_CUH

#include "select.cuh"

extern "C" {
#include "llmbatch/base/random.h"
}

namespace gpu {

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

/* Gumbel-max sampling; returns the key of the thread's best. The exact noise costs two logarithms,
 * so a token gets it only if an upper bound on its score, with -ln(uniform) for the noise, reaches
 * the best that its warp has seen. `note` sees every logit. */
template <class Note>
static DEVICE_INLINE uint64_t pass_and_sample(const Chunk &chunk, const StepTarget &target,
                                              Note note) {
    const float floor = filter_floor(chunk, target);
    const float temperature = target.sampling.temperature;
    const float inverse_temperature = 1 / temperature;
    uint64_t best = 0;
    float to_beat = -INFINITY;
    pass_over_logits(
        chunk,
        [&](float logit, int id, int place) {
            note(logit, place);
            float uniform = random_uniform(target.key, id);
            float bound = fmaf(__log2f(uniform), -LN_2, logit * inverse_temperature);
            if (logit >= floor && !(bound < to_beat)) {
                uint64_t key = draw_key(logit, temperature, uniform, id);
                best = MAX(best, key);
            }
        },
        [&] {
            /* The warp's best, less a margin for the bound's rounding. Until a token has been drawn
             * this is NaN, and `bound < to_beat` is false for every token. */
            float score = from_ordered(__reduce_max_sync(ALL_LANES, uint32_t(best >> 32)));
            to_beat = score - fmaf(fabsf(score), 1e-5F, 1e-3F);
        });
    return best;
}

} // namespace gpu

#endif
