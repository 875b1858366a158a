/* The two GEMMs of each head around the absorbed attention, both with its rows of `up`. */
#include "latent.h"

enum { RUN_TOKENS = 48 };

typedef struct {
    float *packed;      /* a run of tokens' inputs */
    float *key_weights; /* [key_size, latent_size rounded up to panels] */
    float *outputs;     /* [RUN_TOKENS, output_stride] */
    int64_t key_stride, output_stride;
} HeadMemory;

static HeadMemory take_memory(Arena *arena, const LatentShape *shape) {
    /* A head's values may start and end within a panel. */
    HeadMemory memory = {.key_stride = round_up(shape->latent_size, PANEL_WIDTH),
                         .output_stride = round_up(shape->value_size, PANEL_WIDTH) + PANEL_WIDTH};
    int64_t depth = MAX(shape->key_size, shape->latent_size);
    memory.packed = ARENA_ARRAY(arena, float, cpu_packed_count(RUN_TOKENS, depth));
    memory.key_weights = ARENA_ARRAY(arena, float, (shape->key_size * memory.key_stride));
    memory.outputs = ARENA_ARRAY(arena, float, (RUN_TOKENS * memory.output_stride));
    return memory;
}

int64_t cpu_latent_absorb_bytes(const LatentShape *shape) {
    Arena counter = {0};
    (void)take_memory(&counter, shape);
    return counter.used;
}

static int64_t first_key_row(const LatentShape *shape, int64_t head) {
    return head * (shape->key_size + shape->value_size);
}

static void absorb_run(const LatentPass *pass, const HeadMemory *memory, int64_t head,
                       int64_t first, int64_t rows) {
    const LatentShape *shape = &pass->layer->shape;
    int64_t stride = latent_query_width(shape);
    const float *queries = (const float *)pass->layer->queries + first * stride +
                           head * (shape->key_size + shape->rotary_size);
    for (int64_t row = 0; row < rows; row++) {
        cpu_pack_row(memory->packed, rows, row, queries + row * stride, shape->key_size);
    }
    for (int64_t column = 0; column < shape->latent_size; column += PANEL_WIDTH) {
        for (int64_t k = 0; k < shape->key_size; k += PACK_DEPTH) {
            const float *weights = memory->key_weights + k * memory->key_stride + column;
            pass->device->kernels->microkernel(
                &(PanelGemm){.input = memory->packed + cpu_packed_count(rows, k),
                             .rows = rows,
                             .depth = MIN(PACK_DEPTH, shape->key_size - k),
                             .weights = weights,
                             .type = TYPE_FLOAT32,
                             .weight_stride = memory->key_stride,
                             .output = absorbed_head(pass, first, head) + column,
                             .output_stride = shape->heads * latent_entry_values(shape),
                             .accumulate = k > 0,
                             .upcoming = weights});
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        memcpy(absorbed_head(pass, first + row, head) + shape->latent_size,
               queries + row * stride + shape->key_size,
               (size_t)shape->rotary_size * sizeof *queries);
    }
}

/* This GEMM sums over the matrix's rows, so they are first read out of their panels. */
void cpu_latent_absorb(void *pass, int64_t head, int thread) {
    const LatentPass *latent = pass;
    const LatentShape *shape = &latent->layer->shape;
    Arena arena = thread_arena(latent->device, thread);
    HeadMemory memory = take_memory(&arena, shape);
    for (int64_t row = 0; row < shape->key_size; row++) {
        float *weights = memory.key_weights + row * memory.key_stride;
        memset(weights + memory.key_stride - PANEL_WIDTH, 0, PANEL_WIDTH * sizeof *weights);
        cpu_matrix_read_row(latent->layer->up, first_key_row(shape, head) + row, weights);
    }
    int64_t tokens = latent->step->host->token_count;
    for (int64_t first = 0; first < tokens; first += RUN_TOKENS) {
        absorb_run(latent, &memory, head, first, MIN(RUN_TOKENS, tokens - first));
    }
}

static void project_run(const LatentPass *pass, const HeadMemory *memory, int64_t head,
                        int64_t first, int64_t rows) {
    const LatentShape *shape = &pass->layer->shape;
    const Matrix *up = pass->layer->up;
    for (int64_t row = 0; row < rows; row++) {
        cpu_pack_row(memory->packed, rows, row, absorbed_head(pass, first + row, head),
                     shape->latent_size);
    }
    int64_t first_value = first_key_row(shape, head) + shape->key_size;
    int64_t skipped = first_value % PANEL_WIDTH;
    for (int64_t column = 0; column < skipped + shape->value_size; column += PANEL_WIDTH) {
        for (int64_t k = 0; k < shape->latent_size; k += PACK_DEPTH) {
            const char *panel = up->panels + matrix_offset(up, first_value - skipped + column, k);
            pass->device->kernels->microkernel(
                &(PanelGemm){.input = memory->packed + cpu_packed_count(rows, k),
                             .rows = rows,
                             .depth = MIN(PACK_DEPTH, shape->latent_size - k),
                             .weights = panel,
                             .type = up->type,
                             .weight_stride = PANEL_WIDTH,
                             .output = memory->outputs + column,
                             .output_stride = memory->output_stride,
                             .accumulate = k > 0,
                             .upcoming = panel});
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        memcpy(pass->output + (first + row) * latent_output_width(shape) + head * shape->value_size,
               memory->outputs + row * memory->output_stride + skipped,
               (size_t)shape->value_size * sizeof *pass->output);
    }
}

void cpu_latent_project(void *pass, int64_t head, int thread) {
    const LatentPass *latent = pass;
    Arena arena = thread_arena(latent->device, thread);
    HeadMemory memory = take_memory(&arena, &latent->layer->shape);
    int64_t tokens = latent->step->host->token_count;
    for (int64_t first = 0; first < tokens; first += RUN_TOKENS) {
        project_run(latent, &memory, head, first, MIN(RUN_TOKENS, tokens - first));
    }
}
