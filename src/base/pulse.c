#include "llmbatch/base/pulse.h"

#include <math.h>
#include <stdatomic.h>

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"

typedef struct Pulse {
    struct Pulse *next;
    atomic_bool has_beaten;
    atomic_int state;
    Stall stall;
} Pulse;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the list and the stalls */
static Pulse *pulses;
static _Thread_local Pulse *own;

void pulse_start(const char *place, const char *activity) {
    own = NEW(Pulse);
    STRING_STORE(own->stall.place, place);
    STRING_STORE(own->stall.activity, activity);
    mutex_lock(&lock);
    own->next = pulses;
    pulses = own;
    mutex_unlock(&lock);
}

void pulse_stop(void) {
    mutex_lock(&lock);
    for (Pulse **link = &pulses; *link; link = &(*link)->next) {
        if (*link == own) {
            *link = own->next;
            break;
        }
    }
    mutex_unlock(&lock);
    free(own);
    own = NULL;
}

void pulse_beat(void) {
    if (own) {
        atomic_store_explicit(&own->has_beaten, true, memory_order_relaxed);
    }
}

void pulse_activity(const char *activity) {
    if (own) {
        mutex_lock(&lock);
        STRING_STORE(own->stall.activity, activity);
        own->stall.seconds = 0;
        mutex_unlock(&lock);
    }
}

PulseState pulse_enter(PulseState state) {
    if (!own) {
        return PULSE_WORKING;
    }
    PulseState before = (PulseState)atomic_exchange(&own->state, (int)state);
    if (before == PULSE_RESTING) {
        pulse_beat();
    }
    return before;
}

static int suspicion(const Stall *stall, double limit) {
    return stall->seconds < limit / 2 ? 0 : stall->exchanging ? 1 : 2;
}

bool stall_is_worse(const Stall *a, const Stall *b, double limit) {
    int difference = suspicion(a, limit) - suspicion(b, limit);
    return difference != 0 ? difference > 0 : a->seconds > b->seconds;
}

Stall pulse_watch(double elapsed, double limit, double *longest) {
    Stall worst = {0};
    *longest = 0;
    mutex_lock(&lock);
    for (Pulse *pulse = pulses; pulse; pulse = pulse->next) {
        int state = atomic_load(&pulse->state);
        bool alive = atomic_exchange(&pulse->has_beaten, false) || state == PULSE_RESTING;
        pulse->stall.seconds = alive ? 0 : pulse->stall.seconds + elapsed;
        pulse->stall.exchanging = state == PULSE_EXCHANGING;
        *longest = fmax(*longest, pulse->stall.seconds);
        if (stall_is_worse(&pulse->stall, &worst, limit)) {
            worst = pulse->stall;
        }
    }
    mutex_unlock(&lock);
    return worst;
}
