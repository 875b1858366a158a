/* For LD_PRELOAD. Counts one kind of calls on the folder FAIL_FOLDER (an absolute path without
 * links) and on what lies in it, and makes call number FAIL_CALL, from 1, fail. It says so on
 * standard error. Without FAIL_READING, the calls are those that write, sync, close or name a file,
 * and fail as on a full disk. With it, they are those that open, examine, read or list, and
 * fail as on a file server that has lost a handle. */
#undef _FORTIFY_SOURCE /* which defines some of these functions inline */

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define NEXT(function) (__extension__(__typeof__(&(function))) dlsym(RTLD_NEXT, #function))

typedef enum { WRITING, READING } Kind;

static atomic_long call_count;

/* The path need not exist, so it is not resolved: a test names its files without links or "..". */
static bool fails_on_path(Kind kind, const char *call, const char *path) {
    const char *folder = getenv("FAIL_FOLDER");
    const char *number = getenv("FAIL_CALL");
    char here[PATH_MAX] = "";
    if (!folder || !number || kind != (getenv("FAIL_READING") ? READING : WRITING) ||
        (path[0] != '/' && !getcwd(here, sizeof here))) {
        return false;
    }
    char whole[2 * PATH_MAX];
    snprintf(whole, sizeof whole, "%s%s%s", here, here[0] ? "/" : "", path);
    size_t length = strlen(folder);
    if (strncmp(whole, folder, length) != 0 || !strchr("/", whole[length]) ||
        atomic_fetch_add(&call_count, 1) + 1 != strtol(number, NULL, 10)) {
        return false;
    }
    fprintf(stderr, "fail_nth: %s %s\n", call, whole);
    errno = kind == READING ? ESTALE : ENOSPC;
    return true;
}

/* Scratch files, which have lost their names, are not counted. */
static bool fails_on(Kind kind, const char *call, int descriptor) {
    char link[64];
    char path[PATH_MAX] = "";
    int before = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    bool has_name =
        readlink(link, path, sizeof path - 1) > 0 && path[0] == '/' && !strstr(path, " (deleted)");
    errno = before;
    return has_name && fails_on_path(kind, call, path);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */

EXPORTED ssize_t write(int descriptor, const void *data, size_t size) {
    return fails_on(WRITING, "write", descriptor) ? -1 : NEXT(write)(descriptor, data, size);
}

EXPORTED ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    return fails_on(WRITING, "write", descriptor) ? -1
                                                  : NEXT(pwrite)(descriptor, data, size, offset);
}

EXPORTED int ftruncate(int descriptor, off_t size) {
    return fails_on(WRITING, "write", descriptor) ? -1 : NEXT(ftruncate)(descriptor, size);
}

EXPORTED int fsync(int descriptor) {
    return fails_on(WRITING, "sync", descriptor) ? -1 : NEXT(fsync)(descriptor);
}

/* As on NFS, a close that fails has still closed the file. */
EXPORTED int close(int descriptor) {
    bool fails = (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY &&
                 fails_on(WRITING, "close", descriptor);
    int result = NEXT(close)(descriptor);
    errno = fails ? ENOSPC : errno;
    return fails ? -1 : result;
}

EXPORTED int link(const char *from, const char *to) {
    return fails_on_path(WRITING, "link", from) ? -1 : NEXT(link)(from, to);
}

EXPORTED int rename(const char *from, const char *to) {
    return fails_on_path(WRITING, "rename", from) ? -1 : NEXT(rename)(from, to);
}

EXPORTED int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return fails_on_path(READING, "open", path) ? -1 : NEXT(open)(path, flags, mode);
}

EXPORTED FILE *fopen(const char *path, const char *mode) {
    return fails_on_path(READING, "open", path) ? NULL : NEXT(fopen)(path, mode);
}

EXPORTED int access(const char *path, int mode) {
    return fails_on_path(READING, "stat", path) ? -1 : NEXT(access)(path, mode);
}

EXPORTED int stat(const char *path, struct stat *status) {
    return fails_on_path(READING, "stat", path) ? -1 : NEXT(stat)(path, status);
}

EXPORTED int lstat(const char *path, struct stat *status) {
    return fails_on_path(READING, "stat", path) ? -1 : NEXT(lstat)(path, status);
}

EXPORTED int fstat(int descriptor, struct stat *status) {
    return fails_on(READING, "stat", descriptor) ? -1 : NEXT(fstat)(descriptor, status);
}

EXPORTED off_t lseek(int descriptor, off_t offset, int whence) {
    return fails_on(READING, "stat", descriptor) ? -1 : NEXT(lseek)(descriptor, offset, whence);
}

EXPORTED ssize_t read(int descriptor, void *data, size_t size) {
    return fails_on(READING, "read", descriptor) ? -1 : NEXT(read)(descriptor, data, size);
}

EXPORTED ssize_t pread(int descriptor, void *data, size_t size, off_t offset) {
    return fails_on(READING, "read", descriptor) ? -1 : NEXT(pread)(descriptor, data, size, offset);
}

EXPORTED DIR *opendir(const char *path) {
    return fails_on_path(READING, "list", path) ? NULL : NEXT(opendir)(path);
}

EXPORTED struct dirent *readdir(DIR *directory) {
    return fails_on(READING, "list", dirfd(directory)) ? NULL : NEXT(readdir)(directory);
}

EXPORTED int scandir(const char *path, struct dirent ***entries, int (*keep)(const struct dirent *),
                     int (*compare)(const struct dirent **, const struct dirent **)) {
    return fails_on_path(READING, "list", path) ? -1 : NEXT(scandir)(path, entries, keep, compare);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
