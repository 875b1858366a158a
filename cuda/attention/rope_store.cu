/* The qkv bias, QK norm, RoPE and the write to the paged KV cache, fused so that qkv is read once
 * and k and v go straight to their block.
 *
 * A block takes a token, and computes its sines and cosines once for all heads. A head takes
 * HEAD_SIZE / 16 neighbouring lanes, which sum its norm with shuffles. */
#include <cuda_fp8.h>

#include "../common/prefetch.cuh"
#include "../runtime/operations.h"
#include "fp8_cache.cuh"

namespace gpu {

constexpr int THREADS = 128;

/* Keeps a NaN from reaching earlier tokens, which may be a prefix that other rows share. The causal
 * mask gives a later token's value a probability of 0, and 0 * NaN is NaN. So a value that is not
 * finite is stored as 0, and the token's keys get a NaN instead: the mask overwrites their scores
 * for earlier tokens, and later ones still see the fault. */
static DEVICE_INLINE bool clear_not_finite(Vector &values, float greatest) {
    bool found = false;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        bool is_finite = fabsf(values[i]) <= greatest;
        values[i] = is_finite ? values[i] : 0;
        found |= !is_finite;
    }
    return found;
}

/* The two vectors of a head that a thread takes. In the part that RoPE rotates, they are half of
 * that part apart, so that the thread has both values of each pair; past it, they are neighbours.
 * If it rotates 32 of 64 values, the head's eight vectors go to lanes 0 1 0 1 2 2 3 3. */
struct Columns {
    int low, high;
    bool rotates;
};

template <bool IS_PARTIAL> static DEVICE_INLINE Columns own_columns(int lane, int rotary_half) {
    int low = lane * VECTOR_VALUES;
    if (!IS_PARTIAL || low < rotary_half) {
        return {low, low + rotary_half, true};
    }
    return {2 * low, 2 * low + VECTOR_VALUES, false};
}

/* Of a head's numbers that fit, over the LANES lanes that hold it. */
template <int LANES> static DEVICE_INLINE float head_scale(Vector &low, Vector &high) {
    float greatest = 0;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        greatest = fmaxf(greatest, fmaxf(fabsf(low[i]), fabsf(high[i])));
    }
    return fp8_cache_scale(lanes_reduce(greatest, Maximum(), LANES));
}

/* Unless RoPE is partial, a thread's two vectors are exactly one chunk of the cache. */
template <class T, int HEAD_SIZE, bool IS_PARTIAL>
static DEVICE_INLINE void store_fp8(Fp8Block<HEAD_SIZE> block, CachePart part, int token,
                                    Columns columns, Vector &low, Vector &high, float scale) {
    constexpr int HALF = HEAD_SIZE / 2;
    auto first_byte = [&](int column) {
        return block.chunk(part, token, column % HALF / VECTOR_VALUES) + column / HALF;
    };
    const float factor = 1 / scale;
    struct alignas(CHUNK_BYTES) Chunk {
        __nv_fp8x2_storage_t pairs[VECTOR_VALUES];
    } chunk;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        chunk.pairs[i] = __nv_cvt_float2_to_fp8x2({low[i] * factor, high[i] * factor},
                                                  __NV_SATFINITE, __NV_E4M3);
        if (IS_PARTIAL) {
            first_byte(columns.low)[2 * i] = char(chunk.pairs[i]);
            first_byte(columns.high)[2 * i] = char(chunk.pairs[i] >> 8);
        }
    }
    if (!IS_PARTIAL) {
        *reinterpret_cast<Chunk *>(first_byte(columns.low)) = chunk;
    }
    if (columns.low == 0) {
        *block.multiplier(part, token) = fp8_multiplier<T>(scale);
    }
}

template <class T, int HEAD_SIZE, bool IS_PARTIAL, bool IS_FP8>
static __global__ void __launch_bounds__(THREADS)
    rope_and_store(Heads<T, HEAD_SIZE> heads, Attention attention, const TokenPlace *places) {
    constexpr int HALF = HEAD_SIZE / 2;
    constexpr int LANES = HALF / VECTOR_VALUES; /* of one head */
    constexpr float GREATEST = IS_BFLOAT16<T> ? 3.389e38F : 65504.0F;
    static_assert(HALF <= THREADS && LANES <= WARP);
    __shared__ __align__(16) float cosines[HALF], sines[HALF];
    prefetch_small_weight(attention.query_norm, HEAD_SIZE);
    prefetch_small_weight(attention.key_norm, HEAD_SIZE);
    prefetch_small_weight(attention.bias, (heads.query_heads + 2 * heads.kv_heads) * HEAD_SIZE);
    const int rotary_half = IS_PARTIAL ? attention.shape.rotary_size / 2 : HALF;
    const TokenPlace place = places[blockIdx.x];
    const int32_t block = heads.block(place.block_row);
    if (int(threadIdx.x) < rotary_half) {
        float sine, cosine;
        sincosf(float(place.position) * attention.rope_frequencies[threadIdx.x], &sine, &cosine);
        cosines[threadIdx.x] = cosine * attention.rope_scale;
        sines[threadIdx.x] = sine * attention.rope_scale;
    }
    __syncthreads();
    /* Admitted sooner, attention's blocks would crowd onto what the GEMM leaves idle. */
    await_earlier_kernels();
    admit_next_kernel();

    const Columns columns = own_columns<IS_PARTIAL>(threadIdx.x % LANES, rotary_half);
    Vector cosine = {}, sine = {};
    if (columns.rotates) {
        cosine = Vector::load(cosines + columns.low);
        sine = Vector::load(sines + columns.low);
    }
    int first_value = heads.query_heads + heads.kv_heads;
    int head_count = first_value + heads.kv_heads;
    bool has_non_finite = false;
    for (int first = 0; first < head_count; first += THREADS / LANES) {
        int head = first + threadIdx.x / LANES;
        bool exists = head < head_count; /* the others still take part in the norm's shuffles */
        T *at = heads.head(blockIdx.x, head);
        Vector low = {}, high = {};
        if (exists) {
            low = Vector::load(at + columns.low);
            high = Vector::load(at + columns.high);
        }
        if (exists && attention.bias) {
            low.add(attention.bias + head * HEAD_SIZE + columns.low);
            high.add(attention.bias + head * HEAD_SIZE + columns.high);
        }
        if (attention.query_norm) {
            float squares = lanes_reduce(high.add_squares_to(low.add_squares_to(0)), Sum(), LANES);
            if (head < first_value) {
                float factor = inverse_rms(squares, HEAD_SIZE, attention.epsilon);
                const float *weights =
                    head < heads.query_heads ? attention.query_norm : attention.key_norm;
                low.scale(factor, weights + columns.low);
                high.scale(factor, weights + columns.high);
            }
        }
        if (head >= first_value) {
            has_non_finite |= clear_not_finite(low, GREATEST);
            has_non_finite |= clear_not_finite(high, GREATEST);
        } else if (columns.rotates) {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                float rotated = fmaf(low[i], cosine[i], -high[i] * sine[i]);
                high[i] = fmaf(high[i], cosine[i], low[i] * sine[i]);
                low[i] = rotated;
            }
        }
        float scale = 0;
        if constexpr (IS_FP8) {
            if (head >= heads.query_heads) {
                has_non_finite |= clear_not_finite(low, FP8_CACHE_MAX);
                has_non_finite |= clear_not_finite(high, FP8_CACHE_MAX);
            }
            scale = head_scale<LANES>(low, high);
        }
        if (head >= heads.query_heads) {
            bool is_value = head >= first_value;
            int kv_head = head - (is_value ? first_value : heads.query_heads);
            if constexpr (IS_FP8) {
                if (exists) {
                    store_fp8<T, HEAD_SIZE, IS_PARTIAL>(
                        {heads, block, kv_head}, is_value ? CACHED_VALUES : CACHED_KEYS,
                        place.position % BLOCK_TOKENS, columns, low, high, scale);
                }
                continue;
            } else {
                at = heads.keys(block, kv_head) + (is_value ? heads.VALUES_OFFSET : 0) +
                     place.position % BLOCK_TOKENS * HEAD_SIZE;
            }
        }
        if (exists) {
            low.store(at + columns.low);
            high.store(at + columns.high);
        }
    }
    if (__syncthreads_or(has_non_finite)) {
        for (int head = threadIdx.x; head < heads.kv_heads; head += THREADS) {
            if constexpr (IS_FP8) {
                *Fp8Block(heads, block, head)
                     .multiplier(CACHED_KEYS, place.position % BLOCK_TOKENS) =
                    fp8_multiplier<T>(NAN);
            } else {
                T *key = heads.keys(block, head) + place.position % BLOCK_TOKENS * HEAD_SIZE;
                *reinterpret_cast<uint32_t *>(key) = pack_pair<T>(NAN, NAN);
            }
        }
    }
}

template <bool IS_FP8, class T, int HEAD_SIZE>
static void run(Device *device, const DeviceStep &step, const Attention *attention,
                Heads<T, HEAD_SIZE> heads) {
    const int32_t rotary_size = attention->shape.rotary_size;
    REQUIRE(rotary_size <= HEAD_SIZE && rotary_size % (2 * VECTOR_VALUES) == 0);
    launch_early(device,
                 rotary_size < HEAD_SIZE ? rope_and_store<T, HEAD_SIZE, true, IS_FP8>
                                         : rope_and_store<T, HEAD_SIZE, false, IS_FP8>,
                 {step.shape.tokens, THREADS}, heads, *attention, step.places);
}

void rope_store(Device *device, const DeviceStep &step, const Attention *attention) {
    with_heads(device, step, attention, [&](auto heads) {
        if (attention->shape.has_fp8_cache) {
            run<true>(device, step, attention, heads);
        } else {
            run<false>(device, step, attention, heads);
        }
    });
}

} // namespace gpu
