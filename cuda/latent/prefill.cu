/* Causal flash attention over an expanded context on any card, as in FlashAttention-2.
 *
 * A block of four warps takes 64 of an item's tokens, and walks the keys 64 at a time. Keys and
 * values have one buffer each: cp.async brings the values while the keys are scored, and the next
 * keys while the values are summed. */
#include "prefill.cuh"

namespace gpu {
namespace {

constexpr int THREADS = 4 * WARP;
constexpr int ROWS = THREADS / WARP * MMA_ROWS; /* of queries, and of keys */
constexpr int PARTS = LATENT_TILE_TOKENS / ROWS;
static_assert(ROWS == BLOCK_TOKENS);

template <int WIDTH> struct Buffer {
    char bytes[ROWS * SharedRows<WIDTH>::ROW_BYTES];

    DEVICE_INLINE uint32_t from_row(int row) const {
        return shared_address(bytes) + row * SharedRows<WIDTH>::ROW_BYTES;
    }

    template <class T> DEVICE_INLINE void fetch(const T *from, int64_t stride, int valid = ROWS) {
        copy_rows_async<WIDTH, ROWS, THREADS>(from_row(0), from, stride, valid, threadIdx.x);
        commit_copies();
    }
};

template <class Job> struct Shared {
    Buffer<Job::KEY_SIZE> queries, keys;
    Buffer<LATENT_ROTARY_SIZE> rotary_queries, rotary_keys;
    Buffer<Job::VALUE_SIZE> values;
};

template <class Job> __global__ void __launch_bounds__(THREADS) expanded_prefill(Job job) {
    using T = typename Job::T;
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<Shared<Job> *>(memory);
    PrefillItem item = job.item(blockIdx.x / PARTS);
    const int skipped = blockIdx.x % PARTS * ROWS;
    item.tile.first_token += skipped;
    item.tile.first_position += skipped;
    item.tile.token_count = min(item.tile.token_count - skipped, ROWS);
    if (item.tile.token_count <= 0) {
        return;
    }
    const int64_t query_stride = job.heads * Job::QUERY_SIZE;
    const T *queries = job.queries + item.tile.first_token * query_stride +
                       (job.work.first_head + item.head) * Job::QUERY_SIZE;
    shared.queries.fetch(queries, query_stride, item.tile.token_count);
    shared.rotary_queries.fetch(queries + Job::KEY_SIZE, query_stride, item.tile.token_count);

    constexpr int HEAD_SIZE = Job::KEY_SIZE + Job::VALUE_SIZE;
    const int64_t stride = job.work.head_count * HEAD_SIZE;
    const T *expanded = static_cast<const T *>(job.work.context.expanded) + item.head * HEAD_SIZE;
    auto fetch_keys = [&](int64_t row) {
        shared.keys.fetch(expanded + row * stride, stride);
        shared.rotary_keys.fetch(static_cast<const T *>(job.work.context.rotary_keys) +
                                     row * LATENT_ROTARY_SIZE,
                                 LATENT_ROTARY_SIZE);
    };
    int row = job.context_row(item, 0);
    fetch_keys(row);

    const int warp_row = threadIdx.x / WARP * MMA_ROWS;
    WarpAttention<T, Job::VALUE_SIZE, 1, ROWS> warp;
    for (int start = 0; start <= item.last_position(); start += ROWS) {
        /* S = Q K', while V loads. */
        await_copies<0>();
        __syncthreads();
        shared.values.fetch(expanded + row * stride + Job::KEY_SIZE, stride);
        row = job.context_row(item, start + ROWS);
        warp.for_each_score([](float &score) { score = 0; });
        warp_gemm<T, Job::KEY_SIZE>(warp.scores, shared.queries.from_row(warp_row),
                                    shared.keys.from_row(0));
        warp_gemm<T, LATENT_ROTARY_SIZE>(warp.scores, shared.rotary_queries.from_row(warp_row),
                                         shared.rotary_keys.from_row(0));
        /* Softmax and O += P V, while the next K loads. */
        await_copies<0>();
        __syncthreads();
        if (start + ROWS <= item.last_position()) {
            fetch_keys(row);
        }
        item.mask(warp, warp_row, start);
        warp.softmax(job.scale);
        warp.accumulate_values(shared.values.from_row(0));
    }
    job.store(item, warp, warp_row);
}

} // namespace

void latent_prefill(Device *device, const LatentAttention *layer, const PrefillWork &work,
                    void *output) {
    with_prefill_job(device, layer, work, output, [&](auto job) {
        using Job = decltype(job);
        launch(device, expanded_prefill<Job>,
               {int64_t(job.item_count()) * PARTS, THREADS, sizeof(Shared<Job>)}, job);
    });
}

} // namespace gpu
