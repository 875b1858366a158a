#include "llmbatch/base/host_memory.h"

#include <errno.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

/* The names that a version of control groups uses. */
typedef struct {
    const char *entry; /* what precedes the process's group in proc/self/cgroup */
    const char *mount, *limit, *usage;
    const char *cached[2]; /* lines of memory.stat */
} GroupVersion;

static const GroupVersion versions[] = {
    {"::", "sys/fs/cgroup", "memory.max", "memory.current", {"\nactive_file", "\ninactive_file"}},
    {":memory:",
     "sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"\ntotal_active_file", "\ntotal_inactive_file"}},
};

/* The rest of the line after `label`, which the caller frees; NULL without such a file or label.
 * A container may hide the file; any other failure to read it is kept in `failure`. */
static char *read_after(const char *folder, const char *name, const char *label, Error *failure) {
    char *path = path_join(folder, name);
    Buffer content = {0};
    Error error;
    const char *found = NULL;
    if (file_read(path, &content, &error)) {
        found = strstr(content.data, label);
    } else if (error.system_code != ENOENT && error.system_code != ENOTDIR &&
               error.system_code != EACCES && error.system_code != EPERM) {
        *failure = error;
    }
    char *rest = NULL;
    if (found) {
        found += strlen(label);
        rest = string_format("%.*s", (int)strcspn(found, "\n"), found);
    }
    buffer_free(&content);
    free(path);
    return rest;
}

/* `otherwise` also stands for "max". */
static int64_t read_number(const char *folder, const char *name, const char *label,
                           int64_t otherwise, Error *failure) {
    char *text = read_after(folder, name, label, failure);
    char *end = text;
    int64_t number = text ? strtoll(text, &end, 10) : 0;
    number = end == text ? otherwise : number;
    free(text);
    return number;
}

static int64_t room_in_group(const char *folder, const GroupVersion *version, Error *failure) {
    int64_t used = read_number(folder, version->usage, "", 0, failure);
    for (size_t i = 0; i < COUNT_OF(version->cached); i++) {
        used -= read_number(folder, "memory.stat", version->cached[i], 0, failure);
    }
    return read_number(folder, version->limit, "", INT64_MAX, failure) - MAX(used, 0);
}

/* Slurm puts the limit on the job, some levels above the task's own group. */
static int64_t room_in_groups(const char *root, const GroupVersion *version, Error *failure) {
    char *group = read_after(root, "proc/self/cgroup", version->entry, failure);
    int64_t room = INT64_MAX;
    for (char *end = group ? strchr(group, '\0') : NULL; end; end = strrchr(group, '/')) {
        *end = '\0';
        char *folder = string_format("%s/%s%s", root, version->mount, group);
        int64_t here = room_in_group(folder, version, failure);
        room = MIN(room, here);
        free(folder);
    }
    free(group);
    return room;
}

bool host_memory_available(const char *root, int64_t *bytes, Error *error) {
    error->system_code = 0;
    *bytes = read_number(root, "proc/meminfo", "MemAvailable:", -1, error) * KIB;
    if (*bytes < 0) {
        return FAIL(error, "cannot read MemAvailable from /proc/meminfo");
    }
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        int64_t room = room_in_groups(root, &versions[i], error);
        *bytes = MIN(*bytes, MAX(room, 0));
    }
    return error->system_code == 0;
}
