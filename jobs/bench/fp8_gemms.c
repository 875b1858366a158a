/* On Hopper, times the FP8 GEMMs of other cards beside its own. Weights whose input may not be
 * rounded take the former on any card. The dense matrices are Llama-3-8B's, with a scale a row. */
#include <stdio.h>

#include "gpu/random_data.h"

/* So many copies of a dense matrix exceed L2, and so many calls dwarf a step's own cost. */
enum { HIDDEN = 4096, MLP = 14336, TOKENS = 8448, ROWS = 256, COPIES = 8, CALLS = 32 };
enum { EXPERT_CALLS = 4 };
static const Batch batches[] = {{16, 1, 1}, {ROWS, 1, 1}, {1, TOKENS, TOKENS}};
static const StepLimits limits = {TOKENS, ROWS, ROWS, ROWS, TOKENS, ROWS, .block_tables = 1};

typedef struct {
    const char *name;
    MatrixUse use;
    int32_t outputs, inputs; /* of each expert, if there are any */
    int32_t experts, experts_per_token;
} Product;

/* Experts are timed with their routing and the norms around them. */
static const Product products[] = {
    {"qkv", USE_LINEAR, 6144, HIDDEN, .experts = 0},
    {"o", USE_LINEAR, HIDDEN, HIDDEN, .experts = 0},
    {"gated", USE_GATED, 2 * MLP, HIDDEN, .experts = 0},
    {"down", USE_LINEAR, HIDDEN, MLP, .experts = 0},
    {"2 of 8 experts", USE_EXPERT_GATE_UP, 2 * MLP, HIDDEN, 8, 2},
    {"8 of 128 experts", USE_EXPERT_GATE_UP, 2 * 1536, HIDDEN, 128, 8},
};

typedef struct {
    Gpu gpu;
    const Product *product;
    void *input, *output;
    Matrix *copies[COPIES];
    Moe moe;
    ResidualNorm before, after;
} Bench;

static void multiply(void *context, const DeviceStep *step) {
    const Bench *bench = context;
    const Gpu gpu = bench->gpu;
    for (int i = 0; i < CALLS; i++) {
        const GatedLinear gated = {{MLP, GATE_SILU}, bench->copies[i % COPIES], NULL};
        if (bench->product->use == USE_GATED) {
            gpu.backend->gated_linear(gpu.device, step, bench->input, &gated, bench->output);
        } else {
            gpu.backend->linear(gpu.device, step, bench->input, gated.gate_up, bench->output);
        }
    }
}

/* Each call has the same input, so the routing stays even. */
static void mix_experts(void *context, const DeviceStep *step) {
    const Bench *bench = context;
    for (int i = 0; i < EXPERT_CALLS; i++) {
        bench->gpu.backend->norm(bench->gpu.device, step, &bench->before);
        bench->gpu.backend->moe_add_norm(bench->gpu.device, step, &bench->moe, &bench->after);
    }
}

static void build_experts(Bench *bench, MatrixSpec spec) {
    const Gpu gpu = bench->gpu;
    const int64_t experts = bench->product->experts;
    const MatrixSpec router = {experts, HIDDEN, USE_ROUTER, .type = TYPE_BFLOAT16};
    const MatrixSpec down = {experts * HIDDEN, spec.rows / 2, USE_EXPERT_DOWN,
                             .input_rounding = spec.input_rounding};
    spec.rows *= experts;
    bench->moe.router = random_matrix(gpu, router, 0, 0);
    bench->moe.gate_up = random_matrix(gpu, spec, 1, 1);
    bench->moe.down = random_matrix(gpu, down, 1, 2);
    bench->before = (ResidualNorm){random_array(gpu, TYPE_FLOAT32, TOKENS * HIDDEN), bench->input,
                                   random_array(gpu, TYPE_FLOAT32, HIDDEN), .epsilon = 1e-5F};
    bench->after = bench->before;
    bench->after.residual = gpu.backend->allocate(gpu.device, TOKENS * HIDDEN * 4);
}

/* Gives the seconds of one call for each batch. */
static void time_product(const Product *product, bool is_portable, double *seconds) {
    const MoeShape moe = {{product->outputs / 2, GATE_SILU},
                          product->experts,
                          product->experts_per_token,
                          .renormalises = true};
    Blueprint blueprint = {.hidden_size = HIDDEN, .shape_count = 1, .limits = limits};
    blueprint.shapes[0] = product->experts ? (SublayerShape){SUBLAYER_MOE, .moe = moe}
                                           : (SublayerShape){SUBLAYER_MLP, .mlp = {MLP, GATE_SILU}};
    blueprint.shapes[0].fp8_columns = MLP;
    const Gpu gpu = gpu_open(blueprint, true);
    Bench bench = {gpu, product, random_array(gpu, TYPE_BFLOAT16, TOKENS * product->inputs),
                   gpu.backend->allocate(gpu.device, TOKENS * MLP * 2), .moe.shape = moe};
    const MatrixSpec spec = {product->outputs, product->inputs, product->use,
                             .input_rounding.is_forbidden = is_portable};
    if (product->experts) {
        build_experts(&bench, spec);
    }
    for (uint64_t i = 0; i < COPIES && !product->experts; i++) {
        bench.copies[i] = random_matrix(gpu, spec, 1, i);
    }
    Step step = batch_step_create(&limits);
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        batch_lay_out(batches[i], 0, limits.max_blocks, &step);
        seconds[i] = product->experts
                         ? gpu_time_steps(gpu, &step, mix_experts, &bench, 0.03) / EXPERT_CALLS
                         : gpu_time_steps(gpu, &step, multiply, &bench, 0.03) / CALLS;
    }
    batch_step_free(&step);
    gpu.backend->close(gpu.device);
}

int main(void) {
    gpu_print_name();
    printf("%-18s%6s%12s%14s%8s\n", "", "rows", "Hopper, us", "portable, us", "ratio");
    for (const Product *product = products; product < products + COUNT_OF(products); product++) {
        double hopper[COUNT_OF(batches)];
        double portable[COUNT_OF(batches)];
        time_product(product, false, hopper);
        time_product(product, true, portable);
        for (size_t i = 0; i < COUNT_OF(batches); i++) {
            printf("%-18s%6d%12.1f%14.1f%8.2f\n", product->name, batches[i].rows * batches[i].count,
                   1e6 * hopper[i], 1e6 * portable[i], hopper[i] / portable[i]);
        }
    }
    return 0;
}
