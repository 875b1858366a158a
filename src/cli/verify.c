/* llmbatch verify: reads a whole output folder, and names the first fault of each part. */
#include <inttypes.h>
#include <stdio.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/base/thread_pool.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/store/part_check.h"
#include "output_folder.h"

/* More threads than this would be rude on a login node, unless --threads asks for them. */
enum { DEFAULT_THREAD_LIMIT = 8, RANGES_SHOWN = 20 };

typedef struct {
    const OutputFolder *folder;
    PartCounts *counts;   /* for each part */
    pthread_mutex_t lock; /* guards the rest */
    int64_t faulty_count, unread_count;
    int64_t doubtful_records, first_doubtful_record;
} Verification;

static void check_one_part(void *context, int64_t part, int thread) {
    Verification *verification = context;
    const OutputFolder *folder = verification->folder;
    if (!folder->done[part]) {
        return;
    }
    if (thread == 0 && log_terminal_width() > 0) {
        char *line = string_format("verifying part %s of %s", readable_count(part + 1).text,
                                   readable_count(folder->manifest->part_count).text);
        log_transient(line);
        free(line);
    }
    Error error;
    PartFindings findings;
    bool is_sound = part_check(folder->path, folder->manifest, part, &findings, &error);
    verification->counts[part] = findings.counts;
    mutex_lock(&verification->lock);
    if (!is_sound) {
        log_error("%s", error.message);
        verification->unread_count += error.system_code != 0;
        verification->faulty_count += error.system_code == 0;
    } else if (findings.doubtful_records > 0) {
        verification->doubtful_records += findings.doubtful_records;
        verification->first_doubtful_record =
            MIN(verification->first_doubtful_record, findings.first_doubtful_record);
    }
    mutex_unlock(&verification->lock);
}

static void warn_of_doubtful_records(const Verification *verification) {
    int64_t count = verification->doubtful_records;
    if (count > 0) {
        log_warning(
            "records with fewer completions than the job's -n: %s, the first being record %" PRId64
            ". That is right only where the input gives them their own \"n\", which a part without "
            "asked_row_count does not record",
            readable_count(count).text, verification->first_doubtful_record);
    }
}

static bool check_parts(Verification *verification, int64_t threads) {
    int64_t part_count = verification->folder->manifest->part_count;
    threads = threads > 0 ? threads : MIN(usable_cpu_count(), DEFAULT_THREAD_LIMIT);
    ThreadPool *pool = thread_pool_create((int)MIN(threads, part_count));
    thread_pool_run(pool, part_count, check_one_part, verification);
    thread_pool_free(pool);
    if (log_terminal_width() > 0) {
        log_transient("");
    }
    warn_of_doubtful_records(verification);
    int64_t faulty = verification->faulty_count;
    if (faulty > 0) {
        log_error("%s faulty part%s; remove %s, and the job's command redoes the work",
                  readable_count(faulty).text, plural(faulty), faulty == 1 ? "it" : "them");
    }
    int64_t unread = verification->unread_count;
    if (unread > 0) {
        log_error("%s part%s could not be read, and may well be sound; verify again when the file "
                  "system answers",
                  readable_count(unread).text, plural(unread));
    }
    return faulty == 0 && unread == 0;
}

static bool check_none_missing(const OutputFolder *folder) {
    if (folder->missing_count == 0) {
        return true;
    }
    Buffer missing = {0};
    append_missing(&missing, folder->done, folder->manifest->part_count, RANGES_SHOWN);
    log_error("%s is missing %s of its %s parts%s: %s; the job's command resumes it", folder->path,
              readable_count(folder->missing_count).text,
              readable_count(folder->manifest->part_count).text,
              folder->has_success ? ", though it has " SUCCESS_NAME : "", missing.data);
    buffer_free(&missing);
    return false;
}

static bool check_no_strays(const OutputFolder *folder, Error *error) {
    int64_t count = 0;
    int64_t first = 0;
    if (!folder_count_strays(folder->path, folder->manifest, &count, &first, error)) {
        return false;
    }
    if (count > 0) {
        char *path = part_path(folder->path, first);
        error_set(error, "%s is not a part of this job (%s such file%s)", path,
                  readable_count(count).text, plural(count));
        free(path);
    }
    return count == 0;
}

static ExitCode conclude(const Verification *verification, const Options *options) {
    PartCounts total = {0};
    for (int64_t part = 0; part < verification->folder->manifest->part_count; part++) {
        part_counts_add(&total, &verification->counts[part]);
    }
    printf("verified %s part%s (%s): %s record%s, %s row%s, %s target%s, %s reject%s\n",
           readable_count(total.parts).text, plural(total.parts),
           readable_bytes(total.file_bytes).text, readable_count(total.records).text,
           plural(total.records), readable_count(total.rows).text, plural(total.rows),
           readable_count(total.targets).text, plural(total.targets),
           readable_count(total.rejects).text, plural(total.rejects));
    if (verification->folder->manifest->forerunners) {
        printf("%s record%s lacked no row in the folders of --after, which were not read\n",
               readable_count(total.skipped).text, plural(total.skipped));
    }
    if (!rejects_are_allowed(options, total.rejects, total.records)) {
        log_error("the share of rejects is %.3g, above --max-reject-fraction %g; llmbatch status "
                  "--rejects lists them",
                  (double)total.rejects / (double)total.records, options->max_reject_fraction);
        return EXIT_REJECTS;
    }
    return EXIT_DONE;
}

static ExitCode verify(const OutputFolder *folder, const Options *options) {
    Verification verification = {.folder = folder,
                                 .counts = NEW_ARRAY(PartCounts, folder->manifest->part_count),
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .first_doubtful_record = INT64_MAX};
    bool ok = check_parts(&verification, options->threads);
    ok = check_none_missing(folder) && ok;
    Error error;
    if (!check_no_strays(folder, &error) ||
        (ok &&
         !folder_check_success(folder->path, folder->manifest, verification.counts, &error))) {
        log_error("%s", error.message);
        ok = false;
    }
    ExitCode code = ok ? conclude(&verification, options) : EXIT_FAILED;
    free(verification.counts);
    return code;
}

ExitCode command_verify(const Options *options) {
    return output_folder_run(options, verify);
}
