/* A warp's registers cannot hold the output of 16 queries with heads of 512. So two warps take a
 * slice each: of q and k, which gives each a part of every score, and of v and the output. They
 * swap those parts through shared memory. Two addends have only one sum, so both then have the same
 * scores and the same softmax. */
#ifndef LLMBATCH_CUDA_ATTENTION_SLICED_SCORES_CUH
#define LLMBATCH_CUDA_ATTENTION_SLICED_SCORES_CUH

#include "warp_attention.cuh"

namespace gpu {

/* One warp's parts, in shared memory. A barrier stands between write() and the other's add_to(). */
template <int KEYS> struct PartialScores {
    float4 fragments[KEYS / 8][WARP];

    DEVICE_INLINE void write(const float (&scores)[KEYS / 8][4]) {
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            fragments[i][threadIdx.x % WARP] = {scores[i][0], scores[i][1], scores[i][2],
                                                scores[i][3]};
        }
    }

    DEVICE_INLINE void add_to(float (&scores)[KEYS / 8][4]) const {
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            const float4 part = fragments[i][threadIdx.x % WARP];
            scores[i][0] += part.x;
            scores[i][1] += part.y;
            scores[i][2] += part.z;
            scores[i][3] += part.w;
        }
    }
};

} // namespace gpu

#endif
