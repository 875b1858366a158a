/* The CPU as a device: opening it, its memory, and the table of its functions. */
#include "device.h"

#include <stdio.h>
#include <sys/mman.h>

#include "../matmul/gemm.h"
#include "llmbatch/base/host_memory.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"

static bool list_devices(DeviceInfo **devices, int32_t *count, Error *error) {
    int64_t bytes = 0;
    if (!host_memory_available("/", &bytes, error)) {
        return false;
    }
    const CpuKernels *kernels = cpu_kernels(0);
    DeviceInfo *info = NEW(DeviceInfo);
    *info = (DeviceInfo){
        .uuid = "cpu", .memory_bytes = bytes, .flops = kernels->thread_flops * usable_cpu_count()};
    REQUIRE(snprintf(info->name, sizeof info->name, "CPU (%s)", kernels->name) > 0);
    *devices = info;
    *count = 1;
    return true;
}

static bool supports(const Blueprint *blueprint, Error *error) {
    for (int32_t i = 0; i < blueprint->shape_count; i++) {
        const SublayerShape *shape = &blueprint->shapes[i];
        if (shape->kind == SUBLAYER_ATTENTION && shape->attention.rotary_size % 2 != 0) {
            return FAIL(
                error, "RoPE cannot rotate %d values of an attention head: the number must be even",
                shape->attention.rotary_size);
        }
    }
    return true;
}

static Device *open_device(const DeviceOptions *options, Error *error) {
    int64_t bytes = 0;
    if (options->activation_type != TYPE_FLOAT32) {
        error_set(error, "the CPU computes in float32, not %s",
                  number_type_name(options->activation_type));
        return NULL;
    }
    if (!host_memory_available("/", &bytes, error)) {
        return NULL;
    }
    Device *device = NEW(Device);
    device->kernels = cpu_kernels(0);
    device->pool = thread_pool_create(options->threads);
    device->free_bytes = bytes;
    return device;
}

static void close_device(Device *device) {
    if (!device) {
        return;
    }
    for (size_t i = 0; i < device->mappings.count; i++) {
        REQUIRE(munmap(device->mappings.items[i].start, device->mappings.items[i].bytes) == 0);
    }
    free(device->mappings.items);
    thread_pool_free(device->pool);
    free(device);
}

/* Peers wait in MPI, and the launcher ends them. */
static void abort_device(Device *device) {
    (void)device;
}

static bool connect_device(Device *device, Group *group, double seconds, Error *error) {
    (void)seconds; /* a group has no deadline of its own */
    device->group = group;
    float members = 1;
    group_sum_floats(group, &members, 1);
    return members == (float)group_size(group) ||
           FAIL(error, "a sum over %d shards counted %g", group_size(group), (double)members);
}

static bool connect_stages(Device *device, Group *stages, double seconds, Error *error) {
    (void)seconds, (void)error;
    device->stages = stages;
    return true;
}

static void send_residual(Device *device, float *residual, int64_t count) {
    group_send(device->stages, group_index(device->stages) + 1, residual,
               (size_t)count * sizeof(float));
}

static void receive_residual(Device *device, float *residual, int64_t count) {
    group_receive(device->stages, group_index(device->stages) - 1, residual,
                  (size_t)count * sizeof(float));
}

static void load_kernels(Device *device, ForwardPass *pass, void *context) {
    (void)device, (void)pass, (void)context;
}

static const char *graph_obstacle(const Device *device) {
    (void)device;
    return NULL;
}

bool cpu_synchronize(Device *device, Error *error) {
    if (device->failed) {
        *error = device->failure;
    }
    return !device->failed;
}

static bool time_all_reduce(Device *device, int64_t bytes, double *seconds, Error *error) {
    const int rounds = 4;
    size_t count = (size_t)bytes / sizeof(float);
    float *values = NEW_ARRAY(float, count);
    group_sum_floats(device->group, values, count); /* touches the pages and aligns the members */
    double start = clock_seconds();
    for (int round = 0; round < rounds; round++) {
        group_sum_floats(device->group, values, count);
    }
    *seconds = (clock_seconds() - start) / rounds;
    free(values);
    return cpu_synchronize(device, error);
}

/* Counted here, because the system does not count pages until they are touched. */
static int64_t free_bytes(Device *device) {
    return MAX(device->free_bytes, 0);
}

void *cpu_allocate(Device *device, int64_t bytes) {
    if (device->failed) {
        return NULL;
    }
    Mapping mapping = {.bytes = (size_t)MAX(bytes, 1)};
    mapping.start =
        mmap(NULL, mapping.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping.start == MAP_FAILED) {
        error_set_errno(&device->failure, "cannot take %s of host memory",
                        readable_bytes(bytes).text);
        device->failed = true;
        return NULL;
    }
    (void)madvise(mapping.start, mapping.bytes, MADV_HUGEPAGE); /* only faster, where allowed */
    ARRAY_PUSH(&device->mappings, mapping);
    device->free_bytes -= bytes;
    return mapping.start;
}

static void copy(Device *device, void *to, const void *from, int64_t bytes) {
    if (!device->failed && bytes > 0) {
        memcpy(to, from, (size_t)bytes);
    }
}

const Backend *cpu_backend(void) {
    static const Backend backend = {
        .name = "cpu",
        .list_devices = list_devices,
        .supports = supports,
        .open = open_device,
        .close = close_device,
        .abort = abort_device,
        .connect = connect_device,
        .connect_stages = connect_stages,
        .graph_obstacle = graph_obstacle,
        .time_all_reduce = time_all_reduce,
        .free_bytes = free_bytes,
        .prepare = cpu_prepare,
        .allocate = cpu_allocate,
        .allocate_swap = cpu_allocate,
        .upload = copy,
        .download = copy,
        .matrix_create = cpu_matrix_create,
        .matrix_write = cpu_matrix_write,
        .load_kernels = load_kernels,
        .synchronize = cpu_synchronize,
        .send_residual = send_residual,
        .receive_residual = receive_residual,
        .swap_blocks = cpu_swap_blocks,
        .submit = cpu_submit,
        .wait = cpu_wait,
        .embed_norm = cpu_embed_norm,
        .norm = cpu_norm,
        .linear = cpu_linear,
        .rope_store = cpu_rope_store,
        .attend = cpu_attend,
        .latent_store = cpu_latent_store,
        .latent_attend = cpu_latent_attend,
        .delta_rule = cpu_delta_rule,
        .gated_linear = cpu_gated_linear,
        .linear_add_norm = cpu_linear_add_norm,
        .moe_add_norm = cpu_moe_add_norm,
        .select = cpu_select,
    };
    return &backend;
}
