/* The Python package repeats these checks in _manifest.py. */
#include "manifest_check.h"

#include <inttypes.h>
#include <stdio.h>

/* Where a thing lies is recorded beside what it is. */
static json_t *without_places(const json_t *description) {
    json_t *copy = json_deep_copy(description);
    (void)json_object_del(copy, "path");
    (void)json_object_del(copy, "stamp");
    return copy;
}

JobId manifest_derive_job_id(const Manifest *manifest) {
    json_t *identity = json_array();
    for (size_t i = 0; i < json_array_size(manifest->inputs); i++) {
        json_push(identity, without_places(json_array_get(manifest->inputs, i)));
    }
    json_push(identity, without_places(manifest->model));
    json_push(identity, json_incref(manifest->tokenizer));
    json_push(identity, json_incref(manifest->settings));
    JobId id;
    REQUIRE(snprintf(id.text, sizeof id.text, "%016" PRIx64 "%016" PRIx64, json_hash(0, identity),
                     json_hash(1, identity)) > 0);
    json_decref(identity);
    return id;
}

json_t *manifest_checksum(const json_t *root) {
    json_t *others = json_deep_copy(root);
    (void)json_object_del(others, CHECKSUM_KEY);
    uint64_t hash = json_hash(0, others);
    json_decref(others);
    return json_sprintf("%016" PRIx64, hash);
}

static bool check_job_id(const Manifest *manifest, Error *error) {
    return strcmp(manifest_derive_job_id(manifest).text, manifest->job_id) == 0 ||
           FAIL(error, "its inputs, model, tokenizer and settings are not those that its job_id "
                       "stands for");
}

static bool check_repeated_settings(const json_t *root, const Manifest *manifest, Error *error) {
    static const char *const keys[][2] = {{"logprobs", "logprobs"},
                                          {"store", "store"},
                                          {"mass", "mass"},
                                          {"draws", "draws"},
                                          {"kd_temperatures", "kd-temperatures"}};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *setting = json_object_get(manifest->settings, keys[i][1]);
        if (setting && !json_equal(setting, json_object_get(root, keys[i][0]))) {
            return FAIL(error, "\"%s\" is not what its settings say", keys[i][0]);
        }
    }
    return json_integer_value(json_object_get(manifest->settings, "query-ids")) ==
               manifest->format.query_count ||
           FAIL(error, "\"query_ids\" is not what its settings say");
}

static bool check_edges(const Manifest *manifest, Error *error) {
    size_t input_count = json_array_size(manifest->inputs);
    int64_t records = input_count > 0 ? manifest->input_ends[input_count - 1] : 0;
    if (manifest_record_count(manifest) != records) {
        return FAIL(error, "its parts have %" PRId64 " records, and its inputs %" PRId64,
                    manifest_record_count(manifest), records);
    }
    for (int64_t part = 0; part < manifest->part_count; part++) {
        const InputPosition *start = &manifest->parts[part].start;
        const InputPosition *before = part > 0 ? &manifest->parts[part - 1].start : NULL;
        bool is_in_order = !before || before->file != start->file ||
                           (before->offset < start->offset && before->line <= start->line);
        if (!is_in_order || manifest_input_of(manifest, start->record) != start->file) {
            return FAIL(error, "part %" PRId64 " does not start where its first record lies", part);
        }
    }
    return true;
}

static bool check_checksum(const json_t *root, Error *error) {
    const json_t *stated = json_object_get(root, CHECKSUM_KEY);
    json_t *found = stated ? manifest_checksum(root) : NULL;
    bool ok = !stated || json_equal(stated, found) ||
              FAIL(error, "it is not what its checksum stands for");
    json_decref(found);
    return ok;
}

bool manifest_check_intact(const json_t *root, const Manifest *manifest, Error *error) {
    return check_job_id(manifest, error) && check_repeated_settings(root, manifest, error) &&
           check_edges(manifest, error) && check_checksum(root, error);
}
