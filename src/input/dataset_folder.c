#include "llmbatch/input/dataset_folder.h"

#include <dirent.h>

#include "file_kind.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/log.h"
#include "llmbatch/cluster/launch.h"
#include "splits.h"

/* What `datasets` and the hub keep beside the rows. */
static const char *const notes[] = {"config.json", "dataset_dict.json", "dataset_info.json",
                                    "dataset_infos.json", "state.json"};

/* The files that a walk has found, as paths below its folder. */
typedef struct {
    const char *folder;
    PathList of_kind[FILE_KIND_COUNT];
} Walk;

void path_list_free(PathList *paths) {
    for (size_t i = 0; i < paths->count; i++) {
        free(paths->items[i]);
    }
    free((void *)paths->items);
    *paths = (PathList){0};
}

/* `*object` is NULL where the file is absent. */
static bool read_note(const char *folder, const char *name, json_t **object, Error *error) {
    char *path = path_join(folder, name);
    bool exists = false;
    bool ok = path_check_exists(path, &exists, error);
    *object = ok && exists ? json_read_object(path, JSON_ALLOW_NUL, error) : NULL;
    free(path);
    return ok && (!exists || *object);
}

/* A user's own manifest.json may hold anything, so one that does not parse is no failure. */
bool dataset_folder_is_output(const char *folder, bool *is_output, Error *error) {
    json_t *manifest = NULL;
    Error reason;
    if (!read_note(folder, "manifest.json", &manifest, &reason) && reason.system_code != 0) {
        *error = reason;
        return false;
    }
    *is_output = json_member(manifest, "job_id") && json_member(manifest, "format_version");
    json_decref(manifest);
    return true;
}

/* Names that start with _ are Spark's own. */
static bool is_passed_over(const char *name) {
    for (size_t i = 0; i < COUNT_OF(notes); i++) {
        if (strcmp(name, notes[i]) == 0) {
            return true;
        }
    }
    return name[0] == '.' || name[0] == '_';
}

static bool walk_folder(Walk *walk, const char *prefix, Error *error);

static bool walk_entry(Walk *walk, const char *prefix, const struct dirent *entry, Error *error) {
    char *name = string_format("%s%s", prefix, entry->d_name);
    char *path = path_join(walk->folder, name);
    PathKind kind = PATH_FILE;
    bool is_output = false;
    bool ok = (entry->d_type == DT_REG || path_examine(path, &kind, error)) &&
              (kind != PATH_DIRECTORY || dataset_folder_is_output(path, &is_output, error));
    if (ok && kind != PATH_DIRECTORY) {
        PathList *list = &walk->of_kind[file_kind_of(name)];
        ARRAY_PUSH(list, string_copy(name));
    } else if (ok && !is_output) {
        char *inner = string_format("%s/", name);
        ok = walk_folder(walk, inner, error);
        free(inner);
    }
    free(path);
    free(name);
    return ok;
}

/* `prefix` is empty, or ends in a slash. */
static bool walk_folder(Walk *walk, const char *prefix, Error *error) {
    char *path = path_join(walk->folder, prefix);
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, NULL, NULL);
    bool ok = count >= 0 || FAIL_ERRNO(error, "cannot list %s", path);
    for (int i = 0; i < count; i++) {
        ok = ok &&
             (is_passed_over(entries[i]->d_name) || walk_entry(walk, prefix, entries[i], error));
        free(entries[i]);
    }
    free((void *)entries);
    free(path);
    return ok;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* Two formats in one folder are mostly the same rows twice. NAME.json beside tables is a note. */
static PathList *choose_files(Walk *walk, Error *error) {
    PathList *lists = walk->of_kind;
    if (lists[FILE_PARQUET].count + lists[FILE_ARROW].count == 0) {
        while (lists[FILE_JSON].count > 0) {
            ARRAY_PUSH(&lists[FILE_JSON_LINES], lists[FILE_JSON].items[--lists[FILE_JSON].count]);
        }
    }
    PathList *chosen = NULL;
    for (FileKind kind = FILE_JSON_LINES; kind <= FILE_ARROW; kind++) {
        if (lists[kind].count == 0) {
            continue;
        }
        qsort((void *)lists[kind].items, lists[kind].count, sizeof(char *), compare_paths);
        if (chosen) {
            error_set(error, "%s has files of two formats, such as %s and %s: name those to read",
                      walk->folder, chosen->items[0], lists[kind].items[0]);
            return NULL;
        }
        chosen = &lists[kind];
    }
    if (lists[FILE_UNFINISHED].count > 0) {
        error_set(error, "%s has %s, which seems unfinished: wait for it, or remove it",
                  walk->folder, lists[FILE_UNFINISHED].items[0]);
        return NULL;
    }
    if (!chosen) {
        error_set(error,
                  "%s is a folder with no file named *.jsonl, *.json, *.parquet or *.arrow: name "
                  "the files to read",
                  walk->folder);
    }
    return chosen;
}

/* They may be rows that the user expects, or only notes about them. */
static void warn_of_unread(Walk *walk) {
    PathList *unread = &walk->of_kind[FILE_UNREAD];
    if (unread->count > 0 && launch_is_first_task()) {
        qsort((void *)unread->items, unread->count, sizeof(char *), compare_paths);
        log_warning("%s has %s%s, which llmbatch cannot read and leaves out", walk->folder,
                    unread->items[0], unread->count > 1 ? " and more tables" : "");
    }
}

static bool list_by_names(const char *folder, PathList *paths, Error *error) {
    Walk walk = {.folder = folder};
    const PathList *names = walk_folder(&walk, "", error) ? choose_files(&walk, error) : NULL;
    bool ok = names && splits_check_one_whole(folder, names, error);
    for (size_t i = 0; ok && i < names->count; i++) {
        ARRAY_PUSH(paths, path_join(folder, names->items[i]));
    }
    if (ok) {
        warn_of_unread(&walk);
    }
    for (FileKind kind = 0; kind < FILE_KIND_COUNT; kind++) {
        path_list_free(&walk.of_kind[kind]);
    }
    return ok;
}

/* Dataset.save_to_disk(). Other Arrow files there are the caches of later calls of map(). */
static bool list_saved(const char *folder, const json_t *state, PathList *paths, Error *error) {
    const json_t *files = json_member(state, "_data_files");
    if (json_array_size(files) == 0 || json_array_size(json_member(state, "_indices_data_files"))) {
        return FAIL(error,
                    "%s/state.json lists no files, or only some of their rows: load the "
                    "dataset and save it again",
                    folder);
    }
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *name = json_member(json_array_get(files, i), "filename");
        ARRAY_PUSH(paths, path_join(folder, json_text(name).data));
    }
    return true;
}

static bool list_subfolder(const char *folder, const char *name, PathList *paths, Error *error) {
    char *path = path_join(folder, name);
    bool ok = path_name(name)[0] != '\0' && name[0] != '.'
                  ? dataset_folder_list(path, paths, error)
                  : FAIL(error, "%s names '%s' as the folder of its rows", folder, name);
    free(path);
    return ok;
}

/* DatasetDict.save_to_disk(). */
static bool list_only_split(const char *folder, const json_t *splits, PathList *paths,
                            Error *error) {
    if (json_array_size(splits) == 1) {
        return list_subfolder(folder, json_text(json_array_get(splits, 0)).data, paths, error);
    }
    Buffer list = {0};
    for (size_t i = 0; i < json_array_size(splits); i++) {
        buffer_printf(&list, "%s%s", i > 0 ? ", " : "", json_text(json_array_get(splits, i)).data);
    }
    error_set(error, "%s has %zu splits, so name the folder of one: %s", folder,
              json_array_size(splits), buffer_text(&list).data);
    buffer_free(&list);
    return false;
}

/* In the hub's cache, a dataset's folder has a snapshot of each revision. */
static bool list_main_snapshot(const char *folder, PathList *paths, Error *error) {
    char *path = path_join(folder, "refs/main");
    Buffer revision = {0};
    bool ok = file_read_text(path, &revision, error);
    if (ok) {
        char *name =
            string_format("snapshots/%.*s", (int)strcspn(revision.data, "\r\n"), revision.data);
        ok = list_subfolder(folder, name, paths, error);
        free(name);
    }
    buffer_free(&revision);
    free(path);
    return ok;
}

bool dataset_folder_list(const char *folder, PathList *paths, Error *error) {
    json_t *dictionary = NULL;
    json_t *state = NULL;
    bool has_snapshots = false;
    bool has_blobs = false;
    bool ok = read_note(folder, "dataset_dict.json", &dictionary, error) &&
              read_note(folder, "state.json", &state, error) &&
              directory_has(folder, "snapshots", &has_snapshots, error) &&
              directory_has(folder, "blobs", &has_blobs, error);
    if (ok && dictionary) {
        ok = list_only_split(folder, json_member(dictionary, "splits"), paths, error);
    } else if (ok && json_member(state, "_data_files")) {
        ok = list_saved(folder, state, paths, error);
    } else if (ok && has_snapshots && has_blobs) {
        ok = list_main_snapshot(folder, paths, error);
    } else if (ok) {
        ok = list_by_names(folder, paths, error);
    }
    json_decref(dictionary);
    json_decref(state);
    return ok;
}
