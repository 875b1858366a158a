#include "llmbatch/cluster/supervisor.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/cluster/world.h"

static const double tick_seconds = 0.005;
/* A failure may be the echo of a rank's death, so it waits this long for the others' reports. */
static const double echo_seconds = 2;
static const double exit_seconds = 5; /* for an orderly end, before the process just exits */

/* What a rank tells rank 0. */
typedef struct {
    double gauges[GAUGE_COUNT];
    Stall stall;
    double longest_stall;
    int signal;
    ExitCode failure; /* EXIT_DONE: none. Then the message is not sent */
    Error error;
} Report;

typedef enum {
    VERDICT_NONE, /* a sign of life */
    VERDICT_FINISHED,
    VERDICT_ABANDON,
    VERDICT_ABORT, /* a rank does not answer, so only the launcher can end it */
} VerdictKind;

typedef struct {
    VerdictKind kind;
    ExitCode code;
} Verdict;

typedef struct {
    const SupervisedJob *job;
    double report_interval;
    double since_report;
    Buffer message;
    /* Rank 0 has one of each for every rank; the others, only the silence of rank 0. */
    Report *reports;
    double *silences;
    double since_failure;
    Error cause; /* of the verdict, on the rank that gave it */
    ExitCode result;
    atomic_bool work_is_done;
} Supervisor;

/* Process-wide, because signals and die() are. */
static atomic_bool is_supervising;
static atomic_int stop_signal;
static atomic_int deadline_code;
static _Atomic(const char *) deadline_message;
static atomic_bool failure_is_claimed;
static atomic_int failure_code;
static Error failure;
static Error bus_failure; /* worded beforehand, since a signal's handler cannot */
static _Thread_local bool is_main_thread;

static void note_signal(int number) {
    if (!atomic_load(&is_supervising)) {
        _exit(EXIT_STOPPED); /* MPI is still starting, and may wait for ever */
    }
    atomic_store(&stop_signal, number);
}

static void miss_deadline(int number) {
    (void)number;
    const char *message = atomic_load(&deadline_message);
    bool written = write(STDERR_FILENO, message, strlen(message)) >= 0;
    (void)written;
    _exit(atomic_load(&deadline_code));
}

/* For the calls that can hang outside the supervisor's sight. */
static void set_deadline(double seconds, ExitCode code, const char *message) {
    atomic_store(&deadline_code, (int)code);
    atomic_store(&deadline_message, message);
    alarm((unsigned)ceil(fmin(seconds, 1e9)));
}

static void handle(int number, void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    REQUIRE(sigaction(number, &action, NULL) == 0);
}

NO_RETURN static void await_exit(void) {
    pulse_enter(PULSE_RESTING);
    for (;;) {
        sleep_seconds(3600);
    }
}

NO_RETURN static void fail_with(ExitCode code, const Error *error) {
    if (!atomic_exchange(&failure_is_claimed, true)) {
        failure = *error;
        atomic_store(&failure_code, (int)code);
    }
    await_exit();
}

static void locate(Error *error, const char *place) {
    if (*place || world_size() > 1) {
        error_add_context(error, "rank %d on %s%s%s", world_rank(), world_host(world_rank()),
                          *place ? ", " : "", place);
    }
}

void supervisor_fail(ExitCode code, const char *place, const Error *error) {
    Error located = *error;
    locate(&located, place);
    fail_with(code, &located);
}

void supervisor_refuse(const Error *error) {
    fail_with(EXIT_REFUSED, error);
}

static void fail_fatally(const char *message) {
    if (is_main_thread) {
        return; /* nobody is left to report it, so die() exits by itself */
    }
    Error error;
    error_set(&error, "%s", message);
    supervisor_fail(EXIT_FAILED, "", &error);
}

#define BUS_FAILURE                                                                                \
    "a mapped file cannot be read (SIGBUS): the weights or an Arrow input were cut short or "      \
    "rewritten as they were read, or their file system failed, or /dev/shm is full"

/* The thread never goes on, and may hold a lock that the verdict needs: hence the deadline. */
static void fail_on_bus_error(int number) {
    (void)number;
    set_deadline(exit_seconds, EXIT_FAILED, "llmbatch: error: " BUS_FAILURE "\n");
    fail_with(EXIT_FAILED, &bus_failure);
}

static void catch_bus_errors(void) {
    error_set(&bus_failure, BUS_FAILURE);
    locate(&bus_failure, "");
    handle(SIGBUS, fail_on_bus_error);
}

void supervisor_agree(bool ok, const Error *error) {
    bool *all = world_all_gather(&ok, sizeof ok);
    int32_t failed = 0;
    int32_t first = 0;
    for (int32_t rank = world_size() - 1; rank >= 0; rank--) {
        failed += !all[rank];
        first = all[rank] ? first : rank;
    }
    free(all);
    if (failed == 0) {
        return;
    }
    if (world_rank() != first) {
        await_exit();
    }
    if (failed == world_size()) {
        supervisor_refuse(error);
    }
    supervisor_fail(EXIT_REFUSED, "", error);
}

static void *run_work(void *argument) {
    Supervisor *supervisor = argument;
    pulse_start("", "starting");
    supervisor->result = supervisor->job->work(supervisor->job->context);
    pulse_stop();
    atomic_store(&supervisor->work_is_done, true);
    return NULL;
}

static void write_report(const Supervisor *supervisor, double elapsed, Report *report) {
    const SupervisedJob *job = supervisor->job;
    if (job->read_gauges) {
        job->read_gauges(job->context, report->gauges);
    }
    report->stall = pulse_watch(elapsed, job->timeout, &report->longest_stall);
    report->signal = atomic_load(&stop_signal);
    report->failure = (ExitCode)atomic_load(&failure_code);
    if (report->failure != EXIT_DONE) {
        report->error = failure;
    }
}

static const char *reassurance(const Supervisor *supervisor) {
    return supervisor->job->wind_down ? "" : ". Finished parts are safe; the same command resumes";
}

static Verdict name_silent_rank(Supervisor *supervisor, int32_t rank, double seconds) {
    error_set(&supervisor->cause,
              "rank %d on %s has not answered for %.0f s: it was killed or stopped, or its node or "
              "network is down%s",
              rank, world_host(rank), seconds, reassurance(supervisor));
    return (Verdict){VERDICT_ABORT, EXIT_FAILED};
}

static int32_t quietest_rank(const Supervisor *supervisor) {
    int32_t quietest = 0;
    for (int32_t rank = 1; rank < world_size(); rank++) {
        if (supervisor->silences[rank] > supervisor->silences[quietest]) {
            quietest = rank;
        }
    }
    return quietest;
}

static Verdict name_failure(Supervisor *supervisor, const Report *report, double elapsed) {
    supervisor->cause = report->error;
    if (report->failure == EXIT_REFUSED) {
        return (Verdict){VERDICT_ABANDON, supervisor->job->refusal};
    }
    int32_t quietest = quietest_rank(supervisor);
    if (supervisor->silences[quietest] <= supervisor->since_failure) {
        return (Verdict){VERDICT_ABANDON, report->failure};
    }
    supervisor->since_failure += elapsed;
    if (supervisor->since_failure < echo_seconds) {
        return (Verdict){VERDICT_NONE, EXIT_DONE};
    }
    error_add_context(&supervisor->cause,
                      "rank %d on %s has not answered since this failure, and may have caused it",
                      quietest, world_host(quietest));
    return (Verdict){VERDICT_ABORT, report->failure};
}

/* A silent rank stalls its peers, and so does a hung thread, so the first to reach the limit is
 * often a victim. Look at all of them. */
static Verdict name_stall(Supervisor *supervisor) {
    double timeout = supervisor->job->timeout;
    int32_t quietest = quietest_rank(supervisor);
    int32_t worst = 0;
    for (int32_t rank = 1; rank < world_size(); rank++) {
        if (stall_is_worse(&supervisor->reports[rank].stall, &supervisor->reports[worst].stall,
                           timeout)) {
            worst = rank;
        }
    }
    if (supervisor->silences[quietest] > timeout / 2) {
        return name_silent_rank(supervisor, quietest, supervisor->silences[quietest]);
    }
    const Report *report = &supervisor->reports[worst];
    error_set(&supervisor->cause,
              "rank %d on %s%s%s has stalled for %.0f s while %s%s. If it is only slow, raise "
              "--timeout%s",
              worst, world_host(worst), *report->stall.place ? ", " : "", report->stall.place,
              report->stall.seconds, report->stall.activity,
              report->stall.exchanging ? ", or waits for another worker of its replica" : "",
              reassurance(supervisor));
    return (Verdict){VERDICT_ABANDON, EXIT_FAILED};
}

static bool winds_down(const SupervisedJob *job, int number) {
    return number != SIGINT && job->wind_down && job->wind_down(job->context);
}

static Verdict judge(Supervisor *supervisor, double elapsed) {
    if (atomic_load(&supervisor->work_is_done)) {
        return (Verdict){VERDICT_FINISHED, supervisor->result};
    }
    for (int32_t rank = 0; rank < world_size(); rank++) {
        const Report *report = &supervisor->reports[rank];
        if (report->signal != 0 && !winds_down(supervisor->job, report->signal)) {
            error_set(&supervisor->cause, "stopped by SIG%s%s",
                      report->signal == SIGINT    ? "INT"
                      : report->signal == SIGTERM ? "TERM"
                                                  : "USR1",
                      reassurance(supervisor));
            return (Verdict){VERDICT_ABANDON, EXIT_STOPPED};
        }
        if (report->failure != EXIT_DONE) {
            return name_failure(supervisor, report, elapsed);
        }
        if (fmax(supervisor->silences[rank], report->longest_stall) >= supervisor->job->timeout) {
            return name_stall(supervisor);
        }
    }
    return (Verdict){VERDICT_NONE, EXIT_DONE};
}

static void show_gauges(const Supervisor *supervisor) {
    double sums[GAUGE_COUNT] = {0};
    for (int32_t rank = 0; rank < world_size(); rank++) {
        for (int gauge = 0; gauge < GAUGE_COUNT; gauge++) {
            sums[gauge] += supervisor->reports[rank].gauges[gauge];
        }
    }
    supervisor->job->show_gauges(supervisor->job->context, sums);
}

static Verdict tick_as_judge(Supervisor *supervisor, double elapsed, bool report_is_due) {
    write_report(supervisor, elapsed, &supervisor->reports[0]);
    for (int32_t rank = 1; rank < world_size(); rank++) {
        supervisor->silences[rank] += elapsed;
    }
    Buffer *message = &supervisor->message;
    for (int32_t rank; (rank = world_try_receive(ANY_RANK, CHANNEL_REPORT, message)) != ANY_RANK;) {
        memcpy(&supervisor->reports[rank], message->data, MIN(message->size, sizeof(Report)));
        supervisor->silences[rank] = 0;
    }
    Verdict verdict = judge(supervisor, elapsed);
    /* Signs of life only answer reports: sends to a hung rank would pile up and slow every tick. */
    for (int32_t rank = 1; rank < world_size(); rank++) {
        if (verdict.kind != VERDICT_NONE || supervisor->silences[rank] == 0) {
            world_post(rank, CHANNEL_VERDICT, &verdict, sizeof verdict);
        }
    }
    if (report_is_due && verdict.kind == VERDICT_NONE && supervisor->job->show_gauges) {
        show_gauges(supervisor);
    }
    return verdict;
}

static Verdict tick_as_witness(Supervisor *supervisor, double elapsed, bool report_is_due) {
    Report *report = &supervisor->reports[0];
    bool was_urgent = report->signal != 0 || report->failure != EXIT_DONE;
    write_report(supervisor, elapsed, report);
    if (report_is_due || (!was_urgent && (report->signal != 0 || report->failure != EXIT_DONE))) {
        world_post(0, CHANNEL_REPORT, report,
                   report->failure != EXIT_DONE ? sizeof *report : offsetof(Report, error));
    }
    Verdict verdict = {VERDICT_NONE, EXIT_DONE};
    supervisor->silences[0] += elapsed;
    while (verdict.kind == VERDICT_NONE &&
           world_try_receive(0, CHANNEL_VERDICT, &supervisor->message) != ANY_RANK) {
        memcpy(&verdict, supervisor->message.data, MIN(supervisor->message.size, sizeof verdict));
        supervisor->silences[0] = 0;
    }
    /* Rank 1 speaks first, so that the message comes once. */
    double patience = supervisor->job->timeout + (world_rank() > 1 ? exit_seconds : 0);
    return supervisor->silences[0] < patience
               ? verdict
               : name_silent_rank(supervisor, 0, supervisor->silences[0]);
}

static Verdict await_verdict(Supervisor *supervisor) {
    Verdict verdict = {VERDICT_NONE, EXIT_DONE};
    supervisor->since_report = supervisor->report_interval;
    for (double before = clock_seconds(); verdict.kind == VERDICT_NONE;) {
        sleep_seconds(tick_seconds);
        /* Time that the whole job spent suspended is nobody's stall. */
        double now = clock_seconds();
        double elapsed = fmin(now - before, 2 * supervisor->report_interval);
        before = now;
        supervisor->since_report += elapsed;
        bool due = supervisor->since_report >= supervisor->report_interval;
        supervisor->since_report = due ? 0 : supervisor->since_report;
        verdict = world_rank() == 0 ? tick_as_judge(supervisor, elapsed, due)
                                    : tick_as_witness(supervisor, elapsed, due);
    }
    return verdict;
}

/* Collective. MPI may end only once every message is received, and UCX lists on standard output
 * those that were not. An empty report is a rank's last. */
static void drain_reports(Buffer *message) {
    if (world_rank() != 0) {
        world_send(0, CHANNEL_REPORT, NULL, 0);
        return;
    }
    for (int32_t rank = 1; rank < world_size(); rank += message->size == 0) {
        (void)world_receive(rank, CHANNEL_REPORT, message);
    }
}

NO_RETURN static void abandon(const SupervisedJob *job, Verdict verdict, const char *cause) {
    set_deadline(exit_seconds, verdict.code, "");
    if (*cause) {
        (verdict.code == EXIT_STOPPED ? log_info : log_error)("%s", cause);
    }
    if (job->abandon) {
        job->abandon(job->context, cause);
    }
    if (verdict.kind == VERDICT_ABORT) {
        world_abort(verdict.code);
    }
    world_stop();
    _exit((int)verdict.code);
}

static bool start_world(double timeout) {
    handle(SIGTERM, note_signal);
    handle(SIGINT, note_signal);
    handle(SIGUSR1, note_signal);
    handle(SIGALRM, miss_deadline);
    handle(SIGPIPE, SIG_IGN); /* a closed log must not end the job */
    handle(SIGXFSZ, SIG_IGN); /* a write past `ulimit -f` then fails like any other */
    set_deadline(
        fmax(timeout, 30), EXIT_FAILED,
        "llmbatch: error: the ranks did not reach each other through MPI within --timeout. "
        "Check that every rank started, and name an interface that joins the nodes in "
        "OMPI_MCA_btl_tcp_if_include\n");
    Error error;
    bool ok = world_start(&error);
    alarm(0);
    atomic_store(&is_supervising, true);
    if (!ok && launch_is_first_task()) {
        log_error("%s", error.message);
    }
    return ok;
}

ExitCode supervise(const SupervisedJob *job) {
    is_main_thread = true;
    if (!start_world(job->timeout)) {
        return job->refusal;
    }
    int32_t watched = world_rank() == 0 ? world_size() : 1;
    Supervisor supervisor = {.job = job,
                             .report_interval = fmin(0.25, job->timeout / 8),
                             .reports = NEW_ARRAY(Report, watched),
                             .silences = NEW_ARRAY(double, watched)};
    die_through(fail_fatally);
    catch_bus_errors();
    pthread_t work = thread_start("job", run_work, &supervisor);
    Verdict verdict = await_verdict(&supervisor);
    if (verdict.kind != VERDICT_FINISHED) {
        abandon(job, verdict, supervisor.cause.message);
    }
    set_deadline(fmin(job->timeout, 60), verdict.code, "");
    thread_join(work);
    drain_reports(&supervisor.message);
    world_stop();
    free(supervisor.reports);
    free(supervisor.silences);
    buffer_free(&supervisor.message);
    return verdict.code;
}
