/* Times each operation of the CUDA back end, and the whole pass, with K=64. The arguments name
 * models.
 *
 * An operation is timed as the layers call it, each with its own weights and cache, so nothing
 * is served from L2 that would not be in a job. Alone, one that is bound by arithmetic draws more
 * power, and so runs slower, than in the whole pass. */
#include <stdio.h>

#include "gpu/random_model.h"
#include "llmbatch/base/random.h"

enum { TOKENS = 8192, ROWS = 1024, BLOCKS = 5200, LONGEST = 32768 };
static const StepLimits limits = {TOKENS, ROWS, BLOCKS, TOKENS, LONGEST, ROWS, .block_tables = 1};

static const Alternation gpt_oss = {
    2, {64, 8, 64, 64, 128, .score_scale = 1.0F / 8}, {64, 8, 64, 64, .score_scale = 1.0F / 8}};
static const Alternation gemma4 = {
    6,
    {32, 16, 256, 256, 1024, .score_scale = 1.0F / 16},
    {32, 4, 512, 512, .score_scale = 1.0F / 16, .values_are_keys = true}};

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

static const char *const names[OPERATIONS] = {"qkv",       "rope",    "attend", "qkvz",
                                              "b, a",      "delta",   "o+norm", "gated",
                                              "down+norm", "experts", "select", "whole"};

typedef struct {
    const char *name;
    Batch batch;
    float top_p;
} Workload;

static const Workload workloads[] = {
    {"score 8 x 1,024", {8, 1024, 1024}, 1},    {"score 1 x 8,192", {1, 8192, 8192}, 1},
    {"score 64 x 128", {64, 128, 128}, 1},      {"decode 1,024 at 192", {1024, 1, 192}, 1},
    {"  with top-p 0.9", {1024, 1, 192}, 0.9F}, {"decode 384 at 384", {384, 1, 384}, 1},
    {"decode 256 at 1,280", {256, 1, 1280}, 1}, {"decode 192 at 704", {192, 1, 704}, 1},
    {"decode 128 at 384", {128, 1, 384}, 1},    {"decode 40 at 2,048", {40, 1, 2048}, 1},
    {"decode 16 at 384", {16, 1, 384}, 1},      {"decode 8 at 8,192", {8, 1, 8192}, 1},
    {"decode 1 at 8,192", {1, 1, 8192}, 1},     {"score 8,192 at 24,576", {1, 8192, LONGEST}, 1},
};

static void describe_step(const Shape *shape, const Workload *work, int32_t first_block,
                          Step *step) {
    batch_lay_out(work->batch, first_block, BLOCKS, step);
    step->target_count = step->token_count;
    const bool decodes = step->decode_count > 0;
    for (int32_t i = 0; i < step->token_count; i++) {
        uint64_t key = random_key((uint64_t)first_block, (uint64_t)i);
        step->tokens[i] = decodes ? slot_reference(i) : (int32_t)(key % (uint64_t)shape->vocab);
        step->targets[i] = (StepTarget){.key = key,
                                        .source = i,
                                        .token = decodes ? NO_TOKEN : i,
                                        .slot = i % ROWS,
                                        .sampling = {1, 0, work->top_p, 0}};
    }
}

/* Zeros would draw less power than keys and values do. */
static void fill_cache(RandomModel *model, const Shape *shape, Step *step) {
    for (int32_t block = 0; block < BLOCKS; block += TOKENS / BLOCK_TOKENS) {
        describe_step(shape, &workloads[0], block, step);
        random_model_run(model, step, block == 0 ? WHOLE : ROPE);
    }
}

static void print_times(RandomModel *model, const Shape *shape, Step *step) {
    printf("%-22s", "ms a step");
    for (Operation operation = 0; operation < OPERATIONS; operation++) {
        if (shape_has_operation(shape, operation)) {
            printf("%10s", names[operation]);
        }
    }
    for (const Workload *work = workloads; work < workloads + COUNT_OF(workloads); work++) {
        printf("\n%-22s", work->name);
        describe_step(shape, work, 0, step);
        random_model_run(model, step, WHOLE); /* leaves each operation a real input */
        for (Operation operation = 0; operation < OPERATIONS; operation++) {
            if (shape_has_operation(shape, operation)) {
                const double seconds = operation == WHOLE ? 0.3 : 0.02;
                printf("%10.2f", 1e3 * random_model_time(model, step, operation, seconds));
            }
        }
    }
    printf("\n");
}

static void time_shape(const Shape *shape) {
    printf("\n%s, %d layers\n", shape->name, shape->layers);
    RandomModel *model = random_model_create(shape, &limits);
    Step step = batch_step_create(&limits);
    fill_cache(model, shape, &step);
    print_times(model, shape, &step);
    batch_step_free(&step);
    random_model_free(model);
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
    gpu_print_name();
    for (int i = 1; i < MAX(count, 2); i++) {
        time_shape(i < count ? find_shape(arguments[i]) : shapes);
    }
    return 0;
}
