/* Threads, locks and the clock. A failure of any of them ends the process through die(). */
#ifndef LLMBATCH_BASE_THREAD_H
#define LLMBATCH_BASE_THREAD_H

#include <pthread.h>

#include "llmbatch/base/common.h"

/* `name` shows in top and in debuggers, and has at most 15 bytes. */
pthread_t thread_start(const char *name, void *(*run)(void *), void *argument);
void thread_join(pthread_t thread);
/* False if the thread is still running after that long. */
bool thread_join_within(pthread_t thread, double seconds);

/* Both are set up by their PTHREAD_*_INITIALIZER and need no release. */
void mutex_lock(pthread_mutex_t *mutex);
void mutex_unlock(pthread_mutex_t *mutex);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);
void condition_wake_all(pthread_cond_t *condition);

/* The CPUs that this process may run on. */
int usable_cpu_count(void);
int first_usable_cpu(void);

/* Monotonic. */
double clock_seconds(void);
void sleep_seconds(double seconds);

/* One pause in a polling loop that began at `since`. It yields at first and then sleeps for a
 * small share of the time waited, so a short wait stays short and a long one takes no core. */
void poll_pause(double since);

#endif
