#include "llmbatch/cluster/world.h"

#include <limits.h>
#include <mpi.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/launch.h"
#include "transfer.h"

#ifdef OPEN_MPI
static const bool is_open_mpi = true;
#else
static const bool is_open_mpi = false;
#endif

/* MPI counts in int, so longer data goes in pieces. */
static const size_t piece_bytes = 1 * GIB;

typedef struct {
    MPI_Request request;
    void *data;
} Posted;

typedef char HostName[HOST_NAME_MAX + 1];

static pthread_mutex_t mpi_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    int rank, size;
    HostName *hosts;
    ARRAY(Posted) posted;
} world = {.size = 1};

/* Call it without the lock: dying sends messages. */
static void check(int code, const char *call) {
    if (code != MPI_SUCCESS) {
        char text[MPI_MAX_ERROR_STRING];
        int length = 0;
        mutex_lock(&mpi_lock);
        bool known = MPI_Error_string(code, text, &length) == MPI_SUCCESS;
        mutex_unlock(&mpi_lock);
        die("%s failed: %s", call, known ? text : "unknown error");
    }
}

#define LOCKED_MPI(function, ...)                                                                  \
    do {                                                                                           \
        mutex_lock(&mpi_lock);                                                                     \
        int code = function(__VA_ARGS__);                                                          \
        mutex_unlock(&mpi_lock);                                                                   \
        check(code, #function);                                                                    \
    } while (0)

/* MPI never frees some of what its start takes, and a leak check cannot tell whose that is once
 * MPI's plug-ins are unloaded. */
static int init_mpi(int wanted, int *granted) {
#ifdef __SANITIZE_ADDRESS__
    __lsan_disable();
#endif
    int code = MPI_Init_thread(NULL, NULL, wanted, granted);
#ifdef __SANITIZE_ADDRESS__
    __lsan_enable();
#endif
    return code;
}

bool world_start(Error *error) {
    if (!launch_prepare(is_open_mpi, error)) {
        return false;
    }
    /* SERIALIZED is enough. But asked for that, Open MPI before 4.1.7 and 5.0.4 tells UCX that only
     * one thread calls it, and UCX then omits the flushes that keep InfiniBand sends intact. */
    int granted = 0;
    if (init_mpi(MPI_THREAD_MULTIPLE, &granted) != MPI_SUCCESS) {
        return FAIL(error, "MPI did not start");
    }
    if (granted < MPI_THREAD_SERIALIZED) {
        return FAIL(error, "this MPI library lacks MPI_THREAD_SERIALIZED; load one with threads");
    }
    LOCKED_MPI(MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    LOCKED_MPI(MPI_Comm_rank, MPI_COMM_WORLD, &world.rank);
    LOCKED_MPI(MPI_Comm_size, MPI_COMM_WORLD, &world.size);
    HostName host = "";
    REQUIRE(gethostname(host, sizeof host - 1) == 0);
    world.hosts = world_all_gather(host, sizeof host);
    return launch_check_size(world.size, error);
}

/* Frees the posted messages that have left, and says whether any remain. */
static bool reap_posted(void) {
    int code = MPI_SUCCESS;
    mutex_lock(&mpi_lock);
    for (size_t i = world.posted.count; i-- > 0 && code == MPI_SUCCESS;) {
        int done = 0;
        code = MPI_Test(&world.posted.items[i].request, &done, MPI_STATUS_IGNORE);
        if (done) {
            free(world.posted.items[i].data);
            world.posted.items[i] = world.posted.items[--world.posted.count];
        }
    }
    bool remain = world.posted.count > 0;
    mutex_unlock(&mpi_lock);
    check(code, "MPI_Test");
    return remain;
}

void world_stop(void) {
    for (double since = clock_seconds(); reap_posted() && clock_seconds() - since < 1;) {
        poll_pause(since);
    }
    mutex_lock(&mpi_lock); /* for good, which also keeps pending transfers' buffers alive */
    (void)MPI_Finalize();  /* the job's outcome is settled, and this cannot change it */
}

void world_abort(ExitCode code) {
    mutex_lock(&mpi_lock);
    (void)MPI_Abort(MPI_COMM_WORLD, (int)code);
    _exit((int)code);
}

int32_t world_rank(void) {
    return world.rank;
}

int32_t world_size(void) {
    return world.size;
}

const char *world_host(int32_t rank) {
    return world.hosts[rank];
}

static void await(MPI_Request *requests, size_t count) {
    for (double since = clock_seconds();; poll_pause(since)) {
        int done = 0;
        LOCKED_MPI(MPI_Testall, (int)count, requests, &done, MPI_STATUSES_IGNORE);
        if (done) {
            return;
        }
    }
}

void world_transfer(const Transfer *transfers, size_t count) {
    size_t pieces = 0;
    for (size_t i = 0; i < count; i++) {
        pieces += transfers[i].size / piece_bytes + 1;
    }
    MPI_Request *requests = NEW_ARRAY(MPI_Request, pieces);
    MPI_Request *request = requests;
    for (const Transfer *next = transfers; next < transfers + count; next++) {
        for (size_t at = 0; at < next->size; at += piece_bytes, request++) {
            int size = (int)MIN(piece_bytes, next->size - at);
            if (next->from) {
                LOCKED_MPI(MPI_Isend, (const char *)next->from + at, size, MPI_BYTE, next->rank,
                           next->channel, MPI_COMM_WORLD, request);
            } else {
                LOCKED_MPI(MPI_Irecv, (char *)next->to + at, size, MPI_BYTE, next->rank,
                           next->channel, MPI_COMM_WORLD, request);
            }
        }
    }
    PulseState before = pulse_enter(PULSE_EXCHANGING);
    if (before == PULSE_RESTING) {
        pulse_enter(before);
    }
    await(requests, (size_t)(request - requests));
    pulse_enter(before);
    free(requests);
}

/* A message ends with its first piece that is not full. */
void world_send(int32_t rank, int channel, const void *data, size_t size) {
    PulseState before = pulse_enter(PULSE_RESTING);
    for (size_t at = 0; at <= size; at += piece_bytes) {
        MPI_Request request;
        LOCKED_MPI(MPI_Isend, size > 0 ? (const char *)data + at : "",
                   (int)MIN(piece_bytes, size - at), MPI_BYTE, rank, channel, MPI_COMM_WORLD,
                   &request);
        await(&request, 1);
    }
    pulse_enter(before);
}

void world_post(int32_t rank, int channel, const void *data, size_t size) {
    REQUIRE(size < piece_bytes);
    Posted posted = {.data = duplicate(data, size)};
    LOCKED_MPI(MPI_Isend, posted.data, (int)size, MPI_BYTE, rank, channel, MPI_COMM_WORLD,
               &posted.request);
    mutex_lock(&mpi_lock);
    ARRAY_PUSH(&world.posted, posted);
    mutex_unlock(&mpi_lock);
    (void)reap_posted();
}

int32_t world_try_receive(int32_t rank, int channel, Buffer *message) {
    int source = rank == ANY_RANK ? MPI_ANY_SOURCE : rank;
    int found = 0;
    MPI_Status status;
    LOCKED_MPI(MPI_Iprobe, source, channel, MPI_COMM_WORLD, &found, &status);
    if (!found) {
        return ANY_RANK;
    }
    source = status.MPI_SOURCE;
    buffer_truncate(message, 0);
    for (;;) {
        int size = 0;
        MPI_Request request;
        LOCKED_MPI(MPI_Get_count, &status, MPI_BYTE, &size);
        char *piece = buffer_extend(message, (size_t)size);
        LOCKED_MPI(MPI_Irecv, piece, size, MPI_BYTE, source, channel, MPI_COMM_WORLD, &request);
        await(&request, 1);
        if ((size_t)size < piece_bytes) {
            return source;
        }
        found = 0;
        for (double since = clock_seconds(); !found; poll_pause(since)) {
            LOCKED_MPI(MPI_Iprobe, source, channel, MPI_COMM_WORLD, &found, &status);
        }
    }
}

int32_t world_receive(int32_t rank, int channel, Buffer *message) {
    PulseState before = pulse_enter(PULSE_RESTING);
    for (double since = clock_seconds();; poll_pause(since)) {
        int32_t sender = world_try_receive(rank, channel, message);
        if (sender != ANY_RANK) {
            pulse_enter(before);
            return sender;
        }
    }
}

void world_broadcast(Buffer *message) {
    if (world.rank != 0) {
        (void)world_receive(0, CHANNEL_SETUP, message);
        return;
    }
    for (int32_t rank = 1; rank < world.size; rank++) {
        world_send(rank, CHANNEL_SETUP, message->data, message->size);
    }
}

void *world_all_gather(const void *mine, size_t size) {
    Buffer all = {0};
    if (world.rank == 0) {
        Buffer theirs = {0};
        buffer_append(&all, mine, size);
        for (int32_t rank = 1; rank < world.size; rank++) {
            (void)world_receive(rank, CHANNEL_SETUP, &theirs);
            buffer_append_text(&all, buffer_text(&theirs));
        }
        buffer_free(&theirs);
    } else {
        world_send(0, CHANNEL_SETUP, mine, size);
    }
    world_broadcast(&all);
    if (all.size != size * (size_t)world.size) {
        die("the ranks run different builds of llmbatch");
    }
    return all.data;
}
