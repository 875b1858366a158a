/* Times each operation of the CUDA back end, and the whole pass, at Llama-3-8B's shape with K=64.
 *
 * An operation is timed as the 32 layers call it, each with its own weights and cache, so nothing
 * is served from L2 that would not be in a job. Alone, one that is bound by arithmetic draws more
 * power, and so runs slower, than in the whole pass. */
#include <stdio.h>

#include "llmbatch/backend/backend.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"

enum {
    LAYERS = 32,
    HIDDEN = 4096,
    MLP = 14336,
    VOCAB = 128256,
    HEAD = 128,
    HEADS = 32,
    KV_HEADS = 8
};
enum { QKV = (HEADS + 2 * KV_HEADS) * HEAD, TOKENS = 8192, ROWS = 1024, BLOCKS = 5200 };

typedef enum { LINEAR, ROPE, ATTEND, OUT, GATED, DOWN, SELECT, WHOLE, OPERATIONS } Operation;

static const char *const names[OPERATIONS] = {"qkv",   "rope",      "attend", "o+norm",
                                              "gated", "down+norm", "select", "whole"};

typedef struct {
    const char *name;
    int32_t rows, length;
    bool decodes;
    float top_p;
} Workload;

static const Workload workloads[] = {
    {"score 8 x 1,024", 8, 1024, false, 1},      {"score 1 x 8,192", 1, 8192, false, 1},
    {"score 64 x 128", 64, 128, false, 1},       {"decode 1,024 at 192", 1024, 192, true, 1},
    {"  with top-p 0.9", 1024, 192, true, 0.9F}, {"decode 256 at 1,280", 256, 1280, true, 1},
    {"decode 8 at 8,192", 8, 8192, true, 1},     {"decode 1 at 8,192", 1, 8192, true, 1},
};

typedef struct {
    Matrix *qkv, *out, *gate_up, *down;
    Attention attention;
} Layer;

typedef struct {
    const Backend *backend;
    Device *device;
    Matrix *table;
    Layer layers[LAYERS];
    ResidualNorm stream;
    void *attended, *gated;
    Operation timed;
} Bench;

static void run_layer(const Bench *bench, const DeviceStep *step, const Layer *layer,
                      Operation operation) {
    const Backend *backend = bench->backend;
    Device *device = bench->device;
    const ResidualNorm *stream = &bench->stream;
    switch (operation) {
    case LINEAR:
        backend->linear(device, step, stream->normed, layer->qkv, layer->attention.qkv);
        break;
    case ROPE:
        backend->rope_store(device, step, &layer->attention);
        break;
    case ATTEND:
        backend->attend(device, step, &layer->attention, bench->attended);
        break;
    case OUT:
        backend->linear_add_norm(device, step, bench->attended, layer->out, NULL, stream);
        break;
    case GATED:
        backend->gated_linear(device, step, stream->normed, layer->gate_up, NULL, bench->gated);
        break;
    default:
        backend->linear_add_norm(device, step, bench->gated, layer->down, NULL, stream);
    }
}

static void forward(void *context, const DeviceStep *step) {
    const Bench *bench = context;
    bool is_whole = bench->timed == WHOLE;
    if (is_whole) {
        bench->backend->embed_norm(bench->device, step, bench->table, &bench->stream);
    }
    for (int layer = 0; layer < LAYERS; layer++) {
        for (Operation operation = LINEAR; operation < SELECT; operation++) {
            if (is_whole || operation == bench->timed) {
                run_layer(bench, step, &bench->layers[layer], operation);
            }
        }
    }
    if (is_whole || bench->timed == SELECT) {
        bench->backend->select(bench->device, step, bench->stream.normed, bench->table);
    }
}

static Matrix *random_matrix(const Bench *bench, uint64_t key, int64_t rows, int64_t columns) {
    Matrix *matrix = bench->backend->matrix_create(bench->device, rows, columns, TYPE_BFLOAT16);
    WeightSlice slice = {NULL, TYPE_BFLOAT16, rows, columns, columns, random_key(0, key), 0};
    bench->backend->matrix_write(bench->device, matrix, 0, &slice);
    return matrix;
}

static const float *powers_of(const Bench *bench, float base, int64_t count) {
    float *values = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        values[i] = powf(base, (float)i);
    }
    void *memory = bench->backend->allocate(bench->device, count * 4);
    bench->backend->upload(bench->device, memory, values, count * 4);
    free(values);
    return memory;
}

static void build(Bench *bench) {
    void *(*take)(Device *, int64_t) = bench->backend->allocate;
    Device *device = bench->device;
    bench->table = random_matrix(bench, 4 * LAYERS, VOCAB, HIDDEN);
    bench->stream =
        (ResidualNorm){take(device, TOKENS * HIDDEN * 4), take(device, TOKENS * HIDDEN * 2),
                       powers_of(bench, 1, HIDDEN), 1e-5F, NULL};
    bench->attended = take(device, TOKENS * HIDDEN * 2);
    bench->gated = take(device, TOKENS * MLP * 2);
    Attention attention = {.qkv = take(device, TOKENS * QKV * 2),
                           .cache_blocks = BLOCKS,
                           .rope_frequencies = powers_of(bench, 0.81F, HEAD / 2),
                           .rope_scale = 1,
                           .score_scale = 1 / sqrtf(HEAD)};
    for (uint64_t i = 0; i < LAYERS; i++) {
        attention.cache = take(device, (int64_t)BLOCKS * BLOCK_TOKENS * KV_HEADS * HEAD * 4);
        bench->layers[i] = (Layer){random_matrix(bench, 4 * i, QKV, HIDDEN),
                                   random_matrix(bench, 4 * i + 1, HIDDEN, HIDDEN),
                                   random_matrix(bench, 4 * i + 2, 2 * MLP, HIDDEN),
                                   random_matrix(bench, 4 * i + 3, HIDDEN, MLP), attention};
    }
}

static void describe_step(Step *step, const Workload *work, int32_t first_block) {
    int32_t count = work->decodes ? 1 : work->length;
    int32_t row_blocks = (int32_t)divide_up(work->length, BLOCK_TOKENS);
    step->span_count = work->rows;
    step->token_count = step->target_count = work->rows * count;
    step->decode_count = work->decodes ? work->rows : 0;
    step->block_count = work->rows * row_blocks;
    for (int32_t row = 0; row < work->rows; row++) {
        step->spans[row] = (StepSpan){row * count, count, work->length - count, row * row_blocks};
    }
    for (int32_t i = 0; i < step->block_count; i++) {
        step->blocks[i] = 1 + (first_block + i) % (BLOCKS - 1);
    }
    for (int32_t i = 0; i < step->token_count; i++) {
        uint64_t key = random_key((uint64_t)first_block, (uint64_t)i);
        step->tokens[i] = work->decodes ? i : (int32_t)(key % VOCAB);
        step->targets[i] =
            (StepTarget){key, i, work->decodes ? NO_TOKEN : i, i % ROWS, {1, 0, work->top_p, 0}};
    }
}

/* The mean seconds of as many steps as fill `seconds`, after one to warm up. */
static double time_steps(Bench *bench, const Step *step, Operation operation, double seconds) {
    bench->timed = operation;
    bench->backend->submit(bench->device, step, forward, bench);
    double start = 0;
    for (int done = 0;; done++) {
        bool is_last = done > 0 && clock_seconds() - start > seconds;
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
            return (clock_seconds() - start) / done;
        }
    }
}

/* Zeros would draw less power than keys and values do. */
static void fill_cache(Bench *bench, Step *step) {
    for (int32_t block = 0; block < BLOCKS; block += TOKENS / BLOCK_TOKENS) {
        describe_step(step, &workloads[0], block);
        time_steps(bench, step, block == 0 ? WHOLE : ROPE, 0);
    }
}

static void time_loading(const Bench *bench) {
    enum { REPEATS = 32 };
    int64_t bytes = (int64_t)2 * MLP * HIDDEN * 2;
    void *data = memset(NEW_ARRAY(char, bytes), 1, (size_t)bytes);
    Matrix *matrix = bench->backend->matrix_create(bench->device, 2 * MLP, HIDDEN, TYPE_BFLOAT16);
    WeightSlice slice = {data, TYPE_BFLOAT16, 2 * MLP, HIDDEN, HIDDEN, 0, 0};
    Error error;
    double start = clock_seconds();
    for (int i = 0; i < REPEATS; i++) {
        bench->backend->matrix_write(bench->device, matrix, 0, &slice);
    }
    if (!bench->backend->synchronize(bench->device, &error)) {
        die("%s", error.message);
    }
    printf("Weights from host memory: %.1f GB/s\n",
           (double)bytes * REPEATS / (clock_seconds() - start) / 1e9);
    free(data);
}

static void open_device(Bench *bench) {
    const Geometry geometry = {.shards = 1,
                               .hidden_size = HIDDEN,
                               .query_heads = HEADS,
                               .kv_heads = KV_HEADS,
                               .head_size = HEAD,
                               .mlp_size = MLP,
                               .vocab_size = VOCAB,
                               .vocab_stride = VOCAB,
                               .top_count = 64,
                               .max_tokens = TOKENS,
                               .max_spans = ROWS,
                               .max_blocks = BLOCKS,
                               .max_targets = TOKENS,
                               .max_length = TOKENS,
                               .slots = ROWS};
    DeviceOptions options = {0, usable_cpu_count(), TYPE_BFLOAT16, false};
    Error error;
    double start = clock_seconds();
    bench->device = bench->backend->open(&options, &error);
    if (!bench->device || !bench->backend->connect(bench->device, NULL, 60, &error)) {
        die("%s", error.message);
    }
    double opened = clock_seconds();
    bench->backend->prepare(bench->device, &geometry);
    printf("Opened in %.2f s and prepared in %.2f s\n", opened - start, clock_seconds() - opened);
}

int main(void) {
    Bench bench = {.backend = cuda_backend()};
    DeviceInfo *devices = NULL;
    int32_t count = 0;
    Error error = {"there is no GPU, or the build has no CUDA"};
    if (!bench.backend || !bench.backend->list_devices(&devices, &count, &error) || count == 0) {
        die("%s", error.message);
    }
    printf("%s\n", devices[0].name);
    open_device(&bench);
    time_loading(&bench);
    build(&bench);
    Step step = {.tokens = NEW_ARRAY(int32_t, TOKENS),
                 .spans = NEW_ARRAY(StepSpan, ROWS),
                 .blocks = NEW_ARRAY(int32_t, BLOCKS),
                 .targets = NEW_ARRAY(StepTarget, TOKENS)};
    fill_cache(&bench, &step);

    printf("%-22s", "ms a step");
    for (Operation operation = 0; operation < OPERATIONS; operation++) {
        printf("%10s", names[operation]);
    }
    for (const Workload *work = workloads; work < workloads + COUNT_OF(workloads); work++) {
        printf("\n%-22s", work->name);
        describe_step(&step, work, 0);
        for (Operation operation = 0; operation < OPERATIONS; operation++) {
            printf("%10.2f",
                   1e3 * time_steps(&bench, &step, operation, operation == WHOLE ? 0.3 : 0.04));
        }
    }
    printf("\n");
    free(step.tokens);
    free(step.spans);
    free(step.blocks);
    free(step.targets);
    free(devices);
    bench.backend->close(bench.device);
    return 0;
}
