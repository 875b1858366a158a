/* What the kernels of Gated DeltaNet share: where a layer's heads lie, and a token's gates.
 *
 * A row's state is a matrix for each value head, and then the convolution's last inputs as
 * activations, [past token][channel]. A matrix is kept as S', with a row for each column of the
 * value, and in the order in which a block of STATE_THREADS holds it: warp w has rows 16 w to
 * 16 w + 15 as the accumulator fragments that mma.cuh draws. Each head's Deferred comes last. */
#ifndef LLMBATCH_CUDA_RECURRENT_DELTA_HEADS_CUH
#define LLMBATCH_CUDA_RECURRENT_DELTA_HEADS_CUH

#include "../common/shared_rows.cuh"
#include "delta_rule.h"
#include "llmbatch/backend/delta_state.h"

namespace gpu {

constexpr int HEAD = DELTA_HEAD_SIZE;
constexpr int HEAD_LANES = HEAD / VECTOR_VALUES; /* that move one head of one token */
constexpr int STATE_THREADS = HEAD / MMA_ROWS * WARP;
constexpr int STATE_TILES = HEAD / 8;

/* A vector as it lies in memory, in half the registers. */
template <class T> using Packed = Vector::Words<T>;

template <class T> DEVICE_INLINE Packed<T> load_packed(const T *from) {
    return *reinterpret_cast<const Packed<T> *>(from);
}

template <class T> DEVICE_INLINE Vector unpack(const Packed<T> &packed) {
    return Vector::load(reinterpret_cast<const T *>(&packed));
}

DEVICE_INLINE float silu(float x) {
    return __fdividef(x, 1 + power_of_two(-LOG2_E * x));
}

/* One head in an array of [tokens, heads, HEAD]. A token's address takes one instruction. */
template <class T> class ByToken {
  public:
    DEVICE_INLINE ByToken(T *array, int head, int heads)
        : first(array + head * HEAD), stride(heads * HEAD) {
    }

    DEVICE_INLINE T *operator[](int token) const {
        return first + int64_t{token} * stride;
    }

    /* The thread's vector of the head, with tokens counted from `token`. */
    DEVICE_INLINE ByToken own_vector(int token) const {
        ByToken moved = *this;
        moved.first = (*this)[token] + threadIdx.x % HEAD_LANES * VECTOR_VALUES;
        asm("" : "+l"(moved.first)); /* or the compiler keeps a 64-bit offset for every token */
        __builtin_assume(__isGlobal(moved.first));
        return moved;
    }

  private:
    T *first;
    int stride;
};

struct Gates {
    float strength;
    float log_decay; /* to the base 2 */
};

/* The updates of a head's last generated tokens, which its stored matrix still lacks. Each is
 * S' = decay * S' + correction * key'. */
struct alignas(16) Deferred {
    struct alignas(16) Header {
        int32_t count;
        float decays[DELTA_DEFERRED_UPDATES];
    } header;
    float vectors[DELTA_DEFERRED_UPDATES][2 * HEAD]; /* the correction, then the key */
};
static_assert(sizeof(Deferred) == 4 * (1 + DELTA_DEFERRED_UPDATES * (1 + 2 * HEAD)));

template <class T> struct DeltaHeads {
    DeltaNet layer;
    DeltaScratch scratch;
    T *output;
    int key_heads, value_heads, gate_width, max_tokens;
    int64_t deferred_offset;

    DeltaHeads(const Device *device, const DeltaNet *of, void *output)
        : layer(*of), output(static_cast<T *>(output)), key_heads(of->shape.key_heads),
          value_heads(of->shape.value_heads), gate_width(int(delta_net_gate_width(&of->shape))),
          max_tokens(device->blueprint.limits.max_tokens),
          deferred_offset(delta_net_state_values(&of->shape)) {
        REQUIRE(of->shape.key_size == HEAD && of->shape.value_size == HEAD &&
                of->shape.conv_taps == DELTA_CONV_TAPS);
        Arena arena = device->work.scratch;
        scratch = take_delta_scratch(&arena, &device->blueprint, &of->shape);
    }

    __host__ __device__ int convolved_heads() const {
        return 2 * key_heads + value_heads;
    }

    DEVICE_INLINE int group_size() const {
        return value_heads / key_heads;
    }

    /* In qkvz. `index` counts the heads of q, k, v and z. */
    DEVICE_INLINE ByToken<const T> inputs(int index) const {
        return {static_cast<const T *>(layer.qkvz), index, 2 * (key_heads + value_heads)};
    }

    DEVICE_INLINE ByToken<const T> z(int head) const {
        return inputs(convolved_heads() + head);
    }

    /* After the convolution. q and k have length 1. */
    DEVICE_INLINE ByToken<T> queries(int key_head) const {
        return {static_cast<T *>(scratch.queries_and_keys), key_head, 2 * key_heads};
    }

    DEVICE_INLINE ByToken<T> keys(int key_head) const {
        return queries(key_heads + key_head);
    }

    /* v waits where the head's output will replace it. */
    DEVICE_INLINE ByToken<T> values(int head) const {
        return {output, head, value_heads};
    }

    /* Any of the three, by the `index` of inputs(). */
    DEVICE_INLINE ByToken<T> convolved(int index) const {
        return index < 2 * key_heads ? queries(index) : values(index - 2 * key_heads);
    }

    /* These two are described in chunk.cuh. */
    DEVICE_INLINE ByToken<T> mixers(int head) const {
        return {static_cast<T *>(scratch.mixers), head, value_heads};
    }

    DEVICE_INLINE float *log_decay(int token, int head) const {
        return scratch.log_decays + int64_t{head} * max_tokens + token;
    }

    DEVICE_INLINE ByToken<T> history(int state, int index) const {
        return {reinterpret_cast<T *>(matrix(state, value_heads)), index, convolved_heads()};
    }

    DEVICE_INLINE float *matrix(int state, int head) const {
        return layer.state + state * layer.block_stride + head * HEAD * HEAD;
    }

    DEVICE_INLINE Deferred *deferred(int state, int head) const {
        return reinterpret_cast<Deferred *>(matrix(state, 0) + deferred_offset) + head;
    }

    /* A token's b for each head, and gate_width further its a. */
    DEVICE_INLINE const T *gate_inputs(int64_t token) const {
        return static_cast<const T *>(layer.gates) + token * 2 * gate_width;
    }

    DEVICE_INLINE Gates gates(int64_t token, int head) const {
        return gates(gate_inputs(token)[head], gate_inputs(token)[gate_width + head], head);
    }

    DEVICE_INLINE Gates gates(float b, float a, int head) const {
        /* Nothing outlives such a decay, and a chunk's sums of stronger ones would lose bits. */
        constexpr float STRONGEST = -40;
        a += layer.step_bias[head];
        float step = a > 20 ? a : log1pf(expf(a));
        float log_decay = -LOG2_E * expf(layer.log_decay_rates[head]) * step;
        return {1 / (1 + expf(-b)), log_decay < STRONGEST ? STRONGEST : log_decay};
    }

    /* What to multiply S' q by for its RMS norm. q lacks its division by sqrt(HEAD), which only
     * matters beside epsilon. */
    DEVICE_INLINE float read_factor(float sum_of_squares) const {
        return rsqrtf(fmaf(sum_of_squares, 1.0F / HEAD, layer.epsilon * HEAD));
    }

    /* A state passes through once a step, so it should not displace anything from L2. */
    DEVICE_INLINE void load_state(float (&matrix)[STATE_TILES][4], int state, int head) const {
#pragma unroll
        for (int tile = 0; tile < STATE_TILES; tile++) {
            float4 own = state == EMPTY_STATE ? float4{} : __ldcs(fragment(state, head, tile));
            matrix[tile][0] = own.x;
            matrix[tile][1] = own.y;
            matrix[tile][2] = own.z;
            matrix[tile][3] = own.w;
        }
    }

    /* The matrix has all updates. */
    DEVICE_INLINE void store_state(const float (&matrix)[STATE_TILES][4], int state,
                                   int head) const {
#pragma unroll
        for (int tile = 0; tile < STATE_TILES && state != EMPTY_STATE; tile++) {
            __stcs(fragment(state, head, tile),
                   {matrix[tile][0], matrix[tile][1], matrix[tile][2], matrix[tile][3]});
        }
        if (threadIdx.x == 0 && state != EMPTY_STATE) {
            deferred(state, head)->header.count = 0;
        }
    }

    /* The thread's part of a tile of a matrix. */
    DEVICE_INLINE float4 *fragment(int state, int head, int tile) const {
        return reinterpret_cast<float4 *>(matrix(state, head)) + threadIdx.x + tile * STATE_THREADS;
    }
};

} // namespace gpu

#endif
