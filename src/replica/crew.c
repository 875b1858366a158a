/* A rank's worker threads, their barriers, and the life of each one's device. */
#include "llmbatch/replica/crew.h"

#include <stdatomic.h>

#include "connect.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "meeting.h"

struct Crew {
    WorkerMain *run;
    void *context;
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
    worker->options->backend->abort(worker->device);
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

void worker_meet_neighbours(Worker *worker) {
    PulseState before = pulse_enter(PULSE_RESTING);
    meet_in_rank(worker->crew);
    (void)group_minimum(worker->replica, 0);
    pulse_enter(before);
}

void worker_meet_all(Worker *worker) {
    PulseState before = pulse_enter(PULSE_RESTING);
    meet_in_rank(worker->crew);
    if (worker->place->address.worker == 0) {
        bool is_here = true;
        free(world_all_gather(&is_here, sizeof is_here));
    }
    meet_in_rank(worker->crew);
    pulse_enter(before);
}

bool worker_take_turn(Worker *worker, WorkerTask *task, void *context, Error *error) {
    if (!worker->replica) {
        return task(context, worker, error);
    }
    Crew *crew = worker->crew;
    PulseState before = pulse_enter(PULSE_RESTING);
    for (int32_t replica = crew->first_replica; replica <= crew->last_replica; replica++) {
        if (replica == worker->index / replica_workers(worker->options->size)) {
            /* Its members in another rank may have had more turns to wait for. */
            (void)group_minimum(worker->replica, 0);
            pulse_enter(before);
            if (!task(context, worker, error)) {
                return false;
            }
            pulse_enter(PULSE_RESTING);
        }
        meet_in_rank(crew);
    }
    pulse_enter(before);
    return true;
}

bool worker_open(Worker *worker, Error *error) {
    DeviceOptions options = {.ordinal = worker->place->device->ordinal,
                             .threads = worker->threads,
                             .activation_type = worker->options->activation_type,
                             .use_graphs = connect_allows_graphs(worker),
                             .node_shards = connect_node_shards(worker)};
    worker->device = worker->options->backend->open(&options, error);
    if (!worker->device) {
        return false;
    }
    set_open(worker, true);
    connect_groups(worker);
    /* So that a busy device is what gets named, and not the peers that could not reach it. */
    worker_meet_all(worker);
    if (!worker_take_turn(worker, connect_device, NULL, error)) {
        return false;
    }
    worker_meet_all(worker);
    return true;
}

void worker_close(Worker *worker) {
    /* Freeing device memory can wait for kernels of another worker on the same GPU. */
    worker_meet_neighbours(worker);
    pulse_activity("closing its device");
    set_open(worker, false);
    worker->options->backend->close(worker->device);
    group_free(worker->replica);
    group_free(worker->shards);
    group_free(worker->stages);
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    Buffer name = {0};
    layout_describe_worker(worker->options->layout, worker->place, &name);
    worker->name = name.data;
    pulse_start(worker->name, "opening its device");
    worker->crew->run(worker->crew->context, worker);
    pulse_stop();
    buffer_free(&name);
    return NULL;
}

void crew_run(const CrewOptions *options, WorkerMain *run, void *context) {
    const Layout *layout = options->layout;
    Crew crew = {.run = run, .context = context};
    Worker workers[MAX_WORKERS_PER_RANK];
    pthread_t threads[MAX_WORKERS_PER_RANK];
    unsigned count = 0;
    for (size_t i = 0; i < layout->workers.count; i++) {
        const WorkerPlace *place = &layout->workers.items[i];
        if (place->address.rank == world_rank()) {
            workers[count++] =
                (Worker){.crew = &crew,
                         .options = options,
                         .place = place,
                         .index = (int32_t)i,
                         .threads = options->threads > 0 ? options->threads : place->threads};
        }
    }
    REQUIRE(count > 0);
    crew.first_replica = workers[0].index / replica_workers(options->size);
    crew.last_replica = workers[count - 1].index / replica_workers(options->size);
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
