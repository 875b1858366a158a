/* Times latent attention on a GPU: latent_store() and latent_attend() of one layer, with their own
 * GEMMs. The layers have their own weights and caches, so L2 serves no more than in a job. */
#include <stdio.h>

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"

enum { LAYERS = 4, TOKENS = 8192, ROWS = 1024, BLOCKS = 8200, LONGEST = 32768 };
static const double timed_seconds = 0.02;

typedef struct {
    const char *name;
    LatentShape shape;
} Model;

static const Model models[] = {
    {"DeepSeek-R1", {128, 128, 64, 128, 512, 1536, 0.135F, true}},
    {"DeepSeek-R1, one of 8 shards", {16, 128, 64, 128, 512, 1536, 0.135F, true}},
    {"GLM-4.7-Flash", {20, 192, 64, 256, 512, 768, 0.0625F, true}},
};

/* Each row adds `count` tokens, and then has `length`. One token is a generated one. */
typedef struct {
    int32_t rows, count, length;
} Workload;

static const Workload workloads[] = {
    {8, 1024, 1024}, {1, 8192, 8192}, {64, 128, 128}, {1, 8192, LONGEST}, {1024, 1, 192},
    {256, 1, 1280},  {64, 1, 8192},   {16, 1, 384},   {8, 1, 8192},
};

typedef struct {
    const Backend *backend;
    Device *device;
    LatentAttention layers[LAYERS];
    void *output;
} Bench;

static void forward(void *context, const DeviceStep *step) {
    const Bench *bench = context;
    for (const LatentAttention *layer = bench->layers; layer < bench->layers + LAYERS; layer++) {
        bench->backend->latent_store(bench->device, step, layer);
        bench->backend->latent_attend(bench->device, step, layer, bench->output);
    }
}

/* Zeros would draw less power. The values repeat, since the host is slow to make them. */
static void *random_array(const Bench *bench, NumberType type, int64_t count) {
    const int64_t period = MIN(count, 1000003);
    const int64_t size = number_type_size(type);
    float *values = NEW_ARRAY(float, period);
    for (int64_t i = 0; i < period; i++) {
        values[i] = 50 * random_weight(0, (uint64_t)i);
    }
    char *bytes = NEW_ARRAY(char, (period * size));
    numbers_from_float(bytes, type, values, (size_t)period);
    char *array = bench->backend->allocate(bench->device, count * size);
    for (int64_t at = 0; array && at < count; at += period) {
        bench->backend->upload(bench->device, array + at * size, bytes,
                               MIN(period, count - at) * size);
    }
    free(bytes);
    free(values);
    return array;
}

static void build(Bench *bench, const LatentShape *shape) {
    const Backend *backend = bench->backend;
    const LatentAttention common = {
        .shape = *shape,
        .compressed = random_array(bench, TYPE_BFLOAT16, TOKENS * latent_compressed_width(shape)),
        .query_latents = backend->allocate(bench->device, (int64_t)TOKENS * shape->query_rank * 2),
        .queries = random_array(bench, TYPE_BFLOAT16, TOKENS * latent_query_width(shape)),
        .query_norm = random_array(bench, TYPE_FLOAT32, shape->query_rank),
        .latent_norm = random_array(bench, TYPE_FLOAT32, shape->latent_size),
        .epsilon = 1e-6F,
        .cache_blocks = BLOCKS,
        .rope_frequencies = random_array(bench, TYPE_FLOAT32, shape->rotary_size / 2),
        .rope_scale = 1};
    const MatrixSpec spec = {(int64_t)shape->heads * (shape->key_size + shape->value_size),
                             shape->latent_size, USE_LATENT_UP, .type = TYPE_BFLOAT16};
    for (int layer = 0; layer < LAYERS; layer++) {
        Matrix *up = backend->matrix_create(bench->device, &spec);
        backend->matrix_write(bench->device, up, 0,
                              &(WeightSlice){NULL, TYPE_BFLOAT16, spec.rows, spec.columns,
                                             spec.columns, .random_key = (uint64_t)layer});
        bench->layers[layer] = common;
        bench->layers[layer].up = up;
        bench->layers[layer].cache = backend->allocate(
            bench->device, latent_entry_values(shape) * BLOCKS * BLOCK_TOKENS * 2);
    }
    bench->output = backend->allocate(bench->device, TOKENS * latent_output_width(shape) * 2);
}

static void describe_step(Step *step, Workload work, int32_t first_block) {
    int32_t row_blocks = (int32_t)divide_up(work.length, BLOCK_TOKENS);
    step->span_count = work.rows;
    step->token_count = work.rows * work.count;
    step->decode_count = step->target_count = work.count == 1 ? work.rows : 0;
    step->block_count = work.rows * row_blocks;
    for (int32_t row = 0; row < work.rows; row++) {
        step->spans[row] = (StepSpan){row * work.count, work.count, work.length - work.count,
                                      .first_block = row * row_blocks};
    }
    for (int32_t i = 0; i < step->block_count; i++) {
        step->blocks[i] = 1 + (first_block + i) % (BLOCKS - 1);
    }
}

/* The mean seconds of a layer, over as many steps as fill `seconds`, after one to warm up. */
static double time_layer(Bench *bench, const Step *step, double seconds) {
    bench->backend->submit(bench->device, step, forward, bench);
    double start = 0;
    for (int done = 0;; done++) {
        bool is_last = seconds == 0 || (done > 0 && clock_seconds() - start > seconds);
        if (!is_last) {
            bench->backend->submit(bench->device, step, forward, bench);
        }
        StepResults results;
        Error error;
        if (!bench->backend->wait(bench->device, &results, &error)) {
            die("%s", error.message);
        }
        start = done == 0 ? clock_seconds() : start;
        if (is_last) {
            return (clock_seconds() - start) / MAX(done, 1) / LAYERS;
        }
    }
}

/* The rates count only attention's own two GEMMs, over the pairs that are not masked. */
static void print_time(const LatentShape *shape, Workload work, double seconds) {
    double pairs = (double)work.rows * work.count * (work.length - (work.count - 1) / 2.0);
    double width = work.count == 1 ? 2 * shape->latent_size + shape->rotary_size
                                   : shape->key_size + shape->rotary_size + shape->value_size;
    printf("%4d rows add %4d up to %5d: %8.3f ms %4.0f TFLOP/s", work.rows, work.count, work.length,
           1e3 * seconds, 2 * pairs * shape->heads * width / seconds / 1e12);
    if (work.count == 1) {
        printf(" %5.0f GB/s", 2 * pairs * (double)latent_entry_values(shape) / seconds / 1e9);
    }
    printf("\n");
}

static void time_model(const Model *model, Step *step) {
    const Blueprint blueprint = {
        .shards = 1,
        .hidden_size = 64,
        .shapes = {{SUBLAYER_LATENT_ATTENTION, .latent = model->shape}},
        .shape_count = 1,
        .head = {.vocab_size = 64, .vocab_stride = 64},
        .report.top_count = 1,
        .limits = {TOKENS, ROWS, BLOCKS, ROWS, LONGEST, ROWS, .block_tables = 1}};
    DeviceOptions options = {0, 1, TYPE_BFLOAT16, .use_graphs = true};
    Error error;
    Bench bench = {.backend = cuda_backend(), .device = cuda_backend()->open(&options, &error)};
    if (!bench.device || !bench.backend->connect(bench.device, NULL, 60, &error)) {
        die("%s", error.message);
    }
    bench.backend->prepare(bench.device, &blueprint);
    build(&bench, &model->shape);
    for (int32_t block = 0; block < BLOCKS; block += TOKENS / BLOCK_TOKENS) {
        describe_step(step, (Workload){TOKENS / BLOCK_TOKENS, BLOCK_TOKENS, BLOCK_TOKENS}, block);
        (void)time_layer(&bench, step, 0); /* fills the cache */
    }
    printf("%s\n", model->name);
    for (size_t i = 0; i < COUNT_OF(workloads); i++) {
        describe_step(step, workloads[i], 0);
        print_time(&model->shape, workloads[i], time_layer(&bench, step, timed_seconds));
    }
    bench.backend->close(bench.device);
}

int main(void) {
    static int32_t tokens[TOKENS];
    static int32_t blocks[BLOCKS];
    static StepSpan spans[ROWS];
    static StepTarget targets[ROWS];
    Step step = {.tokens = tokens, .spans = spans, .blocks = blocks, .targets = targets};
    DeviceInfo *devices = NULL;
    int32_t device_count = 0;
    Error error = {.message = "there is no GPU, or the build has no CUDA"};
    if (!cuda_backend() || !cuda_backend()->list_devices(&devices, &device_count, &error) ||
        device_count == 0) {
        die("%s", error.message);
    }
    printf("%s, one layer\n", devices[0].name);
    free(devices);
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        time_model(&models[i], &step);
    }
    return 0;
}
