/* The soft cap on logits: elementwise, eight to a thread, and in place. It is a pass of its own, so
 * that the later kernels, which read the logits several times, need no tanh. */
#include "select.cuh"

namespace gpu {

constexpr int THREADS = 256;
constexpr int THREAD_LOGITS = 8; /* the stride's unit, so none reaches into the next row */

static __global__ void __launch_bounds__(THREADS) soft_cap(Chunk chunk, float cap) {
    int first = (blockIdx.y * THREADS + threadIdx.x) * THREAD_LOGITS;
    if (first >= chunk.vocab.count) {
        return;
    }
    float *at = chunk.logits + int64_t(blockIdx.x) * chunk.vocab_stride + first;
    auto logits = Floats<THREAD_LOGITS>::load(at);
#pragma unroll
    for (float &logit : logits.values) {
        /* An overflow must stay visible: logit * 0 is NaN unless the logit is finite. */
        logit = fmaf(cap, tanhf(logit / cap), logit * 0);
    }
    logits.store(at);
}

void cap_logits(Device *device, const Chunk &chunk, float cap) {
    auto pieces = int(divide_up(chunk.vocab.count, THREADS * THREAD_LOGITS));
    launch(device, soft_cap, {chunk.count, THREADS, 0, pieces}, chunk, cap);
}

} // namespace gpu
