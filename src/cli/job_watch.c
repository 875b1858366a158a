#include "job_watch.h"

#include <math.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"

enum { JOBS_SHOWN = 16, BEATS_AWAITED = 2, LOOKS_PER_BEAT = 4 };
/* For a busy node or file server. */
static const double grace_seconds = 2;

static bool has_work_left(const OutputFolder *folder, const Heartbeat *heartbeat) {
    for (int64_t part = heartbeat->share; part < folder->manifest->part_count;
         part += heartbeat->share_count) {
        if (!folder->done[part]) {
            return true;
        }
    }
    return false;
}

static bool is_unchanged(const Heartbeat *now, const HeartbeatList *before) {
    for (size_t i = 0; i < before->count; i++) {
        const Heartbeat *then = &before->items[i];
        if (then->share == now->share && then->share_count == now->share_count) {
            return then->beat == now->beat && then->process == now->process;
        }
    }
    return false;
}

/* A job whose heartbeat has gone since `first` has ended in order, and is in neither list. */
static void sort_out(const OutputFolder *folder, const HeartbeatList *first,
                     const HeartbeatList *latest, JobWatch *watch) {
    watch->running.count = watch->dead.count = 0;
    for (size_t i = 0; i < latest->count; i++) {
        const Heartbeat *heartbeat = &latest->items[i];
        if (!is_unchanged(heartbeat, first)) {
            ARRAY_PUSH(&watch->running, *heartbeat);
        } else if (has_work_left(folder, heartbeat)) {
            ARRAY_PUSH(&watch->dead, *heartbeat);
        }
    }
}

static double longest_interval(const HeartbeatList *list) {
    double longest = 0;
    for (size_t i = 0; i < list->count; i++) {
        longest = fmax(longest, list->items[i].interval);
    }
    return longest;
}

bool job_watch(const OutputFolder *folder, JobWatch *watch, Error *error) {
    *watch = (JobWatch){0};
    HeartbeatList first = {0};
    HeartbeatList latest = {0};
    bool ok = folder->missing_count == 0 ||
              heartbeats_read(folder->path, folder->manifest, &first, error);
    sort_out(folder, &first, &first, watch);
    double interval = longest_interval(&watch->dead);
    double since = clock_seconds();
    while (ok && watch->dead.count > 0 &&
           watch->seconds < BEATS_AWAITED * interval + grace_seconds) {
        sleep_seconds(interval / LOOKS_PER_BEAT);
        watch->seconds = clock_seconds() - since;
        ok = heartbeats_read(folder->path, folder->manifest, &latest, error);
        sort_out(folder, &first, &latest, watch);
    }
    free(first.items);
    free(latest.items);
    return ok;
}

void job_watch_free(JobWatch *watch) {
    free(watch->running.items);
    free(watch->dead.items);
}

/* The rate of all that run, and the time left of the slowest, if each knows its own. */
static Heartbeat sum_up(const HeartbeatList *running) {
    Heartbeat sum = {.seconds_left = running->count > 0 ? 0 : -1};
    for (size_t i = 0; i < running->count; i++) {
        const Heartbeat *job = &running->items[i];
        sum.tokens_per_second += job->tokens_per_second;
        sum.seconds_left = sum.seconds_left < 0 || job->seconds_left < 0
                               ? -1
                               : fmax(sum.seconds_left, job->seconds_left);
    }
    return sum;
}

static void describe_pace(const Heartbeat *job, Buffer *text) {
    buffer_printf(text, "%s tokens/s", readable_count(llround(job->tokens_per_second)).text);
    if (job->seconds_left >= 0) {
        buffer_printf(text, ", %s left", readable_seconds(job->seconds_left).text);
    }
}

static void describe_place(const Heartbeat *job, Buffer *text) {
    if (job->share_count > 1) {
        buffer_printf(text, "shard %d/%d, ", job->share, job->share_count);
    }
    if (*job->slurm_job) {
        buffer_printf(text, "Slurm job ");
        buffer_append_visible(text, text_of(job->slurm_job));
    } else {
        buffer_printf(text, "process %d", job->process);
    }
    buffer_printf(text, " on ");
    buffer_append_visible(text, text_of(job->host));
}

static void list_jobs(const HeartbeatList *jobs, bool are_running, Buffer *text) {
    for (size_t i = 0; i < MIN(jobs->count, JOBS_SHOWN); i++) {
        const Heartbeat *job = &jobs->items[i];
        buffer_printf(text, "          ");
        describe_place(job, text);
        if (!are_running) {
            buffer_printf(text, ": last heard at ");
            buffer_append_visible(text, text_of(job->time));
            buffer_printf(text, " by its clock");
        } else if (job->is_working) {
            buffer_printf(text, ": %.0f%%, ", floor(100 * job->progress));
            describe_pace(job, text);
        } else {
            buffer_printf(text, ": starting");
        }
        buffer_printf(text, "\n");
    }
    if (jobs->count > JOBS_SHOWN) {
        buffer_printf(text, "          and %zu more, which --json lists\n",
                      jobs->count - JOBS_SHOWN);
    }
}

void job_watch_describe(const JobWatch *watch, Buffer *text) {
    if (watch->running.count == 0) {
        buffer_printf(text, "running   no job\n");
    } else {
        Heartbeat sum = sum_up(&watch->running);
        buffer_printf(text, "running   %zu job%s, ", watch->running.count,
                      plural((int64_t)watch->running.count));
        describe_pace(&sum, text);
        buffer_printf(text, "\n");
        list_jobs(&watch->running, true, text);
    }
    if (watch->dead.count > 0) {
        buffer_printf(text, "dead      %zu job%s, silent for the %.0f s that this watched\n",
                      watch->dead.count, plural((int64_t)watch->dead.count), watch->seconds);
        list_jobs(&watch->dead, false, text);
    }
}

static void put_pace(json_t *object, const Heartbeat *job) {
    json_put(object, "tokens_per_second", json_integer(llround(job->tokens_per_second)));
    json_put(object, "seconds_left",
             job->seconds_left < 0 ? json_null() : json_integer(llround(job->seconds_left)));
}

static void push_jobs(json_t *array, const HeartbeatList *jobs, bool are_running) {
    for (size_t i = 0; i < jobs->count; i++) {
        const Heartbeat *job = &jobs->items[i];
        const char *live_state = job->is_working ? "working" : "starting";
        json_t *object = json_object();
        json_put(object, "state", json_string(are_running ? live_state : "dead"));
        json_put(object, "shard", json_integer(job->share));
        json_put(object, "shard_count", json_integer(job->share_count));
        json_put(object, "host", json_string_lossy(text_of(job->host)));
        json_put(object, "process", json_integer(job->process));
        json_put(object, "slurm_job",
                 *job->slurm_job ? json_string_lossy(text_of(job->slurm_job)) : json_null());
        json_put(object, "last_heard", json_string_lossy(text_of(job->time)));
        json_put(object, "percent", json_integer(llround(floor(100 * job->progress))));
        put_pace(object, are_running ? job : &(Heartbeat){.seconds_left = -1});
        json_push(array, object);
    }
}

void job_watch_describe_as_json(const JobWatch *watch, json_t *status) {
    Heartbeat sum = sum_up(&watch->running);
    json_t *jobs = json_array();
    push_jobs(jobs, &watch->running, true);
    push_jobs(jobs, &watch->dead, false);
    json_put(status, "running", json_boolean(watch->running.count > 0));
    put_pace(status, &sum);
    json_put(status, "jobs", jobs);
}
