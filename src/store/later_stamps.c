#include "llmbatch/store/later_stamps.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "draft.h"
#include "json_output.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

enum { STAMPS_KEPT = 16 };

bool later_stamps_read(const char *folder, const Manifest *manifest, json_t **stamps,
                       Error *error) {
    char *path = path_join(folder, LATER_STAMPS_NAME);
    Buffer text = {0};
    bool was_read = file_read(path, &text, error);
    json_t *root = was_read ? json_loadb(text.data, text.size, 0, NULL) : NULL;
    bool is_ours = text_equal(json_text(json_member(root, "job_id")), text_of(manifest->job_id));
    const json_t *stored = is_ours ? json_member(root, "stamps") : NULL;
    *stamps = json_array();
    for (size_t file = 0; file < json_array_size(manifest->inputs); file++) {
        json_t *known = json_array_get(stored, file);
        json_push(*stamps, json_is_array(known) ? json_incref(known) : json_array());
    }
    json_decref(root);
    buffer_free(&text);
    free(path);
    return was_read || error->system_code == ENOENT;
}

static bool replace_file(const char *folder, Text text, Error *error) {
    char *path = path_join(folder, LATER_STAMPS_NAME);
    char *whole = draft_new_path(folder);
    bool ok = draft_publish_text(folder, whole, text, error) &&
              (rename(whole, path) == 0 || FAIL_ERRNO(error, "cannot replace %s", path));
    if (!ok) {
        (void)unlink(whole); /* or it is swept later */
    }
    free(whole);
    free(path);
    return ok;
}

bool later_stamps_add(const char *folder, const Manifest *manifest, const LaterStamp *stamps,
                      size_t count, Error *error) {
    json_t *all = NULL;
    bool ok = later_stamps_read(folder, manifest, &all, error);
    for (size_t i = 0; i < count; i++) {
        json_t *known = json_array_get(all, (size_t)stamps[i].file);
        json_push(known, json_string(stamps[i].text));
        while (json_array_size(known) > STAMPS_KEPT) {
            REQUIRE(json_array_remove(known, 0) == 0);
        }
    }
    json_t *root = json_stamped_object(manifest->job_id);
    json_put(root, "stamps", all);
    Buffer text = {0};
    json_write_line(&text, root, 0);
    ok = ok && replace_file(folder, buffer_text(&text), error);
    buffer_free(&text);
    json_decref(root);
    return ok;
}

void later_stamps_remove(const char *folder) {
    char *path = path_join(folder, LATER_STAMPS_NAME);
    (void)unlink(path); /* one that stays is another job's, and is passed over */
    free(path);
}
