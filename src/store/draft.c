#include "draft.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/random.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/store/folder.h"

enum { NAME_DIGITS = 32 };

/* The lock guards the rest. */
static pthread_mutex_t drafts_lock = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(Draft *) live_drafts;
static bool abandoned;

char *draft_new_path(const char *folder) {
    uint64_t bits[2];
    REQUIRE(getentropy(bits, sizeof bits) == 0);
    return string_format("%s/%s%016" PRIx64 "%016" PRIx64 "%s", folder, DRAFT_PREFIX, bits[0],
                         bits[1], DRAFT_SUFFIX);
}

bool draft_is_name(const char *name) {
    if (!text_starts_with(text_of(name), text_of(DRAFT_PREFIX))) {
        return false;
    }
    const char *digits = name + strlen(DRAFT_PREFIX);
    return strspn(digits, "0123456789abcdef") == NAME_DIGITS &&
           strcmp(digits + NAME_DIGITS, DRAFT_SUFFIX) == 0;
}

Draft *draft_create(const char *folder, Error *error) {
    char *path = draft_new_path(folder);
    Draft *draft = NULL;
    mutex_lock(&drafts_lock);
    errno = ECANCELED;
    int descriptor = abandoned ? -1 : open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) {
        error_set_errno(error, "cannot create a file in %s", folder);
        free(path);
    } else {
        draft = NEW(Draft);
        *draft = (Draft){.folder = string_copy(folder), .path = path, .descriptor = descriptor};
        ARRAY_PUSH(&live_drafts, draft);
    }
    mutex_unlock(&drafts_lock);
    return draft;
}

static bool sync_and_link(Draft *draft, const char *path, Error *error) {
    bool ok = fsync(draft->descriptor) == 0 || FAIL_ERRNO(error, "cannot sync %s", path);
    /* NFS may report a failed write only here. */
    if (close(draft->descriptor) != 0 && ok) {
        ok = FAIL_ERRNO(error, "cannot write %s", path);
    }
    draft->descriptor = -1;
    if (ok && link(draft->path, path) != 0) {
        bool unsupported = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
        const char *hint =
            unsupported ? " (the output needs a file system with hard links)"
            : errno == ENOENT
                ? " (its temporary file is gone; another job's --overwrite removes those)"
                : "";
        ok = FAIL_ERRNO(error, "cannot publish %s%s", path, hint);
    }
    return ok;
}

bool draft_publish(Draft *draft, const char *path, Error *error) {
    /* This also covers NFS reporting a link as failed after it has made it. */
    return (sync_and_link(draft, path, error) || path_exists(path)) &&
           folder_sync(draft->folder, error);
}

void draft_discard(Draft *draft) {
    if (!draft) {
        return;
    }
    /* A failure here loses nothing: what stays is swept when the folder is complete. */
    if (draft->descriptor >= 0) {
        (void)close(draft->descriptor);
    }
    (void)unlink(draft->path);
    mutex_lock(&drafts_lock);
    for (size_t i = 0; i < live_drafts.count; i++) {
        if (live_drafts.items[i] == draft) {
            live_drafts.items[i] = live_drafts.items[--live_drafts.count];
        }
    }
    mutex_unlock(&drafts_lock);
    free(draft->path);
    free(draft->folder);
    free(draft);
}

bool draft_publish_text(const char *folder, const char *path, Text text, Error *error) {
    Draft *draft = draft_create(folder, error);
    if (!draft) {
        return false;
    }
    bool ok = false;
    if (file_write_at(draft->descriptor, text.data, text.size, 0)) {
        ok = draft_publish(draft, path, error);
    } else {
        error_set_errno(error, "cannot write %s", path);
        ok = path_exists(path);
    }
    draft_discard(draft);
    return ok;
}

bool folder_sync(const char *folder, Error *error) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* EINVAL: a file system that has nothing to sync for a folder. */
    bool ok = (descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL)) ||
              FAIL_ERRNO(error, "cannot sync the folder %s", folder);
    if (descriptor >= 0) {
        (void)close(descriptor); /* only read */
    }
    return ok;
}

/* Without its temporary name, a draft cannot be linked. */
void folder_abandon_drafts(void) {
    mutex_lock(&drafts_lock);
    abandoned = true;
    for (size_t i = 0; i < live_drafts.count; i++) {
        (void)unlink(live_drafts.items[i]->path);
    }
    mutex_unlock(&drafts_lock);
}
