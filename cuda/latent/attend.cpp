/* Latent attention has two forms, and a token's kind alone decides which it takes.
 *
 * Decoding is absorbed. Each head's query is multiplied into the latents' space, all heads attend
 * over the cached entries as one key and value, and each head's mixture of latents is projected to
 * its output. So a row's cache is read once, and never expanded.
 *
 * Prefill expands the context to each head's keys and values, and attends as usual. At DeepSeek's
 * sizes, a query and a key then cost 320 multiplications where absorbed ones cost 1,088. */
#include "../matmul/gemm.h"
#include "../matmul/tiled_gemm.h"
#include "../runtime/operations.h"
#include "latent.h"

namespace gpu {

struct Kernels {
    decltype(&latent_decode) decode;
    decltype(&latent_prefill) prefill;
};

static Kernels kernels_for([[maybe_unused]] const Device *device) {
#if HOPPER_KERNELS
    if (device->is_hopper) {
        return {latent_decode_sm90, latent_prefill_sm90};
    }
#endif
    return {latent_decode, latent_prefill};
}

static void attend_generated(Device *device, const DeviceStep &step, const LatentAttention *layer,
                             void *output) {
    Arena arena = device->work.scratch;
    const LatentDecodeScratch scratch =
        take_latent_decode_scratch(&arena, &device->blueprint, &layer->shape);
    absorb_queries(device, step.shape.decode_tokens, layer, scratch.absorbed);
    kernels_for(device).decode(device, step, layer, scratch);
    if (step.shape.splits > step.shape.decode_tokens) {
        merge_latent_splits(device, step, layer, scratch);
    }
    project_mixtures(device, step.shape.decode_tokens, layer, scratch.mixtures, output);
}

/* Our own GEMM gives a key the same bits among any rows and any heads. */
static void expand_heads(Device *device, const LatentAttention *layer, const PrefillWork &work) {
    const int64_t head_rows = layer->shape.key_size + layer->shape.value_size;
    Matrix up = *layer->up;
    up.data = static_cast<char *>(up.data) + work.first_head * head_rows * row_bytes(up);
    up.rows = work.head_count * head_rows;
    tiled_gemm(device, TiledGemm(work.context_keys, work.context.latents, &up,
                                 Epilogue::ACTIVATIONS, work.context.expanded));
}

/* The heads go in as few equal runs as the scratch allows. */
static void attend_pass(Device *device, const DeviceStep &step, const LatentAttention *layer,
                        const ContextPass &pass, void *output) {
    Arena arena = device->work.scratch;
    const LatentLists lists = latent_lists(&step.shape.latent, step.latent_lists);
    PrefillWork work = {};
    work.tiles = lists.tiles + pass.first_tile;
    work.places = lists.places;
    work.tile_count = pass.tile_count;
    work.step_tokens = step.shape.tokens;
    work.context_keys = pass.source_count * BLOCK_TOKENS;
    work.context = take_context_scratch(&arena, &device->blueprint, &layer->shape);
    gather_context(device, step, layer, lists.sources + pass.first_source, pass.source_count,
                   work.context);
    const int32_t heads = layer->shape.heads;
    const int64_t runs = divide_up(heads, work.context.head_blocks / pass.source_count);
    for (; work.first_head < heads; work.first_head += work.head_count) {
        work.head_count = int32_t(MIN(divide_up(heads, runs), heads - work.first_head));
        expand_heads(device, layer, work);
        kernels_for(device).prefill(device, layer, work, output);
    }
}

void latent_attend(Device *device, const DeviceStep &step, const LatentAttention *layer,
                   void *output) {
    expect_use(device, layer->up, USE_LATENT_UP);
    rotate_latent_queries(device, step, layer);
    if (step.shape.decode_tokens > 0) {
        attend_generated(device, step, layer, output);
    }
    if (device->is_rehearsing) {
        attend_pass(device, step, layer, {0, 1, 0, 1}, output);
    } else if (step.shape.latent.spans > 0) {
        for (const ContextPass *pass = step.context_passes; pass->tile_count > 0; pass++) {
            attend_pass(device, step, layer, *pass, output);
        }
    }
}

} // namespace gpu
