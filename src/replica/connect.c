#include "connect.h"

#include <math.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/network.h"

/* The ids of a worker's groups. */
enum { SHARDS_GROUP, STAGES_GROUP, REPLICA_GROUP };

bool connect_allows_graphs(const Worker *worker) {
    const CrewOptions *options = worker->options;
    if (options->enforce_eager) {
        return false;
    }
    bool is_safe = layout_is_safe_for_graphs(options->layout, options->size);
    if (!is_safe && worker->index == 0) {
        log_info("%s run without CUDA graphs, which NCCL does not advise where a rank has "
                 "several GPUs. A rank for each GPU (--ntasks-per-node) uses them, and speeds up "
                 "small batches",
                 options->size.shards > 1 ? "shards" : "stages");
    }
    return is_safe;
}

/* The float32 sum of two shards would be as large as both of their addends. */
int32_t connect_node_shards(const Worker *worker) {
    const Layout *layout = worker->options->layout;
    int32_t shards = worker->options->size.shards;
    for (int32_t run = 8; run > 2 && !layout_keeps_in_nodes(layout, shards); run /= 2) {
        if (shards % run == 0 && layout_keeps_in_nodes(layout, run)) {
            return run;
        }
    }
    return 0;
}

/* Of `count` workers that lie `stride` apart in the layout. This one is member `index`. */
static Group *strided_group(const Worker *worker, int id, int32_t count, int32_t stride,
                            int32_t index) {
    WorkerAddress *members = NEW_ARRAY(WorkerAddress, count);
    for (int32_t i = 0; i < count; i++) {
        members[i] =
            worker->options->layout->workers.items[worker->index + (i - index) * stride].address;
    }
    Group *group = group_create(id, members, count, index);
    free(members);
    return group;
}

/* The stages stand in reverse, so that a replica's first worker has the output head. */
void connect_groups(Worker *worker) {
    ReplicaSize size = worker->options->size;
    int32_t place = worker->index % replica_workers(size);
    worker->replica = strided_group(worker, REPLICA_GROUP, replica_workers(size), 1, place);
    worker->shards = strided_group(worker, SHARDS_GROUP, size.shards, 1, place % size.shards);
    worker->stages = strided_group(worker, STAGES_GROUP, size.stages, -size.shards,
                                   size.stages - 1 - place / size.shards);
}

static void explain_links(int32_t replica, Error *error) {
    Error cause = *error;
    Buffer network = {0};
    network_describe(&network);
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
    int32_t replica = worker->index / replica_workers(options->size);
    /* Within the caller's limit, because this message says more than that of a stall. */
    double seconds = fmax(options->timeout / 5, fmin(options->timeout * 0.8, 120));
    pulse_activity("connecting to its replica");
    if (!options->backend->connect(worker->device, worker->shards, seconds, error) ||
        !options->backend->connect_stages(worker->device, worker->stages, seconds, error)) {
        if (worker->replica) {
            explain_links(replica, error);
        }
        return false;
    }
    const char *obstacle = options->backend->graph_obstacle(worker->device);
    if (obstacle && group_index(worker->shards) == 0) {
        log_warning("replica %d runs without CUDA graphs: %s", replica, obstacle);
    }
    return true;
}
