/* llmbatch with stand-ins for the GPUs that CUDA_VISIBLE_DEVICES lists, so that start-up, layout
 * and liveness can be tested without any. The CPU back end does their arithmetic.
 *
 * MOCK_FAULT is KIND or KIND@GPU. Standard error gets a line as each GPU is opened, connected or
 * loaded, and for each matrix whose input Hopper may round to FP8.
 *
 * With MOCK_STEP_SECONDS, each works beside its host as a GPU does, and takes that long over every
 * step. The arithmetic is done at once, and only the wait for it lasts. Stages tell each other when
 * a residual will be there, so they must share a clock. */
#include <math.h>
#include <stdio.h>

#include "../../../cuda/plan/requirements.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cli/commands.h"

#include "llmbatch/cluster/layout.h"

static Backend mock;
static _Thread_local long own_gpu = -1;
static _Thread_local int own_steps;

static double step_seconds;
static _Thread_local struct {
    Group *stages;
    double free_at, step_ends[STEPS_IN_FLIGHT];
    int64_t submitted, awaited;
} timeline;

/* The host's number for the GPU that this process calls `ordinal`, or -1. */
static long visible_gpu(int32_t ordinal) {
    const char *next = getenv("CUDA_VISIBLE_DEVICES");
    for (; next && ordinal > 0; ordinal--) {
        next = strchr(next, ',');
        next = next ? next + 1 : NULL;
    }
    return next && *next ? strtol(next, NULL, 10) : -1;
}

static bool has_fault(const char *kind) {
    const char *fault = getenv("MOCK_FAULT");
    if (!fault || !text_starts_with(text_of(fault), text_of(kind))) {
        return false;
    }
    const char *gpu = strchr(fault, '@');
    return !gpu || strtol(gpu + 1, NULL, 10) == own_gpu;
}

static bool list_devices(DeviceInfo **devices, int32_t *count, Error *error) {

    *devices = NEW_ARRAY(DeviceInfo, MAX_DEVICES_PER_RANK);
    for (*count = 0; *count < MAX_DEVICES_PER_RANK && visible_gpu(*count) >= 0; ++*count) {
        DeviceInfo *device = &(*devices)[*count];
        *device = (DeviceInfo){
            .ordinal = *count, .name = "Mock GPU", .memory_bytes = 8 * GIB, .flops = 1e11};
        REQUIRE(snprintf(device->uuid, sizeof device->uuid, "GPU-%.16s-%ld",
                         world_host(world_rank()), visible_gpu(*count)) > 0);
    }
    return cuda_driver_suffices(has_fault("old-driver") ? 12040 : 13000, 13000, error);
}

static bool supports(const Blueprint *blueprint, Error *error) {
    return (has_fault("real-kernels") ? cuda_supports : cpu_backend()->supports)(blueprint, error);
}

static Device *open_device(const DeviceOptions *options, Error *error) {
    own_gpu = visible_gpu(options->ordinal);
    if (has_fault("busy")) {
        cuda_explain_no_context(options->ordinal, COMPUTE_EXCLUSIVE, "busy or unavailable", error);
        return NULL;
    }
    log_info("mock: opened %s %ld", world_host(world_rank()), own_gpu);
    if (options->use_graphs) {
        log_info("mock: graphs %s %ld", world_host(world_rank()), own_gpu);
    }
    DeviceOptions on_cpu = {.threads = 1, .activation_type = TYPE_FLOAT32};
    return cpu_backend()->open(&on_cpu, error);
}

static bool connect_group(Device *device, Group *group, double seconds, Error *error) {
    if (has_fault("unreachable")) {
        sleep_seconds(seconds);
        return FAIL(error, "NCCL timed out");
    }
    log_info("mock: connecting %s %ld", world_host(world_rank()), own_gpu);
    bool ok = cpu_backend()->connect(device, group, seconds, error);
    sleep_seconds(has_fault("late") ? 0.2 : 0);
    log_info("mock: connected %s %ld", world_host(world_rank()), own_gpu);
    return ok;
}

static bool connect_stages(Device *device, Group *stages, double seconds, Error *error) {
    timeline.stages = stages;
    return cpu_backend()->connect_stages(device, stages, seconds, error);
}

/* Neither device goes on before both have come to it. */
static void meet_stage(int distance) {
    int peer = group_index(timeline.stages) + distance;
    double theirs = 0;
    group_send(timeline.stages, peer, &timeline.free_at, sizeof theirs);
    group_receive(timeline.stages, peer, &theirs, sizeof theirs);
    timeline.free_at = fmax(fmax(timeline.free_at, theirs), clock_seconds());
}

static void send_residual(Device *device, float *residual, int64_t count) {
    cpu_backend()->send_residual(device, residual, count);
    meet_stage(1);
}

static void receive_residual(Device *device, float *residual, int64_t count) {
    cpu_backend()->receive_residual(device, residual, count);
    residual[0] += has_fault("garbled") ? 1e-3F : 0;
    meet_stage(-1);
}

static const char *graph_obstacle(const Device *device) {
    (void)device;
    return has_fault("no-graphs") ? cuda_graph_obstacle(11020, 22809) : NULL;
}

static int64_t free_bytes(Device *device) {
    (void)device;
    return has_fault("full") ? MIB : 2 * GIB;
}

static void prepare(Device *device, const Blueprint *blueprint) {
    log_info("mock: loading %s %ld", world_host(world_rank()), own_gpu);
    cpu_backend()->prepare(device, blueprint);
}

static Matrix *create_matrix(Device *device, const MatrixSpec *spec) {
    if (spec->type == TYPE_FLOAT8 && !spec->input_rounding.is_forbidden) {
        float limit = spec->input_rounding.limit;
        log_info("mock: rounds an input up to %g", limit > 0 ? limit : INFINITY);
    }
    return cpu_backend()->matrix_create(device, spec);
}

/* The job sizes activations for 16 bits, and the CPU fills them with 32. */
static void *allocate_twice(Device *device, int64_t bytes) {
    return cpu_backend()->allocate(device, 2 * bytes);
}

static void swap_twice(Device *device, const BlockSwap *swap) {
    BlockSwap wider = *swap;
    wider.block_bytes *= 2;
    cpu_backend()->swap_blocks(device, &wider);
}

static void delta_rule_twice(Device *device, const DeviceStep *step, const DeltaNet *layer,
                             void *output) {
    DeltaNet wider = *layer;
    wider.block_stride *= 2;
    cpu_backend()->delta_rule(device, step, &wider, output);
}

static void embed_norm(Device *device, const DeviceStep *step, const Matrix *table, float scale,
                       const ResidualNorm *stream) {
    cpu_backend()->embed_norm(device, step, table, has_fault("wrong") ? -scale : scale, stream);
}

static void submit(Device *device, const Step *step, ForwardPass *pass, void *context) {
    log_info("mock: step on %ld", own_gpu);
    if (has_fault("slow") || (++own_steps > 2 && has_fault("hang"))) {
        sleep_seconds(has_fault("slow") ? 0.25 : 3600);
    }
    timeline.free_at = fmax(timeline.free_at, clock_seconds()) + step_seconds;
    timeline.step_ends[timeline.submitted++ % STEPS_IN_FLIGHT] = timeline.free_at;
    cpu_backend()->submit(device, step, pass, context);
}

static bool wait_step(Device *device, StepResults *results, Error *error) {
    double end = timeline.step_ends[timeline.awaited++ % STEPS_IN_FLIGHT];
    sleep_seconds(fmax(end - clock_seconds(), 0));
    return own_steps > 2 && has_fault("broken") ? FAIL(error, "uncorrectable ECC error")
                                                : cpu_backend()->wait(device, results, error);
}

const Backend *cuda_backend(void) {
    return &mock;
}

int main(int argc, char **argv) {
    const char *pace = getenv("MOCK_STEP_SECONDS");
    step_seconds = pace ? strtod(pace, NULL) : 0;
    mock = *cpu_backend();
    mock.name = "cuda";
    mock.list_devices = list_devices;
    mock.supports = supports;
    mock.open = open_device;
    mock.connect = connect_group;
    mock.connect_stages = connect_stages;
    mock.send_residual = send_residual;
    mock.receive_residual = receive_residual;
    mock.graph_obstacle = graph_obstacle;
    mock.free_bytes = free_bytes;
    mock.prepare = prepare;
    mock.matrix_create = create_matrix;
    mock.allocate = allocate_twice;
    mock.allocate_swap = allocate_twice;
    mock.swap_blocks = swap_twice;
    mock.delta_rule = delta_rule_twice;
    mock.submit = submit;
    mock.embed_norm = embed_norm;
    mock.wait = wait_step;
    return (int)cli_main(argc, argv);
}
