/* Overlaps the tensor shards' all-reduces with GEMMs, by cutting a large step into halves A and B:
 *
 *     main stream   GEMM A | GEMM B             | next GEMM A        | next GEMM B
 *     side stream          | all-reduce, norm A | all-reduce, norm B
 *
 * No row's arithmetic involves another's, so the cut changes no bit. */
#ifndef LLMBATCH_CUDA_COLLECTIVES_OVERLAP_H
#define LLMBATCH_CUDA_COLLECTIVES_OVERLAP_H

#include <functional>

#include "../runtime/device.h"

namespace gpu {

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
