/* The CUDA back end's own view of a Device, and its parts' functions. backend.h has the contract
 * of those that it names. */
#ifndef LLMBATCH_CUDA_RUNTIME_DEVICE_H
#define LLMBATCH_CUDA_RUNTIME_DEVICE_H

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstring>
#include <vector>

extern "C" {
#include "../plan/packed_step.h"
#include "../plan/requirements.h"
#include "../plan/workspace.h"
#include "llmbatch/backend/backend.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/base/thread_pool.h"
}

namespace gpu {
struct Communicator;
struct Cublas;
struct StepsInFlight;
struct Loader;
struct Overlap;
} // namespace gpu

struct Device {
    DeviceOptions options;
    int multiprocessors; /* that a persistent kernel may hold; fewer beside a collective */
    int collective_multiprocessors; /* that NCCL is held to, and is left; or 0 */
    bool is_beside_collective;
    bool is_hopper; /* and the build has the *_sm90.cu kernels */
    cudaStream_t stream;
    bool failed;
    Error failure;
    std::vector<void *> allocations, pinned_allocations;
    std::vector<cudaEvent_t> events;
    std::vector<Matrix *> matrices;

    bool is_rehearsing;     /* see rehearse() */
    bool overlaps_launches; /* within a short step on Hopper; see launch_early() */

    Group *group, *stages; /* of its stage's shards, and of its shard's stages */
    int32_t shard;
    const char *graph_obstacle;
    gpu::Communicator *communicator;
    gpu::Cublas *cublas;
    gpu::Loader *loader;

    /* From prepare() on. */
    Blueprint blueprint;
    Workspace work;
    gpu::StepsInFlight *steps;
    int32_t step_tokens; /* of the last step that was submitted, with its padding */
    gpu::Overlap *overlap;
};

/* Row-major, in the activation type or FP8, with zero rows up to a multiple of VECTOR_VALUES. */
struct Matrix {
    void *data;
    int64_t rows, columns;
    MatrixUse use;
    bool may_fuse_gate = false; /* see probe_fused_gate() */
    /* As in Fp8Scales; `scales` is device memory, and null unless the matrix is FP8. */
    const float *scales = nullptr;
    int32_t tile_rows = 0, tile_columns = 0, tiles_across = 0;
    float input_scale = 0;
    InputRounding input_rounding = {};
    int32_t widened_rows = 0;      /* see register_widening() */
    int32_t mxfp4_expert_rows = 0; /* 0 unless it is MXFP4, which has an order of its own */
};

/* The pointers lead into the packed step in the workspace. */
struct DeviceStep {
    StepShape shape;
    char *const *results;
    const int64_t *edits_offset;
    const StepTarget *targets;
    const TargetSteering *steerings;
    const int32_t *query_ids;
    const TokenPlace *places;
    const PrefillTile *tiles[MAX_SHAPES];
    const DecodeSplit *splits;
    const RecurrentRun *runs;
    const int32_t *blocks;
    void *latent_lists;
    const ContextPass *context_passes; /* those of the lists, in host memory */
};

namespace gpu {

/* The ids that this shard has of the vocabulary. */
struct VocabRange {
    int32_t first, count;
};

inline VocabRange vocab_range(const Device *device) {
    const HeadShape &head = device->blueprint.head;
    int32_t first = device->shard * head.vocab_stride;
    return {first, MIN(head.vocab_stride, head.vocab_size - first)};
}

/* device.cpp. fail() and check() keep the first failure; check() is true while there is none. */
void fail(Device *device, const char *format, ...) PRINTF_LIKE(2);
bool check(Device *device, cudaError_t status, const char *action);
bool report(const Device *device, Error *error);
bool list_devices(DeviceInfo **devices, int32_t *count, Error *error);
Device *open(const DeviceOptions *options, Error *error);
void close(Device *device);
void prepare(Device *device, const Blueprint *blueprint);
bool synchronize(Device *device, Error *error);
/* Waits for an event, or for all that the stream holds. A dead peer ends the wait in a failure. */
bool await(Device *device, cudaEvent_t event);
bool drain(Device *device);

/* Loads the kernels that `work` would launch, and runs none of them. CUDA loads a kernel at its
 * first launch, and waits for the GPU meanwhile under a lock that another thread may need for the
 * very collective that this GPU is in. */
template <class Work> void rehearse(Device *device, Work work) {
    device->is_rehearsing = true;
    work();
    device->is_rehearsing = false;
}

/* memory.cpp. The device owns what these return, which is NULL after a failure. */
void *allocate(Device *device, int64_t bytes);
void *allocate_pinned(Device *device, int64_t bytes);
cudaEvent_t create_event(Device *device, unsigned flags = cudaEventDisableTiming);
void release_memory(Device *device);
int64_t free_bytes(Device *device);
void upload(Device *device, void *to, const void *from, int64_t bytes);
void download(Device *device, void *to, const void *from, int64_t bytes);

/* attention/swap.cu */
void *allocate_swap(Device *device, int64_t bytes);
void swap_blocks(Device *device, const BlockSwap *swap);

/* weights.cu */
Matrix *matrix_create(Device *device, const MatrixSpec *spec);
void matrix_write(Device *device, Matrix *matrix, int64_t first_row, const WeightSlice *slice);
void loader_free(Loader *loader);

/* steps.cpp */
StepsInFlight *steps_create(Device *device);
void steps_free(Device *device);
void load_kernels(Device *device, ForwardPass *pass, void *context);
void submit(Device *device, const Step *step, ForwardPass *pass, void *context);
bool wait(Device *device, StepResults *results, Error *error);

} // namespace gpu

#endif
