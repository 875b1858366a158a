/* Gathers what a ContextPass sees of the paged cache into two plain matrices, for the GEMM that
 * expands it. A block takes a quarter of a cache block. Past a row's end the cache may hold NaN, so
 * the context has zeros there. */
#include "latent.cuh"

namespace gpu {
namespace {

constexpr int THREADS = 128;
constexpr int PARTS = 4;
constexpr int KEYS = BLOCK_TOKENS / PARTS;
constexpr int LATENT_CHUNKS = LATENT_SIZE / VECTOR_VALUES;
constexpr int ENTRY_CHUNKS = ENTRY_SIZE / VECTOR_VALUES;
constexpr int THREAD_CHUNKS = KEYS * ENTRY_CHUNKS / THREADS;
static_assert(KEYS * ENTRY_CHUNKS % THREADS == 0);

/* It only moves bits, so either type of 16 will do. */
__global__ void __launch_bounds__(THREADS)
    gather(LatentCache<uint16_t> cache, const ContextSource *sources, uint4 *latents,
           uint4 *rotary_keys) {
    const ContextSource source = sources[blockIdx.x];
    const auto *from = reinterpret_cast<const uint4 *>(cache.block(source.block_row));
    const int first = blockIdx.y * KEYS * ENTRY_CHUNKS + threadIdx.x;
    take_turn();
    uint4 chunks[THREAD_CHUNKS];
#pragma unroll
    for (int i = 0; i < THREAD_CHUNKS; i++) {
        const int at = first + i * THREADS;
        chunks[i] = at < source.key_count * ENTRY_CHUNKS ? from[at] : uint4{};
    }
#pragma unroll
    for (int i = 0; i < THREAD_CHUNKS; i++) {
        const int64_t key =
            int64_t(blockIdx.x) * BLOCK_TOKENS + (first + i * THREADS) / ENTRY_CHUNKS;
        const int chunk = (first + i * THREADS) % ENTRY_CHUNKS;
        if (chunk < LATENT_CHUNKS) {
            latents[key * LATENT_CHUNKS + chunk] = chunks[i];
        } else {
            rotary_keys[key * (ENTRY_CHUNKS - LATENT_CHUNKS) + chunk - LATENT_CHUNKS] = chunks[i];
        }
    }
}

} // namespace

void gather_context(Device *device, const DeviceStep &step, const LatentAttention *layer,
                    const ContextSource *sources, int32_t count, const ContextScratch &scratch) {
    launch_early(device, gather, {count, THREADS, 0, PARTS},
                 LatentCache<uint16_t>(device, step, layer), sources,
                 static_cast<uint4 *>(scratch.latents), static_cast<uint4 *>(scratch.rotary_keys));
}

} // namespace gpu
