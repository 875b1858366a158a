/* The sums of squares for a norm of q and one of k across all heads. A block takes a token's part
 * on this shard. The shards' parts are gathered, not reduced, so that rope_store.cu can add them in
 * the shards' order whatever the batch. */
#include "../collectives/communicator.h"
#include "../common/kernel.cuh"
#include "attend.h"

namespace gpu {

constexpr int THREADS = 128;

/* Over the block, of the columns from `first` up to `end`. */
template <class T>
static DEVICE_INLINE float sum_squares(const T *row, const float *bias, int first, int end) {
    float squares = 0;
#pragma unroll 4
    for (int at = first + threadIdx.x * VECTOR_VALUES; at < end; at += THREADS * VECTOR_VALUES) {
        Vector values = Vector::load(row + at);
        if (bias) {
            values.add(bias + at);
        }
        squares = values.add_squares_to(squares);
    }
    return block_reduce<THREADS>(squares, Sum());
}

template <class T>
static __global__ void __launch_bounds__(THREADS)
    sum_qk_squares(const T *qkv, const float *bias, AttentionShape shape, QkSquares *sums) {
    take_turn();
    const T *row = qkv + blockIdx.x * attention_qkv_width(&shape);
    const int queries = int(attention_output_width(&shape));
    const int keys = shape.across_heads.has_copied_keys ? 0 : shape.kv_heads * shape.head_size;
    QkSquares own;
    own.of_queries = sum_squares(row, bias, 0, queries);
    own.of_keys = sum_squares(row, bias, queries, queries + keys);
    if (threadIdx.x == 0) {
        sums[blockIdx.x] = own;
    }
}

const QkSquares *gather_qk_squares(Device *device, const DeviceStep &step,
                                   const Attention *attention) {
    const int64_t tokens = step.shape.tokens;
    Arena scratch = device->work.scratch;
    QkSquares *all = take_qk_squares(&scratch, &device->blueprint, &attention->shape);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch_early(device, sum_qk_squares<T>, {tokens, THREADS},
                     static_cast<const T *>(attention->qkv), attention->bias, attention->shape,
                     all + device->shard * tokens);
    });
    all_gather(device, all, tokens * int64_t(sizeof *all));
    return all;
}

} // namespace gpu
