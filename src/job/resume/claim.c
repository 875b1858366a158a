#include "claim.h"

#include <unistd.h>

#include "../after/work_list.h"
#include "array_share.h"
#include "identity.h"
#include "input_check.h"
#include "input_scan.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/sizing.h"
#include "llmbatch/store/folder.h"
#include "llmbatch/store/later_stamps.h"
#include "revision.h"

#define DATE_FORMAT "%Y-%m-%dT%H:%M:%SZ"

typedef struct {
    const Options *options;
    const Teacher *teacher;
    const Layout *layout;
    GpuSpeeds speeds;
    const InputStamp *stamps;
    Manifest *ours;
} Claimant;

typedef enum {
    FOLDER_FREE,
    FOLDER_OURS,
    FOLDER_FOREIGN,
    FOLDER_DAMAGED, /* its manifest was read, and makes no sense */
    FOLDER_UNKNOWN, /* something could not be read, which is no answer */
} Ownership;

time_t claim_date(const Manifest *manifest) {
    struct tm date = {0};
    return strptime(manifest_template_date(manifest), DATE_FORMAT, &date) ? timegm(&date) : 0;
}

/* `reason` says why the folder is foreign or damaged, or what failed if that is unknown. */
static Ownership examine_folder(const Claimant *claimant, Manifest **theirs, Error *reason) {
    const Options *options = claimant->options;
    manifest_free(*theirs);
    *theirs = NULL;
    /* In this order, because a job that races ours makes its manifest before its parts. */
    bool has_output = false;
    if (!folder_has_output(options->output, &has_output, reason)) {
        return FOLDER_UNKNOWN;
    }
    if (!manifest_read(options->output, theirs, reason)) {
        return reason->system_code ? FOLDER_UNKNOWN : FOLDER_DAMAGED;
    }
    if (!*theirs) {
        error_set(reason, "it has parts but no manifest");
        return has_output ? FOLDER_FOREIGN : FOLDER_FREE;
    }
    Manifest *ours = claimant->ours;
    if (!identity_matches(ours, *theirs, reason)) {
        return FOLDER_FOREIGN;
    }
    if (!ours->inputs) {
        ours->inputs = input_check(options, claimant->stamps, *theirs, reason);
    }
    return !ours->inputs                             ? FOLDER_UNKNOWN
           : identity_matches(ours, *theirs, reason) ? FOLDER_OURS
                                                     : FOLDER_FOREIGN;
}

/* Also a folder without parts is refused: its job may be running, and not yet have made one. */
static bool refuse_foreign(const Options *options, Error *reason) {
    Error difference = *reason;
    bool has_output = false;
    if (!folder_has_output(options->output, &has_output, reason)) {
        return false;
    }
    return FAIL(reason,
                "%s holds another job's output: %s. Choose another folder with -o (for the same "
                "teacher, --after gives it only what this one lacks), or %s%s",
                options->output, difference.message,
                options->share.count == 1 ? "replace this one with --overwrite"
                                          : "remove this one: the tasks of a sharded job cannot "
                                            "safely --overwrite it",
                has_output ? ""
                           : ". It has no part, so nothing is lost unless that job still runs");
}

/* Creates nothing, since the input may yet be refused. */
static ExitCode probe_before_scan(const char *folder, Error *error) {
    char *nearest = path_nearest_existing(folder, error);
    PathKind kind = PATH_ABSENT;
    bool ok = nearest && path_examine(nearest, &kind, error);
    /* Where the folder cannot be made, the attempt gives the best message. */
    bool may_write = kind == PATH_DIRECTORY && access(nearest, W_OK | X_OK) == 0;
    ExitCode code = EXIT_REFUSED;
    if (ok && (may_write || make_directories(folder, error))) {
        code = folder_probe(may_write ? nearest : folder, error) ? EXIT_DONE : EXIT_FAILED;
    }
    free(nearest);
    return code;
}

static bool lacks_manifest(void *folder) {
    char *path = path_join(folder, MANIFEST_NAME);
    bool exists = path_exists(path);
    free(path);
    return !exists;
}

/* In a folder that was free, gives up once another job has published a manifest. */
static PassResult draft_manifest(const Claimant *claimant, bool is_free, Error *error) {
    const Options *options = claimant->options;
    Manifest *ours = claimant->ours;
    PlanRequest request =
        sizing_request(claimant->teacher, options, claimant->layout->rules.on_gpu);
    ResolvedShare share;
    if (!revision_check_new_job(claimant->teacher, options, error) ||
        !share_resolve(options, NULL, &share, error)) {
        return PASS_FAILED;
    }
    ours->share_count = share.parts.count;
    ours->first_task = share.first_task;
    ours->task_step = share.task_step;

    ExampleRules rules = teacher_rules(claimant->teacher, options, time(NULL));
    REQUIRE(strftime(ours->date, sizeof ours->date, DATE_FORMAT, &rules.date) > 0);
    rules = teacher_rules(claimant->teacher, options, claim_date(ours));
    STRING_STORE(ours->device, claimant->layout->workers.items[0].device->name);
    PartSizing sizing = {.job = {.request = &request,
                                 .layout = claimant->layout,
                                 .speeds = claimant->speeds,
                                 .shares = share.parts.count,
                                 .refill = options->refill},
                         .rules = &rules,
                         .format = ours->format};
    /* A model that cannot fit is refused before any input is read. */
    if (!part_sizing_choose(&sizing, NULL, error)) {
        return PASS_FAILED;
    }
    json_decref(ours->inputs);
    ours->inputs = NULL;
    ScanOrders orders = {.options = options,
                         .sizing = &sizing,
                         .stamps = claimant->stamps,
                         .is_needed = is_free ? lacks_manifest : NULL,
                         .context = options->output};
    PassResult result = input_scan(&orders, ours, error);
    if (result == PASS_DONE) {
        ours->tensor_parallel_size = sizing.size.shards;
        identity_seal(ours);
    }
    return result;
}

/* The old output goes only once the new job is known to be sound. */
static bool replace_output(const Claimant *claimant, Error *error) {
    /* Another run of this job may have replaced it during the scan, and made parts since. */
    Manifest *present = NULL;
    Ownership ownership = examine_folder(claimant, &present, error);
    manifest_free(present);
    if (ownership == FOLDER_OURS || ownership == FOLDER_UNKNOWN) {
        return ownership == FOLDER_OURS;
    }
    bool ok = folder_replace(claimant->options->output, claimant->ours, error);
    if (ok) {
        later_stamps_remove(claimant->options->output);
    }
    return ok;
}

/* After EXIT_DONE the folder has a manifest, though it may be another job's. */
static ExitCode found_folder(const Claimant *claimant, bool replaces, Error *error) {
    const char *folder = claimant->options->output;
    ExitCode code = probe_before_scan(folder, error);
    if (code != EXIT_DONE) {
        return code;
    }
    PassResult result = draft_manifest(claimant, !replaces, error);
    if (result == PASS_DROPPED) {
        log_info("another job has published a manifest in %s, so this one stops scanning", folder);
        return EXIT_DONE;
    }
    if (result == PASS_FAILED || (replaces && !replace_output(claimant, error)) ||
        !make_directories(folder, error)) {
        return EXIT_REFUSED;
    }
    return manifest_publish(folder, claimant->ours, error) ? EXIT_DONE : EXIT_FAILED;
}

/* `error` holds the reason that examine_folder() gave. */
static bool accept_folder(const Options *options, Ownership ownership, Error *error) {
    if (ownership == FOLDER_FREE) {
        return FAIL(error, "the manifest in %s vanished as soon as it was written",
                    options->output);
    }
    if (ownership == FOLDER_DAMAGED) {
        return FAIL(error, "%s. Restore it from a copy, or choose another folder with -o",
                    error->message);
    }
    return ownership == FOLDER_FOREIGN ? refuse_foreign(options, error) : ownership == FOLDER_OURS;
}

ExitCode claim_manifest(const Options *options, const Teacher *teacher, const Layout *layout,
                        GpuSpeeds speeds, Manifest *ours, Claim *claim, Error *error) {
    claim->stamps = input_stamps_take(options);
    Claimant claimant = {options, teacher, layout, speeds, claim->stamps, ours};
    Ownership ownership = examine_folder(&claimant, &claim->manifest, error);
    bool replaces = (ownership == FOLDER_FOREIGN || ownership == FOLDER_DAMAGED) &&
                    options->overwrite && options->share.count == 1;
    if (ownership == FOLDER_FREE || replaces) {
        ExitCode code = found_folder(&claimant, replaces, error);
        if (code != EXIT_DONE) {
            return code;
        }
        ownership = examine_folder(&claimant, &claim->manifest, error);
    }
    return accept_folder(options, ownership, error) ? EXIT_DONE : EXIT_REFUSED;
}

static bool list_missing(const char *folder, Claim *claim, Error *error) {
    const Manifest *manifest = claim->manifest;
    bool *done = NEW_ARRAY(bool, manifest->part_count);
    bool ok = folder_list_parts(folder, manifest, done, error);
    for (int64_t part = claim->share.index; ok && part < manifest->part_count;
         part += claim->share.count) {
        if (!done[part]) {
            ARRAY_PUSH(&claim->missing, part);
        }
    }
    claim->is_resumed = memchr(done, true, (size_t)manifest->part_count) != NULL;
    free(done);
    /* Takes _SUCCESS away if the user removed a part to have it made again. */
    bool complete = false;
    return ok && (claim->missing.count == 0 || folder_finish(folder, manifest, &complete, error));
}

static bool weigh_missing(const Options *options, const Teacher *teacher, Claim *claim,
                          Error *error) {
    if (claim->missing.count > 0 && !work_list_claim(options, teacher, claim, error)) {
        return false;
    }
    for (size_t i = 0; i < claim->missing.count; i++) {
        claim->missing_work +=
            lacking_rows_work(claim->lacking, claim->manifest, claim->missing.items[i]);
    }
    return true;
}

/* A prepared manifest names no device, and its tensor-parallel size is only a guess. */
static bool find_origin(const char *folder, Claim *claim, Error *error) {
    const Manifest *manifest = claim->manifest;
    if (*manifest->device) {
        STRING_STORE(claim->origin.device, manifest->device);
        claim->origin.tensor_parallel_size = manifest->tensor_parallel_size;
        return true;
    }
    bool *done = NEW_ARRAY(bool, manifest->part_count);
    bool ok = folder_list_parts(folder, manifest, done, error);
    const bool *first = memchr(done, true, (size_t)manifest->part_count);
    if (ok && first) {
        char *path = part_path(folder, first - done);
        PartReader *reader = part_reader_open(path, manifest, first - done, error);
        ok = (reader && part_reader_origin(reader, &claim->origin, error)) ||
             FAIL_WITHIN(error, "%s", path);
        part_reader_close(reader);
        free(path);
    }
    free(done);
    return ok;
}

bool claim_output(const Options *options, const Teacher *teacher, const Layout *layout,
                  Manifest *ours, Claim *claim, Error *error) {
    pulse_activity("reading the input and the output folder");
    GpuSpeeds speeds = gpu_speeds_of(layout);
    ExitCode code = claim_manifest(options, teacher, layout, speeds, ours, claim, error);
    if (code == EXIT_FAILED) {
        supervisor_fail(code, "", error);
    }
    ResolvedShare share;
    if (code != EXIT_DONE || !share_resolve(options, claim->manifest, &share, error)) {
        return false;
    }
    claim->share = share.parts;
    PlanRequest request = sizing_request(teacher, options, layout->rules.on_gpu);
    /* Not from what is left to do, so that every task and every later run chooses alike. */
    JobOutline job = {.request = &request,
                      .layout = layout,
                      .workload = &claim->manifest->workload,
                      .speeds = speeds,
                      .shares = claim->manifest->share_count,
                      .refill = options->refill};
    return find_origin(options->output, claim, error) &&
           sharding_choose(&job, claim->origin.tensor_parallel_size, &claim->size, error) &&
           list_missing(options->output, claim, error) &&
           weigh_missing(options, teacher, claim, error);
}

void claim_free(Claim *claim) {
    lacking_rows_close(claim->lacking);
    manifest_free(claim->manifest);
    free(claim->stamps);
    free(claim->missing.items);
}
