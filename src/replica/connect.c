#include "connect.h"

#include <math.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/launch.h"

/* The ids of a worker's groups. */
enum { TENSOR_GROUP };

bool connect_allows_graphs(const Worker *worker) {
    const CrewOptions *options = worker->options;
    if (options->enforce_eager) {
        return false;
    }
    bool is_safe = layout_is_safe_for_graphs(options->layout, options->shards);
    if (!is_safe && worker->index == 0) {
        log_info("shards run without CUDA graphs, which NCCL does not advise where a rank has "
                 "several GPUs. A rank for each GPU (--ntasks-per-node) uses them, and speeds up "
                 "small batches");
    }
    return is_safe;
}

Group *connect_group(const Worker *worker) {
    const CrewOptions *options = worker->options;
    int32_t shard = worker->index % options->shards;
    WorkerAddress *members = NEW_ARRAY(WorkerAddress, options->shards);
    for (int32_t i = 0; i < options->shards; i++) {
        members[i] = options->layout->workers.items[worker->index - shard + i].address;
    }
    Group *group = group_create(TENSOR_GROUP, members, options->shards, shard);
    free(members);
    return group;
}

static void explain_links(int32_t replica, Error *error) {
    Error cause = *error;
    Buffer network = {0};
    launch_describe_network(&network);
    error_set(
        error,
        "replica %d could not connect: %s. This host's interfaces are: %s. If the nodes reach "
        "each other through only some, name those in NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO "
        "shows which it chose",
        replica, cause.message, network.data);
    buffer_free(&network);
}

bool connect_device(void *context, Worker *worker, Error *error) {
    (void)context;
    const CrewOptions *options = worker->options;
    int32_t replica = worker->index / options->shards;
    /* Within the caller's limit, because this message says more than that of a stall. */
    double seconds = fmax(options->timeout / 5, fmin(options->timeout * 0.8, 120));
    pulse_activity("connecting to its replica");
    if (!options->backend->connect(worker->device, worker->group, seconds, error)) {
        if (worker->group) {
            explain_links(replica, error);
        }
        return false;
    }
    const char *obstacle = options->backend->graph_obstacle(worker->device);
    if (obstacle && group_index(worker->group) == 0) {
        log_warning("replica %d runs without CUDA graphs: %s", replica, obstacle);
    }
    return true;
}
