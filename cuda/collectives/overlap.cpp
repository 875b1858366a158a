/* The side stream, and the events that order each half of a step between it and the main one. */
#include "overlap.h"

#include <utility>

namespace gpu {

/* Half of fewer would leave the GEMMs short of their full rate. */
constexpr int64_t FEWEST_HALVED_TOKENS = 2048;
constexpr int HALVES = 2;
/* Two shards need a second collective to divide their rows. More need none, but a part is whole
 * rows, and with few the last ones would have nothing but padding. */
constexpr int64_t FEWEST_TOKENS_DIVIDED_IN_TWO = 1024;
constexpr int64_t FEWEST_ROWS_A_PART = 4;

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
static Rows half_of(const Device *device, int64_t tokens, int half) {
    int64_t cut = round_up(tokens / 2, device->blueprint.shards);
    return half == 0 ? Rows{0, cut} : Rows{cut, tokens - cut};
}

static bool is_halved(const Device *device, int64_t tokens) {
    return device->blueprint.shards > 1 && tokens >= FEWEST_HALVED_TOKENS;
}

void for_each_run(const Device *device, int64_t tokens, const RowsWork &work) {
    if (is_halved(device, tokens)) {
        work(half_of(device, tokens, 0));
        work(half_of(device, tokens, 1));
    } else {
        work({0, tokens});
    }
}

bool dividing_rows_pays(const Device *device, int64_t tokens) {
    int shards = device->blueprint.shards;
    return shards > 1 &&
           tokens >= (shards == 2 ? FEWEST_TOKENS_DIVIDED_IN_TWO : FEWEST_ROWS_A_PART * shards);
}

Rows own_part(const Device *device, Rows rows) {
    int64_t start = MIN(device->shard * part_rows(device, rows), rows.count);
    return {rows.first + start, MIN(part_rows(device, rows), rows.count - start)};
}

static void run_half(Device *device, const RowsWork &work, Rows rows, bool has_collective) {
    int left = has_collective ? device->collective_multiprocessors : 0;
    /* A slice of a GPU may have few. */
    left = device->multiprocessors >= 4 * left ? left : 0;
    device->multiprocessors -= left;
    device->is_beside_collective = left > 0;
    work(rows);
    device->is_beside_collective = false;
    device->multiprocessors += left;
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
    if (!is_halved(device, step.shape.tokens)) {
        produce({0, step.shape.tokens});
        finish({0, step.shape.tokens});
        return;
    }
    Overlap *overlap = device->overlap;
    for (int half = 0; half < HALVES; half++) {
        run_half(device, produce, half_of(device, step.shape.tokens, half), half == 1);
        record(device, overlap->produced[half]);
    }
    /* Everything launches on device->stream, so for a while that is the side stream. */
    std::swap(device->stream, overlap->side_stream);
    for (int half = 0; half < HALVES; half++) {
        follow(device, overlap->produced[half]);
        finish(half_of(device, step.shape.tokens, half));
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
        run_half(device, use, half_of(device, step.shape.tokens, half), half == 0);
    }
}

void await_finished(Device *device) {
    if (std::exchange(device->overlap->is_pending, false)) {
        follow(device, device->overlap->finished[HALVES - 1]);
    }
}

} // namespace gpu
