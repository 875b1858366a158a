/* Repo ids, looked up where huggingface_hub keeps its downloads. */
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

/* The snapshot of the repository's main branch, or NULL. */
static char *find_snapshot(const char *cache, const char *repository) {
    Buffer root = {0};
    buffer_printf(&root, "%s/models--", cache);
    for (const char *next = repository; *next; next++) {
        buffer_append_text(&root, *next == '/' ? text_of("--") : (Text){next, 1});
    }
    char *reference = path_join(root.data, "refs/main");
    Buffer commit = {0};
    Error absent;
    char *snapshot = NULL;
    if (file_read(reference, &commit, &absent)) {
        snapshot = string_format("%s/snapshots/%.*s", root.data, (int)strcspn(commit.data, " \r\n"),
                                 commit.data);
    }
    buffer_free(&commit);
    free(reference);
    buffer_free(&root);
    return snapshot;
}

char *teacher_locate(const char *model, Error *error) {
    if (path_is_directory(model)) {
        return string_copy(model);
    }
    if (path_exists(model)) {
        error_set(error, "--model %s is a file; give the folder that holds config.json", model);
        return NULL;
    }
    if (model[0] == '/' || model[0] == '.') {
        error_set_errno(error, "--model %s", model);
        return NULL;
    }
    char *cache = cache_directory();
    char *snapshot = find_snapshot(cache, model);
    if (!snapshot || !path_is_directory(snapshot)) {
        error_set(error,
                  "--model %s is neither a folder nor in the hub cache %s; llmbatch fetches "
                  "nothing, so run `hf download %s` first",
                  model, cache, model);
        free(snapshot);
        snapshot = NULL;
    }
    free(cache);
    return snapshot;
}
