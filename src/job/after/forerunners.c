#include "forerunners.h"

#include <inttypes.h>

#include "../resume/claim.h"
#include "llmbatch/base/file.h"
#include "llmbatch/store/folder.h"

static bool has_job(const Forerunners *list, Text job_id) {
    for (size_t i = 0; i < list->count; i++) {
        if (text_equal(text_of(list->items[i].manifest->job_id), job_id)) {
            return true;
        }
    }
    return false;
}

static bool is_hash(const json_t *description, const char *key, uint64_t hash) {
    json_t *text = json_sprintf("%016" PRIx64, hash);
    bool same = json_equal(text, json_member(description, key));
    json_decref(text);
    return same;
}

/* NULL if there is none. The tokenizer's files may differ as long as its ids mean the same. */
static const char *find_other_teacher(const Options *options, const Teacher *teacher,
                                      const Manifest *old) {
    if (json_is_true(json_member(old->model, "dummy")) != (options->load_format == LOAD_DUMMY)) {
        return "only one has dummy weights";
    }
    if (teacher->config && !is_hash(old->model, "config", json_hash(0, teacher->config->source))) {
        return "config.json differs";
    }
    if (teacher->tokenizer && json_is_object(old->tokenizer) &&
        !is_hash(old->tokenizer, "vocabulary", tokenizer_vocabulary_hash(teacher->tokenizer))) {
        return "the tokenizer's vocabulary differs";
    }
    if (!teacher->checkpoint) {
        return NULL;
    }
    if (!is_hash(old->model, "weights", checkpoint_hash(teacher->checkpoint))) {
        return "the weights differ";
    }
    bool has_same_adapter = teacher->adapter
                                ? is_hash(old->model, "adapter", adapter_hash(teacher->adapter))
                                : !json_member(old->model, "adapter");
    return has_same_adapter ? NULL : "the LoRA adapter differs";
}

static bool check_finished(const char *path, const Manifest *manifest, Error *error) {
    bool is_finished = false;
    return folder_has_all_parts(path, manifest, &is_finished, error) &&
           (is_finished || FAIL(error,
                                "%s is unfinished, so what it lacks may yet change: run its job's "
                                "command again first",
                                path));
}

static bool check_not_output(const Options *options, const char *path, Error *error) {
    bool exists = false;
    if (!path_check_exists(options->output, &exists, error)) {
        return false;
    }
    char *output = exists ? realpath(options->output, NULL) : NULL;
    bool ok = !exists || output || FAIL_ERRNO(error, "cannot examine %s", options->output);
    if (output && strcmp(output, path) == 0) {
        ok = FAIL(error,
                  "%s is also this job's output, and a finished folder never changes: name "
                  "a new one with -o",
                  options->output);
    }
    free(output);
    return ok;
}

static bool add_folder(const Options *options, const Teacher *teacher, const char *path,
                       Forerunners *list, Error *error) {
    Forerunner old = {.manifest = manifest_require(path, error)};
    if (!old.manifest) {
        return false;
    }
    old.path = realpath(path, NULL);
    bool ok = (old.path || FAIL_ERRNO(error, "cannot examine %s", path)) &&
              check_not_output(options, old.path, error);
    const char *difference = ok ? find_other_teacher(options, teacher, old.manifest) : NULL;
    if (difference) {
        ok = FAIL(error, "%s was made by another teacher, %s: %s", path,
                  json_text(json_member(old.manifest->model, "path")).data, difference);
    }
    ok = ok && check_finished(path, old.manifest, error);
    if (ok && !has_job(list, text_of(old.manifest->job_id))) {
        ARRAY_PUSH(list, old);
    } else {
        free(old.path);
        manifest_free(old.manifest);
    }
    return ok;
}

/* Without them, all that the folder was spared would be made a second time. */
static bool add_earlier_folders(const Options *options, const Teacher *teacher, size_t index,
                                Forerunners *list, Error *error) {
    const json_t *earlier = list->items[index].manifest->forerunners;
    for (size_t i = 0; i < json_array_size(earlier); i++) {
        Text job_id = json_text(json_member(json_array_get(earlier, i), "job_id"));
        const char *path = json_text(json_member(json_array_get(earlier, i), "path")).data;
        if (!has_job(list, job_id) &&
            !(add_folder(options, teacher, path, list, error) &&
              (has_job(list, job_id) || FAIL(error, "%s holds another job's output", path)))) {
            return FAIL_WITHIN(error,
                               "%s has only what an earlier folder lacked; if that has moved, "
                               "name it with another --after",
                               list->items[index].path);
        }
    }
    return true;
}

static int compare_job_ids(const void *a, const void *b) {
    return strcmp(((const Forerunner *)a)->manifest->job_id,
                  ((const Forerunner *)b)->manifest->job_id);
}

bool forerunners_open(const Options *options, const Teacher *teacher, Forerunners *list,
                      Error *error) {
    *list = (Forerunners){0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(options->after); i++) {
        ok = add_folder(options, teacher, json_string_value(json_array_get(options->after, i)),
                        list, error);
    }
    for (size_t i = 0; ok && i < list->count; i++) {
        ok = add_earlier_folders(options, teacher, i, list, error);
    }
    if (list->count > 1) {
        qsort(list->items, list->count, sizeof *list->items, compare_job_ids);
    }
    return ok || FAIL_WITHIN(error, "--after");
}

void forerunners_free(Forerunners *list) {
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].path);
        manifest_free(list->items[i].manifest);
    }
    free(list->items);
    *list = (Forerunners){0};
}

static const Manifest *find_oldest(const Forerunners *list) {
    const Manifest *oldest = list->items[0].manifest;
    for (size_t i = 1; i < list->count; i++) {
        if (claim_date(list->items[i].manifest) < claim_date(oldest)) {
            oldest = list->items[i].manifest;
        }
    }
    return oldest;
}

time_t forerunners_date(const Forerunners *list) {
    return claim_date(find_oldest(list));
}

void forerunners_describe(const Forerunners *list, Manifest *manifest) {
    json_t *job_ids = json_array();
    manifest->forerunners = json_array();
    for (size_t i = 0; i < list->count; i++) {
        const Forerunner *old = &list->items[i];
        json_push(job_ids, json_string(old->manifest->job_id));
        json_push(manifest->forerunners, json_pack("{ss so}", "job_id", old->manifest->job_id,
                                                   "path", json_string_lossy(text_of(old->path))));
    }
    json_put(manifest->settings, "after", job_ids);
    STRING_STORE(manifest->template_date, manifest_template_date(find_oldest(list)));
}
