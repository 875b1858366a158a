/* Both latents' norms, RoPE, and the write to the paged cache. A block takes a token. */
#include "../common/prefetch.cuh"
#include "../runtime/operations.h"
#include "latent.cuh"

namespace gpu {
namespace {

constexpr int THREADS = 128;
constexpr int PAIRS = LATENT_ROTARY_SIZE / 2;
constexpr int ROTARY_LANES = PAIRS / VECTOR_VALUES; /* each of which takes eight pairs */
constexpr int LATENT_LANES = LATENT_SIZE / VECTOR_VALUES;

/* A position's RoPE, in shared memory. */
struct Rotation {
    float cosines[PAIRS], sines[PAIRS];

    /* By the whole block. */
    DEVICE_INLINE void set_up(const LatentAttention &layer, int position) {
        if (threadIdx.x < PAIRS) {
            float sine, cosine;
            sincosf(float(position) * layer.rope_frequencies[threadIdx.x], &sine, &cosine);
            cosines[threadIdx.x] = cosine * layer.rope_scale;
            sines[threadIdx.x] = sine * layer.rope_scale;
        }
        __syncthreads();
    }

    DEVICE_INLINE void rotate_pair(float &first, float &second, int pair) const {
        const float rotated = fmaf(first, cosines[pair], -second * sines[pair]);
        second = fmaf(second, cosines[pair], first * sines[pair]);
        first = rotated;
    }

    /* One lane's part of a rotary query or key. */
    template <class T>
    DEVICE_INLINE void rotate(T *to, const T *from, int lane, bool rotates_neighbours) const {
        const int first_pair = lane * VECTOR_VALUES;
        const int low_at = rotates_neighbours ? 2 * first_pair : first_pair;
        const int high_at = low_at + (rotates_neighbours ? VECTOR_VALUES : PAIRS);
        Vector low = Vector::load(from + low_at);
        Vector high = Vector::load(from + high_at);
        if (rotates_neighbours) {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i += 2) {
                rotate_pair(low[i], low[i + 1], first_pair + i / 2);
                rotate_pair(high[i], high[i + 1], first_pair + (VECTOR_VALUES + i) / 2);
            }
        } else {
#pragma unroll
            for (int i = 0; i < VECTOR_VALUES; i++) {
                rotate_pair(low[i], high[i], first_pair + i);
            }
        }
        low.store(to + low_at);
        high.store(to + high_at);
    }
};

template <class T>
DEVICE_INLINE void norm_query_latent(T *to, const T *from, const LatentAttention &layer) {
    const int rank = layer.shape.query_rank;
    float squares = 0;
    for (int at = threadIdx.x * VECTOR_VALUES; at < rank; at += THREADS * VECTOR_VALUES) {
        squares = Vector::load(from + at).add_squares_to(squares);
    }
    const float factor = inverse_rms(block_reduce<THREADS>(squares, Sum()), rank, layer.epsilon);
    for (int at = threadIdx.x * VECTOR_VALUES; at < rank; at += THREADS * VECTOR_VALUES) {
        Vector values = Vector::load(from + at);
        values.scale(factor, layer.query_norm + at);
        values.store(to + at);
    }
}

/* The causal mask gives a later token's latent a probability of 0, and 0 * NaN is NaN. So one that
 * is not finite is stored as zeros, and the rotary key gets a NaN instead: the mask overwrites its
 * scores for earlier tokens, and later ones still see the fault. */
template <class T>
DEVICE_INLINE void store_entry(T *entry, const T *from, const LatentAttention &layer,
                               const Rotation &rotation) {
    const int at = threadIdx.x * VECTOR_VALUES;
    Vector latent = {};
    if (threadIdx.x < LATENT_LANES) {
        latent = Vector::load(from + at);
    } else if (threadIdx.x < LATENT_LANES + ROTARY_LANES) {
        rotation.rotate(entry + LATENT_SIZE, from + LATENT_SIZE, threadIdx.x - LATENT_LANES,
                        layer.shape.rotates_neighbours);
    }
    const float squares = block_reduce<THREADS>(latent.add_squares_to(0), Sum());
    if (threadIdx.x < LATENT_LANES) {
        latent.scale(inverse_rms(squares, LATENT_SIZE, layer.epsilon), layer.latent_norm + at);
        (isfinite(squares) ? latent : Vector{}).store(entry + at);
    }
    if (threadIdx.x == LATENT_LANES && !isfinite(squares)) {
        *reinterpret_cast<uint32_t *>(entry + LATENT_SIZE) = pack_pair<T>(NAN, NAN);
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS)
    norm_and_store(LatentCache<T> cache, LatentAttention layer, const TokenPlace *places) {
    __shared__ Rotation rotation;
    const int64_t rank = layer.shape.query_rank;
    prefetch_small_weight(layer.query_norm, int(rank));
    prefetch_small_weight(layer.latent_norm, LATENT_SIZE);
    const TokenPlace place = places[blockIdx.x];
    T *entry = cache.block(place.block_row) + place.position % BLOCK_TOKENS * ENTRY_SIZE;
    rotation.set_up(layer, place.position);
    take_turn();
    const T *from = static_cast<const T *>(layer.compressed) + blockIdx.x * (rank + ENTRY_SIZE);
    if (rank > 0) {
        norm_query_latent(static_cast<T *>(layer.query_latents) + blockIdx.x * rank, from, layer);
    }
    store_entry(entry, from + rank, layer, rotation);
}

template <class T>
__global__ void __launch_bounds__(THREADS)
    rotate_queries(LatentAttention layer, const TokenPlace *places) {
    __shared__ Rotation rotation;
    rotation.set_up(layer, places[blockIdx.x].position);
    take_turn();
    const LatentShape &shape = layer.shape;
    T *queries = static_cast<T *>(layer.queries) + blockIdx.x * latent_query_width(&shape);
    for (int head = threadIdx.x / ROTARY_LANES; head < shape.heads;
         head += THREADS / ROTARY_LANES) {
        T *rotary = queries + head * (shape.key_size + LATENT_ROTARY_SIZE) + shape.key_size;
        rotation.rotate(rotary, rotary, threadIdx.x % ROTARY_LANES, shape.rotates_neighbours);
    }
}

} // namespace

void latent_store(Device *device, const DeviceStep &step, const LatentAttention *layer) {
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch_early(device, norm_and_store<T>, {step.shape.tokens, THREADS},
                     LatentCache<T>(device, step, layer), *layer, step.places);
    });
}

void rotate_latent_queries(Device *device, const DeviceStep &step, const LatentAttention *layer) {
    with_activation_type(device, [&](auto type) {
        launch_early(device, rotate_queries<decltype(type)>, {step.shape.tokens, THREADS}, *layer,
                     step.places);
    });
}

} // namespace gpu
