/* The causal convolution with its SiLU, and the L2 norm of q and k. A thread takes one vector of
 * one head along consecutive tokens of a run, and HEAD_LANES neighbouring lanes take the head. */
#ifndef LLMBATCH_CUDA_RECURRENT_CONVOLUTION_CUH
#define LLMBATCH_CUDA_RECURRENT_CONVOLUTION_CUH

#include "delta_heads.cuh"

namespace gpu {

constexpr int PAST_TOKENS = DELTA_CONV_TAPS - 1;

/* Below, `index` is as in DeltaHeads::inputs(), and tokens count from the run's first. */

/* The inputs just before `token`. Those before the run are in its source. */
template <class T>
DEVICE_INLINE void load_past(Packed<T> (&past)[PAST_TOKENS], const DeltaHeads<T> &heads,
                             const RecurrentRun &run, int index, int token) {
    const auto inputs = heads.inputs(index).own_vector(run.first_token + token);
    const auto history = heads.history(run.source, index).own_vector(token);
#pragma unroll
    for (int i = 0; i < PAST_TOKENS; i++) {
        bool is_in_run = token + i >= PAST_TOKENS;
        const T *from = is_in_run ? inputs[i - PAST_TOKENS] : history[i];
        past[i] = is_in_run || run.source != EMPTY_STATE ? load_packed(from) : Packed<T>{};
    }
}

/* It may overwrite the run's source, so it is for the thread that has read that. */
template <class T>
DEVICE_INLINE void save_history(const DeltaHeads<T> &heads, const RecurrentRun &run, int index) {
    Packed<T> last[PAST_TOKENS];
    load_past(last, heads, run, index, run.token_count);
    const auto history = heads.history(run.destination, index).own_vector(0);
#pragma unroll
    for (int i = 0; i < PAST_TOKENS && run.destination != EMPTY_STATE; i++) {
        *reinterpret_cast<Packed<T> *>(history[i]) = last[i];
    }
}

template <class T> class Convolution {
  public:
    /* It reads only weights. */
    DEVICE_INLINE Convolution(const DeltaHeads<T> &heads, int index) {
        int channel = index * HEAD + threadIdx.x % HEAD_LANES * VECTOR_VALUES;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            taps[i] = Taps::load(heads.layer.conv + (channel + i) * DELTA_CONV_TAPS);
        }
    }

    DEVICE_INLINE void start_after(const Packed<T> (&inputs)[PAST_TOKENS]) {
#pragma unroll
        for (int i = 0; i < PAST_TOKENS; i++) {
            past[i] = unpack<T>(inputs[i]);
        }
    }

    DEVICE_INLINE Vector next(const Packed<T> &input) {
        Vector own = unpack<T>(input);
        Vector result;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            float sum = own[i] * taps[i][PAST_TOKENS];
#pragma unroll
            for (int tap = 0; tap < PAST_TOKENS; tap++) {
                sum = fmaf(past[tap][i], taps[i][tap], sum);
            }
            result[i] = silu(sum);
        }
#pragma unroll
        for (int tap = 1; tap < PAST_TOKENS; tap++) {
            past[tap - 1] = past[tap];
        }
        past[PAST_TOKENS - 1] = own;
        return result;
    }

  private:
    using Taps = Floats<DELTA_CONV_TAPS>;

    Taps taps[VECTOR_VALUES];
    Vector past[PAST_TOKENS];
};

/* By a whole warp. */
DEVICE_INLINE void scale_to_unit_length(Vector &part) {
    float factor = rsqrtf(lanes_reduce(part.add_squares_to(0), Sum(), HEAD_LANES) + 1e-6F);
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        part[i] *= factor;
    }
}

} // namespace gpu

#endif
