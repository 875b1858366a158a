/* Times latent attention on a GPU: latent_store() and latent_attend() of one layer, with their own
 * GEMMs. The layers have their own weights and caches, so L2 serves no more than in a job. */
#include <stdio.h>

#include "gpu/random_data.h"

enum { LAYERS = 4, TOKENS = 8192, ROWS = 1024, BLOCKS = 8200, LONGEST = 32768 };
static const StepLimits limits = {TOKENS, ROWS, BLOCKS, ROWS, LONGEST, ROWS, .block_tables = 1};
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

static const Batch batches[] = {
    {8, 1024, 1024}, {1, 8192, 8192}, {64, 128, 128}, {1, 8192, LONGEST}, {1024, 1, 192},
    {256, 1, 1280},  {64, 1, 8192},   {16, 1, 384},   {8, 1, 8192},
};

typedef struct {
    Gpu gpu;
    LatentAttention layers[LAYERS];
    void *output;
} Bench;

static void forward(void *context, const DeviceStep *step) {
    const Bench *bench = context;
    const Gpu gpu = bench->gpu;
    for (const LatentAttention *layer = bench->layers; layer < bench->layers + LAYERS; layer++) {
        gpu.backend->latent_store(gpu.device, step, layer);
        gpu.backend->latent_attend(gpu.device, step, layer, bench->output);
    }
}

static void build(Bench *bench, const LatentShape *shape) {
    const Gpu gpu = bench->gpu;
    const LatentAttention common = {
        .shape = *shape,
        .compressed = random_array(gpu, TYPE_BFLOAT16, TOKENS * latent_compressed_width(shape)),
        .query_latents = gpu.backend->allocate(gpu.device, (int64_t)TOKENS * shape->query_rank * 2),
        .queries = random_array(gpu, TYPE_BFLOAT16, TOKENS * latent_query_width(shape)),
        .query_norm = random_array(gpu, TYPE_FLOAT32, shape->query_rank),
        .latent_norm = random_array(gpu, TYPE_FLOAT32, shape->latent_size),
        .epsilon = 1e-6F,
        .cache_blocks = BLOCKS,
        .rope_frequencies = random_array(gpu, TYPE_FLOAT32, shape->rotary_size / 2),
        .rope_scale = 1};
    const MatrixSpec spec = {(int64_t)shape->heads * (shape->key_size + shape->value_size),
                             shape->latent_size, USE_LATENT_UP, .type = TYPE_BFLOAT16};
    for (int layer = 0; layer < LAYERS; layer++) {
        bench->layers[layer] = common;
        bench->layers[layer].up = random_matrix(gpu, spec, 0, (uint64_t)layer);
        bench->layers[layer].cache = gpu.backend->allocate(
            gpu.device, latent_entry_values(shape) * BLOCKS * BLOCK_TOKENS * 2);
    }
    bench->output = gpu.backend->allocate(gpu.device, TOKENS * latent_output_width(shape) * 2);
}

/* The rates count only attention's own two GEMMs, over the pairs that are not masked. */
static void print_time(const LatentShape *shape, Batch batch, double seconds) {
    double pairs = (double)batch.rows * batch.count * (batch.length - (batch.count - 1) / 2.0);
    double width = batch.count == 1 ? 2 * shape->latent_size + shape->rotary_size
                                    : shape->key_size + shape->rotary_size + shape->value_size;
    printf("%4d rows add %4d up to %5d: %8.3f ms %4.0f TFLOP/s", batch.rows, batch.count,
           batch.length, 1e3 * seconds, 2 * pairs * shape->heads * width / seconds / 1e12);
    if (batch.count == 1) {
        printf(" %5.0f GB/s", 2 * pairs * (double)latent_entry_values(shape) / seconds / 1e9);
    }
    printf("\n");
}

static void time_model(const Model *model, Step *step) {
    const Blueprint blueprint = {.hidden_size = 64,
                                 .shapes = {{SUBLAYER_LATENT_ATTENTION, .latent = model->shape}},
                                 .shape_count = 1,
                                 .limits = limits};
    Bench bench = {.gpu = gpu_open(blueprint, true)};
    build(&bench, &model->shape);
    const Batch filling = {TOKENS / BLOCK_TOKENS, BLOCK_TOKENS, BLOCK_TOKENS};
    for (int32_t block = 0; block < BLOCKS; block += filling.rows) {
        batch_lay_out(filling, block, BLOCKS, step);
        gpu_run_step(bench.gpu, step, forward, &bench);
    }
    printf("One layer of %s\n", model->name);
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        batch_lay_out(batches[i], 0, BLOCKS, step);
        print_time(&model->shape, batches[i],
                   gpu_time_steps(bench.gpu, step, forward, &bench, timed_seconds) / LAYERS);
    }
    bench.gpu.backend->close(bench.gpu.device);
}

int main(void) {
    gpu_print_name();
    Step step = batch_step_create(&limits);
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        time_model(&models[i], &step);
    }
    batch_step_free(&step);
    return 0;
}
