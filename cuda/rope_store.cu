/* Bias, head norm, rotation and the cache store in one pass over qkv. */
#include "cache.cuh"

namespace gpu {

constexpr int THREADS = 128;

/* Attention weighs the values of later tokens by 0, which a NaN would survive, and the earlier
 * tokens may be a prefix that other rows share. So such a value is stored as 0, and the token's
 * keys carry the NaN instead, since masking overwrites a score. */
template <class T> static DEVICE_INLINE bool clear_not_finite(Vector &values) {
    constexpr float GREATEST = IS_BFLOAT16<T> ? 3.389e38F : 65504.0F;
    bool found = false;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        bool is_finite = fabsf(values[i]) <= GREATEST;
        values[i] = is_finite ? values[i] : 0;
        found |= !is_finite;
    }
    return found;
}

/* A block takes a token. A thread takes a vector from each half of a head: the pairs that turn. */
template <class T, int HEAD_SIZE>
static __global__ void __launch_bounds__(THREADS)
    turn_and_store(Heads<T, HEAD_SIZE> heads, Attention attention, const TokenPlace *places) {
    constexpr int HALF = HEAD_SIZE / 2;
    constexpr int LANES = HALF / VECTOR_VALUES; /* of one head */
    __shared__ __align__(16) float cosines[HALF], sines[HALF];
    TokenPlace place = places[blockIdx.x];
    if (threadIdx.x < HALF) {
        float sine, cosine;
        sincosf(float(place.position) * attention.rope_frequencies[threadIdx.x], &sine, &cosine);
        cosines[threadIdx.x] = cosine * attention.rope_scale;
        sines[threadIdx.x] = sine * attention.rope_scale;
    }
    __syncthreads();

    int column = threadIdx.x % LANES * VECTOR_VALUES;
    Vector cosine = Vector::load(cosines + column);
    Vector sine = Vector::load(sines + column);
    int first_value = heads.query_heads + heads.kv_heads;
    int head_count = first_value + heads.kv_heads;
    bool is_spoilt = false;
    for (int first = 0; first < head_count; first += THREADS / LANES) {
        int head = first + threadIdx.x / LANES;
        bool exists = head < head_count; /* the others still take part in the norm's shuffles */
        T *at = heads.head(blockIdx.x, head) + column;
        Vector low = {}, high = {};
        if (exists) {
            low = Vector::load(at);
            high = Vector::load(at + HALF);
        }
        if (exists && attention.bias) {
            low.add(attention.bias + head * HEAD_SIZE + column);
            high.add(attention.bias + head * HEAD_SIZE + column + HALF);
        }
        if (attention.query_norm) {
            float squares = lanes_reduce(high.add_squares_to(low.add_squares_to(0)), Sum(), LANES);
            if (head < first_value) {
                float factor = inverse_rms(squares, HEAD_SIZE, attention.epsilon);
                const float *weights =
                    head < heads.query_heads ? attention.query_norm : attention.key_norm;
                low.scale(factor, weights + column);
                high.scale(factor, weights + column + HALF);
            }
        }
        if (head < first_value) {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                float turned = fmaf(low[i], cosine[i], -high[i] * sine[i]);
                high[i] = fmaf(high[i], cosine[i], low[i] * sine[i]);
                low[i] = turned;
            }
        } else {
            is_spoilt |= clear_not_finite<T>(low);
            is_spoilt |= clear_not_finite<T>(high);
        }
        if (head >= heads.query_heads) {
            bool is_value = head >= first_value;
            at = heads.keys(place.block, head - (is_value ? first_value : heads.query_heads)) +
                 (is_value ? heads.VALUES_OFFSET : 0) + place.position % BLOCK_TOKENS * HEAD_SIZE +
                 column;
        }
        if (exists) {
            low.store(at);
            high.store(at + HALF);
        }
    }
    if (__syncthreads_or(is_spoilt)) {
        for (int head = threadIdx.x; head < heads.kv_heads; head += THREADS) {
            T *key = heads.keys(place.block, head) + place.position % BLOCK_TOKENS * HEAD_SIZE;
            *reinterpret_cast<uint32_t *>(key) = pack_pair<T>(NAN, NAN);
        }
    }
}

template <class T, int HEAD_SIZE>
static void run(Device *device, const DeviceStep *step, const Attention *attention,
                Heads<T, HEAD_SIZE> heads) {
    launch(device, turn_and_store<T, HEAD_SIZE>, {step->shape.tokens, THREADS}, heads, *attention,
           step->places);
}

void rope_store(Device *device, const DeviceStep *step, const Attention *attention) {
    with_heads(device, attention, [&](auto heads) { run(device, step, attention, heads); });
}

} // namespace gpu
