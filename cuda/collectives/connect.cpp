/* Joining the shards and the stages at start-up, and proving that they hear each other. */
#include <cstdio>

#include "communicator.h"

namespace gpu {

/* NCCL picks an algorithm by a message's size, and connects and allocates at its first use. */
constexpr int64_t WARM_UP_BYTES[] = {4 * KIB, 512 * KIB, 16 * MIB};
/* Across nodes, a short sum and a long one go different ways. */
constexpr int64_t CHECKED_VALUES[] = {1000, 256 * KIB};

/* Zeroed room for the values of an all-reduce and for its scratch. Collective. */
class TrialBuffers {
  public:
    char *values = nullptr, *scratch = nullptr;

    TrialBuffers(Device *device, int64_t bytes) : device(device) {
        int32_t shards = group_size(device->group);
        int64_t half = slice_values(bytes / ACTIVATION_BYTES, shards) * shards * ACTIVATION_BYTES;
        void *memory = nullptr;
        if (!device->failed && check(device, cudaMalloc(&memory, 2 * half), "allocate memory")) {
            values = static_cast<char *>(memory);
            scratch = values + half;
            check(device, cudaMemsetAsync(memory, 0, 2 * half, device->stream), "clear memory");
        }
        if (!all_are_sound()) {
            fail(device, "another shard has failed");
        }
    }

    /* After any shard's failure, freeing could wait for ever on a collective; close() does it. */
    ~TrialBuffers() {
        if (all_are_sound()) {
            check(device, cudaFree(values), "free memory");
        } else {
            fail(device, "another shard has failed");
            device->allocations.push_back(values);
        }
        meet_peers(device);
    }

  private:
    Device *device;

    bool all_are_sound() const {
        return group_minimum(device->stages, group_minimum(device->group, drain(device))) != 0;
    }
};

/* Shard s adds (s + 1) % 4 times the number i % 3, so every sum is exact in 16 bits. */
static void check_all_reduce(Device *device, const TrialBuffers &buffers, int64_t count) {
    NumberType type = device->options.activation_type;
    std::vector<float> numbers(count);
    std::vector<uint16_t> bits(count);
    for (int64_t i = 0; i < count; i++) {
        numbers[i] = static_cast<float>((device->shard + 1) % 4 * (i % 3));
    }
    numbers_from_float(bits.data(), type, numbers.data(), count);
    upload(device, buffers.values, bits.data(), count * ACTIVATION_BYTES);
    all_reduce(device, buffers.values, count, buffers.scratch);
    download(device, bits.data(), buffers.values, count * ACTIVATION_BYTES);
    numbers_to_float(numbers.data(), bits.data(), type, count);

    int64_t factor = 0;
    for (int shard = 0; shard < group_size(device->group); shard++) {
        factor += (shard + 1) % 4;
    }
    for (int64_t i = 0; i < count; i++) {
        if (numbers[i] != static_cast<float>(factor * (i % 3))) {
            fail(device, "an all-reduce gave a wrong sum; try NCCL_P2P_DISABLE=1");
        }
    }
}

static void warm_up(Device *device, const TrialBuffers &buffers, int64_t bytes) {
    all_reduce(device, buffers.values, bytes / ACTIVATION_BYTES, buffers.scratch);
    if (group_size(device->group) == 2) {
        scatter_sum_unordered(device, buffers.values, bytes / ACTIVATION_BYTES / 2);
    }
    all_gather(device, buffers.values, bytes / group_size(device->group));
    all_maximum(device, reinterpret_cast<float *>(buffers.values), bytes / sizeof(float));
    all_sum_integers(device, reinterpret_cast<uint64_t *>(buffers.values),
                     bytes / sizeof(uint64_t));
}

static void agree_on_graphs(Device *device) {
    int driver = 0;
    check(device, cudaDriverGetVersion(&driver), "read the driver's version");
    int64_t oldest_driver = group_minimum(device->group, driver);
    int64_t oldest_nccl = group_minimum(device->group, nccl_version());
    bool all_want_graphs = group_minimum(device->group, device->options.use_graphs);
    if (device->options.use_graphs) {
        device->graph_obstacle = all_want_graphs ? cuda_graph_obstacle(oldest_driver, oldest_nccl)
                                                 : "another shard runs without them";
        device->options.use_graphs = !device->graph_obstacle;
    }
}

static void *join_and_check(void *argument) {
    auto *device = static_cast<Device *>(argument);
    check(device, cudaSetDevice(device->options.ordinal), "select the GPU");
    rehearse(device, [&] { all_reduce(device, nullptr, 0, nullptr); });
    communicator_join(device, SHARDS);
    /* A shard that failed to join returns at once. Its peers can only time out, and if it waited
     * for them, theirs would be the message that the user sees. */
    if (!device->failed) {
        TrialBuffers buffers(device, WARM_UP_BYTES[COUNT_OF(WARM_UP_BYTES) - 1]);
        for (int64_t count : CHECKED_VALUES) {
            check_all_reduce(device, buffers, count);
        }
        for (int64_t bytes : WARM_UP_BYTES) {
            warm_up(device, buffers, bytes);
        }
    }
    return nullptr;
}

static void *join_and_check_stages(void *argument) {
    auto *device = static_cast<Device *>(argument);
    check(device, cudaSetDevice(device->options.ordinal), "select the GPU");
    communicator_join(device, STAGES);
    if (!device->failed) {
        const int64_t bytes = WARM_UP_BYTES[COUNT_OF(WARM_UP_BYTES) - 1];
        TrialBuffers buffers(device, bytes);
        check_stages(device, reinterpret_cast<float *>(buffers.values), bytes / sizeof(float));
    }
    return nullptr;
}

/* NCCL may never return, so the device is lent to a thread that the exit can leave behind. */
static bool join_within(Device *device, void *(*join)(void *), double seconds, Error *error) {
    if (thread_join_within(thread_start("connect", join, device), seconds)) {
        return report(device, error);
    }
    char cause[64];
    (void)snprintf(cause, sizeof cause, "no answer within %g s", seconds);
    explain_nccl_failure(cause, error);
    return false;
}

bool connect(Device *device, Group *group, double seconds, Error *error) {
    device->group = group;
    device->shard = group_index(group);
    if (!group) {
        return report(device, error);
    }
    agree_on_graphs(device);
    return join_within(device, join_and_check, seconds, error);
}

bool connect_stages(Device *device, Group *stages, double seconds, Error *error) {
    device->stages = stages;
    return stages ? join_within(device, join_and_check_stages, seconds, error)
                  : report(device, error);
}

bool time_all_reduce(Device *device, int64_t bytes, double *seconds, Error *error) {
    constexpr int REPEATS = 10;
    {
        TrialBuffers buffers(device, bytes);
        all_reduce(device, buffers.values, bytes / ACTIVATION_BYTES, buffers.scratch);
        drain(device);
        double start = clock_seconds();
        for (int i = 0; i < REPEATS; i++) {
            all_reduce(device, buffers.values, bytes / ACTIVATION_BYTES, buffers.scratch);
        }
        drain(device);
        *seconds = (clock_seconds() - start) / REPEATS;
    }
    return report(device, error);
}

} // namespace gpu
