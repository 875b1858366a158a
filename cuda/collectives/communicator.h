/* The shards' collectives, over NCCL. Each is enqueued on the device's stream, works in place,
 * and does nothing for a single shard. Pipeline stages have a second communicator. */
#ifndef LLMBATCH_CUDA_COLLECTIVES_COMMUNICATOR_H
#define LLMBATCH_CUDA_COLLECTIVES_COMMUNICATOR_H

#include <functional>

#include "../runtime/device.h"

namespace gpu {

Communicator *communicator_create();
void communicator_free(Device *device); /* collective once connected */
void abort(Device *device);

/* Collective. This and the first use of each collective wait for the peers without limit. */
enum Peers { SHARDS, STAGES, PEER_KINDS };
void communicator_join(Device *device, Peers peers);
int64_t nccl_version();
/* Adds NCCL's own last error in this process. From any thread. */
void explain_nccl_failure(const char *cause, Error *error);

/* Fails the device if a peer is lost or abort() was called. */
void check_peers(Device *device);

/* Returns once every member has come here. Allocating or freeing may wait for kernels of other
 * GPUs in the process, so this stands between those calls and any collective. */
inline void meet_peers(Device *device) {
    group_minimum(device->group, 0);
    group_minimum(device->stages, 0);
}

/* Shard s contributes the `bytes` at s * bytes. */
void all_gather(Device *device, void *all, int64_t bytes);
void all_maximum(Device *device, float *values, int64_t count);
void all_sum_integers(Device *device, uint64_t *values, int64_t count);
/* In NCCL's own order, which can change bits only past two shards. */
void all_sum_unordered(Device *device, void *activations, int64_t count);
/* The same, but shard s gets only the sum of the `slice` values at s * slice. */
void scatter_sum_unordered(Device *device, void *activations, int64_t slice);

/* `bytes` go to the peer, and as many come back. Trades with one peer are matched in order. */
struct Trade {
    int peer;
    const void *from;
    void *to;
};
void exchange(Device *device, int count, int64_t bytes, const std::function<Trade(int)> &trade);

void send_to_stage(Device *device, int stage, const float *values, int64_t count);
void receive_from_stage(Device *device, int stage, float *values, int64_t count);

/* stages.cpp */
void send_residual(Device *device, float *residual, int64_t count);
void receive_residual(Device *device, float *residual, int64_t count);
/* Collective. Passes numbers through all stages, in `room` floats of device memory. */
void check_stages(Device *device, float *values, int64_t room);

/* all_reduce.cu. Sums activations in a fixed order. Past two shards, `values` and `scratch`
 * must both have room for shards * slice_values(). */
void all_reduce(Device *device, void *values, int64_t count, void *scratch);
/* The same bits, but shard s gets only slice s, in its place, and the others are spoilt. */
void reduce_scatter(Device *device, void *values, int64_t slice, void *scratch);

/* connect.cpp */
bool connect(Device *device, Group *group, double seconds, Error *error);
bool connect_stages(Device *device, Group *stages, double seconds, Error *error);
bool time_all_reduce(Device *device, int64_t bytes, double *seconds, Error *error);

} // namespace gpu

#endif
