/* Signs of life from a job's threads, so that a stall can be traced to the one that caused it.
 *
 * A thread that has called pulse_start() must beat within the job's time limit, except while it
 * rests. In any other thread the calls do nothing. */
#ifndef LLMBATCH_BASE_PULSE_H
#define LLMBATCH_BASE_PULSE_H

#include "llmbatch/base/common.h"

typedef enum {
    PULSE_WORKING,
    PULSE_EXCHANGING, /* in a collective: a stall here is more likely a peer's */
    PULSE_RESTING,    /* waiting for another watched thread, for as long as that takes */
} PulseState;

/* `place` names the thread's device for users, or is empty. Both are copied. */
void pulse_start(const char *place, const char *activity);
void pulse_stop(void);

void pulse_beat(void);

/* Beats, and says what the thread does from now on, such as "loading weights". */
void pulse_activity(const char *activity);

/* Returns the state before. Leaving a rest is a beat. */
PulseState pulse_enter(PulseState state);

typedef struct {
    double seconds; /* since its last beat */
    bool exchanging;
    char place[128], activity[64];
} Stall;

/* Whether `a` is the likelier cause of a stall that has lasted `limit` seconds. */
bool stall_is_worse(const Stall *a, const Stall *b, double limit);

/* For the one watching thread: lets `elapsed` seconds pass, and returns this process's worst stall.
 * `longest` gets the seconds of the longest, which may be another. */
Stall pulse_watch(double elapsed, double limit, double *longest);

#endif
