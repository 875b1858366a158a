/* Which rank drives which device. Pure functions of what the ranks tell each other, so that every
 * rank reaches the same layout. */
#ifndef LLMBATCH_CLUSTER_LAYOUT_H
#define LLMBATCH_CLUSTER_LAYOUT_H

#include "llmbatch/base/memory.h"
#include "llmbatch/cluster/device_info.h"
#include "llmbatch/cluster/world.h"

enum { MAX_DEVICES_PER_RANK = 16 };

typedef struct {
    char host[72];
    int32_t cpu_count, first_cpu; /* of those that the rank may run on */
    int32_t host_cpu_count;
    int32_t allocated_gpus; /* on its node, by Slurm */
    int64_t free_bytes;     /* of its node's memory, within the job's limit; 0 if unknown */
    double network_speed;   /* its node's, in bytes a second; 0 if unknown */
    int32_t device_count;
    DeviceInfo devices[MAX_DEVICES_PER_RANK];
} RankInfo;

typedef struct {
    WorkerAddress address;
    const RankInfo *rank;
    const DeviceInfo *device;
    int32_t device_sharers; /* workers on its device, itself included */
    int32_t threads;        /* its share of the CPUs */
} WorkerPlace;

typedef struct {
    bool on_gpu; /* else each rank has one device, the CPU */
    bool allow_shared_gpu;
    int32_t workers_per_device;
} LayoutRules;

/* Points into the RankInfos, which must outlive it. */
typedef struct {
    LayoutRules rules;
    const RankInfo *ranks;
    int32_t rank_count, host_count, device_count;
    ARRAY(WorkerPlace) workers; /* by host, then rank, then device */
} Layout;

/* Describes this rank, all but its devices. */
RankInfo rank_info_here(void);

/* The device's index in the rank's list, or -1 if the rank does not see it. */
int32_t rank_find_device(const RankInfo *rank, const DeviceInfo *device);

/* Gives each GPU, known by its UUID, to one of the ranks that see it. */
MUST_CHECK bool layout_create(const RankInfo *ranks, int32_t rank_count, LayoutRules rules,
                              Layout *layout, Error *error);
void layout_free(Layout *layout);

/* A replica has a worker for each tensor shard of each pipeline stage. Replica r is the r-th run of
 * that many workers, and within it the shards of a stage stand together. */
typedef struct {
    int32_t shards, stages;
} ReplicaSize;

static inline int32_t replica_workers(ReplicaSize size) {
    return size.shards * size.stages;
}

/* Such as "4 shards" or "2 stages of 4 shards". */
void replica_size_describe(ReplicaSize size, Buffer *text);

MUST_CHECK bool layout_check_replicas(const Layout *layout, ReplicaSize size, Error *error);
/* Whether each run of that many workers lies in one node. */
bool layout_keeps_in_nodes(const Layout *layout, int32_t workers);
/* NCCL's guide warns that graphs beside its calls can deadlock in a process with several GPUs. */
bool layout_is_safe_for_graphs(const Layout *layout, ReplicaSize size);

/* Such as "GPU 3 (NVIDIA H100, GPU-5f2c...)". */
void layout_describe_worker(const Layout *layout, const WorkerPlace *worker, Buffer *text);

/* A line for the whole, then one for each host. */
void layout_describe(const Layout *layout, ReplicaSize size, Buffer *text);

/* Appends a line for each thing that the launch wastes, with the flag that mends it. */
void layout_advise(const Layout *layout, ReplicaSize size, int32_t allocated_nodes, Buffer *lines);

#endif
