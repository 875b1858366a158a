/* llmbatch on one simulated GPU, which computes nothing and only keeps a clock. The scheduler, the
 * cache's bookkeeping, the threads and the files are the real ones, so a model of any size runs an
 * hour's job in seconds. Every token is drawn evenly from the vocabulary.
 *
 * TIMED_GPU is six numbers: the card's GiB; the seconds that a step takes to read the weights, to
 * compute a token, and to read one token of a row's cache; the seconds to swap a byte; and how many
 * times faster than real time it may run. Every ten simulated seconds and at the end, standard
 * output gets a line: those seconds, the real time, and the targets so far. */
#include <math.h>
#include <stdio.h>

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cli/commands.h"

enum { GIBIBYTES, WEIGHT_SECONDS, TOKEN_SECONDS, CACHE_SECONDS, SWAP_SECONDS, SPEEDUP, SETTINGS };

static const double report_gap_seconds = 10;

static Backend timed;
static double settings[SETTINGS];

static struct {
    Blueprint blueprint;
    TargetSummary *summaries[STEPS_IN_FLIGHT];
    int32_t *top_ids;
    float *logprobs;
    int64_t submitted, awaited, targets;
    double seconds, next_report, real_start;
} gpu;

static void report(void) {
    struct timespec now;
    REQUIRE(timespec_get(&now, TIME_UTC) == TIME_UTC);
    printf("%.3f %.6f %lld\n", gpu.seconds, (double)now.tv_sec + (double)now.tv_nsec * 1e-9,
           (long long)gpu.targets);
    gpu.next_report += report_gap_seconds;
}

static int64_t free_bytes(Device *device) {
    (void)device;
    return (int64_t)((settings[GIBIBYTES] - 1) * GIB);
}

static bool list_devices(DeviceInfo **devices, int32_t *count, Error *error) {
    (void)error;
    *count = 1;
    *devices = NEW(DeviceInfo);
    **devices = (DeviceInfo){.uuid = "GPU-timed",
                             .name = "Simulated GPU",
                             .memory_bytes = (int64_t)(settings[GIBIBYTES] * GIB),
                             .flops = 660e12};
    return true;
}

static Device *open_device(const DeviceOptions *options, Error *error) {
    (void)options;
    DeviceOptions on_cpu = {.threads = 1, .activation_type = TYPE_FLOAT32};
    return cpu_backend()->open(&on_cpu, error);
}

static void close_device(Device *device) {
    report();
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        free(gpu.summaries[i]);
    }
    free(gpu.top_ids);
    free(gpu.logprobs);
    cpu_backend()->close(device);
}

static void prepare(Device *device, const Blueprint *blueprint) {
    (void)device;
    REQUIRE(blueprint->report.top_count == 1 && blueprint->report.draw_count == 0 &&
            blueprint->report.temperatures.count == 0);
    gpu.blueprint = *blueprint;
    for (int i = 0; i < STEPS_IN_FLIGHT; i++) {
        gpu.summaries[i] = NEW_ARRAY(TargetSummary, blueprint->limits.max_targets);
    }
    gpu.top_ids = NEW_ARRAY(int32_t, blueprint->limits.max_targets);
    gpu.logprobs = NEW_ARRAY(float, blueprint->limits.max_targets);
}

static void *allocate_nothing(Device *device, int64_t bytes) {
    (void)bytes;
    return device;
}

static void upload(Device *device, void *to, const void *from, int64_t bytes) {
    (void)device, (void)to, (void)from, (void)bytes;
}

static Matrix *matrix_create(Device *device, const MatrixSpec *spec) {
    (void)spec;
    return (Matrix *)device;
}

static void matrix_write(Device *device, Matrix *matrix, int64_t row, const WeightSlice *slice) {
    (void)device, (void)matrix, (void)row, (void)slice;
}

static void swap_blocks(Device *device, const BlockSwap *swap) {
    (void)device;
    gpu.seconds += (double)(swap->count * swap->block_bytes) * settings[SWAP_SECONDS];
}

static double step_seconds(const Step *step) {
    double seconds = fmax(settings[WEIGHT_SECONDS], step->token_count * settings[TOKEN_SECONDS]);
    for (int32_t i = 0; i < step->decode_count; i++) {
        seconds += step->spans[i].first_position * settings[CACHE_SECONDS];
    }
    return seconds;
}

static void submit(Device *device, const Step *step, ForwardPass *pass, void *context) {
    (void)device, (void)pass, (void)context;
    gpu.real_start = gpu.submitted == 0 ? clock_seconds() : gpu.real_start;
    TargetSummary *summaries = gpu.summaries[gpu.submitted++ % STEPS_IN_FLIGHT];
    for (int32_t i = 0; i < step->target_count; i++) {
        const StepTarget *target = &step->targets[i];
        int32_t drawn =
            (int32_t)random_below(target->key, 0, (uint64_t)gpu.blueprint.head.vocab_size);
        summaries[i] = (TargetSummary){.token = target->token == NO_TOKEN ? drawn : target->token};
    }
    gpu.targets += step->target_count;
    gpu.seconds += step_seconds(step);
    if (gpu.seconds >= gpu.next_report) {
        sleep_seconds(fmax(gpu.real_start + gpu.seconds / settings[SPEEDUP] - clock_seconds(), 0));
        report();
    }
}

static bool wait_step(Device *device, StepResults *results, Error *error) {
    (void)device, (void)error;
    *results = (StepResults){.summaries = gpu.summaries[gpu.awaited++ % STEPS_IN_FLIGHT],
                             .top_ids = gpu.top_ids,
                             .logprobs = gpu.logprobs};
    return true;
}

const Backend *cuda_backend(void) {
    return &timed;
}

int main(int argc, char **argv) {
    char *text = getenv("TIMED_GPU");
    REQUIRE(text);
    for (int i = 0; i < SETTINGS; i++) {
        settings[i] = strtod(text, &text);
        REQUIRE(settings[i] > 0);
    }
    timed = *cpu_backend();
    timed.name = "cuda";
    timed.list_devices = list_devices;
    timed.supports = cuda_supports;
    timed.open = open_device;
    timed.close = close_device;
    timed.free_bytes = free_bytes;
    timed.prepare = prepare;
    timed.allocate = timed.allocate_swap = allocate_nothing;
    timed.upload = upload;
    timed.matrix_create = matrix_create;
    timed.matrix_write = matrix_write;
    timed.swap_blocks = swap_blocks;
    timed.submit = submit;
    timed.wait = wait_step;
    return (int)cli_main(argc, argv);
}
