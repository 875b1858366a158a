/* A job's start-up checks without the job, the bandwidth of each replica's links, and with a model
 * a survey of the layouts. */
#include <stdio.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/network.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/job.h"
#include "llmbatch/job/site.h"
#include "llmbatch/store/folder.h"
#include "survey.h"

/* A full step of an 8B model on a GPU, and of a small one on the CPU. */
static const int64_t gpu_message_bytes = 64 * MIB;
static const int64_t cpu_message_bytes = 4 * MIB;

typedef struct {
    int64_t free_bytes;
    double all_reduce_seconds; /* 0 for a replica of one */
    char graph_obstacle[256];
} Finding;

typedef struct {
    Finding workers[MAX_WORKERS_PER_RANK];
    char network[512];
} RankFindings;

typedef struct {
    const Options *options;
    Site site;
    ReplicaSize size;
    int64_t message_bytes;
    RankFindings here;
    Survey survey; /* all zeros without a model */
} Doctor;

/* Collective. Every rank must be able to write there, and to see what rank 0 makes. */
static void check_output(const Options *options) {
    Error error;
    /* Of a folder that is not there yet, so that the check creates nothing. */
    char *folder = path_nearest_existing(options->output ? options->output : ".", &error);
    supervisor_agree(folder && folder_probe(folder, &error), &error);
    Buffer name = {0};
    buffer_printf(&name, ".llmbatch-doctor-%s-%jd", world_host(0), (intmax_t)getpid());
    world_broadcast(&name);
    char *marker = path_join(folder, name.data);
    supervisor_agree(world_rank() != 0 || make_directories(marker, &error), &error);
    bool ok = site_await_shared_file(options, marker, &error);
    supervisor_agree(true, NULL);
    if (world_rank() == 0 && rmdir(marker) != 0) {
        ok = FAIL_ERRNO(&error, "cannot remove %s", marker);
    }
    supervisor_agree(ok, &error);
    free(marker);
    buffer_free(&name);
    free(folder);
}

static bool time_links(void *context, Worker *worker, Error *error) {
    Doctor *doctor = context;
    double *seconds = &doctor->here.workers[worker->place->address.worker].all_reduce_seconds;
    pulse_activity("timing an all-reduce");
    return doctor->site.backend->time_all_reduce(worker->device, doctor->message_bytes, seconds,
                                                 error);
}

static void examine(void *context, Worker *worker) {
    Error error;
    if (!worker_open(worker, &error)) {
        supervisor_fail(EXIT_REFUSED, worker->name, &error);
    }
    Doctor *doctor = context;
    const Backend *backend = doctor->site.backend;
    Finding *finding = &doctor->here.workers[worker->place->address.worker];
    const char *obstacle = backend->graph_obstacle(worker->device);
    STRING_STORE(finding->graph_obstacle, obstacle ? obstacle : "");
    finding->free_bytes = backend->free_bytes(worker->device);
    if (worker->shards && !worker_take_turn(worker, time_links, doctor, &error)) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    worker_close(worker);
}

/* What each link carries, as nccl-tests reckon it, in GB/s. */
static double bus_bandwidth(const Doctor *doctor, const Finding *finding) {
    return (double)doctor->message_bytes * 2 * (doctor->size.shards - 1) / doctor->size.shards /
           finding->all_reduce_seconds / 1e9;
}

static json_t *lossy(const char *string) {
    return json_string_lossy(text_of(string));
}

static json_t *describe_worker(const Doctor *doctor, size_t index, const RankFindings *all) {
    const WorkerPlace *place = &doctor->site.layout.workers.items[index];
    const Finding *finding = &all[place->address.rank].workers[place->address.worker];
    json_t *worker = json_object();
    json_put(worker, "host", lossy(place->rank->host));
    json_put(worker, "rank", json_integer(place->address.rank));
    json_put(worker, "replica", json_integer((json_int_t)index / replica_workers(doctor->size)));
    json_put(worker, "device", json_integer(place->device->ordinal));
    json_put(worker, "name", lossy(place->device->name));
    json_put(worker, "uuid", lossy(place->device->uuid));
    json_put(worker, "memory_bytes", json_integer(place->device->memory_bytes));
    json_put(worker, "free_bytes", json_integer(finding->free_bytes));
    json_put(worker, "cpus", json_integer(place->threads));
    json_put(worker, "interfaces", lossy(all[place->address.rank].network));
    json_put(worker, "graph_obstacle",
             *finding->graph_obstacle ? lossy(finding->graph_obstacle) : json_null());
    json_put(worker, "all_reduce_gb_per_s",
             doctor->size.shards > 1 ? json_real(bus_bandwidth(doctor, finding)) : json_null());
    return worker;
}

static void print(Buffer *text) {
    if (puts(text->data) < 0 || fflush(stdout) != 0) {
        log_warning("cannot write to standard output");
    }
    buffer_free(text);
}

static void print_json(json_t *report) {
    Buffer text = {0};
    json_write(&text, report, JSON_INDENT(2) | JSON_REAL_PRECISION(4));
    json_decref(report);
    print(&text);
}

static void report_as_json(const Doctor *doctor, const RankFindings *all, Text advice) {
    json_t *workers = json_array();
    for (size_t i = 0; i < doctor->site.layout.workers.count; i++) {
        json_push(workers, describe_worker(doctor, i, all));
    }
    json_t *warnings = json_array();
    for (const char *line = advice.data; *line; line += strcspn(line, "\n") + 1) {
        json_push(warnings, json_string_lossy((Text){line, strcspn(line, "\n")}));
    }
    json_t *report = json_object();
    json_put(report, "ok", json_boolean(!doctor->survey.has_fault));
    if (doctor->survey.has_fault) {
        json_put(report, "fault", lossy(doctor->survey.fault.message));
    }
    json_put(report, "device", json_string(doctor->site.backend->name));
    json_put(report, "ranks", json_integer(world_size()));
    json_put(report, "nodes", json_integer(doctor->site.layout.host_count));
    json_put(report, "tensor_parallel_size", json_integer(doctor->size.shards));
    json_put(report, "pipeline_parallel_size", json_integer(doctor->size.stages));
    json_put(report, "workers", workers);
    json_put(report, "warnings", warnings);
    if (doctor->survey.count > 0) {
        json_put(report, "model", survey_as_json(&doctor->survey));
    }
    print_json(report);
}

static void report_as_text(const Doctor *doctor, const RankFindings *all) {
    const Layout *layout = &doctor->site.layout;
    Buffer text = {0};
    for (size_t i = 0; i < layout->workers.count; i++) {
        const WorkerPlace *place = &layout->workers.items[i];
        const Finding *finding = &all[place->address.rank].workers[place->address.worker];
        if (i == 0 || strcmp(place->rank->host, place[-1].rank->host) != 0) {
            buffer_printf(&text, "%s: %s\n", place->rank->host, all[place->address.rank].network);
        }
        buffer_printf(&text, "  rank %d, ", place->address.rank);
        layout_describe_worker(layout, place, &text);
        buffer_printf(&text, ": %s of %s free, %d CPU%s", readable_bytes(finding->free_bytes).text,
                      readable_bytes(place->device->memory_bytes).text, place->threads,
                      plural(place->threads));
        if (doctor->size.shards > 1) {
            buffer_printf(&text, ", all-reduce at %.3g GB/s", bus_bandwidth(doctor, finding));
        }
        buffer_printf(&text, "\n");
    }
    if (doctor->survey.count > 0) {
        survey_describe(&doctor->survey, &text);
    }
    buffer_printf(&text, "%s",
                  doctor->survey.has_fault
                      ? "The values differ where they should not."
                      : "No fault in the devices, drivers, links or output folder.");
    print(&text);
}

/* Collective. NULL without --model. */
static Teacher *meet_teacher(const Doctor *doctor) {
    if (!doctor->options->model) {
        return NULL;
    }
    pulse_activity("reading the model's files");
    Error error;
    Teacher *teacher = teacher_load(doctor->options, NEED_WEIGHTS, &error);
    supervisor_agree(teacher && site_check_kernels(&doctor->site, teacher, doctor->options, &error),
                     &error);
    return teacher;
}

static ExitCode run_checks(void *context) {
    Doctor *doctor = context;
    const Options *options = doctor->options;
    const Layout *layout = &doctor->site.layout;
    Error error;
    site_check_options(options);
    check_output(options);
    site_discover(options, &doctor->site);
    Teacher *teacher = meet_teacher(doctor);
    /* One replica of all the workers tries every link. */
    doctor->size = (ReplicaSize){(int32_t)layout->workers.count, 1};
    if (options->tensor_parallel_size > 0 || options->pipeline_parallel_size > 0 ||
        !layout_check_replicas(layout, doctor->size, &error)) {
        doctor->size = (ReplicaSize){(int32_t)MAX(options->tensor_parallel_size, 1),
                                     (int32_t)MAX(options->pipeline_parallel_size, 1)};
    }
    supervisor_agree(layout_check_replicas(layout, doctor->size, &error), &error);
    Buffer advice = {0};
    if (world_rank() == 0) {
        site_announce(&doctor->site, doctor->size, &advice);
    }
    doctor->message_bytes = layout->rules.on_gpu ? gpu_message_bytes : cpu_message_bytes;
    CrewOptions crew = site_crew_options(&doctor->site, options, doctor->size,
                                         layout->rules.on_gpu ? TYPE_BFLOAT16 : TYPE_FLOAT32);
    crew_run(&crew, examine, doctor);

    Buffer network = {0};
    network_describe(&network);
    STRING_STORE(doctor->here.network, network.data);
    buffer_free(&network);
    RankFindings *all = world_all_gather(&doctor->here, sizeof doctor->here);
    if (teacher) {
        doctor->survey = survey_take(&doctor->site, teacher, options);
        teacher_free(teacher);
    }
    if (world_rank() == 0 && options->json) {
        report_as_json(doctor, all, buffer_text(&advice));
    } else if (world_rank() == 0) {
        report_as_text(doctor, all);
    }
    free(all);
    buffer_free(&advice);
    site_free(&doctor->site);
    if (doctor->survey.has_fault && world_rank() == 0) {
        log_error("%s", doctor->survey.fault.message);
    }
    return doctor->survey.has_fault ? EXIT_FAILED : EXIT_DONE;
}

static void abandon(void *context, const char *cause) {
    const Doctor *doctor = context;
    if (*cause && doctor->options->json) {
        json_t *report = json_object();
        json_put(report, "ok", json_false());
        json_put(report, "fault", lossy(cause));
        print_json(report);
    }
    folder_abandon_drafts();
    crew_abort();
}

ExitCode job_doctor(const Options *options) {
    Doctor doctor = {.options = options};
    site_prepare_environment(options);
    SupervisedJob job = {.timeout = options->timeout,
                         .refusal = EXIT_FAILED,
                         .context = &doctor,
                         .work = run_checks,
                         .abandon = abandon};
    return supervise(&job);
}
