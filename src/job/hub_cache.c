/* Repo ids, looked up where huggingface_hub keeps its downloads. */
#include <errno.h>

#include "llmbatch/base/file.h"
#include "llmbatch/job/teacher.h"

static char *cache_directory(void) {
    static const char *const places[][2] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
        {"HOME", "/.cache/huggingface/hub"},
    };
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *root = getenv(places[i][0]);
        if (root && *root) {
            return string_format("%s%s", root, places[i][1]);
        }
    }
    return string_copy(".cache/huggingface/hub");
}

/* Sets `*snapshot` to the folder of the repository's main branch, or to NULL if there is none. */
static bool find_snapshot(const char *cache, const char *repository, char **snapshot,
                          Error *error) {
    Buffer root = {0};
    buffer_printf(&root, "%s/models--", cache);
    for (const char *next = repository; *next; next++) {
        buffer_append_text(&root, *next == '/' ? text_of("--") : (Text){next, 1});
    }
    char *reference = path_join(root.data, "refs/main");
    Buffer commit = {0};
    bool is_known = false;
    bool ok = path_check_exists(reference, &is_known, error) &&
              (!is_known || file_read(reference, &commit, error));
    *snapshot = NULL;
    if (ok && is_known) {
        char *path = string_format("%s/snapshots/%.*s", root.data,
                                   (int)strcspn(commit.data, " \r\n"), commit.data);
        PathKind kind = PATH_ABSENT;
        ok = path_examine(path, &kind, error);
        *snapshot = kind == PATH_DIRECTORY ? string_copy(path) : NULL;
        free(path);
    }
    buffer_free(&commit);
    free(reference);
    buffer_free(&root);
    return ok;
}

char *teacher_locate(const char *model, Error *error) {
    PathKind kind = PATH_ABSENT;
    if (!path_examine(model, &kind, error)) {
        return NULL;
    }
    if (kind == PATH_DIRECTORY) {
        return string_copy(model);
    }
    if (kind == PATH_FILE) {
        error_set(error, "--model %s is a file; give the folder that holds config.json", model);
        return NULL;
    }
    if (model[0] == '/' || model[0] == '.') {
        errno = ENOENT;
        error_set_errno(error, "--model %s", model);
        return NULL;
    }
    char *cache = cache_directory();
    char *snapshot = NULL;
    if (find_snapshot(cache, model, &snapshot, error) && !snapshot) {
        error_set(error,
                  "--model %s is neither a folder nor in the hub cache %s; llmbatch fetches "
                  "nothing, so run `hf download %s` first",
                  model, cache, model);
    }
    free(cache);
    return snapshot;
}
