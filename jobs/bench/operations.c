/* Times each operation of the CUDA back end, and the whole pass, with K=64. The arguments name
 * models.
 *
 * An operation is timed as the layers call it, each with its own weights and cache, so nothing
 * is served from L2 that would not be in a job. Alone, one that is bound by arithmetic draws more
 * power, and so runs slower, than in the whole pass. */
#include <stdio.h>

#include "llmbatch/backend/backend.h"
#include "llmbatch/backend/delta_state.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"

enum { MAX_LAYERS = 32, HEAD = 128, HEADS = 32, TOKENS = 8192, ROWS = 1024, BLOCKS = 5200 };
enum { LONGEST = 32768 };

/* The last of every `period` layers has the global shape. */
typedef struct {
    int32_t period;
    AttentionShape local, global;
} Alternation;

static const Alternation gpt_oss = {
    2, {64, 8, 64, 64, 128, .score_scale = 1.0F / 8}, {64, 8, 64, 64, .score_scale = 1.0F / 8}};
static const Alternation gemma4 = {
    6,
    {32, 16, 256, 256, 1024, .score_scale = 1.0F / 16},
    {32, 4, 512, 512, .score_scale = 1.0F / 16, .values_are_keys = true}};

typedef struct {
    const char *name;
    int32_t layers, hidden, kv_heads, mlp, vocab;
    int32_t fp8_side; /* of its tiles; 1 for a scale a row, and 0 for bfloat16 */
    int32_t experts, experts_per_token;
    bool has_fp8_cache;
    bool
        is_hybrid; /* three layers of four are Gated DeltaNet, and attention is as in Qwen3.5-27B */
    bool is_gpt_oss; /* sinks, and biased experts in MXFP4 */
    const Alternation *alternation;
} Shape;

static const DeltaNetShape delta_net_shape = {16, 48, 128, 128, .conv_taps = 4};

static const Shape shapes[] = {
    {"llama-3-8b", 32, 4096, 8, 14336, 128256, 0, 0, 0, .has_fp8_cache = false},
    {"fp8-cache", 32, 4096, 8, 14336, 128256, 0, 0, 0, .has_fp8_cache = true},
    {"fp8", 32, 4096, 8, 14336, 128256, 1, 0, 0, .has_fp8_cache = false},
    {"fp8-blocks", 32, 4096, 8, 14336, 128256, 128, 0, 0, .has_fp8_cache = false},
    {"mixtral", 8, 4096, 8, 14336, 32000, 0, 8, 2, .has_fp8_cache = false},
    {"qwen3-30b-a3b", 24, 2048, 4, 768, 151936, 0, 128, 8, .has_fp8_cache = false},
    {"qwen3.5-27b", 8, 5120, 4, 17408, 248320, .is_hybrid = true},
    {"gpt-oss-20b", 24, 2880, 8, 2880, 201088, 0, 32, 4, .is_gpt_oss = true, &gpt_oss},
    {"gemma-4-31b", 6, 5376, 16, 21504, 262144, .alternation = &gemma4},
};

typedef enum {
    LINEAR,
    ROPE,
    ATTEND,
    DELTA_INPUTS,
    DELTA_GATES,
    DELTA_RULE,
    OUT,
    GATED,
    DOWN,
    EXPERTS,
    SELECT,
    WHOLE,
    OPERATIONS
} Operation;

static const char *const names[OPERATIONS] = {"qkv",       "rope",    "attend", "qkvz",
                                              "b, a",      "delta",   "o+norm", "gated",
                                              "down+norm", "experts", "select", "whole"};

typedef struct {
    const char *name;
    int32_t rows, length;
    bool decodes;
    float top_p;
} Workload;

static const Workload workloads[] = {
    {"score 8 x 1,024", 8, 1024, false, 1},          {"score 1 x 8,192", 1, 8192, false, 1},
    {"score 64 x 128", 64, 128, false, 1},           {"decode 1,024 at 192", 1024, 192, true, 1},
    {"  with top-p 0.9", 1024, 192, true, 0.9F},     {"decode 256 at 1,280", 256, 1280, true, 1},
    {"decode 128 at 384", 128, 384, true, 1},        {"decode 16 at 384", 16, 384, true, 1},
    {"decode 8 at 8,192", 8, 8192, true, 1},         {"decode 1 at 8,192", 1, 8192, true, 1},
    {"score 8,192 at 24,576", 1, LONGEST, false, 1},
};

typedef struct {
    Matrix *qkv, *out, *gate_up, *down, *router;
    Attention attention;
    Matrix *qkvz, *gates; /* in place of qkv */
    DeltaNet delta_net;
} Layer;

typedef struct {
    const Shape *shape;
    const Backend *backend;
    Device *device;
    Matrix *table;
    Layer layers[MAX_LAYERS];
    ResidualNorm stream;
    void *projected, *gates, *attended, *gated;
    const float *expert_bias; /* serves for all three, or NULL */
    Operation timed;
} Bench;

static bool is_of_delta_net(Operation operation) {
    return operation >= DELTA_INPUTS && operation <= DELTA_RULE;
}

static bool layer_has(const Layer *layer, Operation operation) {
    return layer->qkvz ? operation > ATTEND : !is_of_delta_net(operation);
}

static bool has_operation(const Shape *shape, Operation operation) {
    if (is_of_delta_net(operation)) {
        return shape->is_hybrid;
    }
    return shape->experts ? operation != GATED && operation != DOWN : operation != EXPERTS;
}

static AttentionShape attention_shape(const Shape *shape, int64_t layer) {
    const Alternation *kinds = shape->alternation;
    if (kinds) {
        return (layer + 1) % kinds->period == 0 ? kinds->global : kinds->local;
    }
    if (shape->is_hybrid) {
        return (AttentionShape){24, shape->kv_heads,          256,
                                64, .score_scale = 1.0F / 16, .has_output_gate = true};
    }
    return (AttentionShape){HEADS,
                            shape->kv_heads,
                            HEAD,
                            HEAD,
                            .score_scale = 1 / sqrtf(HEAD),
                            .has_fp8_cache = shape->has_fp8_cache};
}

static MoeShape moe_shape(const Shape *shape) {
    return (MoeShape){{shape->mlp, shape->is_gpt_oss ? GATE_CLAMPED : GATE_SILU},
                      shape->experts,
                      shape->experts_per_token,
                      .renormalises = true,
                      .is_mxfp4 = shape->is_gpt_oss};
}

static void run_layer(const Bench *bench, const DeviceStep *step, const Layer *layer,
                      Operation operation) {
    const Backend *backend = bench->backend;
    Device *device = bench->device;
    const ResidualNorm *stream = &bench->stream;
    const Moe moe = {moe_shape(bench->shape),
                     layer->router,
                     layer->gate_up,
                     .down = layer->down,
                     .router_bias = bench->expert_bias,
                     .gate_up_bias = bench->expert_bias,
                     .down_bias = bench->expert_bias};
    const GatedLinear gated = {moe.shape.expert, layer->gate_up, NULL};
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
    case DELTA_INPUTS:
        backend->linear(device, step, stream->normed, layer->qkvz, bench->projected);
        break;
    case DELTA_GATES:
        backend->linear(device, step, stream->normed, layer->gates, bench->gates);
        break;
    case DELTA_RULE:
        backend->delta_rule(device, step, &layer->delta_net, bench->attended);
        break;
    case OUT:
        backend->linear_add_norm(device, step, bench->attended, layer->out, NULL, stream);
        break;
    case GATED:
        backend->gated_linear(device, step, stream->normed, &gated, bench->gated);
        break;
    case EXPERTS:
        backend->moe_add_norm(device, step, &moe, stream);
        break;
    default:
        backend->linear_add_norm(device, step, bench->gated, layer->down, NULL, stream);
    }
}

static void forward(void *context, const DeviceStep *step) {
    const Bench *bench = context;
    bool is_whole = bench->timed == WHOLE;
    if (is_whole) {
        bench->backend->embed_norm(bench->device, step, bench->table, 1, &bench->stream);
    }
    for (int layer = 0; layer < bench->shape->layers; layer++) {
        for (Operation operation = LINEAR; operation < SELECT; operation++) {
            bool is_timed =
                is_whole ? has_operation(bench->shape, operation) : operation == bench->timed;
            if (is_timed && layer_has(&bench->layers[layer], operation)) {
                run_layer(bench, step, &bench->layers[layer], operation);
            }
        }
    }
    if (is_whole || bench->timed == SELECT) {
        bench->backend->select(bench->device, step, bench->stream.normed, bench->table);
    }
}

static Matrix *create_fp8(const Bench *bench, MatrixUse use, int64_t rows, int64_t columns,
                          int32_t side) {
    Fp8Scales grid = {side, side > 1 ? side : columns, NULL, 0};
    int64_t count = divide_up(rows, side) * divide_up(columns, grid.tile_columns);
    float *scales = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i++) {
        scales[i] = (1 + random_uniform(0, (uint32_t)i)) * 0.07F / FLOAT8_MAX;
    }
    grid.scales = scales;
    MatrixSpec spec = {rows, columns, use, TYPE_FLOAT8, .scales = grid};
    Matrix *matrix = bench->backend->matrix_create(bench->device, &spec);
    free(scales);
    return matrix;
}

static Matrix *random_matrix(const Bench *bench, MatrixUse use, uint64_t key, int64_t rows,
                             int64_t columns, int32_t fp8_side) {
    bool is_packed =
        bench->shape->is_gpt_oss && (use == USE_EXPERT_GATE_UP || use == USE_EXPERT_DOWN);
    MatrixSpec plain = {
        rows, columns, use, TYPE_BFLOAT16, .is_mxfp4 = is_packed, .experts = bench->shape->experts};
    Matrix *matrix = fp8_side ? create_fp8(bench, use, rows, columns, fp8_side)
                              : bench->backend->matrix_create(bench->device, &plain);
    WeightSlice slice = {NULL,    TYPE_BFLOAT16, rows,
                         columns, columns,       .random_key = random_key(0, key)};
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

static void build_delta_net(const Bench *bench, Layer *layer, uint64_t key) {
    const DeltaNetShape *shape = &delta_net_shape;
    const int64_t hidden = bench->shape->hidden;
    layer->qkvz = random_matrix(bench, USE_LINEAR, key, delta_net_input_width(shape), hidden, 0);
    layer->gates =
        random_matrix(bench, USE_LINEAR, ~key, 2 * delta_net_gate_width(shape), hidden, 0);
    layer->delta_net = (DeltaNet){
        .shape = *shape,
        .qkvz = bench->projected,
        .gates = bench->gates,
        .conv = powers_of(bench, -1, delta_net_channels(shape) * shape->conv_taps),
        .log_decay_rates = powers_of(bench, -1.03F, shape->value_heads),
        .step_bias = powers_of(bench, -1, shape->value_heads),
        .norm_weight = powers_of(bench, 1, shape->value_size),
        .epsilon = 1e-6F,
        .state = bench->backend->allocate(bench->device, ROWS * delta_net_state_stride(shape) * 4)};
}

static void build(Bench *bench) {
    void *(*take)(Device *, int64_t) = bench->backend->allocate;
    Device *device = bench->device;
    const Shape *shape = bench->shape;
    const int64_t hidden = shape->hidden;
    const int64_t mlp = shape->mlp;
    const AttentionShape widest = attention_shape(shape, shape->layers - 1);
    const int64_t copies = MAX(shape->experts, 1);
    const int32_t side = shape->fp8_side;
    uint64_t key = 0;
    bench->table = random_matrix(bench, USE_HEAD, key++, shape->vocab, hidden, 0);
    bench->stream =
        (ResidualNorm){take(device, TOKENS * hidden * 4), take(device, TOKENS * hidden * 2),
                       powers_of(bench, 1, hidden), .epsilon = 1e-5F};
    bench->projected = take(
        device,
        TOKENS * MAX(attention_qkv_width(&widest), delta_net_input_width(&delta_net_shape)) * 2);
    bench->gates = take(device, delta_net_gate_width(&delta_net_shape) * 2 * TOKENS * 2);
    bench->attended = take(device, TOKENS * attention_output_width(&widest) * 2);
    bench->gated = take(device, TOKENS * mlp * 2);
    Attention attention = {.qkv = bench->projected,
                           .cache_blocks = BLOCKS,
                           .rope_frequencies = powers_of(bench, 0.81F, widest.head_size / 2),
                           .rope_scale = 1};
    if (shape->is_gpt_oss) {
        attention.sinks = powers_of(bench, 1, widest.query_heads);
        bench->expert_bias = take(device, copies * 2 * mlp * 4);
    }
    for (Layer *layer = bench->layers; layer < bench->layers + shape->layers; layer++) {
        attention.shape = attention_shape(shape, layer - bench->layers);
        const int64_t qkv = attention_qkv_width(&attention.shape);
        const int64_t attended = attention_output_width(&attention.shape);
        if (shape->is_hybrid && (layer - bench->layers) % 4 < 3) {
            build_delta_net(bench, layer, key++);
        } else {
            layer->attention = attention;
            layer->attention.kv_cache =
                take(device, BLOCKS * attention_block_values(&attention.shape) *
                                 (shape->has_fp8_cache ? 1 : 2));
            layer->qkv = random_matrix(bench, USE_LINEAR, key++, qkv, hidden, side);
        }
        layer->out = random_matrix(bench, USE_ADDEND, key++, hidden, attended, side);
        layer->gate_up = random_matrix(bench, shape->experts ? USE_EXPERT_GATE_UP : USE_GATED,
                                       key++, copies * 2 * mlp, hidden, side);
        layer->down = random_matrix(bench, shape->experts ? USE_EXPERT_DOWN : USE_ADDEND, key++,
                                    copies * hidden, mlp, side);
        layer->router =
            shape->experts ? random_matrix(bench, USE_ROUTER, key++, copies, hidden, 0) : NULL;
    }
}

static void describe_step(const Bench *bench, Step *step, const Workload *work,
                          int32_t first_block) {
    int32_t count = work->decodes ? 1 : MIN(work->length, TOKENS);
    int32_t row_blocks = (int32_t)divide_up(work->length, BLOCK_TOKENS);
    step->span_count = work->rows;
    step->token_count = step->target_count = work->rows * count;
    step->decode_count = work->decodes ? work->rows : 0;
    step->block_count = work->rows * row_blocks;
    for (int32_t row = 0; row < work->rows; row++) {
        step->spans[row] =
            (StepSpan){row * count, count, work->length - count, row * row_blocks, .slot = row};
    }
    for (int32_t i = 0; i < step->block_count; i++) {
        step->blocks[i] = 1 + (first_block + i) % (BLOCKS - 1);
    }
    for (int32_t i = 0; i < step->token_count; i++) {
        uint64_t key = random_key((uint64_t)first_block, (uint64_t)i);
        step->tokens[i] =
            work->decodes ? slot_reference(i) : (int32_t)(key % (uint64_t)bench->shape->vocab);
        step->targets[i] = (StepTarget){.key = key,
                                        .source = i,
                                        .token = work->decodes ? NO_TOKEN : i,
                                        .slot = i % ROWS,
                                        .sampling = {1, 0, work->top_p, 0}};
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
        describe_step(bench, step, &workloads[0], block);
        time_steps(bench, step, block == 0 ? WHOLE : ROPE, 0);
    }
}

static void time_loading(const Bench *bench) {
    enum { REPEATS = 16, SIDE = 8192 };
    int64_t bytes = (int64_t)SIDE * SIDE * 2;
    void *data = memset(NEW_ARRAY(char, bytes), 1, (size_t)bytes);
    MatrixSpec spec = {SIDE, SIDE, USE_EMBEDDING, .type = TYPE_BFLOAT16};
    Matrix *matrix = bench->backend->matrix_create(bench->device, &spec);
    WeightSlice slice = {data, TYPE_BFLOAT16, SIDE, SIDE, .row_stride = SIDE};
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
    const Shape *shape = bench->shape;
    SublayerShape heads = {SUBLAYER_ATTENTION, .attention = attention_shape(shape, 0)};
    SublayerShape other =
        shape->is_hybrid ? (SublayerShape){SUBLAYER_DELTA_NET, .delta_net = delta_net_shape}
                         : (SublayerShape){SUBLAYER_ATTENTION,
                                           .attention = attention_shape(shape, shape->layers - 1)};
    SublayerShape mlp = shape->experts
                            ? (SublayerShape){SUBLAYER_MOE, .moe = moe_shape(shape)}
                            : (SublayerShape){SUBLAYER_MLP, .mlp = moe_shape(shape).expert};
    if (shape->fp8_side) {
        heads.fp8_columns = MAX(shape->hidden, HEADS * HEAD);
        mlp.fp8_columns = MAX(shape->hidden, shape->mlp);
    }
    const Blueprint blueprint = {.shards = 1,
                                 .hidden_size = shape->hidden,
                                 .shapes = {heads, mlp, other},
                                 .shape_count = shape->is_hybrid || shape->alternation ? 3 : 2,
                                 .head = {.vocab_size = shape->vocab, .vocab_stride = shape->vocab},
                                 .report.top_count = 64,
                                 .limits = {.max_tokens = TOKENS,
                                            .max_spans = ROWS,
                                            .max_blocks = BLOCKS,
                                            .max_targets = TOKENS,
                                            .max_length = LONGEST,
                                            .slots = ROWS,
                                            .block_tables = 1}};
    DeviceOptions options = {.threads = usable_cpu_count(), .activation_type = TYPE_BFLOAT16};
    Error error;
    double start = clock_seconds();
    bench->device = bench->backend->open(&options, &error);
    if (!bench->device || !bench->backend->connect(bench->device, NULL, 60, &error)) {
        die("%s", error.message);
    }
    double opened = clock_seconds();
    bench->backend->prepare(bench->device, &blueprint);
    printf("Opened in %.2f s and prepared in %.2f s\n", opened - start, clock_seconds() - opened);
}

static void print_times(Bench *bench, Step *step) {
    printf("%-22s", "ms a step");
    for (Operation operation = 0; operation < OPERATIONS; operation++) {
        if (has_operation(bench->shape, operation)) {
            printf("%10s", names[operation]);
        }
    }
    for (const Workload *work = workloads; work < workloads + COUNT_OF(workloads); work++) {
        printf("\n%-22s", work->name);
        describe_step(bench, step, work, 0);
        time_steps(bench, step, WHOLE, 0); /* leaves each operation a real input */
        for (Operation operation = 0; operation < OPERATIONS; operation++) {
            if (has_operation(bench->shape, operation)) {
                printf("%10.2f",
                       1e3 * time_steps(bench, step, operation, operation == WHOLE ? 0.3 : 0.02));
            }
        }
    }
    printf("\n");
}

static void time_shape(const Shape *shape) {
    Bench bench = {.shape = shape, .backend = cuda_backend()};
    printf("\n%s, %d layers\n", shape->name, shape->layers);
    open_device(&bench);
    time_loading(&bench);
    double start = clock_seconds();
    build(&bench);
    printf("Made the weights and probed their GEMMs in %.2f s\n", clock_seconds() - start);
    Step step = {.tokens = NEW_ARRAY(int32_t, TOKENS),
                 .spans = NEW_ARRAY(StepSpan, ROWS),
                 .blocks = NEW_ARRAY(int32_t, BLOCKS),
                 .targets = NEW_ARRAY(StepTarget, TOKENS)};
    fill_cache(&bench, &step);
    print_times(&bench, &step);
    free(step.tokens);
    free(step.spans);
    free(step.blocks);
    free(step.targets);
    bench.backend->close(bench.device);
}

static const Shape *find_shape(const char *name) {
    for (const Shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        if (strcmp(shape->name, name) == 0) {
            return shape;
        }
    }
    die("'%s' is none of llama-3-8b, fp8-cache, fp8, fp8-blocks, mixtral, qwen3-30b-a3b, "
        "qwen3.5-27b, gpt-oss-20b and gemma-4-31b",
        name);
}

int main(int count, char **arguments) {
    DeviceInfo *devices = NULL;
    int32_t device_count = 0;
    Error error = {.message = "there is no GPU, or the build has no CUDA"};
    if (!cuda_backend() || !cuda_backend()->list_devices(&devices, &device_count, &error) ||
        device_count == 0) {
        die("%s", error.message);
    }
    printf("%s\n", devices[0].name);
    free(devices);
    for (int i = 1; i < MAX(count, 2); i++) {
        time_shape(i < count ? find_shape(arguments[i]) : shapes);
    }
    return 0;
}
