/* Finding, opening and closing a GPU, and its sticky failure. */
#include <cstdarg>
#include <cstdio>

#include "../collectives/communicator.h"
#include "../collectives/overlap.h"
#include "../matmul/gemm.h"

extern "C" {
#include "llmbatch/base/memory.h"
}

namespace gpu {

void fail(Device *device, const char *format, ...) {
    if (device->failed) {
        return;
    }
    device->failed = true;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(device->failure.message, sizeof device->failure.message, format, arguments);
    va_end(arguments);
}

bool check(Device *device, cudaError_t status, const char *action) {
    if (status != cudaSuccess) {
        fail(device, "CUDA failed to %s: %s%s", action, cudaGetErrorString(status),
             status == cudaErrorNoKernelImageForDevice ? "; add this GPU to CUDA_ARCHS and rebuild"
                                                       : "");
    }
    return !device->failed;
}

bool report(const Device *device, Error *error) {
    if (device->failed) {
        *error = device->failure;
    }
    return !device->failed;
}

template <class Query> static bool poll(Device *device, Query query) {
    double since = clock_seconds();
    while (!device->failed) {
        cudaError_t status = query();
        if (status != cudaErrorNotReady) {
            check(device, status, "run its kernels");
            check_peers(device);
            break;
        }
        check_peers(device);
        poll_pause(since);
    }
    return !device->failed;
}

bool await(Device *device, cudaEvent_t event) {
    return poll(device, [event] { return cudaEventQuery(event); });
}

bool drain(Device *device) {
    return poll(device, [device] { return cudaStreamQuery(device->stream); });
}

bool synchronize(Device *device, Error *error) {
    drain(device);
    return report(device, error);
}

static DeviceInfo describe_device(int32_t ordinal, const cudaDeviceProp &properties) {
    DeviceInfo info = {};
    info.ordinal = ordinal;
    char *end = stpcpy(info.uuid, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        end += snprintf(end, 4, "%s%02x", starts_group ? "-" : "",
                        static_cast<unsigned char>(properties.uuid.bytes[i]));
    }
    (void)snprintf(info.name, sizeof info.name, "%.95s", properties.name);
    info.memory_bytes = static_cast<int64_t>(properties.totalGlobalMem);
    /* Rough tensor-core rates: of Blackwell, Hopper, an A100, and the smaller cards of any age. */
    const int capability = 10 * properties.major + properties.minor;
    double multiprocessor_flops = properties.major == 10 ? 9.5e12
                                  : capability == 90     ? 5e12
                                  : capability == 80     ? 2.3e12
                                                         : 1.2e12;
    info.flops = properties.multiProcessorCount * multiprocessor_flops;
    return info;
}

/* These queries need no context. Only NVLink carries atomics between GPUs. */
static PeerLink worst_link(int ordinal, int count) {
    PeerLink worst = count > 1 ? LINK_NVLINK : LINK_UNSEEN;
    for (int peer = 0; peer < count; peer++) {
        auto has = [&](cudaDeviceP2PAttr attribute) {
            int value = 0;
            return cudaDeviceGetP2PAttribute(&value, attribute, ordinal, peer) == cudaSuccess &&
                   value != 0;
        };
        if (peer != ordinal) {
            PeerLink link = !has(cudaDevP2PAttrAccessSupported)        ? LINK_THROUGH_HOST
                            : has(cudaDevP2PAttrNativeAtomicSupported) ? LINK_NVLINK
                                                                       : LINK_PCIE;
            worst = MIN(worst, link);
        }
    }
    return worst;
}

bool list_devices(DeviceInfo **devices, int32_t *count, Error *error) {
    *devices = nullptr;
    *count = 0;
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
        return true;
    }
    int found = 0;
    cudaError_t status = cudaGetDeviceCount(&found);
    if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) {
        return true;
    }
    if (!cuda_driver_suffices(driver, CUDART_VERSION, error)) {
        return false;
    }
    auto *list = static_cast<DeviceInfo *>(::allocate(found, sizeof(DeviceInfo)));
    for (int ordinal = 0; status == cudaSuccess && ordinal < found; ordinal++) {
        cudaDeviceProp properties = {};
        status = cudaGetDeviceProperties(&properties, ordinal);
        list[ordinal] = describe_device(ordinal, properties);
        list[ordinal].link = worst_link(ordinal, found);
    }
    if (status != cudaSuccess) {
        free(list);
        return FAIL(error, "CUDA cannot list the GPUs: %s; nvidia-smi shows the driver's state",
                    cudaGetErrorString(status));
    }
    *devices = list;
    *count = found;
    return true;
}

static ComputeMode compute_mode(int32_t ordinal) {
    int mode = cudaComputeModeDefault;
    if (cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, ordinal) != cudaSuccess) {
        return COMPUTE_SHARED;
    }
    return mode == cudaComputeModeDefault      ? COMPUTE_SHARED
           : mode == cudaComputeModeProhibited ? COMPUTE_PROHIBITED
                                               : COMPUTE_EXCLUSIVE;
}

/* No call before cudaSetDevice() may need a context: it would make one on device 0. */
static bool enter_context(int32_t ordinal, cudaDeviceProp &properties, Error *error) {
    cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
    if (status == cudaSuccess) {
        if (!cuda_card_suffices(properties.name, properties.major * 10 + properties.minor,
                                OLDEST_CUDA_ARCH, error)) {
            return false;
        }
        int driver = 0;
        if (properties.major > NEWEST_CUDA_ARCH / 10 &&
            cudaDriverGetVersion(&driver) == cudaSuccess &&
            !cuda_driver_compiles(driver, CUDART_VERSION, error)) {
            return false;
        }
        status = cudaSetDevice(ordinal);
    }
    if (status == cudaSuccess) {
        status = cudaFree(nullptr); /* before CUDA 12, this is what makes the context */
    }
    if (status != cudaSuccess) {
        cuda_explain_no_context(ordinal, compute_mode(ordinal), cudaGetErrorString(status), error);
    }
    return status == cudaSuccess;
}

Device *open(const DeviceOptions *options, Error *error) {
    REQUIRE(options->activation_type != TYPE_FLOAT32);
    cudaDeviceProp properties = {};
    if (!enter_context(options->ordinal, properties, error)) {
        return nullptr;
    }
    auto *device = new Device();
    device->options = *options;
    device->multiprocessors = properties.multiProcessorCount;
    device->is_hopper = HOPPER_KERNELS && properties.major == 9 && properties.minor == 0;
    device->communicator = communicator_create();
    check(device, cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking),
          "create a stream");
    device->cublas = cublas_create(device);
    if (!report(device, error)) {
        close(device);
        return nullptr;
    }
    return device;
}

void prepare(Device *device, const Blueprint *blueprint) {
    REQUIRE(blueprint->shards == group_size(device->group) && !device->steps);
    device->blueprint = *blueprint;
    int64_t bytes = cuda_working_bytes(blueprint);
    Arena arena = {static_cast<char *>(allocate(device, bytes)), bytes, 0};
    device->work = take_workspace(&arena, blueprint);
    device->steps = steps_create(device);
    device->overlap = overlap_create(device);
}

/* A failure here goes unreported. Graphs refer to the communicator, so they are destroyed first. */
void close(Device *device) {
    if (!device) {
        return;
    }
    drain(device);
    steps_free(device);
    communicator_free(device);
    overlap_free(device);
    cublas_free(device->cublas);
    loader_free(device->loader);
    release_memory(device);
    if (device->stream) {
        check(device, cudaStreamDestroy(device->stream), "destroy a stream");
    }
    delete device;
}

} // namespace gpu
