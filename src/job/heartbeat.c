#include "heartbeat.h"

#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/cluster/world.h"

/* A job beats each second, but a large array's tasks more slowly, to spare the file server. */
static const double array_beats_per_second = 50;

static void name_slurm_job(Heartbeat *latest) {
    int32_t array = launch_number("SLURM_ARRAY_JOB_ID");
    int32_t task = launch_number("SLURM_ARRAY_TASK_ID");
    int32_t job = launch_number("SLURM_JOB_ID");
    if (array >= 0 && task >= 0) {
        REQUIRE(snprintf(latest->slurm_job, sizeof latest->slurm_job, "%d_%d", array, task) > 0);
    } else if (job >= 0) {
        REQUIRE(snprintf(latest->slurm_job, sizeof latest->slurm_job, "%d", job) > 0);
    }
}

static bool beat(Heart *heart, Error *error) {
    Heartbeat *latest = &heart->latest;
    Pace pace = progress_pace(heart->progress);
    latest->beat++;
    latest->is_working = pace.has_started;
    latest->progress = pace.done;
    latest->tokens_per_second = pace.tokens_per_second;
    latest->seconds_left = pace.seconds_left;
    time_t now = time(NULL);
    struct tm date;
    REQUIRE(gmtime_r(&now, &date) &&
            strftime(latest->time, sizeof latest->time, "%FT%TZ", &date) > 0);

    mutex_lock(&heart->lock);
    bool ok = !heart->is_beating || heartbeat_write(heart->folder, heart->manifest, latest, error);
    mutex_unlock(&heart->lock);
    return ok;
}

static void *keep_beating(void *argument) {
    Heart *heart = argument;
    struct pollfd wake = {.fd = heart->wake, .events = POLLIN};
    bool has_warned = false;
    do {
        Error error;
        if (!beat(heart, &error) && !has_warned) {
            log_warning("`llmbatch status` may take this job for dead: %s", error.message);
            has_warned = true;
        }
    } while (poll(&wake, 1, (int)(1000 * heart->latest.interval)) <= 0);
    return NULL;
}

void heart_start(Heart *heart, const char *folder, const Manifest *manifest, PartShare share,
                 Progress *progress) {
    mutex_lock(&heart->lock);
    heart->is_beating = true;
    heart->folder = folder;
    heart->manifest = manifest;
    heart->progress = progress;
    heart->latest = (Heartbeat){.share = share.index,
                                .share_count = share.count,
                                .process = getpid(),
                                .interval = fmin(fmax(share.count / array_beats_per_second, 1),
                                                 LONGEST_HEARTBEAT_INTERVAL)};
    STRING_STORE(heart->latest.host, world_host(world_rank()));
    name_slurm_job(&heart->latest);
    mutex_unlock(&heart->lock);
    heart->wake = eventfd(0, EFD_CLOEXEC);
    REQUIRE(heart->wake >= 0);
    heart->thread = thread_start("heartbeat", keep_beating, heart);
}

void heart_silence(Heart *heart) {
    mutex_lock(&heart->lock);
    if (heart->is_beating) {
        heartbeat_remove(heart->folder, heart->manifest, &heart->latest);
    }
    heart->is_beating = false;
    mutex_unlock(&heart->lock);
}

void heart_stop(Heart *heart) {
    if (heart->folder) {
        REQUIRE(eventfd_write(heart->wake, 1) == 0);
        thread_join(heart->thread);
        (void)close(heart->wake);
        heart_silence(heart);
    }
}
