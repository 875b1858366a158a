/* A layout in words: what it is, and what it wastes. */
#include "llmbatch/base/log.h"
#include "llmbatch/cluster/layout.h"

/* A GPU's worker, its reader and its writer are all busy at times. */
enum { LEAST_CPUS_PER_GPU = 2, ADVISED_CPUS_PER_GPU = 4 };
/* For its context, NCCL's buffers and the targets that wait to be written. */
static const int64_t least_host_bytes_per_gpu = 2 * GIB;

void layout_describe_worker(const Layout *layout, const WorkerPlace *worker, Buffer *text) {
    if (layout->rules.on_gpu) {
        buffer_printf(text, "GPU %d (%s, %s)", worker->device->ordinal, worker->device->name,
                      worker->device->uuid);
    } else {
        buffer_printf(text, "CPU worker %d", worker->address.worker);
    }
}

static bool starts_host(const Layout *layout, size_t worker) {
    return worker == 0 || strcmp(layout->workers.items[worker].rank->host,
                                 layout->workers.items[worker - 1].rank->host) != 0;
}

static size_t end_of_host(const Layout *layout, size_t first) {
    size_t end = first + 1;
    while (end < layout->workers.count && !starts_host(layout, end)) {
        end++;
    }
    return end;
}

static void describe_host(const Layout *layout, size_t first, size_t end, ReplicaSize size,
                          Buffer *text) {
    const WorkerPlace *workers = layout->workers.items;
    buffer_printf(text, "\n  %s, %s:", workers[first].rank->host, workers[first].device->name);
    for (size_t i = first; i < end; i++) {
        const WorkerPlace *worker = &workers[i];
        bool starts_rank = worker->address.worker == 0;
        if (starts_rank) {
            buffer_printf(text, "%s rank %d has ", i > first ? ";" : "", worker->address.rank);
        }
        if (layout->rules.on_gpu) {
            buffer_printf(text, "%s%d", starts_rank ? "GPU " : ",", worker->device->ordinal);
        } else if (i + 1 == end || workers[i + 1].address.worker == 0) {
            int32_t count = worker->address.worker + 1;
            buffer_printf(text, "%d worker%s", count, plural(count));
        }
    }
    size_t first_replica = first / (size_t)replica_workers(size);
    size_t last_replica = (end - 1) / (size_t)replica_workers(size);
    if (first_replica == last_replica) {
        buffer_printf(text, " (replica %zu)", first_replica);
    } else {
        buffer_printf(text, " (replicas %zu-%zu)", first_replica, last_replica);
    }
}

void replica_size_describe(ReplicaSize size, Buffer *text) {
    if (size.stages > 1) {
        buffer_printf(text, "%d stages of ", size.stages);
    }
    buffer_printf(text, "%d shard%s", size.shards, plural(size.shards));
}

void layout_describe(const Layout *layout, ReplicaSize size, Buffer *text) {
    int32_t workers = (int32_t)layout->workers.count;
    int32_t devices = layout->rules.on_gpu ? layout->device_count : workers;
    int32_t replicas = workers / replica_workers(size);
    buffer_printf(text, "%d %s%s, %d rank%s, %d node%s: %d replica%s of ", devices,
                  layout->rules.on_gpu ? "GPU" : "CPU worker", plural(devices), layout->rank_count,
                  plural(layout->rank_count), layout->host_count, plural(layout->host_count),
                  replicas, plural(replicas));
    replica_size_describe(size, text);
    for (size_t first = 0; first < layout->workers.count; first = end_of_host(layout, first)) {
        describe_host(layout, first, end_of_host(layout, first), size, text);
    }
}

static void advise_on_idle_gpus(const Layout *layout, Buffer *lines) {
    for (size_t first = 0; first < layout->workers.count; first = end_of_host(layout, first)) {
        const RankInfo *rank = layout->workers.items[first].rank;
        double used = 0;
        for (size_t i = first; i < end_of_host(layout, first) && layout->rules.on_gpu; i++) {
            used += 1.0 / layout->workers.items[i].device_sharers;
        }
        int32_t idle = rank->allocated_gpus - (int32_t)(used + 0.5);
        if (idle > 0) {
            buffer_printf(lines, "%d of the %d GPUs allocated on %s are idle; %s\n", idle,
                          rank->allocated_gpus, rank->host,
                          layout->rules.on_gpu
                              ? "launch with --ntasks-per-node=1 and without --ntasks-per-gpu or "
                                "--gpu-bind, so that the rank sees them all"
                              : "drop --device cpu to use them");
            return;
        }
    }
}

static void advise_on_cpus(const Layout *layout, Buffer *lines) {
    for (size_t first = 0; first < layout->workers.count; first = end_of_host(layout, first)) {
        size_t end = end_of_host(layout, first);
        for (size_t i = first; i < end; i++) {
            const WorkerPlace *worker = &layout->workers.items[i];
            const RankInfo *rank = worker->rank;
            if (layout->rules.on_gpu && worker->threads < LEAST_CPUS_PER_GPU) {
                buffer_printf(lines,
                              "rank %d on %s has only %d CPU%s, too few to keep its GPUs fed; add "
                              "--cpus-per-gpu=%d to srun, or --bind-to none to mpirun\n",
                              worker->address.rank, rank->host, rank->cpu_count,
                              plural(rank->cpu_count), ADVISED_CPUS_PER_GPU);
                return;
            }
            if (!layout->rules.on_gpu && rank->cpu_count == 1 &&
                (size_t)rank->host_cpu_count >= 2 * (end - first)) {
                buffer_printf(
                    lines,
                    "rank %d on %s is bound to 1 of %d CPUs; add --cpus-per-task to srun, "
                    "or --bind-to none to mpirun\n",
                    worker->address.rank, rank->host, rank->host_cpu_count);
                return;
            }
        }
    }
}

/* A site's default memory is often for each CPU, and the kernel kills a rank that passes it. */
static void advise_on_memory(const Layout *layout, Buffer *lines) {
    for (size_t first = 0; first < layout->workers.count; first = end_of_host(layout, first)) {
        const RankInfo *rank = layout->workers.items[first].rank;
        int64_t needed = (int64_t)(end_of_host(layout, first) - first) * least_host_bytes_per_gpu;
        if (layout->rules.on_gpu && rank->allocated_gpus > 0 && rank->free_bytes > 0 &&
            rank->free_bytes < needed) {
            buffer_printf(lines,
                          "the job has only %s of memory free on %s, and may need %s there; add "
                          "--mem=0 to srun\n",
                          readable_bytes(rank->free_bytes).text, rank->host,
                          readable_bytes(needed).text);
            return;
        }
    }
}

static void advise_on_hidden_peers(const Layout *layout, ReplicaSize size, Buffer *lines) {
    for (size_t i = 0; i < layout->workers.count && layout->rules.on_gpu; i++) {
        const WorkerPlace *worker = &layout->workers.items[i];
        if (i % (size_t)replica_workers(size) > 0 && !starts_host(layout, i) &&
            rank_find_device(worker->rank, worker[-1].device) < 0) {
            buffer_printf(
                lines,
                "ranks %d and %d on %s hold shards of one replica but cannot see each "
                "other's GPUs, which can break NCCL's direct path; add --gpu-bind=none to "
                "srun, or run one rank a node\n",
                worker[-1].address.rank, worker->address.rank, worker->rank->host);
            return;
        }
    }
}

static void advise_on_mixed_devices(const Layout *layout, Buffer *lines) {
    const WorkerPlace *first = layout->workers.items;
    for (const WorkerPlace *worker = first; worker < first + layout->workers.count; worker++) {
        if (layout->rules.on_gpu && strcmp(worker->device->name, first->device->name) != 0) {
            buffer_printf(
                lines,
                "the job has both %s and %s, so a row's last bits depend on which runs it; "
                "name one type in --gpus-per-node\n",
                first->device->name, worker->device->name);
            return;
        }
    }
}

void layout_advise(const Layout *layout, ReplicaSize size, int32_t allocated_nodes, Buffer *lines) {
    if (allocated_nodes > layout->host_count) {
        buffer_printf(lines,
                      "%d of the %d nodes allocated are idle; start llmbatch with `srun -N%d`\n",
                      allocated_nodes - layout->host_count, allocated_nodes, allocated_nodes);
    }
    advise_on_idle_gpus(layout, lines);
    advise_on_cpus(layout, lines);
    advise_on_memory(layout, lines);
    advise_on_hidden_peers(layout, size, lines);
    advise_on_mixed_devices(layout, lines);
}
