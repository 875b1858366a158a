/* The only user of NCCL. The communicator blocks: a non-blocking one starts a thread for every
 * collective from NCCL 2.23, and before 2.24 opens a context on GPU 0 from every rank. */
#include "communicator.h"

#include <cuda_bf16.h> /* or nccl.h leaves out ncclBfloat16 */
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <mutex>

#include "overlap.h"

namespace gpu {

struct Communicator {
    std::atomic<ncclComm_t> handles[PEER_KINDS] = {};
    std::atomic<bool> aborted{false};
    std::timed_mutex in_use; /* keeps abort() from freeing a handle under the worker */
};

Communicator *communicator_create() {
    return new Communicator();
}

int64_t nccl_version() {
    int version = 0;
    return ncclGetVersion(&version) == ncclSuccess ? version : 0;
}

void explain_nccl_failure(const char *cause, Error *error) {
    const char *last = ncclGetLastError(nullptr);
    size_t length = last ? strcspn(last, "\n") : 0;
    error_set(error, "NCCL: %s%s%.*s", cause, length ? "; its last error: " : "",
              static_cast<int>(length), length ? last : "");
}

/* Makes NCCL calls with that handle, unless the device has failed. */
template <class Calls> static void attempt(Device *device, Peers peers, Calls calls) {
    Communicator *communicator = device->communicator;
    std::lock_guard<std::timed_mutex> guard(communicator->in_use);
    if (communicator->aborted) {
        fail(device, "the job was aborted");
    }
    ncclResult_t result = device->failed ? ncclSuccess : calls(communicator->handles[peers].load());
    if (result != ncclSuccess) {
        Error error;
        explain_nccl_failure(ncclGetErrorString(result), &error);
        fail(device, "%s", error.message);
    }
}

/* Threads of one process can deadlock if one fills its launch queue behind a collective that
 * another has yet to launch. A queue takes about 1,000 kernels, and group_keep_pace() lets no
 * thread get nearly so far ahead. */
template <class Calls> static void enqueue(Device *device, Calls calls) {
    if (device->group && !device->is_rehearsing) {
        attempt(device, SHARDS, calls);
        group_keep_pace(device->group);
    }
}

void check_peers(Device *device) {
    for (Peers peers : {SHARDS, STAGES}) {
        attempt(device, peers, [](ncclComm_t handle) {
            ncclResult_t state = ncclSuccess;
            ncclResult_t result = handle ? ncclCommGetAsyncError(handle, &state) : ncclSuccess;
            return result == ncclSuccess ? state : result;
        });
    }
}

/* Holds the shards' kernels to the multiprocessors that overlap.cpp leaves them. They take them in
 * pairs, as the GEMMs' clusters do, so that none is stranded. */
static ncclResult_t start_shards(Device *device, ncclComm_t *handle, const ncclUniqueId &id) {
    const int shards = group_size(device->group);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 17, 0)
    if (device->is_hopper && shards >= FEWEST_SHARDS_WITH_ROOM) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.maxCTAs = device->collective_multiprocessors = COLLECTIVE_MULTIPROCESSORS;
        config.cgaClusterSize = 2;
        return ncclCommInitRankConfig(handle, shards, id, device->shard, &config);
    }
#endif
    return ncclCommInitRank(handle, shards, id, device->shard);
}

void communicator_join(Device *device, Peers peers) {
    Group *group = peers == SHARDS ? device->group : device->stages;
    ncclUniqueId id = {};
    if (group_index(group) == 0) {
        attempt(device, peers, [&](ncclComm_t) { return ncclGetUniqueId(&id); });
    }
    if (!group_minimum(group, !device->failed)) {
        fail(device, "another %s could not start NCCL", peers == SHARDS ? "shard" : "stage");
        return;
    }
    group_broadcast(group, &id, sizeof id);
    attempt(device, peers, [&](ncclComm_t handle) {
        ncclResult_t result =
            peers == SHARDS ? start_shards(device, &handle, id)
                            : ncclCommInitRank(&handle, group_size(group), id, group_index(group));
        device->communicator->handles[peers] = result == ncclSuccess ? handle : nullptr;
        return result;
    });
}

/* Unlike ncclCommDestroy(), this waits for no peer. */
static void drop_handles(Communicator *communicator) {
    for (Peers peers : {STAGES, SHARDS}) {
        if (ncclComm_t handle = communicator->handles[peers].exchange(nullptr)) {
            (void)ncclCommAbort(handle);
        }
    }
}

void abort(Device *device) {
    Communicator *communicator = device->communicator;
    communicator->aborted = true;
    /* NCCL restores the caller's device, which in a new thread would open a context on GPU 0. */
    (void)cudaSetDevice(device->options.ordinal);
    /* NCCL forbids an abort beside another call, and a crash would spoil the exit code. A worker
     * that holds the lock for a second is stuck in one, so its peers are left for the exit to
     * release. */
    std::unique_lock<std::timed_mutex> guard(communicator->in_use, std::chrono::seconds(1));
    if (guard.owns_lock()) {
        drop_handles(communicator);
    }
}

void communicator_free(Device *device) {
    if (!device->communicator->aborted) {
        meet_peers(device); /* a peer may still be receiving from us */
    }
    drop_handles(device->communicator);
    delete device->communicator;
}

void all_gather(Device *device, void *all, int64_t bytes) {
    enqueue(device, [&](ncclComm_t handle) {
        return ncclAllGather(static_cast<char *>(all) + device->shard * bytes, all, bytes, ncclChar,
                             handle, device->stream);
    });
}

static void reduce(Device *device, void *values, int64_t count, ncclDataType_t type,
                   ncclRedOp_t operation) {
    enqueue(device, [&](ncclComm_t handle) {
        return ncclAllReduce(values, values, count, type, operation, handle, device->stream);
    });
}

void all_maximum(Device *device, float *values, int64_t count) {
    reduce(device, values, count, ncclFloat32, ncclMax);
}

void all_sum_integers(Device *device, uint64_t *values, int64_t count) {
    reduce(device, values, count, ncclUint64, ncclSum);
}

static ncclDataType_t activation_type(const Device *device) {
    return device->options.activation_type == TYPE_BFLOAT16 ? ncclBfloat16 : ncclFloat16;
}

void all_sum_unordered(Device *device, void *activations, int64_t count) {
    reduce(device, activations, count, activation_type(device), ncclSum);
}

void scatter_sum_unordered(Device *device, void *activations, int64_t slice) {
    enqueue(device, [&](ncclComm_t handle) {
        void *own = static_cast<char *>(activations) + device->shard * slice * ACTIVATION_BYTES;
        return ncclReduceScatter(activations, own, slice, activation_type(device), ncclSum, handle,
                                 device->stream);
    });
}

void exchange(Device *device, int count, int64_t bytes, const std::function<Trade(int)> &trade) {
    enqueue(device, [&](ncclComm_t handle) {
        ncclResult_t failure = ncclSuccess;
        auto note = [&](ncclResult_t result) {
            if (failure == ncclSuccess) {
                failure = result;
            }
        };
        note(ncclGroupStart());
        for (int i = 0; i < count; i++) {
            Trade one = trade(i);
            note(ncclSend(one.from, bytes, ncclChar, one.peer, handle, device->stream));
            note(ncclRecv(one.to, bytes, ncclChar, one.peer, handle, device->stream));
        }
        note(ncclGroupEnd());
        return failure;
    });
}

void send_to_stage(Device *device, int stage, const float *values, int64_t count) {
    attempt(device, STAGES, [&](ncclComm_t handle) {
        return ncclSend(values, count, ncclFloat32, stage, handle, device->stream);
    });
}

void receive_from_stage(Device *device, int stage, float *values, int64_t count) {
    attempt(device, STAGES, [&](ncclComm_t handle) {
        return ncclRecv(values, count, ncclFloat32, stage, handle, device->stream);
    });
}

} // namespace gpu
