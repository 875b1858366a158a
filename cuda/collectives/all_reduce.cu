/* A batch-invariant all-reduce. NCCL's order of additions varies with a message's size, and so with
 * the batch. Two addends have only one sum, so two shards use NCCL's own. More do a reduce-scatter
 * in a fixed order and then an all-gather: an all-to-all gives each shard one slice of every
 * addend, which it sums in float32 by ascending shard, eight values a thread. */
#include "../common/kernel.cuh"
#include "communicator.h"

namespace gpu {

constexpr int THREADS = 256;

template <class T>
static __global__ void add_slices(const T *slices, int64_t slice, int shards, T *sum) {
    int64_t at = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * VECTOR_VALUES;
    if (at < slice) {
        Vector total = Vector::load(slices + at);
        for (int shard = 1; shard < shards; shard++) {
            total.add(slices + shard * slice + at);
        }
        total.store(sum + at);
    }
}

void all_reduce(Device *device, void *values, int64_t count, void *scratch) {
    int shards = group_size(device->group);
    if (shards <= 2) {
        all_sum_unordered(device, values, count);
        return;
    }
    int64_t slice = slice_values(count, shards);
    all_to_all(device, values, scratch, slice * ACTIVATION_BYTES);
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        launch(device, add_slices<T>, {divide_up(slice, THREADS * VECTOR_VALUES), THREADS},
               static_cast<T *>(scratch), slice, shards,
               static_cast<T *>(values) + device->shard * slice);
    });
    all_gather(device, values, slice * ACTIVATION_BYTES);
}

} // namespace gpu
