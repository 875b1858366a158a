#include "crew.h"

#include <math.h>
#include <stdatomic.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/cluster/supervisor.h"

struct Crew {
    const CrewOrders *orders;
    pthread_barrier_t barrier;
    int32_t first_replica, last_replica; /* that this rank has workers of */
};

/* The devices that an abort must reach. It keeps the lock, so that none closes under it. */
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static Worker *open_workers[MAX_WORKERS_PER_RANK];
static atomic_int aborts_under_way;
static const double abort_seconds = 1.5;

static void set_open(Worker *worker, bool is_open) {
    mutex_lock(&open_lock);
    open_workers[worker->place->address.worker] = is_open ? worker : NULL;
    mutex_unlock(&open_lock);
}

static void *abort_device(void *argument) {
    const Worker *worker = argument;
    worker->crew->orders->site->backend->abort(worker->device);
    atomic_fetch_sub(&aborts_under_way, 1);
    return NULL;
}

/* Each in a thread that nobody joins. NCCL releases the peers at once, but then waits for the
 * graphs that it is in to be destroyed, which only the exit will do. */
void crew_abort(void) {
    mutex_lock(&open_lock);
    for (size_t i = 0; i < COUNT_OF(open_workers); i++) {
        if (open_workers[i]) {
            atomic_fetch_add(&aborts_under_way, 1);
            REQUIRE(pthread_detach(thread_start("abort", abort_device, open_workers[i])) == 0);
        }
    }
    for (double since = clock_seconds();
         atomic_load(&aborts_under_way) > 0 && clock_seconds() - since < abort_seconds;) {
        poll_pause(since);
    }
}

static void meet_in_rank(Crew *crew) {
    int result = pthread_barrier_wait(&crew->barrier);
    REQUIRE(result == 0 || result == PTHREAD_BARRIER_SERIAL_THREAD);
}

void crew_meet_neighbours(Worker *worker) {
    PulseState before = pulse_enter(PULSE_RESTING);
    meet_in_rank(worker->crew);
    (void)group_minimum(worker->group, 0);
    pulse_enter(before);
}

void crew_meet(Worker *worker) {
    PulseState before = pulse_enter(PULSE_RESTING);
    meet_in_rank(worker->crew);
    if (worker->place->address.worker == 0) {
        supervisor_agree(true, NULL);
    }
    meet_in_rank(worker->crew);
    pulse_enter(before);
}

void crew_take_turns(Worker *worker, WorkerTask *task, void *context) {
    Crew *crew = worker->crew;
    if (!worker->group) {
        task(context, worker);
        return;
    }
    PulseState before = pulse_enter(PULSE_RESTING);
    for (int32_t replica = crew->first_replica; replica <= crew->last_replica; replica++) {
        if (replica == worker->index / crew->orders->shards) {
            /* Its members in another rank may have had more turns to wait for. */
            (void)group_minimum(worker->group, 0);
            pulse_enter(before);
            task(context, worker);
            pulse_enter(PULSE_RESTING);
        }
        meet_in_rank(crew);
    }
    pulse_enter(before);
}

static Group *join_replica(const CrewOrders *orders, int32_t index) {
    int32_t shard = index % orders->shards;
    WorkerAddress *members = NEW_ARRAY(WorkerAddress, orders->shards);
    for (int32_t i = 0; i < orders->shards; i++) {
        members[i] = orders->site->layout.workers.items[index - shard + i].address;
    }
    Group *group = group_create(members, orders->shards, shard);
    free(members);
    return group;
}

NO_RETURN static void refuse_links(const Worker *worker, const Error *cause) {
    Buffer network = {0};
    launch_describe_network(&network);
    Error error;
    error_set(
        &error,
        "replica %d could not connect: %s. This host's interfaces are: %s. If the nodes reach "
        "each other through only some, name those in NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO "
        "shows which it chose",
        worker->index / worker->crew->orders->shards, cause->message, network.data);
    buffer_free(&network);
    supervisor_fail(EXIT_REFUSED, worker->name, &error);
}

static void connect_device(void *context, Worker *worker) {
    (void)context;
    const CrewOrders *orders = worker->crew->orders;
    const Backend *backend = orders->site->backend;
    /* Before the supervisor's limit, because this message says more. */
    double timeout = orders->options->timeout;
    double seconds = fmax(timeout / 5, fmin(timeout * 0.8, 120));
    pulse_activity("connecting to its replica");
    Error error;
    if (!backend->connect(worker->device, worker->group, seconds, &error)) {
        if (!worker->group) {
            supervisor_fail(EXIT_REFUSED, worker->name, &error);
        }
        refuse_links(worker, &error);
    }
    const char *obstacle = backend->graph_obstacle(worker->device);
    if (obstacle && group_index(worker->group) == 0) {
        log_warning("replica %d runs without CUDA graphs: %s", worker->index / orders->shards,
                    obstacle);
    }
}

static bool choose_graphs(const Worker *worker) {
    const CrewOrders *orders = worker->crew->orders;
    if (orders->options->enforce_eager) {
        return false;
    }
    bool is_safe = layout_is_safe_for_graphs(&orders->site->layout, orders->shards);
    if (!is_safe && worker->index == 0) {
        log_info("shards run without CUDA graphs, which NCCL does not advise where a rank has "
                 "several GPUs. A rank for each GPU (--ntasks-per-node) uses them, and speeds up "
                 "small batches");
    }
    return is_safe;
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    const CrewOrders *orders = worker->crew->orders;
    const Backend *backend = orders->site->backend;
    Buffer name = {0};
    layout_describe_worker(&orders->site->layout, worker->place, &name);
    worker->name = name.data;
    pulse_start(worker->name, "opening its device");

    DeviceOptions options = {.ordinal = worker->place->device->ordinal,
                             .threads = worker->threads,
                             .activation_type = orders->activation_type,
                             .use_graphs = choose_graphs(worker)};
    Error error;
    worker->device = backend->open(&options, &error);
    if (!worker->device) {
        supervisor_fail(EXIT_REFUSED, worker->name, &error);
    }
    set_open(worker, true);
    worker->group = join_replica(orders, worker->index);
    /* So that a busy device is what gets named, and not the peers that could not reach it. */
    crew_meet(worker);
    crew_take_turns(worker, connect_device, NULL);
    crew_meet(worker);

    orders->work(orders->context, worker);

    /* Freeing device memory can wait for kernels of another worker on the same GPU. */
    crew_meet_neighbours(worker);
    pulse_activity("closing its device");
    set_open(worker, false);
    backend->close(worker->device);
    group_free(worker->group);
    pulse_stop();
    buffer_free(&name);
    return NULL;
}

void crew_run(const CrewOrders *orders) {
    const Layout *layout = &orders->site->layout;
    Crew crew = {.orders = orders};
    Worker workers[MAX_WORKERS_PER_RANK];
    pthread_t threads[MAX_WORKERS_PER_RANK];
    unsigned count = 0;
    for (size_t i = 0; i < layout->workers.count; i++) {
        const WorkerPlace *place = &layout->workers.items[i];
        if (place->address.rank == world_rank()) {
            int64_t asked = orders->options->threads;
            workers[count++] = (Worker){.crew = &crew,
                                        .place = place,
                                        .index = (int32_t)i,
                                        .threads = asked > 0 ? (int32_t)asked : place->threads};
        }
    }
    REQUIRE(count > 0);
    crew.first_replica = workers[0].index / orders->shards;
    crew.last_replica = workers[count - 1].index / orders->shards;
    REQUIRE(pthread_barrier_init(&crew.barrier, NULL, count) == 0);
    PulseState before = pulse_enter(PULSE_RESTING);
    for (unsigned i = 0; i < count; i++) {
        threads[i] = thread_start("worker", run_worker, &workers[i]);
    }
    for (unsigned i = 0; i < count; i++) {
        thread_join(threads[i]);
    }
    pulse_enter(before);
    REQUIRE(pthread_barrier_destroy(&crew.barrier) == 0);
}
