/* What holds for a folder, wherever a job is killed:
 * 1. The manifest comes first and goes last, so no part ever has the manifest of another job.
 * 2. A part that exists is whole (see draft.h), so one listing says what is left to do.
 * 3. _SUCCESS comes last and goes first. Its text follows from the parts alone, so it does not
 *    matter which job publishes it.
 * 4. Drafts are swept only from a complete folder, where none can be work that is still needed. */
#include "llmbatch/store/folder.h"

#include <dirent.h>
#include <errno.h>
#include <unistd.h>

#include "draft.h"
#include "json_output.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/base/thread_pool.h"
#include "llmbatch/store/part_reader.h"

enum { PROBE_ATTEMPTS = 3 };
/* These threads wait for a file server, so their number does not depend on the CPUs. */
enum { PARTS_OPENED_AT_ONCE = 32 };

typedef struct {
    ARRAY(int64_t) parts;
    ARRAY(char *) drafts; /* paths */
    bool has_success;
} Listing;

static void listing_clear(Listing *listing) {
    for (size_t i = 0; i < listing->drafts.count; i++) {
        free(listing->drafts.items[i]);
    }
    free(listing->drafts.items);
    free(listing->parts.items);
    *listing = (Listing){0};
}

/* A folder that does not exist is empty. The caller clears the listing, also after a failure. */
static bool list_folder(const char *folder, Listing *listing, Error *error) {
    *listing = (Listing){0};
    DIR *directory = opendir(folder);
    if (!directory) {
        return errno == ENOENT || FAIL_ERRNO(error, "cannot list %s", folder);
    }
    errno = 0;
    for (const struct dirent *entry; (entry = readdir(directory)); errno = 0) {
        int64_t part = part_from_name(entry->d_name);
        if (part >= 0) {
            ARRAY_PUSH(&listing->parts, part);
        } else if (draft_is_name(entry->d_name)) {
            ARRAY_PUSH(&listing->drafts, path_join(folder, entry->d_name));
        }
        listing->has_success |= strcmp(entry->d_name, SUCCESS_NAME) == 0;
    }
    bool ok = errno == 0 || FAIL_ERRNO(error, "cannot list %s", folder);
    (void)closedir(directory); /* only read */
    return ok;
}

static bool remove_file(const char *path, Error *error) {
    return unlink(path) == 0 || errno == ENOENT || FAIL_ERRNO(error, "cannot remove %s", path);
}

/* A draft that stays, such as another user's, does no harm. */
static bool sweep_drafts(const char *folder, Error *error) {
    Listing listing;
    bool ok = list_folder(folder, &listing, error);
    for (size_t i = 0; i < listing.drafts.count; i++) {
        (void)unlink(listing.drafts.items[i]);
        pulse_beat();
    }
    listing_clear(&listing);
    return ok;
}

bool folder_list_parts(const char *folder, const Manifest *manifest, bool *done, Error *error) {
    Listing listing;
    bool ok = list_folder(folder, &listing, error);
    for (int64_t part = 0; part < manifest->part_count; part++) {
        done[part] = false;
    }
    for (size_t i = 0; i < listing.parts.count; i++) {
        if (listing.parts.items[i] < manifest->part_count) {
            done[listing.parts.items[i]] = true;
        }
    }
    listing_clear(&listing);
    return ok;
}

bool folder_count_strays(const char *folder, const Manifest *manifest, int64_t *count,
                         int64_t *first, Error *error) {
    Listing listing;
    bool ok = list_folder(folder, &listing, error);
    *count = 0;
    *first = INT64_MAX;
    for (size_t i = 0; i < listing.parts.count; i++) {
        if (listing.parts.items[i] >= manifest->part_count) {
            *count += 1;
            *first = MIN(*first, listing.parts.items[i]);
        }
    }
    listing_clear(&listing);
    return ok;
}

bool folder_has_all_parts(const char *folder, const Manifest *manifest, bool *has_all,
                          Error *error) {
    bool *done = NEW_ARRAY(bool, manifest->part_count);
    bool ok = folder_list_parts(folder, manifest, done, error);
    *has_all = ok && !memchr(done, false, (size_t)manifest->part_count);
    free(done);
    return ok;
}

bool folder_has_output(const char *folder, bool *has_output, Error *error) {
    Listing listing;
    bool ok = list_folder(folder, &listing, error);
    *has_output = listing.parts.count > 0 || listing.has_success;
    listing_clear(&listing);
    return ok;
}

bool folder_count_part(const char *folder, const Manifest *manifest, int64_t part, PartCounts *sum,
                       Error *error) {
    char *path = part_path(folder, part);
    PartReader *reader = part_reader_open(path, manifest, part, error);
    bool ok = reader || FAIL_WITHIN(error, "%s", path);
    if (ok) {
        part_counts_add(sum, part_reader_counts(reader));
    }
    part_reader_close(reader);
    free(path);
    pulse_beat();
    return ok;
}

typedef struct {
    const char *folder;
    const Manifest *manifest;
    const int64_t *parts;
    PartCounts *counts;
    pthread_mutex_t lock; /* guards the rest */
    int64_t failed_part;  /* the lowest, or INT64_MAX */
    Error *error;
} Census;

static void count_one_part(void *context, int64_t task, int thread) {
    (void)thread;
    Census *census = context;
    int64_t part = census->parts[task];
    Error error;
    census->counts[part] = (PartCounts){0};
    if (folder_count_part(census->folder, census->manifest, part, &census->counts[part], &error)) {
        return;
    }
    mutex_lock(&census->lock);
    if (part < census->failed_part) {
        census->failed_part = part;
        *census->error = error;
    }
    mutex_unlock(&census->lock);
}

bool folder_count_parts(const char *folder, const Manifest *manifest, const bool *wanted,
                        PartCounts *counts, Error *error) {
    ARRAY(int64_t) parts = {0};
    for (int64_t part = 0; part < manifest->part_count; part++) {
        if (wanted[part]) {
            ARRAY_PUSH(&parts, part);
        }
    }
    Census census = {.folder = folder,
                     .manifest = manifest,
                     .parts = parts.items,
                     .counts = counts,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .failed_part = INT64_MAX,
                     .error = error};
    ThreadPool *pool = thread_pool_create((int)MIN(parts.count, PARTS_OPENED_AT_ONCE));
    thread_pool_run(pool, (int64_t)parts.count, count_one_part, &census);
    thread_pool_free(pool);
    free(parts.items);
    return census.failed_part == INT64_MAX;
}

static json_t *with_counts(json_t *object, const PartCounts *counts) {
    json_put(object, "records", json_integer(counts->records));
    json_put(object, "rows", json_integer(counts->rows));
    json_put(object, "tokens", json_integer(counts->tokens));
    json_put(object, "targets", json_integer(counts->targets));
    json_put(object, "rejects", json_integer(counts->rejects));
    return object;
}

static json_t *describe_success(const Manifest *manifest, const PartCounts *counts) {
    PartCounts total = {0};
    json_t *parts = json_array();
    for (int64_t part = 0; part < manifest->part_count; part++) {
        part_counts_add(&total, &counts[part]);
        json_push(parts, with_counts(json_object(), &counts[part]));
    }
    json_t *success = with_counts(json_stamped_object(manifest->job_id), &total);
    json_put(success, "parts", parts);
    return success;
}

bool folder_check_success(const char *folder, const Manifest *manifest, const PartCounts *counts,
                          Error *error) {
    char *path = path_join(folder, SUCCESS_NAME);
    json_t *stated = json_read_object(path, 0, error);
    json_t *found = describe_success(manifest, counts);
    bool ok = stated &&
              (json_equal(stated, found) || FAIL(error, "%s does not agree with the parts", path));
    json_decref(found);
    json_decref(stated);
    free(path);
    if (!ok && (error->system_code == 0 || error->system_code == ENOENT)) {
        error_set(error, "%s; the job's command writes it anew", error->message);
    }
    return ok;
}

/* A file that is there with other figures is damaged, or from before a part was made again. */
static bool publish_success(const char *folder, const Manifest *manifest, const PartCounts *counts,
                            const char *path, Error *error) {
    json_t *success = describe_success(manifest, counts);
    Buffer text = {0};
    Buffer present = {0};
    json_write_line(&text, success, JSON_INDENT(2));
    bool exists = file_read(path, &present, error);
    bool ok = exists || error->system_code == ENOENT;
    if (ok && !text_equal(buffer_text(&present), buffer_text(&text))) {
        /* The sync keeps _SUCCESS from outlasting a part that another job has only just linked. */
        ok = (!exists || remove_file(path, error)) && folder_sync(folder, error) &&
             draft_publish_text(folder, path, buffer_text(&text), error);
    }
    buffer_free(&present);
    buffer_free(&text);
    json_decref(success);
    return ok;
}

static bool has_every_part(const char *folder, const Manifest *manifest, bool *done, bool *complete,
                           Error *error) {
    bool ok = folder_list_parts(folder, manifest, done, error);
    *complete = ok && !memchr(done, false, (size_t)manifest->part_count);
    return ok;
}

/* Lists the parts, and takes _SUCCESS from a folder that lacks one. */
static bool take_stock(const char *folder, const Manifest *manifest, const char *success,
                       bool *done, bool *complete, Error *error) {
    bool was_complete = false;
    bool ok = path_check_exists(success, &was_complete, error) &&
              has_every_part(folder, manifest, done, complete, error);
    if (ok && was_complete && !*complete) {
        /* Look again afterwards: another job may just have completed the folder. */
        ok = remove_file(success, error) && has_every_part(folder, manifest, done, complete, error);
    }
    return ok;
}

bool folder_finish_share(const char *folder, const Manifest *manifest, int32_t share,
                         int32_t share_count, PartCounts *sum, bool *complete, Error *error) {
    char *success = path_join(folder, SUCCESS_NAME);
    bool *wanted = NEW_ARRAY(bool, manifest->part_count);
    PartCounts *counts = NEW_ARRAY(PartCounts, manifest->part_count);
    *complete = false;
    bool ok = take_stock(folder, manifest, success, wanted, complete, error);
    for (int64_t part = 0; !*complete && part < manifest->part_count; part++) {
        wanted[part] &= part % share_count == share;
    }
    ok = ok && folder_count_parts(folder, manifest, wanted, counts, error);
    if (ok && *complete) {
        ok = publish_success(folder, manifest, counts, success, error) &&
             sweep_drafts(folder, error);
    }
    *sum = (PartCounts){0};
    for (int64_t part = 0; part < manifest->part_count; part++) {
        if (part % share_count == share) {
            part_counts_add(sum, &counts[part]);
        }
    }
    free(counts);
    free(wanted);
    free(success);
    return ok;
}

bool folder_finish(const char *folder, const Manifest *manifest, bool *complete, Error *error) {
    const int32_t no_share = -1;
    return folder_finish_share(folder, manifest, no_share, 1, &(PartCounts){0}, complete, error);
}

static bool is_our_json(const char *path, Error *error) {
    Buffer text = {0};
    bool ours = file_read(path, &text, error) &&
                (json_is_stamped(buffer_text(&text)) ||
                 FAIL(error, "%s does not start as llmbatch writes it", path));
    buffer_free(&text);
    return ours;
}

/* Other programs use these names too. Our manifest vouches for all of them, also damaged ones. */
static bool holds_only_our_files(const char *folder, const Listing *listing, const char *manifest,
                                 const char *success, Error *error) {
    bool has_manifest = false;
    if (!path_check_exists(manifest, &has_manifest, error)) {
        return false;
    }
    if (has_manifest) {
        return is_our_json(manifest, error);
    }
    bool ok = !listing->has_success || is_our_json(success, error);
    for (size_t i = 0; ok && i < listing->parts.count; i++) {
        ok = folder_count_part(folder, NULL, listing->parts.items[i], &(PartCounts){0}, error);
    }
    return ok;
}

/* The drafts go before the listing, so that none of them can become a part that it misses. */
static bool remove_results(const char *folder, const char *success, Error *error) {
    Listing listing = {0};
    bool ok = remove_file(success, error) && folder_sync(folder, error) &&
              sweep_drafts(folder, error) && list_folder(folder, &listing, error);
    for (size_t i = 0; ok && i < listing.parts.count; i++) {
        char *path = part_path(folder, listing.parts.items[i]);
        ok = remove_file(path, error);
        free(path);
        pulse_beat();
    }
    listing_clear(&listing);
    return ok && folder_sync(folder, error);
}

bool folder_clear(const char *folder, Error *error) {
    bool exists = false;
    bool is_known = path_check_exists(folder, &exists, error);
    if (!exists) {
        return is_known;
    }
    char *manifest = path_join(folder, MANIFEST_NAME);
    char *success = path_join(folder, SUCCESS_NAME);
    Listing listing;
    bool ok = list_folder(folder, &listing, error) &&
              (holds_only_our_files(folder, &listing, manifest, success, error) ||
               FAIL_WITHIN(error, "nothing was overwritten%s",
                           error->system_code ? ""
                                              : ", because a file may be another "
                                                "program's; remove it, or choose another folder"));
    /* Twice, because the old job may still run, and publishes for as long as it has a manifest. */
    ok = ok && remove_results(folder, success, error) && remove_file(manifest, error) &&
         remove_results(folder, success, error);
    listing_clear(&listing);
    free(success);
    free(manifest);
    return ok;
}

/* A part that is damaged itself is nobody's. */
static bool check_no_part_of(const char *folder, const Manifest *job, Error *error) {
    Listing listing;
    bool ok = list_folder(folder, &listing, error);
    for (size_t i = 0; ok && i < listing.parts.count; i++) {
        char *path = part_path(folder, listing.parts.items[i]);
        PartReader *reader = part_reader_open(path, NULL, 0, error);
        if (!reader) {
            ok = !error->system_code || FAIL_WITHIN(error, "%s", path);
        } else if (strcmp(part_reader_job_id(reader), job->job_id) == 0) {
            ok = FAIL(error,
                      "nothing was overwritten: the manifest in %s is damaged, but %s is this "
                      "job's own. Restore the manifest from a copy, or remove it to begin anew",
                      folder, path_name(path));
        }
        part_reader_close(reader);
        free(path);
        pulse_beat();
    }
    listing_clear(&listing);
    return ok;
}

bool folder_replace(const char *folder, const Manifest *successor, Error *error) {
    Manifest *present = NULL;
    bool ok = manifest_read(folder, &present, error);
    /* A manifest with the successor's id can have been taken for another's only by its damage. */
    if (ok ? present && strcmp(present->job_id, successor->job_id) == 0 : !error->system_code) {
        ok = check_no_part_of(folder, successor, error);
    }
    manifest_free(present);
    return ok && folder_clear(folder, error);
}

bool folder_probe(const char *folder, Error *error) {
    char *success = path_join(folder, SUCCESS_NAME);
    bool ok = false;
    /* A job that completes the folder sweeps the probe's files away. */
    for (int attempt = 0; !ok && attempt < PROBE_ATTEMPTS && (attempt == 0 || path_exists(success));
         attempt++) {
        char *path = draft_new_path(folder);
        ok = draft_publish_text(folder, path, text_of("probe\n"), error);
        (void)unlink(path); /* or it is swept later */
        free(path);
    }
    free(success);
    return ok;
}

int folder_open_scratch(const char *folder, Error *error) {
    Draft *draft = draft_create(folder, error);
    if (!draft) {
        return -1;
    }
    int descriptor = draft->descriptor;
    draft->descriptor = -1;
    draft_discard(draft);
    return descriptor;
}
