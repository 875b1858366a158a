#include "llmbatch/job/site.h"

#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/sizing.h"

void site_prepare_environment(const Options *options) {
    /* Whatever was set for other programs: our kernels must follow a collective on its stream. */
    REQUIRE(setenv("NCCL_COMM_BLOCKING", "1", 1) == 0);
    /* Or it would connect and allocate within a step, at the first message of a new size. */
    REQUIRE(setenv("NCCL_RUNTIME_CONNECT", "0", 0) == 0);
    if (options->allow_shared_gpu && launch_is_parallel()) {
        /* NCCL refuses two ranks on one GPU of one host. As hosts of their own, sockets join them.
         */
        char *host =
            string_format("llmbatch-%d-%jd", launch_number("PMIX_RANK"), (intmax_t)getpid());
        REQUIRE(setenv("NCCL_HOSTID", host, 0) == 0);
        free(host);
    }
}

static bool compare_options(json_t *ours, const json_t *theirs, Error *error) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (ours, name, value) {
        const json_t *other = json_object_get(theirs, name);
        if (!json_equal(value, other)) {
            return FAIL(error,
                        "the option '%s' is %s here, but %s on rank 0. Give all ranks the same; "
                        "mpirun passes a variable to other nodes only with -x",
                        name, json_text(value).data, json_text(other).data);
        }
    }
    return true;
}

void site_check_options(const Options *options) {
    supervisor_agree(true, NULL); /* with any rank that could not even read its own */
    json_t *ours = json_deep_copy(options->common);
    json_put(ours, "INPUT", json_sprintf("%zu files", options->operands.count));
    Buffer text = {0};
    json_write(&text, ours, JSON_COMPACT);
    world_broadcast(&text);
    json_t *theirs = json_loadb(text.data, text.size, 0, NULL);
    Error error;
    supervisor_agree(compare_options(ours, theirs, &error), &error);
    json_decref(theirs);
    json_decref(ours);
    buffer_free(&text);
}

bool site_await_shared_file(const Options *options, const char *path, Error *error) {
    double patience = MIN(options->timeout / 2, 90);
    for (double since = clock_seconds();
         !path_exists(path) && clock_seconds() - since < patience;) {
        sleep_seconds(0.1);
    }
    bool exists = false;
    return path_check_exists(path, &exists, error) &&
           (exists ||
            FAIL(error,
                 "%s, which rank 0 wrote, is not here; give -o a folder that all nodes share",
                 path));
}

static bool list_into(const Backend *backend, RankInfo *rank, Error *error) {
    DeviceInfo *devices = NULL;
    int32_t count = 0;
    bool ok = backend->list_devices(&devices, &count, error) &&
              (count <= MAX_DEVICES_PER_RANK ||
               FAIL(error,
                    "a rank can drive %d GPUs and this one sees %d; start more ranks, each "
                    "with its own GPUs",
                    MAX_DEVICES_PER_RANK, count));
    for (rank->device_count = 0; ok && rank->device_count < count; rank->device_count++) {
        rank->devices[rank->device_count] = devices[rank->device_count];
    }
    free(devices);
    return ok;
}

/* A GPU that is there but unusable must not turn into a night on the CPU. */
static bool may_fall_back(const Options *options, const RankInfo *here, Error *error) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    bool hidden = visible && (!*visible || *visible == '-' || strcmp(visible, "NoDevFiles") == 0);
    bool present = !hidden && !getenv("SLURM_JOB_ID") && path_exists("/dev/nvidia0");
    if (options->device == DEVICE_AUTO && here->allocated_gpus == 0 && !present) {
        return true;
    }
    return FAIL(error, "%s on %s, but %s; --device cpu runs on the CPU",
                options->device == DEVICE_CUDA ? "--device cuda needs a GPU"
                : present                      ? "there is a GPU"
                                               : "Slurm allocated GPUs",
                here->host,
                cuda_backend() ? "CUDA finds none: check nvidia-smi and CUDA_VISIBLE_DEVICES there"
                               : "this llmbatch was built without CUDA: run make where nvcc is");
}

/* Collective. Says whether any rank has a device. */
static bool gather_devices(const Backend *backend, Site *site) {
    RankInfo here = rank_info_here();
    Error error;
    bool ok = !backend || list_into(backend, &here, &error) || FAIL_WITHIN(&error, "%s", here.host);
    supervisor_agree(ok, &error);
    free(site->ranks);
    site->ranks = world_all_gather(&here, sizeof here);
    site->backend = backend;
    for (int32_t rank = 0; rank < world_size(); rank++) {
        if (site->ranks[rank].device_count > 0) {
            return true;
        }
    }
    return false;
}

void site_discover(const Options *options, Site *site) {
    pulse_activity("looking for devices");
    *site = (Site){0};
    Error error;
    bool on_gpu = gather_devices(options->device == DEVICE_CPU ? NULL : cuda_backend(), site);
    if (!on_gpu) {
        supervisor_agree(options->device == DEVICE_CPU ||
                             may_fall_back(options, &site->ranks[world_rank()], &error),
                         &error);
        if (options->device == DEVICE_AUTO && world_rank() == 0) {
            log_info("no GPU is present or allocated, so this runs on the CPU");
        }
        REQUIRE(gather_devices(cpu_backend(), site));
    }
    LayoutRules rules = {.on_gpu = on_gpu,
                         .allow_shared_gpu = options->allow_shared_gpu,
                         .workers_per_device = (int32_t)options->workers_per_device};
    supervisor_agree(layout_create(site->ranks, world_size(), rules, &site->layout, &error),
                     &error);
}

void site_free(Site *site) {
    layout_free(&site->layout);
    free(site->ranks);
}

bool site_check_kernels(const Site *site, const Teacher *teacher, const Options *options,
                        Error *error) {
    PlanRequest request = sizing_request(teacher, options, site->layout.rules.on_gpu);
    MemoryPlan plan = memory_plan_tightest(&request, (ReplicaSize){1, 1}, 0);
    return site->backend->supports(&plan.blueprint, error);
}

CrewOptions site_crew_options(const Site *site, const Options *options, ReplicaSize size,
                              NumberType activation_type) {
    return (CrewOptions){.backend = site->backend,
                         .layout = &site->layout,
                         .size = size,
                         .activation_type = activation_type,
                         .threads = (int32_t)options->threads,
                         .enforce_eager = options->enforce_eager,
                         .timeout = options->timeout};
}

void site_announce(const Site *site, ReplicaSize size, Buffer *advice) {
    Buffer text = {0};
    layout_describe(&site->layout, size, &text);
    log_info_lines("layout: %s", text.data);
    buffer_free(&text);
    layout_advise(&site->layout, size, launch_allocated_nodes(), advice);
    for (const char *line = buffer_text(advice).data; *line; line += strcspn(line, "\n") + 1) {
        log_warning("%.*s", (int)strcspn(line, "\n"), line);
    }
}

void site_announce_teacher(const Site *site, const Teacher *teacher) {
    log_info("model: %s (%s%s), in %s%s", teacher->directory, teacher->config->architecture,
             teacher->checkpoint ? "" : ", random weights",
             number_type_name(site->layout.rules.on_gpu ? teacher->gpu_type : TYPE_FLOAT32),
             model_config_quantization_note(teacher->config));
    if (teacher->adapter) {
        log_info("LoRA adapter: %s, merged as the weights load", teacher->adapter_directory);
    }
}

Replica *site_open_replica(Worker *worker, const Teacher *teacher, const Options *options) {
    ReplicaOptions wanted = {
        .request = sizing_request(teacher, options, worker->options->layout->rules.on_gpu),
        .checkpoint = teacher->checkpoint,
        .adapter = teacher->adapter,
        .refill = options->refill,
        .share_prefixes = !options->no_prefix_sharing,
        .swap_bytes = options->swap_space < 0 ? PLANNED_SWAP : (int64_t)(options->swap_space * GIB),
        .longest_answer = options->task == TASK_SCORE ? 0 : options->generation.max_tokens};
    Error error;
    Replica *replica = worker_open(worker, &error) ? replica_create(worker, &wanted, &error) : NULL;
    if (!replica) {
        supervisor_fail(EXIT_REFUSED, worker->name, &error);
    }
    if (worker->index == 0) {
        Buffer text = {0};
        memory_plan_describe(replica_plan(replica), &text);
        int64_t swap_bytes =
            replica_scheduling(replica)->swap_blocks * replica_plan(replica)->state.block_bytes;
        if (swap_bytes > 0) {
            buffer_printf(&text, "; %s of swap space on the host", readable_bytes(swap_bytes).text);
        }
        log_info("memory of each worker%s: %s", worker->stages ? " of the last stage" : "",
                 text.data);
        buffer_free(&text);
    }
    return replica;
}
