#include "claim.h"

#include "array_share.h"
#include "identity.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/input_scan.h"
#include "llmbatch/job/sizing.h"
#include "llmbatch/store/folder.h"

#define DATE_FORMAT "%Y-%m-%dT%H:%M:%SZ"

typedef struct {
    const Options *options;
    const Teacher *teacher;
    const Layout *layout;
    PlanRequest request;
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
    return strptime(manifest->date, DATE_FORMAT, &date) ? timegm(&date) : 0;
}

/* `reason` says why the folder is foreign or damaged, or what failed if that is unknown. */
static Ownership examine_folder(const Claimant *claimant, Manifest **theirs, Error *reason) {
    const Options *options = claimant->options;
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
        ours->inputs = input_scan_describe(options, (*theirs)->inputs, reason);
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
    return FAIL(reason, "%s holds another job's output: %s. Choose another folder with -o, or %s%s",
                options->output, difference.message,
                options->share.count == 1 ? "replace this one with --overwrite"
                                          : "remove this one: the tasks of a sharded job cannot "
                                            "safely --overwrite it",
                has_output ? ""
                           : ". It has no part, so nothing is lost unless that job still runs");
}

static bool draft_manifest(const Claimant *claimant, Error *error) {
    const Options *options = claimant->options;
    Manifest *ours = claimant->ours;
    ResolvedShare share;
    if (!share_resolve(options, NULL, &share, error) ||
        !sizing_choose_shards(&claimant->request, options, claimant->layout, 0,
                              &ours->tensor_parallel_size, error)) {
        return false;
    }
    ours->share_count = share.parts.count;
    ours->first_task = share.first_task;
    ours->task_step = share.task_step;

    ExampleRules rules = teacher_rules(claimant->teacher, options, time(NULL));
    REQUIRE(strftime(ours->date, sizeof ours->date, DATE_FORMAT, &rules.date) > 0);
    const WorkerPlace *worker = &claimant->layout->workers.items[0];
    STRING_STORE(ours->device, worker->device->name);
    PartSizing sizing = {
        .config = claimant->teacher->config,
        .rules = &rules,
        .format = ours->format,
        .replica_flops =
            worker->device->flops * ours->tensor_parallel_size / worker->device_sharers,
        .takers = (int64_t)claimant->layout->workers.count / ours->tensor_parallel_size *
                  share.parts.count,
    };
    json_decref(ours->inputs);
    ours->inputs = NULL;
    if (!input_scan(options, &sizing, ours, error)) {
        return false;
    }
    identity_seal(ours);
    return true;
}

static bool settle_manifest(const Claimant *claimant, Manifest **manifest, Error *error) {
    const Options *options = claimant->options;
    Ownership ownership = examine_folder(claimant, manifest, error);
    bool replaces = (ownership == FOLDER_FOREIGN || ownership == FOLDER_DAMAGED) &&
                    options->overwrite && options->share.count == 1;
    if (ownership == FOLDER_FREE || replaces) {
        manifest_free(*manifest);
        *manifest = NULL;
        /* The old output goes only once the new job is known to be sound. */
        if (!draft_manifest(claimant, error) ||
            (replaces && !folder_replace(options->output, claimant->ours, error)) ||
            !make_directories(options->output, error)) {
            return false;
        }
        if (!manifest_publish(options->output, claimant->ours, error)) {
            supervisor_fail(EXIT_FAILED, "", error);
        }
        ownership = examine_folder(claimant, manifest, error);
    }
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

static bool list_missing(const char *folder, Claim *claim, Error *error) {
    const Manifest *manifest = claim->manifest;
    bool *done = NEW_ARRAY(bool, manifest->part_count);
    bool ok = folder_list_parts(folder, manifest, done, error);
    for (int64_t part = claim->share.index; ok && part < manifest->part_count;
         part += claim->share.count) {
        if (!done[part]) {
            ARRAY_PUSH(&claim->missing, part);
            claim->missing_records +=
                manifest->parts[part].record_end - manifest->parts[part].start.record;
        }
    }
    claim->is_resumed = memchr(done, true, (size_t)manifest->part_count) != NULL;
    free(done);
    /* Takes _SUCCESS away if the user removed a part to have it made again. */
    bool complete = false;
    return ok && (claim->missing.count == 0 || folder_finish(folder, manifest, &complete, error));
}

bool claim_output(const Options *options, const Teacher *teacher, const Layout *layout,
                  Manifest *ours, Claim *claim, Error *error) {
    pulse_activity("reading the input and the output folder");
    Claimant claimant = {.options = options,
                         .teacher = teacher,
                         .layout = layout,
                         .request = sizing_request(teacher, options, layout->rules.on_gpu),
                         .ours = ours};
    ResolvedShare share;
    if (!settle_manifest(&claimant, &claim->manifest, error) ||
        !share_resolve(options, claim->manifest, &share, error) ||
        !sizing_choose_shards(&claimant.request, options, layout,
                              claim->manifest->tensor_parallel_size, &claim->shards, error)) {
        return false;
    }
    claim->share = share.parts;
    return list_missing(options->output, claim, error);
}

void claim_free(Claim *claim) {
    manifest_free(claim->manifest);
    free(claim->missing.items);
}
