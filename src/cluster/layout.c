#include "llmbatch/cluster/layout.h"

#include <unistd.h>

#include "llmbatch/base/host_memory.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/cluster/network.h"

RankInfo rank_info_here(void) {
    RankInfo info = {.cpu_count = usable_cpu_count(),
                     .first_cpu = first_usable_cpu(),
                     .host_cpu_count = (int32_t)sysconf(_SC_NPROCESSORS_ONLN),
                     .allocated_gpus = MAX(launch_number("SLURM_GPUS_ON_NODE"), 0),
                     .network_speed = network_speed("/")};
    Error unused;
    if (!host_memory_available("/", &info.free_bytes, &unused)) {
        info.free_bytes = 0;
    }
    STRING_STORE(info.host, world_host(world_rank()));
    return info;
}

/* The ranks of one host, and for each a mask of the devices in its list that it drives. */
typedef struct {
    const RankInfo *all_ranks;
    ARRAY(int32_t) ranks;
    uint32_t *driven;
} Host;

static const RankInfo *member(const Host *host, size_t index) {
    return &host->all_ranks[host->ranks.items[index]];
}

int32_t rank_find_device(const RankInfo *rank, const DeviceInfo *device) {
    for (int32_t i = 0; i < rank->device_count; i++) {
        if (strcmp(rank->devices[i].uuid, device->uuid) == 0) {
            return i;
        }
    }
    return -1;
}

/* The member that drives the device, or -1. */
static int32_t driver_of(const Host *host, const DeviceInfo *device) {
    for (size_t i = 0; i < host->ranks.count; i++) {
        int32_t index = rank_find_device(member(host, i), device);
        if (index >= 0 && host->driven[i] >> index & 1U) {
            return (int32_t)i;
        }
    }
    return -1;
}

/* Takes an even share of the devices still free, given the rivals that have yet to choose. */
static void choose_devices(Host *host, size_t chooser, const bool *has_chosen) {
    const RankInfo *rank = member(host, chooser);
    int32_t free_devices[MAX_DEVICES_PER_RANK];
    int32_t free_count = 0;
    for (int32_t i = 0; i < rank->device_count; i++) {
        if (driver_of(host, &rank->devices[i]) < 0) {
            free_devices[free_count++] = i;
        }
    }
    int32_t rivals = 1;
    for (size_t i = 0; i < host->ranks.count && free_count > 0; i++) {
        rivals += i != chooser && !has_chosen[i] &&
                  rank_find_device(member(host, i), &rank->devices[free_devices[0]]) >= 0;
    }
    for (int32_t i = 0; i < free_count && i * rivals < free_count; i++) {
        host->driven[chooser] |= 1U << free_devices[i];
    }
}

static bool refuse_sharing(const Host *host, size_t extra, Error *error) {
    const RankInfo *rank = member(host, extra);
    const DeviceInfo *device = &rank->devices[0];
    int32_t gpus = 0;
    for (size_t i = 0; i < host->ranks.count; i++) {
        gpus += __builtin_popcount(host->driven[i]);
    }
    return FAIL(error,
                "ranks %d and %d on %s would share GPU %d (%s, %s): the node has %zu ranks and %d "
                "GPU%s. One rank drives all the GPUs that it sees, so launch with `srun "
                "--ntasks-per-node=1` or `mpirun --map-by ppr:1:node --bind-to none`. For tests, "
                "--allow-shared-gpu permits it",
                host->ranks.items[driver_of(host, device)], host->ranks.items[extra], rank->host,
                device->ordinal, device->name, device->uuid, host->ranks.count, gpus, plural(gpus));
}

static bool divide_gpus(Host *host, bool allow_sharing, Error *error) {
    bool *has_chosen = NEW_ARRAY(bool, host->ranks.count);
    /* Those that see the fewest choose first. */
    for (int32_t seen = 1; seen <= MAX_DEVICES_PER_RANK; seen++) {
        for (size_t i = 0; i < host->ranks.count; i++) {
            if (member(host, i)->device_count == seen) {
                choose_devices(host, i, has_chosen);
                has_chosen[i] = true;
            }
        }
    }
    free(has_chosen);
    for (size_t i = 0; i < host->ranks.count; i++) {
        const RankInfo *rank = member(host, i);
        if (rank->device_count == 0) {
            return FAIL(error,
                        "rank %d on %s sees no GPU, though other ranks do; start at most one rank "
                        "for each GPU, and check the driver and CUDA_VISIBLE_DEVICES there",
                        host->ranks.items[i], rank->host);
        }
        if (host->driven[i] == 0) {
            if (!allow_sharing) {
                return refuse_sharing(host, i, error);
            }
            host->driven[i] = 1U << i % (size_t)rank->device_count;
        }
    }
    return true;
}

static bool add_workers(Layout *layout, const Host *host, Error *error) {
    for (size_t i = 0; i < host->ranks.count; i++) {
        const RankInfo *rank = member(host, i);
        WorkerAddress address = {.rank = host->ranks.items[i]};
        /* A GPU's second worker comes after every GPU's first, and so in another replica. */
        for (int32_t copy = 0; copy < layout->rules.workers_per_device; copy++) {
            for (int32_t device = 0; device < rank->device_count; device++) {
                if (!layout->rules.on_gpu || host->driven[i] >> device & 1U) {
                    ARRAY_PUSH(&layout->workers, (WorkerPlace){.address = address,
                                                               .rank = rank,
                                                               .device = &rank->devices[device]});
                    address.worker++;
                }
            }
        }
        if (address.worker > MAX_WORKERS_PER_RANK) {
            return FAIL(error, "rank %d would run %d workers, and the most is %d", address.rank,
                        address.worker, MAX_WORKERS_PER_RANK);
        }
    }
    return true;
}

/* For the workers of one host, which are those from `first` on. */
static void count_sharers(Layout *layout, size_t first) {
    WorkerPlace *end = layout->workers.items + layout->workers.count;
    for (WorkerPlace *worker = layout->workers.items + first; worker < end; worker++) {
        int32_t cpu_sharers = 1;
        bool is_first_on_device = true;
        worker->device_sharers = 1;
        for (const WorkerPlace *other = layout->workers.items + first; other < end; other++) {
            bool same_device =
                other != worker && strcmp(other->device->uuid, worker->device->uuid) == 0;
            worker->device_sharers += same_device;
            is_first_on_device = is_first_on_device && !(same_device && other < worker);
            cpu_sharers += other != worker && other->rank->first_cpu == worker->rank->first_cpu;
        }
        worker->threads = MAX(worker->rank->cpu_count / cpu_sharers, 1);
        layout->device_count += is_first_on_device;
    }
}

bool layout_create(const RankInfo *ranks, int32_t rank_count, LayoutRules rules, Layout *layout,
                   Error *error) {
    *layout = (Layout){.rules = rules, .ranks = ranks, .rank_count = rank_count};
    bool *placed = NEW_ARRAY(bool, rank_count);
    bool ok = true;
    for (int32_t first = 0; ok && first < rank_count; first++) {
        if (placed[first]) {
            continue;
        }
        Host host = {.all_ranks = ranks, .driven = NEW_ARRAY(uint32_t, rank_count)};
        for (int32_t rank = first; rank < rank_count; rank++) {
            if (strcmp(ranks[rank].host, ranks[first].host) == 0) {
                ARRAY_PUSH(&host.ranks, rank);
                placed[rank] = true;
            }
        }
        size_t first_worker = layout->workers.count;
        ok = (!rules.on_gpu || divide_gpus(&host, rules.allow_shared_gpu, error)) &&
             add_workers(layout, &host, error);
        if (ok) {
            count_sharers(layout, first_worker);
        }
        layout->host_count++;
        free(host.ranks.items);
        free(host.driven);
    }
    free(placed);
    return ok;
}

void layout_free(Layout *layout) {
    free(layout->workers.items);
    *layout = (Layout){0};
}

bool layout_check_replicas(const Layout *layout, ReplicaSize size, Error *error) {
    size_t count = layout->workers.count;
    if (count % (size_t)replica_workers(size) != 0) {
        Error stages = {.message = ""};
        if (size.stages > 1) {
            error_set(&stages, " times a pipeline-parallel size of %d", size.stages);
        }
        return FAIL(error, "a tensor-parallel size of %d%s does not divide the job's %zu %s%s; %s",
                    size.shards, stages.message, count, layout->rules.on_gpu ? "GPU" : "worker",
                    plural((int64_t)count),
                    layout->rules.on_gpu ? "allocate a multiple of it"
                                         : "on the CPU each rank is a worker, so use mpirun -n");
    }
    /* NCCL takes a GPU once in a communicator, and two that threads use at once may deadlock. */
    return replica_workers(size) == 1 || !layout->rules.on_gpu ||
           layout->rules.workers_per_device == 1 ||
           FAIL(error, "NCCL cannot serve several workers of one rank on one GPU, so "
                       "--workers-per-device needs a tensor-parallel size of 1, and one stage");
}

bool layout_keeps_in_nodes(const Layout *layout, int32_t workers) {
    const WorkerPlace *places = layout->workers.items;
    for (size_t i = 0; i < layout->workers.count; i++) {
        if (strcmp(places[i].rank->host, places[i - i % (size_t)workers].rank->host) != 0) {
            return false;
        }
    }
    return true;
}

bool layout_is_safe_for_graphs(const Layout *layout, ReplicaSize size) {
    bool uses_nccl = layout->rules.on_gpu && replica_workers(size) > 1;
    for (size_t i = 0; uses_nccl && i < layout->workers.count; i++) {
        if (layout->workers.items[i].address.worker > 0) {
            return false;
        }
    }
    return true;
}
