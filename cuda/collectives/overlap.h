/* Overlaps the tensor shards' all-reduces with GEMMs, by cutting a large step into halves A and B:
 *
 *     main stream   GEMM A | GEMM B             | next GEMM A        | next GEMM B
 *     side stream          | all-reduce, norm A | all-reduce, norm B
 *
 * No row's arithmetic involves another's, so the cut changes no bit. Hopper's GEMMs are persistent
 * and would hold every multiprocessor, so with many shards the middle two leave NCCL some. */
#ifndef LLMBATCH_CUDA_COLLECTIVES_OVERLAP_H
#define LLMBATCH_CUDA_COLLECTIVES_OVERLAP_H

#include <functional>

#include "../runtime/device.h"

namespace gpu {

/* On Hopper, where so many of NCCL's blocks nearly fill NVLink. */
constexpr int COLLECTIVE_MULTIPROCESSORS = 16;
/* With fewer, the GEMMs are so long that they lose more than is hidden; see jobs/bench/overlap.cu.
 */
constexpr int FEWEST_SHARDS_WITH_ROOM = 8;

/* A run of a step's tokens. */
struct Rows {
    int64_t first, count;

    /* Where they start in activations that are `width` wide. */
    template <class Void> Void *in(Void *activations, int64_t width) const {
        using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
        return static_cast<Byte *>(activations) + first * width * ACTIVATION_BYTES;
    }
};

using RowsWork = std::function<void(Rows)>;

/* Whether a step of so many tokens gains if each shard adds and norms only its own rows. */
bool dividing_rows_pays(const Device *device, int64_t tokens);

/* This shard's part of a run that `finish` gets. Each part starts part_rows() after the last. */
inline int64_t part_rows(const Device *device, Rows rows) {
    return divide_up(rows.count, device->blueprint.shards);
}
Rows own_part(const Device *device, Rows rows);

/* Calls `work` with each run that produce_and_finish() cuts such a step into. */
void for_each_run(const Device *device, int64_t tokens, const RowsWork &work);

Overlap *overlap_create(Device *device);
void overlap_free(Device *device);

/* Runs `produce` and then `finish` on all rows. Where that is worth halving, `finish` goes to the
 * side stream and may still be running when later calls enqueue their work. */
void produce_and_finish(Device *device, const DeviceStep &step, const RowsWork &produce,
                        const RowsWork &finish);

/* These two are for backend.cpp, which enters each operation through one of them, and for the end
 * of a step. This one runs `use` on all rows, each as soon as it is finished. */
void use_finished(Device *device, const DeviceStep &step, const RowsWork &use);

/* Has the main stream wait for all that is unfinished. */
void await_finished(Device *device);

} // namespace gpu

#endif
