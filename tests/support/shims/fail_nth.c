/* For LD_PRELOAD. Counts the calls that write, sync, close or name a file in the folder FAIL_FOLDER
 * (an absolute path without links), and makes call number FAIL_CALL, from 1, fail as on a full
 * disk. It says so on standard error. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define NEXT(function) (__extension__(__typeof__(&(function))) dlsym(RTLD_NEXT, #function))

static atomic_long call_count;

static bool fails_on_path(const char *call, const char *path) {
    const char *folder = getenv("FAIL_FOLDER");
    const char *number = getenv("FAIL_CALL");
    char resolved[PATH_MAX];
    if (!folder || !number || !realpath(path, resolved)) {
        return false;
    }
    size_t length = strlen(folder);
    if (strncmp(resolved, folder, length) != 0 || !strchr("/", resolved[length]) ||
        atomic_fetch_add(&call_count, 1) + 1 != strtol(number, NULL, 10)) {
        return false;
    }
    fprintf(stderr, "fail_nth: %s\n", call);
    errno = ENOSPC;
    return true;
}

/* A file that has lost its name no longer resolves, so scratch files are not counted. */
static bool fails_on(const char *call, int descriptor) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return fails_on_path(call, path);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */

EXPORTED ssize_t write(int descriptor, const void *data, size_t size) {
    return fails_on("write", descriptor) ? -1 : NEXT(write)(descriptor, data, size);
}

EXPORTED ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    return fails_on("write", descriptor) ? -1 : NEXT(pwrite)(descriptor, data, size, offset);
}

EXPORTED int ftruncate(int descriptor, off_t size) {
    return fails_on("write", descriptor) ? -1 : NEXT(ftruncate)(descriptor, size);
}

EXPORTED int fsync(int descriptor) {
    return fails_on("sync", descriptor) ? -1 : NEXT(fsync)(descriptor);
}

/* As on NFS, a close that fails has still closed the file. */
EXPORTED int close(int descriptor) {
    bool fails =
        (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY && fails_on("close", descriptor);
    int result = NEXT(close)(descriptor);
    errno = fails ? ENOSPC : errno;
    return fails ? -1 : result;
}

EXPORTED int link(const char *from, const char *to) {
    return fails_on_path("link", from) ? -1 : NEXT(link)(from, to);
}

EXPORTED int rename(const char *from, const char *to) {
    return fails_on_path("rename", from) ? -1 : NEXT(rename)(from, to);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
