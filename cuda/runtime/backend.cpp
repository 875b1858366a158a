/* The CUDA back end's table of functions. */
#include "../collectives/communicator.h"
#include "operations.h"

static const char *graph_obstacle(const Device *device) {
    return device->graph_obstacle;
}

/* The two ways into an operation; operations.h says why there is no third. */
template <auto OPERATION, class... Arguments>
static void on_whole_step(Device *device, const DeviceStep *step, Arguments... arguments) {
    gpu::await_finished(device);
    OPERATION(device, *step, arguments...);
}

template <auto OPERATION, class... Arguments>
static void on_finished_rows(Device *device, const DeviceStep *step, Arguments... arguments) {
    gpu::use_finished(device, *step,
                      [&](gpu::Rows rows) { OPERATION(device, rows, arguments...); });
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
    backend.connect_stages = gpu::connect_stages;
    backend.graph_obstacle = graph_obstacle;
    backend.time_all_reduce = gpu::time_all_reduce;
    backend.free_bytes = gpu::free_bytes;
    backend.prepare = gpu::prepare;
    backend.allocate = gpu::allocate;
    backend.allocate_swap = gpu::allocate_swap;
    backend.upload = gpu::upload;
    backend.download = gpu::download;
    backend.matrix_create = gpu::matrix_create;
    backend.matrix_write = gpu::matrix_write;
    backend.load_kernels = gpu::load_kernels;
    backend.synchronize = gpu::synchronize;
    backend.send_residual = gpu::send_residual;
    backend.receive_residual = gpu::receive_residual;
    backend.swap_blocks = gpu::swap_blocks;
    backend.submit = gpu::submit;
    backend.wait = gpu::wait;
    backend.embed_norm = on_whole_step<gpu::embed_norm>;
    backend.norm = on_whole_step<gpu::norm>;
    backend.linear = on_finished_rows<gpu::linear>;
    backend.rope_store = on_whole_step<gpu::rope_store>;
    backend.attend = on_whole_step<gpu::attend>;
    backend.latent_store = on_whole_step<gpu::latent_store>;
    backend.latent_attend = on_whole_step<gpu::latent_attend>;
    backend.delta_rule = on_whole_step<gpu::delta_rule>;
    backend.gated_linear = on_finished_rows<gpu::gated_linear>;
    backend.linear_add_norm = on_whole_step<gpu::linear_add_norm>;
    backend.moe_add_norm = on_whole_step<gpu::moe_add_norm>;
    backend.select = on_whole_step<gpu::select>;
    return backend;
}

const Backend *cuda_backend(void) {
    static constexpr Backend backend = describe_backend();
    return &backend;
}
