/* The side stream, and the events that order each half of a step between it and the main one. */
#include "overlap.h"

#include <utility>

namespace gpu {

/* Half of fewer would leave the GEMMs short of their full rate. */
constexpr int64_t FEWEST_HALVED_TOKENS = 2048;
constexpr int HALVES = 2;

struct Overlap {
    cudaStream_t side_stream;
    cudaEvent_t produced[HALVES], finished[HALVES];
    bool is_pending;
};

Overlap *overlap_create(Device *device) {
    auto *overlap = new Overlap();
    int least = 0;
    int greatest = 0;
    /* At the highest priority, or NCCL's kernels would queue behind every block of the GEMM. */
    check(device, cudaDeviceGetStreamPriorityRange(&least, &greatest), "create a stream");
    check(device,
          cudaStreamCreateWithPriority(&overlap->side_stream, cudaStreamNonBlocking, greatest),
          "create a stream");
    for (int half = 0; half < HALVES; half++) {
        overlap->produced[half] = create_event(device);
        overlap->finished[half] = create_event(device);
    }
    return overlap;
}

void overlap_free(Device *device) {
    if (device->overlap && device->overlap->side_stream) {
        check(device, cudaStreamDestroy(device->overlap->side_stream), "destroy a stream");
    }
    delete device->overlap;
}

/* The first half divides evenly among the shards, so its slices do not reach into the second. */
static Rows half_of(const Device *device, const DeviceStep &step, int half) {
    int64_t cut = round_up(step.shape.tokens / 2, device->blueprint.shards);
    return half == 0 ? Rows{0, cut} : Rows{cut, step.shape.tokens - cut};
}

static void record(Device *device, cudaEvent_t event) {
    if (!device->failed) {
        check(device, cudaEventRecord(event, device->stream), "record an event");
    }
}

static void follow(Device *device, cudaEvent_t event) {
    if (!device->failed) {
        check(device, cudaStreamWaitEvent(device->stream, event, 0), "wait for an event");
    }
}

void produce_and_finish(Device *device, const DeviceStep &step, const RowsWork &produce,
                        const RowsWork &finish) {
    if (device->blueprint.shards == 1 || step.shape.tokens < FEWEST_HALVED_TOKENS) {
        produce({0, step.shape.tokens});
        finish({0, step.shape.tokens});
        return;
    }
    Overlap *overlap = device->overlap;
    for (int half = 0; half < HALVES; half++) {
        produce(half_of(device, step, half));
        record(device, overlap->produced[half]);
    }
    /* Everything launches on device->stream, so for a while that is the side stream. */
    std::swap(device->stream, overlap->side_stream);
    for (int half = 0; half < HALVES; half++) {
        follow(device, overlap->produced[half]);
        finish(half_of(device, step, half));
        record(device, overlap->finished[half]);
    }
    std::swap(device->stream, overlap->side_stream);
    overlap->is_pending = true;
}

void use_finished(Device *device, const DeviceStep &step, const RowsWork &use) {
    if (!std::exchange(device->overlap->is_pending, false)) {
        use({0, step.shape.tokens});
        return;
    }
    for (int half = 0; half < HALVES; half++) {
        follow(device, device->overlap->finished[half]);
        use(half_of(device, step, half));
    }
}

void await_finished(Device *device) {
    if (std::exchange(device->overlap->is_pending, false)) {
        follow(device, device->overlap->finished[HALVES - 1]);
    }
}

} // namespace gpu
