#include "llmbatch/store/input_folders.h"

#include "llmbatch/base/file.h"
#include "llmbatch/store/folder.h"
#include "stored_rows.h"

static bool open_part(const StoredRowSource *source, const char *path, ReadDepth depth,
                      StoredRows **rows, Error *error) {
    const InputFolders *inputs = (const InputFolders *)source;
    const int64_t part = part_from_name(path_name(path));
    *rows = NULL;
    for (size_t i = 0; part >= 0 && i < inputs->folders.count; i++) {
        const InputFolder *folder = &inputs->folders.items[i];
        char *own = part_path(folder->path, part);
        bool is_its = part < folder->manifest->part_count && strcmp(own, path) == 0;
        free(own);
        if (is_its) {
            *rows =
                stored_rows_open(path, folder->manifest, part, inputs->query_count, depth, error);
            return *rows != NULL;
        }
    }
    return true;
}

InputFolders *input_folders_create(int32_t query_count) {
    InputFolders *inputs = NEW(InputFolders);
    inputs->source = (StoredRowSource){open_part, stored_rows_close, stored_rows_read};
    inputs->query_count = query_count;
    return inputs;
}

void input_folders_free(InputFolders *inputs) {
    if (inputs) {
        for (size_t i = 0; i < inputs->folders.count; i++) {
            free(inputs->folders.items[i].path);
            manifest_free(inputs->folders.items[i].manifest);
        }
        free(inputs->folders.items);
        free(inputs);
    }
}

bool input_folders_add(InputFolders *inputs, const char *path, PathList *parts, Error *error) {
    Manifest *manifest = manifest_require(path, error);
    if (!manifest) {
        return false;
    }
    ARRAY_PUSH(&inputs->folders, (InputFolder){string_copy(path), manifest});
    const int32_t stored = manifest->format.top_count;
    if (stored > 0 && stored < inputs->query_count) {
        return FAIL(error,
                    "--query-ids is %d, but %s has only the best %d of each target: ask for fewer, "
                    "or make that folder with a higher --logprobs",
                    inputs->query_count, path, stored);
    }
    bool is_finished = false;
    if (!folder_has_all_parts(path, manifest, &is_finished, error)) {
        return false;
    }
    for (int64_t part = 0; is_finished && part < manifest->part_count; part++) {
        ARRAY_PUSH(parts, part_path(path, part));
    }
    return is_finished ||
           FAIL(error, "%s is the output of an unfinished job: run its command again first", path);
}
