#include "communicator.h"

static const char *graph_obstacle(const Device *device) {
    return device->graph_obstacle;
}

static void attend(Device *device, const DeviceStep *step, const Attention *attention,
                   void *output) {
    gpu::attend_decode(device, step, attention, output);
#if HOPPER_KERNELS
    if (device->is_hopper && device->geometry.head_size == 128) {
        gpu::hopper_attend_prefill(device, step, attention, output);
        return;
    }
#endif
    gpu::attend_prefill(device, step, attention, output);
}

static constexpr Backend describe_backend() {
    Backend backend = {};
    backend.name = "cuda";
    backend.list_devices = gpu::list_devices;
    backend.supports = cuda_supports;
    backend.open = gpu::open;
    backend.close = gpu::close;
    backend.abort = gpu::abort;
    backend.connect = gpu::connect;
    backend.graph_obstacle = graph_obstacle;
    backend.time_all_reduce = gpu::time_all_reduce;
    backend.free_bytes = gpu::free_bytes;
    backend.prepare = gpu::prepare;
    backend.allocate = gpu::allocate;
    backend.upload = gpu::upload;
    backend.download = gpu::download;
    backend.matrix_create = gpu::matrix_create;
    backend.matrix_create_fp8 = gpu::matrix_create_fp8;
    backend.matrix_write = gpu::matrix_write;
    backend.synchronize = gpu::synchronize;
    backend.submit = gpu::submit;
    backend.wait = gpu::wait;
    backend.embed_norm = gpu::embed_norm;
    backend.linear = gpu::linear;
    backend.rope_store = gpu::rope_store;
    backend.attend = attend;
    backend.gated_linear = gpu::gated_linear;
    backend.linear_add_norm = gpu::linear_add_norm;
    backend.experts_add_norm = gpu::experts_add_norm;
    backend.select = gpu::select;
    return backend;
}

const Backend *cuda_backend(void) {
    static constexpr Backend backend = describe_backend();
    return &backend;
}
