/* Absorbed flash decoding on any card, and the merge of its splits.
 *
 * A block takes 16 heads, and meets the entries 32 at a time through a double buffer. No warp could
 * hold a whole mixture, so each of the four has a slice of the latent: of the queries and the keys,
 * which gives it a part of every score, and of the mixtures. All add up the parts in one order, so
 * they have the same softmax. */
#include "decode.cuh"

namespace gpu {
namespace {

constexpr int WARPS = 4;
constexpr int THREADS = WARPS * WARP;
constexpr int SLICE = LATENT_SIZE / WARPS;
constexpr int KEYS = 32;
constexpr int MERGE_THREADS = 256;

/* Of queries or keys. A warp copies its own slice, and all copy the rotary part. */
template <int ROWS> struct SlicedRows {
    char slices[WARPS][ROWS * SharedRows<SLICE>::ROW_BYTES];
    char rotary[ROWS * SharedRows<LATENT_ROTARY_SIZE>::ROW_BYTES];

    DEVICE_INLINE uint32_t own_slice() const {
        return shared_address(slices[threadIdx.x / WARP]);
    }

    template <class T>
    DEVICE_INLINE void fetch(const T *latents, int stride, const T *rotaries, int rotary_stride,
                             int valid) {
        copy_rows_async<SLICE, ROWS, WARP>(own_slice(), latents + threadIdx.x / WARP * SLICE,
                                           stride, valid, threadIdx.x % WARP);
        copy_rows_async<LATENT_ROTARY_SIZE, ROWS, THREADS>(shared_address(rotary), rotaries,
                                                           rotary_stride, valid, threadIdx.x);
        commit_copies();
    }
};

struct Shared {
    SlicedRows<MMA_ROWS> queries;
    SlicedRows<KEYS> entries[2];
    Floats<4> score_parts[WARPS][KEYS / 8][WARP];
};
static_assert(sizeof(Shared) <= 99 * KIB, "what an A10 gives a block");

template <class T>
DEVICE_INLINE void score(WarpAttention<T, SLICE, 1, KEYS> &warp, Shared &shared,
                         const SlicedRows<KEYS> &entries, ScoreScale scale) {
    warp.score(shared.queries.own_slice(), entries.own_slice(), scale);
    if (threadIdx.x < WARP) {
        warp_gemm<T, LATENT_ROTARY_SIZE>(warp.scores, shared_address(shared.queries.rotary),
                                         shared_address(entries.rotary));
    }
#pragma unroll
    for (int chunk = 0; chunk < KEYS / 8; chunk++) {
        const float(&four)[4] = warp.scores[0][chunk];
        Floats<4>{{four[0], four[1], four[2], four[3]}}.store(
            shared.score_parts[threadIdx.x / WARP][chunk][warp.lane].values);
    }
    __syncthreads();
#pragma unroll
    for (int chunk = 0; chunk < KEYS / 8; chunk++) {
        Floats<4> sum = {};
#pragma unroll
        for (int part = 0; part < WARPS; part++) {
            sum.add(shared.score_parts[part][chunk][warp.lane].values);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            warp.scores[0][chunk][i] = sum[i];
        }
    }
}

template <class T> __global__ void __launch_bounds__(THREADS) absorbed_decode(DecodeJob<T> job) {
    extern __shared__ __align__(128) char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const DecodeItem item = job.item(blockIdx.x, MMA_ROWS);
    take_turn();
    if (item.split.count == 0) {
        return;
    }
    const int end = item.end();
    auto fetch = [&](int start) {
        const T *from = job.entries(item, start);
        shared.entries[start / KEYS % 2].fetch(from, ENTRY_SIZE, from + LATENT_SIZE, ENTRY_SIZE,
                                               end - start);
    };
    shared.queries.fetch(job.absorbed_queries(item), LATENT_SIZE, job.rotary_queries(item),
                         job.query_size, job.heads - item.first_head);
    fetch(item.begin());

    WarpAttention<T, SLICE, 1, KEYS> warp;
    for (int start = item.begin(); start < end; start += KEYS) {
        const SlicedRows<KEYS> &entries = shared.entries[start / KEYS % 2];
        await_copies<0>();
        __syncthreads();
        if (start + KEYS < end) {
            fetch(start + KEYS);
        }
        score(warp, shared, entries, job.scale);
        warp.mask(0, 0, end - 1 - start);
        warp.mask(1, 0, end - 1 - start);
        warp.softmax(job.scale);
        warp.accumulate_values(entries.own_slice());
    }
    const SoftmaxState states[] = {{warp.row_max[0], warp.total_row_sum(0)},
                                   {warp.row_max[1], warp.total_row_sum(1)}};
    job.store(item, 0, threadIdx.x / WARP * SLICE, warp.output[0], states);
}

/* The log-sum-exp merge. The blocks of a token's splits divide its mixtures among them. */
template <class T>
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_splits(const DecodeSplit *splits, LatentDecodeScratch scratch, int heads) {
    const DecodeSplit split = splits[blockIdx.x];
    take_turn();
    if (split.count <= 1) {
        return;
    }
    const int64_t first = int64_t(blockIdx.x - split.index) * heads;
    const int width = heads * LATENT_SIZE;
    const int sharers = split.count * gridDim.y;
    for (int at =
             ((split.index * gridDim.y + blockIdx.y) * MERGE_THREADS + threadIdx.x) * VECTOR_VALUES;
         at < width; at += sharers * MERGE_THREADS * VECTOR_VALUES) {
        const SoftmaxState *states = scratch.partial_states + first + at / LATENT_SIZE;
        float row_max = NO_SCORE;
        for (int i = 0; i < split.count; i++) {
            row_max = fmaxf(row_max, states[i * heads].row_max);
        }
        Vector sums = {};
        float row_sum = 0;
#pragma unroll 4
        for (int i = 0; i < split.count; i++) {
            const float rescale = power_of_two(states[i * heads].row_max - row_max);
            sums.add(scratch.partial_sums + first * LATENT_SIZE + i * width + at, rescale);
            row_sum = fmaf(states[i * heads].row_sum, rescale, row_sum);
        }
        const float factor = 1 / row_sum;
#pragma unroll
        for (int i = 0; i < VECTOR_VALUES; i++) {
            sums[i] *= factor;
        }
        sums.store(static_cast<T *>(scratch.mixtures) + int64_t(split.token) * width + at);
    }
}

} // namespace

void latent_decode(Device *device, const DeviceStep &step, const LatentAttention *layer,
                   const LatentDecodeScratch &scratch) {
    with_activation_type(device, [&](auto type) {
        const DecodeJob<decltype(type)> job(device, step, layer, scratch);
        const int64_t items = int64_t(step.shape.splits) * job.head_tiles(MMA_ROWS);
        launch_early(device, absorbed_decode<decltype(type)>, {items, THREADS, sizeof(Shared)},
                     job);
    });
}

void merge_latent_splits(Device *device, const DeviceStep &step, const LatentAttention *layer,
                         const LatentDecodeScratch &scratch) {
    const int heads = layer->shape.heads;
    with_activation_type(device, [&](auto type) {
        launch_early(device, merge_splits<decltype(type)>,
                     {step.shape.splits, MERGE_THREADS, 0, int(divide_up(heads, 2 * MMA_ROWS))},
                     step.splits, scratch, heads);
    });
}

} // namespace gpu
