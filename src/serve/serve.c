/* A server from start to end. All that can refuse it comes before the first weight is read. */
#include "llmbatch/serve/serve.h"

#include <ctype.h>
#include <malloc.h>

#include "front.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/site.h"
#include "llmbatch/job/sizing.h"

/* Left to itself, malloc raises this, and then each of its arenas keeps the most scores that it has
 * ever held. */
enum { MAPPED_ALLOCATION_BYTES = 256 * KIB };

/* One rank's view, which its threads share. */
typedef struct {
    Options options;
    Teacher *teacher;
    Site site;
    ReplicaSize size;
    Front front; /* on rank 0 */
} Server;

static bool check_options(const Options *options, Error *error) {
    for (const char *at = options->api_key; at && *at; at++) {
        if (!isgraph((unsigned char)*at)) {
            return FAIL(error,
                        "the key must be ASCII without spaces or line ends, as HTTP carries it");
        }
    }
    return http_check_built(error) &&
           (options->logprobs > 0 ||
            FAIL(error, "a server gives the best K entries, so it needs --logprobs K, not 'all'"));
}

static uint64_t hash_model(const Teacher *teacher) {
    uint64_t parts[] = {json_hash(0, teacher->config->source),
                        teacher->checkpoint ? checkpoint_hash(teacher->checkpoint) : 0,
                        teacher->adapter ? adapter_hash(teacher->adapter) : 0,
                        teacher->config->has_fp8_weights, teacher->config->has_fp8_cache};
    return hash_more(0, (Text){(const char *)parts, sizeof parts});
}

/* Collective. Returns the model's hash. */
static uint64_t meet_teacher(Server *server) {
    pulse_activity("reading the model's files");
    Error error;
    server->teacher = teacher_load(&server->options, NEED_WEIGHTS, &error);
    supervisor_agree(server->teacher != NULL, &error);
    REQUIRE(server->teacher);
    uint64_t hash = hash_model(server->teacher);
    uint64_t *all = world_all_gather(&hash, sizeof hash);
    bool is_same = all[0] == hash;
    free(all);
    supervisor_agree(is_same || FAIL(&error, "it was given another model than rank 0"), &error);
    return hash;
}

static bool choose_size(Server *server, Error *error) {
    const Layout *layout = &server->site.layout;
    PlanRequest request = sizing_request(server->teacher, &server->options, layout->rules.on_gpu);
    JobOutline outline = {.request = &request, .layout = layout, .shares = 1};
    return site_check_kernels(&server->site, server->teacher, &server->options, error) &&
           sharding_choose(&outline, 0, &server->size, error);
}

/* Collective. */
static void set_up(Server *server) {
    const Options *options = &server->options;
    Error error;
    site_check_options(options);
    supervisor_agree(check_options(options, &error), &error);
    uint64_t model_hash = meet_teacher(server);
    site_discover(options, &server->site);
    supervisor_agree(choose_size(server, &error), &error);
    if (world_rank() != 0) {
        return;
    }
    if (!front_open(&server->front, options, server->teacher, model_hash, &server->site.layout,
                    replica_workers(server->size), &error)) {
        supervisor_refuse(&error);
    }
    site_announce_teacher(&server->site, server->teacher);
    Buffer advice = {0};
    site_announce(&server->site, server->size, &advice);
    buffer_free(&advice);
}

static bool lead(const Server *server, const Worker *worker, Replica *replica, Error *error) {
    if (world_rank() == 0) {
        Router *router = server->front.service.router;
        int32_t index = worker->index / replica_workers(server->size);
        router_enlist(router, index, scorer_limits(replica));
        return scorer_run(replica, router_queues(router, index), error);
    }
    RowQueues queues;
    Relay *relay = relay_to_router(worker->place->address, scorer_limits(replica), &queues);
    if (!scorer_run(replica, queues, error)) {
        return false;
    }
    queue_close(queues.scored);
    relay_finish(relay);
    return true;
}

static void run_worker(void *context, Worker *worker) {
    const Server *server = context;
    Replica *replica = site_open_replica(worker, server->teacher, &server->options);
    Error error;
    if (!replica_load(replica, &error) ||
        !(replica_is_leader(replica) ? lead(server, worker, replica, &error)
                                     : replica_follow(replica, &error))) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    replica_free(replica);
    worker_close(worker);
}

static ExitCode run_server(void *context) {
    Server *server = context;
    set_up(server);
    PlanRequest request =
        sizing_request(server->teacher, &server->options, server->site.layout.rules.on_gpu);
    CrewOptions crew =
        site_crew_options(&server->site, &server->options, server->size, request.activation_type);
    crew_run(&crew, run_worker, server);
    if (world_rank() == 0) {
        front_close(&server->front);
    }
    supervisor_agree(true, NULL); /* rank 0 must be the last to end */
    site_free(&server->site);
    teacher_free(server->teacher);
    return EXIT_DONE;
}

static bool wind_down(void *context) {
    return front_wind_down(&((Server *)context)->front);
}

static void abandon(void *context, const char *cause) {
    (void)context;
    (void)cause;
    crew_abort();
}

ExitCode serve_run(const Options *options) {
    Server server = {.options = *options};
    server.options.task = TASK_SCORE;
    server.options.refill = true;
    (void)mallopt(M_MMAP_THRESHOLD, MAPPED_ALLOCATION_BYTES); /* other allocators lack it */
    site_prepare_environment(options);
    SupervisedJob job = {.timeout = options->timeout,
                         .refusal = EXIT_REFUSED,
                         .context = &server,
                         .work = run_server,
                         .wind_down = wind_down,
                         .abandon = abandon};
    return supervise(&job);
}
