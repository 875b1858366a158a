#include "part_attributes.h"

#include <inttypes.h>

#include "llmbatch/base/version.h"

static const struct {
    const char *name;
    size_t offset;
} count_attributes[] = {
    {"row_count", offsetof(PartCounts, rows)},
    {"token_count", offsetof(PartCounts, tokens)},
    {"target_count", offsetof(PartCounts, targets)},
    {"reject_count", offsetof(PartCounts, rejects)},
    {"finish_stop", offsetof(PartCounts, finishes[FINISH_STOP])},
    {"finish_length", offsetof(PartCounts, finishes[FINISH_LENGTH])},
    {"finish_scored", offsetof(PartCounts, finishes[FINISH_SCORED])},
    {"finish_truncated", offsetof(PartCounts, finishes[FINISH_TRUNCATED])},
};

static const char asked_rows_name[] = "asked_row_count";
static const char skipped_records_name[] = "skipped_record_count"; /* only with --after */

/* Far above any part's, and low enough that sums over all parts cannot overflow. */
static const int64_t count_limit = (int64_t)1 << 40;

/* Takes over `space`. An empty attribute has no `value`. */
static bool put(hid_t file, const char *name, hid_t type, hid_t space, const void *value) {
    hid_t attribute = H5Aexists(file, name) > 0
                          ? H5Aopen(file, name, H5P_DEFAULT)
                          : H5Acreate2(file, name, type, space, H5P_DEFAULT, H5P_DEFAULT);
    bool ok = attribute >= 0 && (!value || H5Awrite(attribute, type, value) >= 0);
    hdf5_release(attribute);
    hdf5_release(space);
    return ok;
}

static bool put_integer(hid_t file, const char *name, int64_t value) {
    return put(file, name, H5T_STD_I64LE, H5Screate(H5S_SCALAR), &value);
}

static bool put_string(hid_t file, const char *name, const char *value) {
    hid_t type = H5Tcopy(H5T_C_S1);
    bool ok = H5Tset_size(type, strlen(value) + 1) >= 0 &&
              put(file, name, type, H5Screate(H5S_SCALAR), value);
    hdf5_release(type);
    return ok;
}

static bool put_counts(hid_t file, const PartCounts *counts, int64_t asked_rows) {
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(count_attributes); i++) {
        int64_t count = 0;
        memcpy(&count, (const char *)counts + count_attributes[i].offset, sizeof count);
        ok = put_integer(file, count_attributes[i].name, count);
    }
    return ok && put_integer(file, asked_rows_name, asked_rows) &&
           (H5Aexists(file, skipped_records_name) == 0 ||
            put_integer(file, skipped_records_name, counts->skipped));
}

bool part_attributes_create(Hdf5File *file, const Manifest *manifest, int64_t part,
                            const PartOrigin *origin, Error *error) {
    const hid_t id = file->id;
    const Temperatures *temperatures = &manifest->format.temperatures;
    const hsize_t temperature_count = (hsize_t)temperatures->count;
    hdf5_enter();
    bool ok =
        put_string(id, "format", FORMAT_NAME) &&
        put_integer(id, "format_version", FORMAT_VERSION) &&
        put_string(id, "job_id", manifest->job_id) &&
        put_integer(id, "record_start", manifest->parts[part].start.record) &&
        put_integer(id, "record_end", manifest->parts[part].record_end) &&
        put_integer(id, "vocab_size", manifest->format.vocab_size) &&
        put(id, "kd_temperatures", H5T_IEEE_F64LE, H5Screate_simple(1, &temperature_count, NULL),
            temperature_count > 0 ? temperatures->values : NULL) &&
        put_string(id, "version", LLMBATCH_VERSION) && put_string(id, "device", origin->device) &&
        put_integer(id, "tensor_parallel_size", origin->tensor_parallel_size) &&
        put_counts(id, &(PartCounts){0}, 0) &&
        (!manifest->forerunners || put_integer(id, skipped_records_name, 0));
    return hdf5_leave(file, ok, error);
}

bool part_attributes_set_counts(Hdf5File *file, const PartCounts *counts, int64_t asked_rows,
                                Error *error) {
    hdf5_enter();
    return hdf5_leave(file, put_counts(file->id, counts, asked_rows), error);
}

static bool has(hid_t file, const char *name, Error *error) {
    return H5Aexists(file, name) > 0 || FAIL(error, "it lacks the attribute %s", name);
}

/* Reads `count` values of the same class as `type`, converted to it. */
static bool get(hid_t file, const char *name, hid_t type, int32_t count, void *values,
                Error *error) {
    if (!has(file, name, error)) {
        return false;
    }
    hid_t attribute = H5Aopen(file, name, H5P_DEFAULT);
    hid_t space = H5Aget_space(attribute);
    hid_t stored = H5Aget_type(attribute);
    bool ok = H5Sget_simple_extent_npoints(space) == count &&
              H5Tget_class(stored) == H5Tget_class(type) && H5Tis_variable_str(stored) == 0 &&
              (count == 0 || H5Aread(attribute, type, values) >= 0);
    hdf5_release(stored);
    hdf5_release(space);
    hdf5_release(attribute);
    return ok || FAIL(error, "the attribute %s has the wrong type", name);
}

static bool expect_integer(hid_t file, const char *name, int64_t expected, Error *error) {
    int64_t value = 0;
    return get(file, name, H5T_STD_I64LE, 1, &value, error) &&
           (value == expected ||
            FAIL(error, "its %s is %" PRId64 ", not %" PRId64, name, value, expected));
}

static bool get_string(hid_t file, const char *name, char *value, Error *error) {
    hid_t type = H5Tcopy(H5T_C_S1);
    bool ok =
        H5Tset_size(type, ATTRIBUTE_STRING_SIZE) >= 0 && get(file, name, type, 1, value, error);
    hdf5_release(type);
    return ok;
}

static bool expect_string(hid_t file, const char *name, const char *expected, Error *error) {
    char value[ATTRIBUTE_STRING_SIZE] = "";
    return get_string(file, name, value, error) &&
           (strcmp(value, expected) == 0 ||
            FAIL(error, "its %s is %s, not %s", name, value, expected));
}

static bool expect_temperatures(hid_t file, const Temperatures *expected, Error *error) {
    double values[MAX_TEMPERATURES] = {0};
    bool ok = get(file, "kd_temperatures", H5T_IEEE_F64LE, expected->count, values, error);
    for (int32_t i = 0; ok && i < expected->count; i++) {
        ok = values[i] == expected->values[i] ||
             FAIL(error, "its kd_temperatures has %g, not %g", values[i], expected->values[i]);
    }
    return ok;
}

static bool expect_place(hid_t file, const Manifest *manifest, int64_t part, Error *error) {
    const PartEdges *edges = &manifest->parts[part];
    if (!expect_string(file, "job_id", manifest->job_id, error)) {
        return FAIL_WITHIN(error, "it belongs to another job; remove it, and run the job again");
    }
    if (!expect_integer(file, "record_start", edges->start.record, error) ||
        !expect_integer(file, "record_end", edges->record_end, error)) {
        return FAIL_WITHIN(error, "it holds other records than its name says, so it was renamed or "
                                  "the manifest was changed");
    }
    return expect_integer(file, "vocab_size", manifest->format.vocab_size, error) &&
           expect_temperatures(file, &manifest->format.temperatures, error) &&
           has(file, "version", error) && has(file, "device", error) &&
           has(file, "tensor_parallel_size", error);
}

static bool get_count(hid_t file, const char *name, int64_t *count, Error *error) {
    return get(file, name, H5T_STD_I64LE, 1, count, error) &&
           ((*count >= 0 && *count <= count_limit) ||
            FAIL(error, "its %s is %" PRId64, name, *count));
}

static bool get_counts(hid_t file, PartAttributes *attributes, Error *error) {
    for (size_t i = 0; i < COUNT_OF(count_attributes); i++) {
        int64_t count = 0;
        if (!get_count(file, count_attributes[i].name, &count, error)) {
            return false;
        }
        memcpy((char *)&attributes->counts + count_attributes[i].offset, &count, sizeof count);
    }
    attributes->asked_rows = ASKED_ROWS_UNKNOWN;
    return H5Aexists(file, asked_rows_name) == 0 ||
           get_count(file, asked_rows_name, &attributes->asked_rows, error);
}

bool part_attributes_read(Hdf5File *file, const Manifest *manifest, int64_t part,
                          PartAttributes *attributes, Error *error) {
    PartCounts *counts = &attributes->counts;
    *counts = (PartCounts){.parts = 1, .file_bytes = (int64_t)file->io.size};
    if (manifest) {
        counts->records = manifest->parts[part].record_end - manifest->parts[part].start.record;
    }
    hdf5_enter();
    bool ok = expect_string(file->id, "format", FORMAT_NAME, error) &&
              expect_integer(file->id, "format_version", FORMAT_VERSION, error) &&
              get_string(file->id, "job_id", attributes->job_id, error) &&
              (!manifest || expect_place(file->id, manifest, part, error)) &&
              get_counts(file->id, attributes, error) &&
              (!manifest || !manifest->forerunners ||
               get_count(file->id, skipped_records_name, &counts->skipped, error));
    return hdf5_leave(file, ok, error);
}

bool part_attributes_read_origin(Hdf5File *file, StoredOrigin *origin, Error *error) {
    char device[ATTRIBUTE_STRING_SIZE] = "";
    hdf5_enter();
    bool ok = get_string(file->id, "device", device, error) &&
              get(file->id, "tensor_parallel_size", H5T_NATIVE_INT32, 1,
                  &origin->tensor_parallel_size, error);
    STRING_STORE(origin->device, device);
    return hdf5_leave(file, ok, error);
}
