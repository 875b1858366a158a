#include "llmbatch/base/thread.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <time.h>

#include "llmbatch/base/error.h"

/* Fixed, because the default follows `ulimit -s` and is only 2 MiB where that is unlimited. */
static const size_t stack_bytes = 8 * MIB;

pthread_t thread_start(const char *name, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    REQUIRE(pthread_attr_init(&attributes) == 0);
    REQUIRE(pthread_attr_setstacksize(&attributes, stack_bytes) == 0);
    /* For the libraries' threads too: NCCL's search of the topology can need more than 2 MiB. */
    REQUIRE(pthread_setattr_default_np(&attributes) == 0);
    pthread_t thread;
    errno = pthread_create(&thread, &attributes, run, argument);
    if (errno != 0) {
        Error error;
        error_set_errno(&error, "cannot start the thread '%s' (see ulimit -u)", name);
        die("%s", error.message);
    }
    REQUIRE(pthread_attr_destroy(&attributes) == 0);
    (void)pthread_setname_np(thread, name); /* fails if the thread has already ended */
    return thread;
}

void thread_join(pthread_t thread) {
    REQUIRE(pthread_join(thread, NULL) == 0);
}

bool thread_join_within(pthread_t thread, double seconds) {
    for (double since = clock_seconds(); clock_seconds() - since < seconds; poll_pause(since)) {
        int result = pthread_tryjoin_np(thread, NULL);
        if (result != EBUSY) {
            REQUIRE(result == 0);
            return true;
        }
    }
    return false;
}

void mutex_lock(pthread_mutex_t *mutex) {
    REQUIRE(pthread_mutex_lock(mutex) == 0);
}

void mutex_unlock(pthread_mutex_t *mutex) {
    REQUIRE(pthread_mutex_unlock(mutex) == 0);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex) {
    REQUIRE(pthread_cond_wait(condition, mutex) == 0);
}

void condition_wake_all(pthread_cond_t *condition) {
    REQUIRE(pthread_cond_broadcast(condition) == 0);
}

typedef struct {
    cpu_set_t sets[8]; /* room for 8,192 */
} CpuMask;

static CpuMask usable_cpus(void) {
    CpuMask mask;
    REQUIRE(sched_getaffinity(0, sizeof mask, mask.sets) == 0);
    return mask;
}

int usable_cpu_count(void) {
    CpuMask mask = usable_cpus();
    return CPU_COUNT_S(sizeof mask, mask.sets);
}

int first_usable_cpu(void) {
    CpuMask mask = usable_cpus();
    size_t cpu = 0;
    while (!CPU_ISSET_S(cpu, sizeof mask, mask.sets)) {
        cpu++;
    }
    return (int)cpu;
}

double clock_seconds(void) {
    struct timespec now;
    REQUIRE(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void sleep_seconds(double seconds) {
    double whole = floor(seconds);
    struct timespec left = {(time_t)whole, (long)((seconds - whole) * 1e9)};
    while (nanosleep(&left, &left) != 0) {
        REQUIRE(errno == EINTR);
    }
}

void poll_pause(double since) {
    double waited = clock_seconds() - since;
    if (waited < 300e-6) {
        REQUIRE(sched_yield() == 0);
    } else {
        sleep_seconds(fmin(waited / 16, 2e-3));
    }
}
