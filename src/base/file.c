#include "llmbatch/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmbatch/base/memory.h"

char *path_join(const char *directory, const char *name) {
    size_t length = strlen(directory);
    bool has_slash = length > 0 && directory[length - 1] == '/';
    return string_format("%s%s%s", directory, has_slash ? "" : "/", name);
}

const char *path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool means_absent(int code) {
    return code == ENOENT || code == ENOTDIR;
}

bool path_examine(const char *path, PathKind *kind, Error *error) {
    *kind = PATH_ABSENT;
    struct stat status;
    if (lstat(path, &status) != 0) {
        return means_absent(errno) || FAIL_ERRNO(error, "cannot examine %s", path);
    }
    if (S_ISLNK(status.st_mode) && stat(path, &status) != 0) {
        return FAIL_ERRNO(error, "cannot follow the link %s", path);
    }
    *kind = S_ISDIR(status.st_mode) ? PATH_DIRECTORY : PATH_FILE;
    return true;
}

bool path_check_exists(const char *path, bool *exists, Error *error) {
    PathKind kind = PATH_ABSENT;
    bool ok = path_examine(path, &kind, error);
    *exists = kind != PATH_ABSENT;
    return ok;
}

bool directory_has(const char *directory, const char *name, bool *exists, Error *error) {
    char *path = path_join(directory, name);
    bool ok = path_check_exists(path, exists, error);
    free(path);
    return ok;
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

static bool make_directory(const char *path, Error *error) {
    if (mkdir(path, 0777) == 0) {
        return true;
    }
    error_set_errno(error, "cannot create the folder %s", path);
    PathKind kind = PATH_ABSENT;
    return path_examine(path, &kind, error) && kind == PATH_DIRECTORY;
}

char *path_nearest_existing(const char *path, Error *error) {
    char *nearest = string_copy(path);
    bool exists = false;
    bool ok = path_check_exists(nearest, &exists, error);
    for (char *slash; ok && !exists && (slash = strrchr(nearest, '/'));) {
        slash[slash == nearest] = '\0';
        ok = path_check_exists(nearest, &exists, error);
    }
    if (!exists) {
        free(nearest);
        return ok ? string_copy(".") : NULL;
    }
    return nearest;
}

bool make_directories(const char *path, Error *error) {
    char *prefix = string_copy(path);
    bool ok = true;
    for (size_t end = 1; ok && end <= strlen(path); end++) {
        if (path[end] == '/' || path[end] == '\0') {
            prefix[end] = '\0';
            ok = make_directory(prefix, error);
            prefix[end] = path[end];
        }
    }
    free(prefix);
    return ok;
}

bool file_read(const char *path, Buffer *content, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return FAIL_ERRNO(error, "cannot open %s", path);
    }
    buffer_truncate(content, 0);
    const size_t piece = 64 * KIB;
    bool ok = true;
    for (ssize_t got = -1; ok && got != 0;) {
        size_t before = content->size;
        got = read(descriptor, buffer_extend(content, piece), piece);
        ok = got >= 0 || errno == EINTR || FAIL_ERRNO(error, "cannot read %s", path);
        buffer_truncate(content, before + (size_t)MAX(got, 0));
    }
    (void)close(descriptor); /* only read */
    return ok;
}

bool file_read_text(const char *path, Buffer *content, Error *error) {
    if (!file_read(path, content, error)) {
        return false;
    }
    Text mark = text_of("\xef\xbb\xbf");
    if (text_starts_with(buffer_text(content), mark)) {
        memmove(content->data, content->data + mark.size, content->size - mark.size);
        buffer_truncate(content, content->size - mark.size);
    }
    return true;
}

/* Counts one pread or pwrite towards `done`; false if the transfer cannot go on. */
static bool advance(ssize_t moved, size_t *done) {
    if (moved > 0) {
        *done += (size_t)moved;
    } else if (moved == 0) {
        errno = EIO;
    }
    return moved > 0 || errno == EINTR;
}

bool file_write_at(int descriptor, const void *data, size_t size, int64_t offset) {
    size_t done = 0;
    while (done < size && advance(pwrite(descriptor, (const char *)data + done, size - done,
                                         offset + (int64_t)done),
                                  &done)) {
    }
    return done == size;
}

bool file_read_at(int descriptor, void *data, size_t size, int64_t offset) {
    size_t done = 0;
    while (done < size &&
           advance(pread(descriptor, (char *)data + done, size - done, offset + (int64_t)done),
                   &done)) {
    }
    return done == size;
}
