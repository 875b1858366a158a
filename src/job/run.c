/* A job from start to end. All that can refuse it comes before the first weight is read. */
#include "run.h"

#include "flow/dispatcher.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/job.h"
#include "llmbatch/job/sizing.h"
#include "llmbatch/store/folder.h"
#include "resume/identity.h"
#include "resume/revision.h"

_Static_assert((int)TALLY_COUNT <= (int)GAUGE_COUNT, "a tally travels as the supervisor's gauges");

/* What the other ranks learn from rank 0, before the manifest's text. */
typedef struct {
    ReplicaSize size;
    bool has_work, is_resumed;
} Briefing;

/* Collective. Returns this rank's view of the job's identity. */
static Manifest *meet_teacher(Run *run) {
    pulse_activity("reading the model's files");
    Error error;
    run->teacher = teacher_load(run->options, NEED_WEIGHTS, &error);
    Manifest *ours = run->teacher ? identity_describe(run->teacher, run->options, &error) : NULL;
    supervisor_agree(ours != NULL, &error);
    return ours;
}

/* A rank that wrote to a disk of its own would lose its parts. */
static bool check_shared_folder(const Run *run, Error *error) {
    char *path = path_join(run->options->output, MANIFEST_NAME);
    bool ok = site_await_shared_file(run->options, path, error) &&
              manifest_check_current(run->options->output, run->claim.manifest, error);
    free(path);
    return ok;
}

/* Collective. */
static bool share_claim(Run *run, const Manifest *ours, Error *error) {
    Briefing briefing = {.size = run->claim.size,
                         .has_work = run->claim.missing.count > 0,
                         .is_resumed = run->claim.is_resumed};
    Buffer message = {0};
    if (world_rank() == 0) {
        Buffer text = {0};
        manifest_format(run->claim.manifest, &text);
        buffer_append(&message, &briefing, sizeof briefing);
        buffer_append_text(&message, buffer_text(&text));
        buffer_free(&text);
    }
    world_broadcast(&message);
    memcpy(&briefing, message.data, sizeof briefing);
    run->claim.size = briefing.size;
    run->claim.is_resumed = briefing.is_resumed;
    run->has_work = briefing.has_work;
    bool ok = true;
    if (world_rank() != 0) {
        run->claim.manifest = manifest_parse(
            (Text){message.data + sizeof briefing, message.size - sizeof briefing}, error);
        ok = run->claim.manifest &&
             (identity_matches(ours, run->claim.manifest, error) ||
              FAIL_WITHIN(error, "it was given another job than rank 0")) &&
             check_shared_folder(run, error);
    }
    buffer_free(&message);
    if (ok && run->has_work && !folder_probe(run->options->output, error)) {
        supervisor_fail(EXIT_FAILED, "", error);
    }
    return ok;
}

static void set_up(Run *run) {
    site_check_options(run->options);
    Manifest *ours = meet_teacher(run);
    site_discover(run->options, &run->site);
    Error error;
    supervisor_agree(site_check_kernels(&run->site, run->teacher, run->options, &error), &error);
    if (world_rank() == 0 &&
        !claim_output(run->options, run->teacher, &run->site.layout, ours, &run->claim, &error)) {
        supervisor_refuse(&error);
    }
    supervisor_agree(share_claim(run, ours, &error), &error);
    manifest_free(ours);
    revision_adopt_arithmetic(run->teacher, run->claim.manifest,
                              run->has_work && world_rank() == 0);
}

/* Collective. The ranks' clocks differ, so they must all come here at once, and tell how long ago
 * they finished. */
static double last_finish(const Progress *progress) {
    const double now = clock_seconds();
    double ago = now - progress->finished;
    double *all = world_all_gather(&ago, sizeof ago);
    for (int32_t rank = 0; rank < world_size(); rank++) {
        ago = MIN(ago, all[rank]);
    }
    free(all);
    return now - ago;
}

/* Collective. */
static void work(Run *run) {
    const Layout *layout = &run->site.layout;
    Dispatcher *dispatcher =
        world_rank() == 0 ? dispatcher_start(run->options, &run->claim, layout) : NULL;
    PlanRequest request = sizing_request(run->teacher, run->options, layout->rules.on_gpu);
    CrewOptions crew =
        site_crew_options(&run->site, run->options, run->claim.size, request.activation_type);
    crew_run(&crew, run_worker, run);

    Tally mine = tally_read(&run->tally);
    Tally *all = world_all_gather(&mine, sizeof mine);
    const double finished = last_finish(&run->progress);
    dispatcher_finish(dispatcher);
    if (world_rank() == 0) {
        for (int32_t rank = 1; rank < world_size(); rank++) {
            tally_add(&all[0], &all[rank]);
        }
        run->parts_left_out = (int64_t)all[0].of[TALLY_LEFT_OUT_PARTS];
        progress_summarize(&run->progress, run->options, &all[0], finished);
    }
    free(all);
}

/* What was read is as it was scanned, or the job would have failed; but a user who added records
 * may expect them in the output. */
static void warn_of_changed_input(const Run *run) {
    const Options *options = run->options;
    Error change;
    if (run->has_work && !input_stamps_check_sizes(options, run->claim.stamps, 0,
                                                   (int64_t)options->operands.count, &change)) {
        log_warning("the input has changed since the job began: %s. %s is of the input as it was",
                    change.message, options->output);
    }
}

static ExitCode explain_missing_parts(const Run *run, int64_t missing) {
    const char *folder = run->options->output;
    if (missing > run->parts_left_out) {
        log_error("%s lacks parts that this job wrote; the same command makes them again", folder);
    } else {
        log_error("%s part%s left out for a row too long for the cache, and all others are done; "
                  "`llmbatch status` on %s names the rows. To finish, run the same command where a "
                  "replica has more memory, as with a larger --tensor-parallel-size or "
                  "--gpu-memory-utilization, and no cap by --kv-cache-memory-bytes. A lower "
                  "--max-model-len is a new job",
                  readable_count(missing).text, missing == 1 ? " was" : "s were", folder);
    }
    return EXIT_FAILED;
}

/* On rank 0, when every rank's workers have ended: completes the folder, and judges the rejects. */
static ExitCode conclude(const Run *run) {
    pulse_activity("completing the output folder");
    warn_of_changed_input(run);
    const Claim *claim = &run->claim;
    const char *folder = run->options->output;
    PartCounts counts = {0};
    bool complete = false;
    Error error;
    if (!manifest_check_current(folder, claim->manifest, &error) ||
        !folder_finish_share(folder, claim->manifest, claim->share.index, claim->share.count,
                             &counts, &complete, &error)) {
        log_error("%s", error.message);
        return EXIT_FAILED;
    }
    int64_t expected =
        divide_up(claim->manifest->part_count - claim->share.index, claim->share.count);
    if (counts.parts != expected) {
        return explain_missing_parts(run, expected - counts.parts);
    }
    if (complete) {
        log_info("%s is complete", folder);
    } else {
        log_info("shard %d/%d is done, and others are not; `llmbatch status` on %s lists them",
                 claim->share.index, claim->share.count, folder);
    }
    if (counts.rejects == 0) {
        return EXIT_DONE;
    }
    bool allowed = rejects_are_allowed(run->options, counts.rejects, counts.records);
    (allowed ? log_warning : log_error)(
        "%s of %s records were rejected, %s --max-reject-fraction %g; `llmbatch status --rejects` "
        "on %s lists them",
        readable_count(counts.rejects).text, readable_count(counts.records).text,
        allowed ? "within" : "more than", run->options->max_reject_fraction, folder);
    return allowed ? EXIT_DONE : EXIT_REJECTS;
}

static ExitCode run_job(void *context) {
    Run *run = context;
    set_up(run);
    if (world_rank() == 0) {
        run_announce(run);
    }
    if (run->has_work && world_rank() == 0) {
        heart_start(&run->heart, run->options->output, run->claim.manifest, run->claim.share,
                    &run->progress);
    }
    if (run->has_work) {
        work(run);
    }
    heart_stop(&run->heart);
    ExitCode code = world_rank() == 0 ? conclude(run) : EXIT_DONE;
    claim_free(&run->claim);
    site_free(&run->site);
    teacher_free(run->teacher);
    return code;
}

static void read_gauges(void *context, double *gauges) {
    Tally tally = tally_read(&((Run *)context)->tally);
    memcpy(gauges, tally.of, sizeof tally.of);
}

static void show_gauges(void *context, const double *sums) {
    Tally tally;
    memcpy(tally.of, sums, sizeof tally.of);
    progress_show(&((Run *)context)->progress, &tally);
}

static void abandon(void *context, const char *cause) {
    (void)cause;
    folder_abandon_drafts();
    crew_abort();
    heart_silence(&((Run *)context)->heart);
}

ExitCode job_run(const Options *options) {
    Run run = {.options = options,
               .tally = {.lock = PTHREAD_MUTEX_INITIALIZER},
               .heart = {.lock = PTHREAD_MUTEX_INITIALIZER},
               .progress = {.lock = PTHREAD_MUTEX_INITIALIZER, .launched = clock_seconds()}};
    site_prepare_environment(options);
    SupervisedJob job = {.timeout = options->timeout,
                         .refusal = EXIT_REFUSED,
                         .context = &run,
                         .work = run_job,
                         .read_gauges = read_gauges,
                         .show_gauges = show_gauges,
                         .abandon = abandon};
    return supervise(&job);
}

static ExitCode refuse(void *context) {
    supervisor_agree(false, context);
    return EXIT_REFUSED;
}

ExitCode job_refuse(const Error *error) {
    Error cause = *error;
    SupervisedJob job = {.timeout = 60, .refusal = EXIT_REFUSED, .context = &cause, .work = refuse};
    return supervise(&job);
}
