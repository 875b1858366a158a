/* What a device owns until it is closed, and copies to and from it. */
#include "device.h"

extern "C" {
#include "llmbatch/base/log.h"
}

namespace gpu {

int64_t free_bytes(Device *device) {
    size_t available = 0;
    size_t total = 0;
    check(device, cudaMemGetInfo(&available, &total), "measure the free memory");
    return static_cast<int64_t>(available);
}

void *allocate(Device *device, int64_t bytes) {
    if (device->failed) {
        return nullptr;
    }
    void *memory = nullptr;
    size_t size = MAX(bytes, 1);
    cudaError_t status = cudaMalloc(&memory, size);
    if (status == cudaErrorMemoryAllocation) {
        fail(device,
             "out of GPU memory: %s more is needed and %s is free; nvidia-smi shows whether "
             "another process has taken some",
             readable_bytes(bytes).text, readable_bytes(free_bytes(device)).text);
    }
    if (!check(device, status, "allocate memory")) {
        return nullptr;
    }
    device->allocations.push_back(memory);
    check(device, cudaMemsetAsync(memory, 0, size, device->stream), "clear memory");
    return memory;
}

void *allocate_pinned(Device *device, int64_t bytes) {
    void *memory = nullptr;
    if (device->failed || !check(device, cudaMallocHost(&memory, bytes), "pin host memory")) {
        return nullptr;
    }
    device->pinned_allocations.push_back(memory);
    return memory;
}

cudaEvent_t create_event(Device *device, unsigned flags) {
    cudaEvent_t event = nullptr;
    if (device->failed ||
        !check(device, cudaEventCreateWithFlags(&event, flags), "make an event")) {
        return nullptr;
    }
    device->events.push_back(event);
    return event;
}

void release_memory(Device *device) {
    for (void *memory : device->allocations) {
        check(device, cudaFree(memory), "free memory");
    }
    for (void *memory : device->pinned_allocations) {
        check(device, cudaFreeHost(memory), "free pinned memory");
    }
    for (cudaEvent_t event : device->events) {
        check(device, cudaEventDestroy(event), "destroy an event");
    }
    for (Matrix *matrix : device->matrices) {
        delete matrix;
    }
}

static void copy(Device *device, void *to, const void *from, int64_t bytes, cudaMemcpyKind kind) {
    if (drain(device)) {
        check(device, cudaMemcpyAsync(to, from, bytes, kind, device->stream), "copy memory");
        drain(device);
    }
}

void upload(Device *device, void *to, const void *from, int64_t bytes) {
    copy(device, to, from, bytes, cudaMemcpyHostToDevice);
}

void download(Device *device, void *to, const void *from, int64_t bytes) {
    copy(device, to, from, bytes, cudaMemcpyDeviceToHost);
}

} // namespace gpu
