/* Flash decoding (split-KV) over the paged KV cache. Reading the cache is all of its time.
 *
 * A block takes one DecodeSplit of one KV head. The rows of its MMAs are up to 16 query heads of
 * the GQA group, so the group reads each key once. The warps take pieces of the keys round robin,
 * each with its own double buffer and its own online softmax, and need no barrier until the end.
 * Their partial results are merged in shared memory, and a second kernel merges a token's splits.
 * With heads of 512, the two warps are instead one team, and take a slice each of every piece.
 *
 * Batch invariance: the splits depend on the token's position alone, and merge in their order. */
#include "attend.h"
#include "decode_piece.cuh"
#include "sliced_scores.cuh"

namespace gpu {

constexpr int MERGE_THREADS = 256;
/* Of the columns and the splits, what a thread of the merge loads at once. */
constexpr int MERGE_PAIRS = 4, MERGE_SPLITS = 4;

template <int HEAD_SIZE, class Piece> struct Decode {
    static constexpr int WARPS = HEAD_SIZE <= 128 ? 4 : 2; /* what 99 KB of shared memory holds */
    static constexpr int THREADS = WARPS * WARP;
    static constexpr int QUERY_BYTES = MMA_ROWS * SharedRows<HEAD_SIZE>::ROW_BYTES;
    static constexpr int WARP_BYTES = 2 * Piece::BYTES;
    static constexpr int SLICES = HEAD_SIZE <= MAX_HEAD_SLICE ? 1 : 2;
    static constexpr int TEAMS = WARPS / SLICES;
    static constexpr int TEAM_BYTES = SLICES * WARP_BYTES;
    using Scores = PartialScores<Piece::KEYS>; /* one for each buffer of each slice */
    static constexpr int SCORES_OFFSET = QUERY_BYTES + WARPS * WARP_BYTES;
    static constexpr int SHARED_BYTES = SCORES_OFFSET + (SLICES > 1 ? 4 * sizeof(Scores) : 0);
};

/* Attention over some of a query's keys, not yet divided by the softmax's sum. */
template <int HEAD_SIZE> struct Partial {
    float2 sums[HEAD_SIZE / 2];
    float row_max, row_sum;
};

struct Merged {
    float2 sums;
    float row_max, row_sum;

    /* `row_max` is already the greatest of all partials'. */
    DEVICE_INLINE void add(const Merged &partial) {
        float rescale = power_of_two(partial.row_max - row_max);
        sums = {fmaf(partial.sums.x, rescale, sums.x), fmaf(partial.sums.y, rescale, sums.y)};
        row_sum = fmaf(partial.row_sum, rescale, row_sum);
    }
};

/* The log-sum-exp merge of `count` partials that lie `stride` bytes apart, for two columns. */
template <int HEAD_SIZE>
DEVICE_INLINE Merged merge(const Partial<HEAD_SIZE> *first, int64_t stride, int count, int pair) {
    auto partial = [&](int i) {
        return reinterpret_cast<const Partial<HEAD_SIZE> *>(reinterpret_cast<const char *>(first) +
                                                            i * stride);
    };
    Merged merged = {{0, 0}, NO_SCORE, 0};
    for (int i = 0; i < count; i++) {
        merged.row_max = fmaxf(merged.row_max, partial(i)->row_max);
    }
    for (int i = 0; i < count; i++) {
        merged.add({partial(i)->sums[pair], partial(i)->row_max, partial(i)->row_sum});
    }
    return merged;
}

template <class T, int HEAD_SIZE>
DEVICE_INLINE void store_pair(const Heads<T, HEAD_SIZE> &heads, T *output, int64_t token, int head,
                              int pair, const Merged &merged) {
    float factor = softmax_factor(merged.row_max, merged.row_sum, heads.sinks, head);
    reinterpret_cast<uint32_t *>(output + (token * heads.query_heads + head) * HEAD_SIZE)[pair] =
        pack_pair<T>(merged.sums.x * factor, merged.sums.y * factor);
}

/* One for each of the warp's first `head_count` rows. */
template <class T, int HEAD_SIZE, int SLICE, int KEYS>
DEVICE_INLINE void store_partials(const WarpAttention<T, SLICE, 1, KEYS> &warp, int slice,
                                  int head_count, Partial<HEAD_SIZE> *partials) {
#pragma unroll
    for (int r = 0; r < warp.LANE_ROWS; r++) {
        auto *own = partials + warp.row(r);
        float row_sum = warp.total_row_sum(r);
        if (warp.row(r) < head_count) {
#pragma unroll
            for (int chunk = 0; chunk < SharedRows<SLICE>::CHUNKS; chunk++) {
                own->sums[slice * SLICE / 2 + chunk * 4 + warp.column() / 2] = warp.pair(r, chunk);
            }
            if (warp.column() == 0 && slice == 0) {
                own->row_max = warp.row_max[r];
                own->row_sum = row_sum;
            }
        }
    }
}

/* By the block, to one tile for each slice. Rows from `head_count` on become zeros. */
template <int THREADS, class T, int HEAD_SIZE>
DEVICE_INLINE void copy_queries_async(uint32_t to, const T *first_head, int head_count) {
    if constexpr (HEAD_SIZE <= MAX_HEAD_SLICE) {
        SharedRows<HEAD_SIZE>::template copy_async<MMA_ROWS, THREADS>(to, first_head, head_count,
                                                                      threadIdx.x);
    } else {
        using Rows = SharedRows<MAX_HEAD_SLICE>;
        static_assert(THREADS * VECTOR_VALUES == HEAD_SIZE);
        to += threadIdx.x / Rows::CHUNKS * MMA_ROWS * Rows::ROW_BYTES;
#pragma unroll
        for (int row = 0; row < MMA_ROWS; row++) {
            copy_chunk_async(to + Rows::offset(row, threadIdx.x % Rows::CHUNKS),
                             first_head + row * HEAD_SIZE + threadIdx.x * VECTOR_VALUES,
                             row < head_count);
        }
    }
    commit_copies();
}

template <class T, int HEAD_SIZE, class Piece>
static __global__ void __launch_bounds__(Decode<HEAD_SIZE, Piece>::THREADS)
    flash_decode(Heads<T, HEAD_SIZE> heads, const DecodeSplit *splits, ScoreScale scale, int window,
                 T *output, Partial<HEAD_SIZE> *partials) {
    using Sizes = Decode<HEAD_SIZE, Piece>;
    constexpr int ROUND_KEYS = Sizes::TEAMS * Piece::KEYS;
    extern __shared__ __align__(128) char shared[];

    const int64_t split_number = blockIdx.x / heads.kv_heads;
    const DecodeSplit split = splits[split_number];
    admit_next_kernel();
    if (split.count == 0) {
        await_earlier_kernels();
        return;
    }
    const int kv_head = blockIdx.x % heads.kv_heads;
    const int group = heads.query_heads / heads.kv_heads;
    const int first_head = kv_head * group + blockIdx.y * MMA_ROWS;
    const int head_count = min(MMA_ROWS, group - int(blockIdx.y) * MMA_ROWS);
    const int team = threadIdx.x / WARP / Sizes::SLICES;
    const int slice = threadIdx.x / WARP % Sizes::SLICES;
    const uint32_t queries = shared_address(shared) + slice * Sizes::QUERY_BYTES / Sizes::SLICES;

    /* The splits divide the visible blocks evenly. Under a short window, the last ones get none. */
    const int first = first_visible(split.position, window);
    const int block_count = split.position / BLOCK_TOKENS - first / BLOCK_TOKENS + 1;
    const int split_keys = (block_count + split.count - 1) / split.count * BLOCK_TOKENS;
    const int begin = first / BLOCK_TOKENS * BLOCK_TOKENS + split.index * split_keys;
    const int end = min(begin + split_keys, split.position + 1);

    const int team_offset = Sizes::QUERY_BYTES + team * Sizes::TEAM_BYTES;
    const uint32_t buffers = shared_address(shared) + team_offset + slice * Sizes::WARP_BYTES;
    typename Piece::Warp warp;
    auto block_of = [&](int start) {
        return heads.block(split.first_block + min(start, split.position) / BLOCK_TOKENS);
    };
    auto fetch = [&](uint32_t to, int32_t block, int start) {
        const int kv_slice = kv_head * Sizes::SLICES + slice;
        if (start < min(end, split.shared_tokens)) {
            Piece::template copy_async<Reading::AGAIN>(
                to, heads, block, kv_slice, start % BLOCK_TOKENS, end - start, warp.lane);
        } else if (start < end) {
            Piece::template copy_async<Reading::ONCE>(to, heads, block, kv_slice,
                                                      start % BLOCK_TOKENS, end - start, warp.lane);
        }
        commit_copies();
    };

    /* Prologue: start both of the warp's buffers, and wait for the block's queries alone. */
    int start = begin + team * Piece::KEYS;
    int32_t block = block_of(start);
    int32_t next_block = block_of(start + ROUND_KEYS);
    await_earlier_kernels();
    copy_queries_async<Sizes::THREADS, T, HEAD_SIZE>(
        shared_address(shared), heads.head(split.token, first_head), head_count);
    fetch(buffers, block, start);
    fetch(buffers + Piece::BYTES, next_block, start + ROUND_KEYS);
    await_copies<2>();
    __syncthreads();
    /* Main loop. The block table is read two pieces ahead, which hides its latency. */
    for (int buffer = 0; start < end; start += ROUND_KEYS, buffer ^= 1) {
        uint32_t piece = buffers + buffer * Piece::BYTES;
        next_block = block_of(start + 2 * ROUND_KEYS);
        await_copies<1>();
        __syncwarp();
        Piece::score(warp, queries, piece, scale);
        if constexpr (Sizes::SLICES > 1) {
            static_assert(Sizes::TEAMS == 1);
            auto *parts = reinterpret_cast<typename Sizes::Scores *>(shared + Sizes::SCORES_OFFSET);
            parts[2 * buffer + slice].write(warp.scores[0]);
            __syncthreads();
            parts[2 * buffer + 1 - slice].add_to(warp.scores[0]);
        }
        warp.mask(0, first - start, split.position - start);
        warp.mask(1, first - start, split.position - start);
        warp.softmax(scale);
        Piece::accumulate_values(warp, piece);
        __syncwarp();
        fetch(piece, next_block, start + 2 * ROUND_KEYS);
    }

    /* Epilogue: each team leaves its partials in its idle buffers, and the block merges them. */
    static_assert(MMA_ROWS * sizeof(Partial<HEAD_SIZE>) <= Sizes::TEAM_BYTES);
    if constexpr (Sizes::SLICES > 1) {
        __syncthreads();
    }
    store_partials(warp, slice, head_count,
                   reinterpret_cast<Partial<HEAD_SIZE> *>(shared + team_offset));
    __syncthreads();
    auto *of_first_team = reinterpret_cast<const Partial<HEAD_SIZE> *>(shared + Sizes::QUERY_BYTES);
    for (int i = threadIdx.x; i < head_count * HEAD_SIZE / 2; i += Sizes::THREADS) {
        int row = i / (HEAD_SIZE / 2);
        int pair = i % (HEAD_SIZE / 2);
        Merged merged = merge(of_first_team + row, Sizes::TEAM_BYTES, Sizes::TEAMS, pair);
        if (split.count == 1) {
            store_pair(heads, output, split.token, first_head + row, pair, merged);
            continue;
        }
        Partial<HEAD_SIZE> &partial = partials[split_number * heads.query_heads + first_head + row];
        partial.sums[pair] = merged.sums;
        if (pair == 0) {
            partial.row_max = merged.row_max;
            partial.row_sum = merged.row_sum;
        }
    }
}

/* As merge(), for MERGE_PAIRS pairs that lie `apart`, of partials in global memory. Its time is the
 * latency of its loads, so it issues them in batches. */
template <int HEAD_SIZE>
DEVICE_INLINE void merge_in_batches(Merged (&merged)[MERGE_PAIRS], const Partial<HEAD_SIZE> *first,
                                    int stride, int count, int pair, int apart) {
    auto partial = [&](int i) {
        return first + min(i, count - 1) * stride;
    };
    Merged batch[MERGE_SPLITS][MERGE_PAIRS];
    auto load_batch = [&](int start) {
#pragma unroll
        for (int i = 0; i < MERGE_SPLITS * MERGE_PAIRS; i++) {
            const auto *from = partial(start + i / MERGE_PAIRS);
            batch[i / MERGE_PAIRS][i % MERGE_PAIRS] = {from->sums[pair + i % MERGE_PAIRS * apart],
                                                       from->row_max, from->row_sum};
        }
    };
    load_batch(0);
    float row_max = NO_SCORE;
#pragma unroll
    for (int i = 0; i < MAX_SPLITS; i++) {
        row_max = fmaxf(row_max, partial(i)->row_max);
    }
#pragma unroll
    for (Merged &one : merged) {
        one = {{0, 0}, row_max, 0};
    }
    for (int start = 0; start < count; start += MERGE_SPLITS) {
        if (start > 0) {
            load_batch(start);
        }
#pragma unroll
        for (int i = 0; i < MERGE_SPLITS * MERGE_PAIRS; i++) {
            if (start + i / MERGE_PAIRS < count) {
                merged[i % MERGE_PAIRS].add(batch[i / MERGE_PAIRS][i % MERGE_PAIRS]);
            }
        }
    }
}

/* There is a block for each split. Those of one token divide its columns among them, so that even
 * a lone long row keeps many multiprocessors busy. */
template <class T, int HEAD_SIZE>
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge_splits(const DecodeSplit *splits, const Partial<HEAD_SIZE> *partials,
                 Heads<T, HEAD_SIZE> heads, T *output) {
    const int query_heads = heads.query_heads;
    const DecodeSplit split = splits[blockIdx.x];
    take_turn();
    if (split.count <= 1) {
        return;
    }
    const Partial<HEAD_SIZE> *first = partials + int64_t(blockIdx.x - split.index) * query_heads;
    constexpr int HEAD_THREADS = HEAD_SIZE / 2 / MERGE_PAIRS;
    for (int i = split.index * MERGE_THREADS + threadIdx.x; i < query_heads * HEAD_THREADS;
         i += split.count * MERGE_THREADS) {
        const int head = i / HEAD_THREADS;
        const int pair = i % HEAD_THREADS;
        Merged merged[MERGE_PAIRS];
        merge_in_batches(merged, first + head, query_heads, split.count, pair, HEAD_THREADS);
#pragma unroll
        for (int j = 0; j < MERGE_PAIRS; j++) {
            store_pair(heads, output, split.token, head, pair + j * HEAD_THREADS, merged[j]);
        }
    }
}

template <template <class, int> class Piece, class T, int HEAD_SIZE>
static void run(Device *device, const DeviceStep &step, const Attention *attention,
                Heads<T, HEAD_SIZE> heads, void *output) {
    using SlicePiece = Piece<T, Heads<T, HEAD_SIZE>::SLICE>;
    using Sizes = Decode<HEAD_SIZE, SlicePiece>;
    int64_t splits = step.shape.splits;
    int head_tiles = int(divide_up(heads.query_heads / heads.kv_heads, MMA_ROWS));
    static_assert(sizeof(Partial<HEAD_SIZE>) == (HEAD_SIZE + 2) * sizeof(float));
    Arena scratch = device->work.scratch;
    auto *partials = reinterpret_cast<Partial<HEAD_SIZE> *>(
        take_split_partials(&scratch, &device->blueprint, &attention->shape));
    launch_early(device, flash_decode<T, HEAD_SIZE, SlicePiece>,
                 {splits * heads.kv_heads, Sizes::THREADS, Sizes::SHARED_BYTES, head_tiles}, heads,
                 step.splits, ScoreScale(attention->shape), attention->shape.window,
                 static_cast<T *>(output), partials);
    if (splits > step.shape.decode_tokens) {
        launch_early(device, merge_splits<T, HEAD_SIZE>, {splits, MERGE_THREADS}, step.splits,
                     partials, heads, static_cast<T *>(output));
    }
}

void attend_decode(Device *device, const DeviceStep &step, const Attention *attention,
                   void *output) {
    with_heads(device, step, attention, [&](auto heads) {
        if (attention->shape.has_fp8_cache) {
            run<Fp8Piece>(device, step, attention, heads, output);
        } else {
            run<PlainPiece>(device, step, attention, heads, output);
        }
    });
}

} // namespace gpu
