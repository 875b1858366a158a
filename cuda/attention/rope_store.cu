/* The qkv bias, QK norm, RoPE and the write to the paged KV cache, fused so that qkv is read once
 * and k and v go straight to their block.
 *
 * A block takes a token, and computes its sines and cosines once for all heads. A head takes
 * HEAD_SIZE / 16 neighbouring lanes, which sum its norm with shuffles. */
#include <cuda_fp8.h>

#include "../common/prefetch.cuh"
#include "../runtime/operations.h"
#include "attend.h"
#include "fp8_cache.cuh"

namespace gpu {

/* A block of THREADS takes several turns, each of which waits for memory. Where a step has too few
 * tokens to hide that, the blocks are larger. */
constexpr int THREADS = 128;
constexpr int MOST_THREADS = 512;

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

/* Unless RoPE is partial or the head is sliced, a thread's two vectors are exactly one chunk of the
 * cache. A head's slices each keep its scale. */
template <bool IS_PARTIAL, class T, int HEAD_SIZE>
static DEVICE_INLINE void store_fp8(const Heads<T, HEAD_SIZE> &heads, int32_t block, int kv_head,
                                    CachePart part, int token, Columns columns, Vector &low,
                                    Vector &high, float scale) {
    constexpr int SLICE = Heads<T, HEAD_SIZE>::SLICE;
    constexpr int SLICES = HEAD_SIZE / SLICE;
    constexpr int HALF = SLICE / 2;
    constexpr bool IS_CHUNK = !IS_PARTIAL && SLICES == 1;
    auto slice = [&](int index) {
        return Fp8Block<SLICE>(heads, block, kv_head * SLICES + index);
    };
    auto first_byte = [&](uint32_t column) {
        return slice(SLICES > 1 ? column / SLICE : 0)
                   .chunk(part, token, column % HALF / VECTOR_VALUES) +
               column % SLICE / HALF;
    };
    const float factor = 1 / scale;
    struct alignas(CHUNK_BYTES) Chunk {
        __nv_fp8x2_storage_t pairs[VECTOR_VALUES];
    } chunk;
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        chunk.pairs[i] = __nv_cvt_float2_to_fp8x2({low[i] * factor, high[i] * factor},
                                                  __NV_SATFINITE, __NV_E4M3);
        if (!IS_CHUNK) {
            first_byte(columns.low)[2 * i] = char(chunk.pairs[i]);
            first_byte(columns.high)[2 * i] = char(chunk.pairs[i] >> 8);
        }
    }
    if (IS_CHUNK) {
        *reinterpret_cast<Chunk *>(first_byte(columns.low)) = chunk;
    }
    for (int index = 0; columns.low == 0 && index < SLICES; index++) {
        *slice(index).multiplier(part, token) = fp8_multiplier<T>(scale);
    }
}

/* In a 16-bit cache. */
template <class T, int HEAD_SIZE>
static DEVICE_INLINE T *cached_column(const Heads<T, HEAD_SIZE> &heads, int32_t block, int kv_head,
                                      CachePart part, int token, int column) {
    constexpr int SLICE = Heads<T, HEAD_SIZE>::SLICE;
    const int slice = HEAD_SIZE > SLICE ? column / SLICE : 0;
    return heads.keys(block, kv_head * (HEAD_SIZE / SLICE) + slice) +
           (part * BLOCK_TOKENS + token - slice) * SLICE + column;
}

static DEVICE_INLINE void multiply(Vector &low, Vector &high, float factor) {
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        low[i] *= factor;
        high[i] *= factor;
    }
}

/* The block's token's, in the shards' order. */
static DEVICE_INLINE QkSquares add_shards(const QkSquares *squares, int shards) {
    QkSquares sum = {};
    for (int shard = 0; squares && shard < shards; shard++) {
        const QkSquares part = squares[int64_t(shard) * gridDim.x + blockIdx.x];
        sum = {sum.of_queries + part.of_queries, sum.of_keys + part.of_keys};
    }
    return sum;
}

/* All lanes call it, for the shuffles. `totals` are for a norm across heads. */
template <int HEAD_SIZE>
static DEVICE_INLINE void norm_head(const Attention &attention, int head, QkSquares totals,
                                    Columns columns, Vector &low, Vector &high) {
    const AttentionShape &shape = attention.shape;
    const bool is_query = head < shape.query_heads;
    float squares = lanes_reduce(high.add_squares_to(low.add_squares_to(0)), Sum(),
                                 HEAD_SIZE / 2 / VECTOR_VALUES);
    if (head >= shape.query_heads + shape.kv_heads) {
        if (shape.has_value_norm) {
            multiply(low, high, inverse_rms(squares, HEAD_SIZE, attention.epsilon));
        }
        return;
    }
    const float *weights = is_query ? attention.query_norm : attention.key_norm;
    int count = HEAD_SIZE;
    if (shape.across_heads.query_heads > 0) {
        squares = is_query ? totals.of_queries : totals.of_keys;
        count *= is_query ? shape.across_heads.query_heads : shape.across_heads.kv_heads;
        weights += (is_query ? head : head - shape.query_heads) * HEAD_SIZE;
    }
    const float factor = inverse_rms(squares, count, attention.epsilon);
    low.scale(factor, weights + columns.low);
    high.scale(factor, weights + columns.high);
}

template <class T, int HEAD_SIZE, bool IS_PARTIAL, bool IS_FP8>
static __global__ void __launch_bounds__(MOST_THREADS)
    rope_and_store(Heads<T, HEAD_SIZE> heads, Attention attention, const TokenPlace *places,
                   const QkSquares *squares, int shards) {
    constexpr int HALF = HEAD_SIZE / 2;
    constexpr int LANES = HALF / VECTOR_VALUES; /* of one head */
    constexpr float GREATEST = IS_BFLOAT16<T> ? 3.389e38F : 65504.0F;
    static_assert(LANES <= WARP);
    const int threads = blockDim.x;
    __shared__ __align__(16) float cosines[HALF], sines[HALF];
    prefetch_small_weight(attention.query_norm, HEAD_SIZE);
    prefetch_small_weight(attention.key_norm, HEAD_SIZE);
    prefetch_small_weight(attention.bias, int(attention_qkv_width(&attention.shape)));
    const int rotary_half = IS_PARTIAL ? attention.shape.rotary_size / 2 : HALF;
    const TokenPlace place = places[blockIdx.x];
    const int32_t block = heads.block(place.block_row);
    const int token = place.position % BLOCK_TOKENS;
    for (int i = threadIdx.x; i < rotary_half; i += threads) {
        float sine, cosine;
        sincosf(float(place.position) * attention.rope_frequencies[i], &sine, &cosine);
        cosines[i] = cosine * attention.rope_scale;
        sines[i] = sine * attention.rope_scale;
    }
    const QueryGrowth growth = attention.shape.query_growth;
    const float query_factor = growth.rate != 0 ? query_growth_at(growth, place.position) : 1;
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
    const QkSquares totals = add_shards(squares, shards);
    bool has_non_finite = false;
    for (int first = 0; first < head_count; first += threads / LANES) {
        int head = first + threadIdx.x / LANES;
        bool exists = head < head_count; /* the others still take part in the norm's shuffles */
        bool is_value = head >= first_value;
        int source = is_value && attention.shape.values_are_keys ? head - heads.kv_heads : head;
        T *at = heads.head(blockIdx.x, source);
        Vector low = {}, high = {};
        if (exists) {
            low = Vector::load(at + columns.low);
            high = Vector::load(at + columns.high);
        }
        if (exists && attention.bias) {
            low.add(attention.bias + source * HEAD_SIZE + columns.low);
            high.add(attention.bias + source * HEAD_SIZE + columns.high);
        }
        if (attention.query_norm) {
            norm_head<HEAD_SIZE>(attention, head, totals, columns, low, high);
        }
        if (is_value) {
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
        /* A key that overflowed could score -inf, and so drop out of the softmax unseen. */
        if (head >= heads.query_heads && (IS_FP8 || !IS_BFLOAT16<T>)) {
            has_non_finite |= clear_not_finite(low, IS_FP8 ? FP8_CACHE_MAX : GREATEST);
            has_non_finite |= clear_not_finite(high, IS_FP8 ? FP8_CACHE_MAX : GREATEST);
        }
        float scale = 0;
        if constexpr (IS_FP8) {
            scale = head_scale<LANES>(low, high);
        }
        const int kv_head = head - (is_value ? first_value : heads.query_heads);
        const CachePart part = is_value ? CACHED_VALUES : CACHED_KEYS;
        if (head < heads.query_heads) {
            if (growth.rate != 0) {
                multiply(low, high, query_factor);
            }
            low.store(at + columns.low);
            high.store(at + columns.high);
        } else if (exists && IS_FP8) {
            store_fp8<IS_PARTIAL>(heads, block, kv_head, part, token, columns, low, high, scale);
        } else if (exists) {
            low.store(cached_column(heads, block, kv_head, part, token, columns.low));
            high.store(cached_column(heads, block, kv_head, part, token, columns.high));
        }
    }
    if (__syncthreads_or(has_non_finite)) {
        for (int head = threadIdx.x; head < heads.kv_heads; head += threads) {
            if constexpr (IS_FP8) {
                constexpr int SLICE = Heads<T, HEAD_SIZE>::SLICE;
                const Fp8Block<SLICE> first(heads, block, head * (HEAD_SIZE / SLICE));
                *first.multiplier(CACHED_KEYS, token) = fp8_multiplier<T>(NAN);
            } else {
                T *key = cached_column(heads, block, head, CACHED_KEYS, token, 0);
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
    REQUIRE(attention->query_norm || !attention->shape.has_value_norm);
    const QkSquares *squares = attention->shape.across_heads.query_heads > 0
                                   ? gather_qk_squares(device, step, attention)
                                   : nullptr;
    const bool is_short = step.shape.tokens <= 2 * device->multiprocessors;
    const int64_t lanes = (heads.query_heads + 2 * heads.kv_heads) * HEAD_SIZE / 2 / VECTOR_VALUES;
    const int threads = is_short ? int(MIN(round_up(lanes, THREADS), MOST_THREADS)) : THREADS;
    launch_early(device,
                 rotary_size < HEAD_SIZE ? rope_and_store<T, HEAD_SIZE, true, IS_FP8>
                                         : rope_and_store<T, HEAD_SIZE, false, IS_FP8>,
                 {step.shape.tokens, threads}, heads, *attention, step.places, squares,
                 device->blueprint.shards);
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
