/* A bulletin is rewritten in place, by one write of a fixed size. Unlike a rename, that leaves the
 * folder's listing cached on every node, and NFS shows it to the next open(). */
#include "llmbatch/store/bulletin.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "draft.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"

enum { BULLETIN_BYTES = 1024 };

/* Where a draft's name has 32 random digits, a bulletin's has 8 for its kind, 8 of the job's id,
 * and 16 for its key. */
static const char heartbeat_kind[] = "00000001";
static const char long_row_kind[] = "00000002";

static char *name_start(const char *kind, const Manifest *manifest) {
    return string_format(DRAFT_PREFIX "%s%.8s", kind, manifest->job_id);
}

static char *bulletin_path(const char *folder, const char *kind, const Manifest *manifest,
                           uint64_t key) {
    char *start = name_start(kind, manifest);
    char *path = string_format("%s/%s%016" PRIx64 DRAFT_SUFFIX, folder, start, key);
    free(start);
    return path;
}

/* Takes over `path` and `bulletin`. */
static bool write_bulletin(char *path, json_t *bulletin, Error *error) {
    Buffer text = {0};
    json_write(&text, bulletin, JSON_COMPACT);
    REQUIRE(text.size < BULLETIN_BYTES);
    buffer_printf(&text, "%*s\n", (int)(BULLETIN_BYTES - 1 - text.size), "");
    int descriptor = open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    bool ok = (descriptor >= 0 && file_write_at(descriptor, text.data, text.size, 0)) ||
              FAIL_ERRNO(error, "cannot write %s", path);
    if (descriptor >= 0 && close(descriptor) != 0 && ok) {
        ok = FAIL_ERRNO(error, "cannot write %s", path);
    }
    buffer_free(&text);
    json_decref(bulletin);
    free(path);
    return ok;
}

/* Its writer may have removed it since the listing, which NFS may report as a stale handle. */
static bool read_bulletin(const char *path, json_t *bulletins, Error *error) {
    Buffer text = {0};
    bool was_read = file_read(path, &text, error);
    json_t *bulletin = was_read ? json_loadb(text.data, text.size, 0, NULL) : NULL;
    if (bulletin) {
        json_push(bulletins, bulletin);
    }
    buffer_free(&text);
    bool exists = true;
    return was_read || error->system_code == ENOENT ||
           (error->system_code == ESTALE && path_check_exists(path, &exists, error) && !exists);
}

static int is_draft(const struct dirent *entry) {
    return draft_is_name(entry->d_name);
}

/* A new array in the order of the keys, or NULL. */
static json_t *read_bulletins(const char *folder, const char *kind, const Manifest *manifest,
                              Error *error) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_draft, alphasort);
    bool ok = count >= 0 || FAIL_ERRNO(error, "cannot list %s", folder);
    char *start = name_start(kind, manifest);
    json_t *bulletins = json_array();
    for (int i = 0; i < count; i++) {
        if (ok && text_starts_with(text_of(entries[i]->d_name), text_of(start))) {
            char *path = path_join(folder, entries[i]->d_name);
            ok = read_bulletin(path, bulletins, error);
            free(path);
        }
        free(entries[i]);
    }
    free(entries);
    free(start);
    if (!ok) {
        json_decref(bulletins);
        return NULL;
    }
    return bulletins;
}

static char *heartbeat_path(const char *folder, const Manifest *manifest,
                            const Heartbeat *heartbeat) {
    return bulletin_path(folder, heartbeat_kind, manifest,
                         (uint64_t)heartbeat->share_count << 32 | (uint64_t)heartbeat->share);
}

bool heartbeat_write(const char *folder, const Manifest *manifest, const Heartbeat *heartbeat,
                     Error *error) {
    json_t *bulletin = json_pack(
        "{si si so so si sI sf ss sb sf sf sf}", "share", heartbeat->share, "share_count",
        heartbeat->share_count, "host", json_string_lossy(text_of(heartbeat->host)), "slurm_job",
        json_string_lossy(text_of(heartbeat->slurm_job)), "process", heartbeat->process, "beat",
        (json_int_t)heartbeat->beat, "interval", heartbeat->interval, "time", heartbeat->time,
        "working", heartbeat->is_working, "progress", heartbeat->progress, "tokens_per_second",
        heartbeat->tokens_per_second, "seconds_left", heartbeat->seconds_left);
    return write_bulletin(heartbeat_path(folder, manifest, heartbeat), bulletin, error);
}

void heartbeat_remove(const char *folder, const Manifest *manifest, const Heartbeat *heartbeat) {
    char *path = heartbeat_path(folder, manifest, heartbeat);
    (void)unlink(path); /* or it is swept later */
    free(path);
}

static bool parse_heartbeat(json_t *bulletin, Heartbeat *heartbeat) {
    const char *host = "";
    const char *slurm_job = "";
    const char *time = "";
    json_int_t beat = 0;
    int is_working = 0;
    bool ok =
        json_unpack(bulletin, "{si si ss ss si sI sF ss sb sF sF sF}", "share", &heartbeat->share,
                    "share_count", &heartbeat->share_count, "host", &host, "slurm_job", &slurm_job,
                    "process", &heartbeat->process, "beat", &beat, "interval", &heartbeat->interval,
                    "time", &time, "working", &is_working, "progress", &heartbeat->progress,
                    "tokens_per_second", &heartbeat->tokens_per_second, "seconds_left",
                    &heartbeat->seconds_left) == 0;
    STRING_STORE(heartbeat->host, host);
    STRING_STORE(heartbeat->slurm_job, slurm_job);
    STRING_STORE(heartbeat->time, time);
    heartbeat->beat = beat;
    heartbeat->is_working = is_working;
    return ok && heartbeat->share >= 0 && heartbeat->share < heartbeat->share_count &&
           heartbeat->interval > 0 && heartbeat->interval <= LONGEST_HEARTBEAT_INTERVAL;
}

bool heartbeats_read(const char *folder, const Manifest *manifest, HeartbeatList *list,
                     Error *error) {
    json_t *bulletins = read_bulletins(folder, heartbeat_kind, manifest, error);
    list->count = 0;
    for (size_t i = 0; i < json_array_size(bulletins); i++) {
        Heartbeat heartbeat = {0};
        if (parse_heartbeat(json_array_get(bulletins, i), &heartbeat)) {
            ARRAY_PUSH(list, heartbeat);
        }
    }
    bool ok = bulletins != NULL;
    json_decref(bulletins);
    return ok;
}

bool long_row_write(const char *folder, const Manifest *manifest, const LongRow *row,
                    Error *error) {
    json_t *bulletin =
        json_pack("{sI sI sI sI sI}", "part", (json_int_t)row->part, "file", (json_int_t)row->file,
                  "line", (json_int_t)row->line, "tokens", (json_int_t)row->tokens, "cache_tokens",
                  (json_int_t)row->cache_tokens);
    return write_bulletin(bulletin_path(folder, long_row_kind, manifest, (uint64_t)row->part),
                          bulletin, error);
}

static bool parse_long_row(const json_t *bulletin, const Manifest *manifest, LongRow *row) {
    int64_t files = (int64_t)json_array_size(manifest->inputs);
    return json_whole_number(json_member(bulletin, "part"), 0, manifest->part_count - 1,
                             &row->part) &&
           json_whole_number(json_member(bulletin, "file"), 0, files - 1, &row->file) &&
           json_whole_number(json_member(bulletin, "line"), 1, INT64_MAX, &row->line) &&
           json_whole_number(json_member(bulletin, "tokens"), 1, INT64_MAX, &row->tokens) &&
           json_whole_number(json_member(bulletin, "cache_tokens"), 0, INT64_MAX,
                             &row->cache_tokens);
}

bool long_rows_read(const char *folder, const Manifest *manifest, LongRowList *list, Error *error) {
    json_t *bulletins = read_bulletins(folder, long_row_kind, manifest, error);
    list->count = 0;
    for (size_t i = 0; i < json_array_size(bulletins); i++) {
        LongRow row = {0};
        if (parse_long_row(json_array_get(bulletins, i), manifest, &row)) {
            ARRAY_PUSH(list, row);
        }
    }
    bool ok = bulletins != NULL;
    json_decref(bulletins);
    return ok;
}

void long_row_describe(const Manifest *manifest, const LongRow *row, Buffer *text) {
    const json_t *input = json_array_get(manifest->inputs, (size_t)row->file);
    buffer_append_visible(text, json_text(json_member(input, "path")));
    buffer_printf(text,
                  ", line %" PRId64 ": the row needs cache for %s tokens, and the replica had it "
                  "for %s",
                  row->line, readable_count(row->tokens).text,
                  readable_count(row->cache_tokens).text);
}
