/* A batch-invariant all-reduce. NCCL's order of additions varies with a message's size, and so with
 * the batch. Two addends have only one sum, so two shards use NCCL's own. More do a reduce-scatter
 * in a fixed order and then an all-gather: an exchange gives each shard one slice of every addend,
 * which it sums in float32, eight values a thread.
 *
 * The order is pairwise within each eight shards, and then eight by eight. So the sum of a node's
 * two, four or eight is a term of it, and can cross the network in their place for the same bits.
 */
#include "../common/kernel.cuh"
#include "communicator.h"

namespace gpu {

constexpr int THREADS = 256;
constexpr int TREE_SHARDS = 8;
/* For less, a second exchange would take longer than the bytes that it saves. */
constexpr int64_t FEWEST_NODE_FIRST_BYTES = 256 * KIB;

static DEVICE_INLINE Vector operator+(Vector left, Vector right) {
#pragma unroll
    for (int i = 0; i < VECTOR_VALUES; i++) {
        left[i] += right[i];
    }
    return left;
}

/* Of the first `count` addends, or the first SPAN if that is fewer. */
template <int SPAN, class In>
static DEVICE_INLINE Vector pairwise_sum(const In *addends, int64_t length, int count) {
    if constexpr (SPAN == 1) {
        return Vector::load(addends);
    } else {
        constexpr int HALF = SPAN / 2;
        Vector sum = pairwise_sum<HALF>(addends, length, count);
        return count > HALF
                   ? sum + pairwise_sum<HALF>(addends + HALF * length, length, count - HALF)
                   : sum;
    }
}

template <class In, class Out>
static __global__ void add_slices(const In *addends, int64_t length, int count, int tree,
                                  Out *sum) {
    int64_t at = (int64_t(blockIdx.x) * THREADS + threadIdx.x) * VECTOR_VALUES;
    if (at < length) {
        Vector total = pairwise_sum<TREE_SHARDS>(addends + at, length, MIN(count, tree));
        for (int first = tree; first < count; first += tree) {
            total = total + pairwise_sum<TREE_SHARDS>(addends + first * length + at, length,
                                                      MIN(count - first, tree));
        }
        total.store(sum + at);
    }
}

/* Each of the `count` addends stands for `shards_each`. */
template <class In, class Out>
static void add(Device *device, const In *addends, int64_t length, int count, int shards_each,
                Out *sum) {
    launch(device, add_slices<In, Out>, {divide_up(length, THREADS * VECTOR_VALUES), THREADS},
           addends, length, count, TREE_SHARDS / shards_each, sum);
}

template <class T> static void sum_at_once(Device *device, T *values, int64_t slice, T *scratch) {
    const int shards = group_size(device->group);
    exchange(device, shards, slice * sizeof(T), [&](int peer) {
        return Trade{peer, values + peer * slice, scratch + peer * slice};
    });
    add(device, scratch, slice, shards, 1, values + device->shard * slice);
}

/* A shard sums its node's addends for those who have its place in each node, and sends those sums
 * unrounded. They take no more room than the two or more addends that each replaces. */
template <class T>
static void sum_node_first(Device *device, T *values, int64_t slice, T *scratch) {
    const int shards = group_size(device->group);
    const int width = device->options.node_shards;
    const int nodes = shards / width;
    const int place = device->shard % width;
    exchange(device, shards, slice * sizeof(T), [&](int owner) {
        return Trade{device->shard - place + owner % width, values + owner * slice,
                     scratch + (owner % width * nodes + owner / width) * slice};
    });
    auto *own_sums = reinterpret_cast<float *>(values);
    auto *node_sums = reinterpret_cast<float *>(scratch);
    add(device, scratch, nodes * slice, width, 1, own_sums);
    exchange(device, nodes, slice * sizeof(float), [&](int node) {
        return Trade{node * width + place, own_sums + node * slice, node_sums + node * slice};
    });
    add(device, node_sums, slice, nodes, width, values + device->shard * slice);
}

void reduce_scatter(Device *device, void *values, int64_t slice, void *scratch) {
    const int shards = group_size(device->group);
    const int width = device->options.node_shards;
    if (shards <= 2) {
        scatter_sum_unordered(device, values, slice);
        return;
    }
    const bool has_nodes = width > 1 && TREE_SHARDS % width == 0 && shards % width == 0;
    const bool is_node_first =
        has_nodes && shards * slice * ACTIVATION_BYTES >= FEWEST_NODE_FIRST_BYTES;
    with_activation_type(device, [&](auto type) {
        using T = decltype(type);
        if (is_node_first || (has_nodes && device->is_rehearsing)) {
            sum_node_first(device, static_cast<T *>(values), slice, static_cast<T *>(scratch));
        }
        if (!is_node_first) {
            sum_at_once(device, static_cast<T *>(values), slice, static_cast<T *>(scratch));
        }
    });
}

void all_reduce(Device *device, void *values, int64_t count, void *scratch) {
    int shards = group_size(device->group);
    if (shards <= 2) {
        all_sum_unordered(device, values, count);
        return;
    }
    int64_t slice = slice_values(count, shards);
    reduce_scatter(device, values, slice, scratch);
    all_gather(device, values, slice * ACTIVATION_BYTES);
}

} // namespace gpu
