/* The kernels behind latent_attend(), which attend.cpp puts in order. */
#ifndef LLMBATCH_CUDA_LATENT_LATENT_H
#define LLMBATCH_CUDA_LATENT_LATENT_H

#include "../runtime/device.h"

extern "C" {
#include "../plan/latent_scratch.h"
}

namespace gpu {

/* store.cu. RoPE, in place, for all tokens. */
void rotate_latent_queries(Device *device, const DeviceStep &step, const LatentAttention *layer);

/* absorb.cu. For the first `tokens`: from the queries to `absorbed`, and from `mixtures` on. */
void absorb_queries(Device *device, int32_t tokens, const LatentAttention *layer, void *absorbed);
void project_mixtures(Device *device, int32_t tokens, const LatentAttention *layer,
                      const void *mixtures, void *output);

/* The first two leave a mixture for a token that has one split, and partial results for any other,
 * which the third then merges. */
void latent_decode(Device *device, const DeviceStep &step, const LatentAttention *layer,
                   const LatentDecodeScratch &scratch);
void latent_decode_sm90(Device *device, const DeviceStep &step, const LatentAttention *layer,
                        const LatentDecodeScratch &scratch);
void merge_latent_splits(Device *device, const DeviceStep &step, const LatentAttention *layer,
                         const LatentDecodeScratch &scratch);

/* context.cu. Fills the scratch's latents and rotary keys. */
void gather_context(Device *device, const DeviceStep &step, const LatentAttention *layer,
                    const ContextSource *sources, int32_t count, const ContextScratch &scratch);

/* Some heads of one ContextPass, whose keys and values are in the scratch. */
struct PrefillWork {
    const LatentTile *tiles;
    const int32_t *places;
    int32_t tile_count, first_head, head_count;
    int32_t step_tokens, context_keys;
    ContextScratch context;
};

void latent_prefill(Device *device, const LatentAttention *layer, const PrefillWork &work,
                    void *output);
void latent_prefill_sm90(Device *device, const LatentAttention *layer, const PrefillWork &work,
                         void *output);

} // namespace gpu

#endif
