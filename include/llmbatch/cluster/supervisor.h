/* Keeps a job's ranks alive together or ends them together.
 *
 * Each rank's main thread reports to rank 0 several times a second and does nothing else. Rank 0
 * gives the one verdict: the work's own result, the first failure, a signal, or a stall. After any
 * but the first, the ranks exit without unwinding their threads. That is safe because a part
 * appears whole or not at all, and it means that no wait anywhere needs a way to be cancelled. */
#ifndef LLMBATCH_CLUSTER_SUPERVISOR_H
#define LLMBATCH_CLUSTER_SUPERVISOR_H

#include "llmbatch/base/error.h"

enum { GAUGE_COUNT = 32 };

typedef struct {
    double timeout;   /* seconds */
    ExitCode refusal; /* of a failure before any work */
    void *context;
    /* Runs in its own thread on every rank. Rank 0's result is the exit code, and must not come
     * before the other ranks are done with it. */
    ExitCode (*work)(void *context);
    /* The rest is called from the main thread and may be NULL. */
    void (*read_gauges)(void *context, double *gauges);     /* this rank's */
    void (*show_gauges)(void *context, const double *sums); /* on rank 0 */
    /* For work that has no parts and no end of its own. On rank 0, again and again once any rank
     * has got TERM or USR1. True: the work will end by itself, so the signal is no verdict. */
    bool (*wind_down)(void *context);
    /* Before an exit that leaves the work unfinished. `cause` is empty except on one rank. */
    void (*abandon)(void *context, const char *cause);
} SupervisedJob;

/* Collective; from main(), once. Starts and stops MPI; handles TERM, INT, USR1, ALRM and BUS. */
ExitCode supervise(const SupervisedJob *job);

/* From any thread of the work. The first failure is printed, once, and ends every rank. `place`
 * names the thread's device, or is empty. EXIT_REFUSED stands for the job's `refusal`. */
NO_RETURN void supervisor_fail(ExitCode code, const char *place, const Error *error);

/* The same with EXIT_REFUSED, for a cause that has nothing to do with the rank that found it. */
NO_RETURN void supervisor_refuse(const Error *error);

/* Collective, for one thread of each rank. Returns only if every rank is `ok`; otherwise the job is
 * refused with the error of the first that is not. */
void supervisor_agree(bool ok, const Error *error);

#endif
