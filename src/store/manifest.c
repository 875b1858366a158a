#include "llmbatch/store/manifest.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <unistd.h>

#include "draft.h"
#include "json_output.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/version.h"
#include "manifest_check.h"

enum { HASH_DIGITS = 16 };

/* Far above any job's, and exact in every reader of JSON. */
static const int64_t number_limit = (int64_t)1 << 53;

static json_t *describe_edges(const PartEdges *edges) {
    char *hash = string_format("%0*" PRIx64, HASH_DIGITS, edges->hash);
    json_t *object = json_pack(
        "{sI sI sI sI sI ss}", "record_start", (json_int_t)edges->start.record, "record_end",
        (json_int_t)edges->record_end, "file", (json_int_t)edges->start.file, "offset",
        (json_int_t)edges->start.offset, "line", (json_int_t)edges->start.line, "hash", hash);
    free(hash);
    if (edges->cost > 0) {
        json_put(object, "cost", json_integer(edges->cost));
    }
    return object;
}

static json_t *describe_workload(const Workload *workload) {
    json_t *groups = json_array();
    for (size_t i = 0; i < workload->count; i++) {
        const RowGroup *group = &workload->items[i];
        json_push(groups, json_pack("{sI sI sI sI}", "rows", llround(fmax(group->rows, 1)), "given",
                                    llround(group->given), "scored", llround(group->scored),
                                    "generated", llround(group->generated)));
    }
    return groups;
}

json_t *manifest_temperatures(const TargetFormat *format) {
    json_t *values = json_array();
    for (int32_t i = 0; i < format->temperatures.count; i++) {
        json_push(values, json_real(format->temperatures.values[i]));
    }
    return values;
}

void manifest_format(const Manifest *manifest, Buffer *text) {
    const TargetFormat *format = &manifest->format;
    json_t *root = json_stamped_object(manifest->job_id);
    json_put(root, "version", json_string(LLMBATCH_VERSION));
    json_put(root, "date", json_string(manifest->date));
    json_put(root, "inputs", json_incref(manifest->inputs));
    json_put(root, "model", json_incref(manifest->model));
    json_put(root, "tokenizer",
             manifest->tokenizer ? json_incref(manifest->tokenizer) : json_null());
    json_put(root, "settings", json_incref(manifest->settings));
    if (manifest->forerunners) {
        json_put(root, "after", json_incref(manifest->forerunners));
        json_put(root, "template_date", json_string(manifest->template_date));
    }
    json_put(root, "input_revision", json_integer(manifest->input_revision));
    json_put(root, "vocab_size", json_integer(format->vocab_size));
    json_put(root, "logprobs",
             format->top_count > 0 ? json_integer(format->top_count) : json_string("all"));
    json_put(root, "store", json_string(number_type_name(format->stored_type)));
    json_put(root, "mass", json_real(format->mass));
    json_put(root, "draws", json_integer(format->draw_count));
    json_put(root, "kd_temperatures", manifest_temperatures(format));
    if (format->query_count > 0) {
        json_put(root, "query_ids", json_integer(format->query_count));
    }
    json_put(root, "device", json_string_lossy(text_of(manifest->device)));
    json_put(root, "tensor_parallel_size", json_integer(manifest->tensor_parallel_size));
    json_put(root, "shard_count", json_integer(manifest->share_count));
    json_put(root, "first_task", json_integer(manifest->first_task));
    json_put(root, "task_step", json_integer(manifest->task_step));
    json_put(root, "workload", describe_workload(&manifest->workload));
    json_t *parts = json_array();
    for (int64_t part = 0; part < manifest->part_count; part++) {
        json_push(parts, describe_edges(&manifest->parts[part]));
    }
    json_put(root, "parts", parts);
    json_put(root, CHECKSUM_KEY, manifest_checksum(root));
    json_write_line(text, root, JSON_INDENT(2));
    json_decref(root);
}

static bool expect(bool condition, const char *key, Error *error) {
    return condition || FAIL(error, "\"%s\" is missing or not valid", key);
}

static bool get_number(const json_t *object, const char *key, int64_t low, int64_t high,
                       int64_t *number, Error *error) {
    return expect(json_whole_number(json_object_get(object, key), low, high, number), key, error);
}

static bool get_size(const json_t *object, const char *key, int32_t high, int32_t *size,
                     Error *error) {
    int64_t number = 0;
    bool ok = get_number(object, key, 1, high, &number, error);
    *size = (int32_t)number;
    return ok;
}

/* A string that fills `to` exactly, and has only the characters `allowed`. */
static bool get_code(const json_t *object, const char *key, const char *allowed, char *to,
                     size_t size, Error *error) {
    Text text = json_text(json_object_get(object, key));
    if (!expect(text.size + 1 == size && strspn(text.data, allowed) == text.size, key, error)) {
        return false;
    }
    memcpy(to, text.data, size);
    return true;
}

static bool get_hash(const json_t *object, const char *key, char *to, size_t size, Error *error) {
    return get_code(object, key, "0123456789abcdef", to, size, error);
}

static bool member_is(const json_t *object, const char *key, const char *string) {
    return text_equal(json_text(json_object_get(object, key)), text_of(string));
}

static bool parse_format(const json_t *root, TargetFormat *format, Error *error) {
    format->stored_type = member_is(root, "store", "float16") ? TYPE_FLOAT16 : TYPE_FLOAT32;
    return expect(member_is(root, "store", number_type_name(format->stored_type)), "store",
                  error) &&
           get_size(root, "vocab_size", INT32_MAX, &format->vocab_size, error) &&
           (member_is(root, "logprobs", "all") ||
            get_size(root, "logprobs", MAX_TOP_COUNT, &format->top_count, error));
}

static bool parse_sparsity(const json_t *root, TargetFormat *format, Error *error) {
    const json_t *temperatures = json_object_get(root, "kd_temperatures");
    bool are_valid =
        json_is_array(temperatures) && json_array_size(temperatures) <= MAX_TEMPERATURES;
    for (size_t i = 0; are_valid && i < json_array_size(temperatures); i++) {
        double value = json_number_value(json_array_get(temperatures, i));
        format->temperatures.values[format->temperatures.count++] = value;
        are_valid = value > 0;
    }
    format->mass = json_number_value(json_object_get(root, "mass"));
    int64_t draws = 0;
    bool ok = expect(are_valid, "kd_temperatures", error) &&
              expect(format->mass > 0 && format->mass <= 1, "mass", error) &&
              get_number(root, "draws", 0, MAX_DRAW_COUNT, &draws, error) &&
              (!json_object_get(root, "query_ids") ||
               get_size(root, "query_ids", MAX_QUERY_COUNT, &format->query_count, error));
    format->draw_count = (int32_t)draws;
    return ok;
}

static bool get_revision(const json_t *root, Manifest *manifest, Error *error) {
    int64_t revision = 0;
    bool ok = get_number(root, "input_revision", 0, INT32_MAX, &revision, error);
    manifest->input_revision = (int32_t)revision;
    return ok;
}

static bool parse_sources(const json_t *root, Manifest *manifest, Error *error) {
    manifest->inputs = json_incref(json_object_get(root, "inputs"));
    manifest->model = json_incref(json_object_get(root, "model"));
    manifest->tokenizer = json_incref(json_object_get(root, "tokenizer"));
    manifest->settings = json_incref(json_object_get(root, "settings"));
    bool inputs_ok = json_is_array(manifest->inputs);
    manifest->input_ends = NEW_ARRAY(int64_t, json_array_size(manifest->inputs));
    int64_t end = 0;
    for (size_t i = 0; inputs_ok && i < json_array_size(manifest->inputs); i++) {
        const json_t *input = json_array_get(manifest->inputs, i);
        int64_t records = 0;
        inputs_ok =
            json_is_string(json_object_get(input, "path")) &&
            json_whole_number(json_object_get(input, "records"), 0, number_limit - end, &records);
        end += records;
        manifest->input_ends[i] = end;
    }
    return expect(inputs_ok, "inputs", error) &&
           (!json_object_get(root, "input_revision") || get_revision(root, manifest, error)) &&
           expect(json_is_string(json_object_get(manifest->model, "path")), "model", error) &&
           expect(json_is_object(manifest->tokenizer) || json_is_null(manifest->tokenizer),
                  "tokenizer", error) &&
           expect(json_is_object(manifest->settings), "settings", error);
}

static bool get_date(const json_t *root, const char *key, char *to, size_t size, Error *error) {
    return get_code(root, key, "0123456789-:TZ", to, size, error);
}

/* They are those that the settings name, since only the settings are part of the job's id. */
static bool parse_forerunners(const json_t *root, Manifest *manifest, Error *error) {
    const json_t *job_ids = json_member(manifest->settings, "after");
    if (!job_ids) {
        return true;
    }
    manifest->forerunners = json_incref(json_object_get(root, "after"));
    manifest->format.has_origins = true;
    size_t count = json_array_size(manifest->forerunners);
    bool ok = count > 0 && count == json_array_size(job_ids);
    for (size_t i = 0; ok && i < count; i++) {
        const json_t *folder = json_array_get(manifest->forerunners, i);
        ok = json_equal(json_member(folder, "job_id"), json_array_get(job_ids, i)) &&
             json_is_string(json_member(folder, "path"));
    }
    return expect(ok, "after", error) && get_date(root, "template_date", manifest->template_date,
                                                  sizeof manifest->template_date, error);
}

static bool parse_edges(const json_t *object, int64_t first_record, int64_t input_count,
                        PartEdges *edges, Error *error) {
    char hash[HASH_DIGITS + 1] = "";
    InputPosition *start = &edges->start;
    bool ok =
        get_number(object, "record_start", first_record, first_record, &start->record, error) &&
        get_number(object, "record_end", first_record + 1, number_limit, &edges->record_end,
                   error) &&
        get_number(object, "file", 0, input_count - 1, &start->file, error) &&
        get_number(object, "offset", 0, number_limit, &start->offset, error) &&
        get_number(object, "line", 1, number_limit, &start->line, error) &&
        get_hash(object, "hash", hash, sizeof hash, error) &&
        (!json_member(object, "cost") ||
         get_number(object, "cost", 1, number_limit, &edges->cost, error));
    edges->hash = strtoull(hash, NULL, 16);
    return ok;
}

static bool parse_parts(const json_t *root, Manifest *manifest, Error *error) {
    const json_t *parts = json_object_get(root, "parts");
    manifest->parts = NEW_ARRAY(PartEdges, json_array_size(parts));
    for (size_t part = 0; part < json_array_size(parts); part++) {
        if (!parse_edges(json_array_get(parts, part), manifest_record_count(manifest),
                         (int64_t)json_array_size(manifest->inputs), &manifest->parts[part],
                         error)) {
            return FAIL_WITHIN(error, "part %zu", part);
        }
        manifest->part_count++;
    }
    return expect(json_is_array(parts), "parts", error);
}

static bool parse_workload(const json_t *root, Workload *workload, Error *error) {
    const json_t *groups = json_object_get(root, "workload");
    for (size_t i = 0; i < json_array_size(groups); i++) {
        const json_t *group = json_array_get(groups, i);
        int64_t rows = 0;
        int64_t given = 0;
        int64_t scored = 0;
        int64_t generated = 0;
        if (!get_number(group, "rows", 1, number_limit, &rows, error) ||
            !get_number(group, "given", 1, INT32_MAX, &given, error) ||
            !get_number(group, "scored", 0, given, &scored, error) ||
            !get_number(group, "generated", 0, INT32_MAX, &generated, error)) {
            return FAIL_WITHIN(error, "workload");
        }
        ARRAY_PUSH(workload,
                   (RowGroup){(double)rows, (double)given, (double)scored, (double)generated});
    }
    return expect(!groups || json_is_array(groups), "workload", error);
}

static bool parse_first_job(const json_t *root, Manifest *manifest, Error *error) {
    const int64_t greatest_task = 1 << 22; /* Slurm's own limit is four million */
    int64_t first_task = 0;
    int64_t task_step = 0;
    STRING_STORE(manifest->device, json_text(json_object_get(root, "device")).data);
    bool ok =
        get_size(root, "tensor_parallel_size", INT32_MAX, &manifest->tensor_parallel_size, error) &&
        get_size(root, "shard_count", INT32_MAX, &manifest->share_count, error) &&
        get_number(root, "first_task", 0, greatest_task, &first_task, error) &&
        get_number(root, "task_step", 0, greatest_task / MAX(manifest->share_count - 1, 1),
                   &task_step, error);
    manifest->first_task = (int32_t)first_task;
    manifest->task_step = (int32_t)task_step;
    return ok;
}

static bool parse_root(const json_t *root, Manifest *manifest, Error *error) {
    if (!member_is(root, "format", FORMAT_NAME)) {
        return FAIL(error, "not a manifest of llmbatch");
    }
    json_int_t version = json_integer_value(json_object_get(root, "format_version"));
    if (version > FORMAT_VERSION) {
        return FAIL(error,
                    "it has format_version %lld, and llmbatch " LLMBATCH_VERSION
                    " knows only %d; use a later llmbatch",
                    version, FORMAT_VERSION);
    }
    bool ok = expect(version == FORMAT_VERSION, "format_version", error) &&
              get_hash(root, "job_id", manifest->job_id, sizeof manifest->job_id, error) &&
              get_date(root, "date", manifest->date, sizeof manifest->date, error) &&
              parse_first_job(root, manifest, error) &&
              parse_format(root, &manifest->format, error) &&
              parse_sparsity(root, &manifest->format, error) &&
              parse_sources(root, manifest, error) && parse_forerunners(root, manifest, error) &&
              parse_workload(root, &manifest->workload, error) &&
              parse_parts(root, manifest, error) && manifest_check_intact(root, manifest, error);
    return ok || FAIL_WITHIN(error, "the manifest is damaged");
}

Manifest *manifest_parse(Text text, Error *error) {
    json_error_t syntax;
    json_t *root = json_loadb(text.data, text.size, JSON_ALLOW_NUL, &syntax);
    if (!root) {
        error_set(error, "the manifest is damaged: line %d: %s", syntax.line, syntax.text);
        return NULL;
    }
    Manifest *manifest = NEW(Manifest);
    if (!parse_root(root, manifest, error)) {
        manifest_free(manifest);
        manifest = NULL;
    }
    json_decref(root);
    return manifest;
}

bool manifest_read(const char *folder, Manifest **manifest, Error *error) {
    *manifest = NULL;
    char *path = path_join(folder, MANIFEST_NAME);
    Buffer text = {0};
    bool exists = false;
    bool ok = path_check_exists(path, &exists, error);
    if (exists) {
        ok = file_read_text(path, &text, error);
        if (ok) {
            *manifest = manifest_parse(buffer_text(&text), error);
            ok = *manifest || FAIL_WITHIN(error, "%s", path);
        }
    }
    buffer_free(&text);
    free(path);
    return ok;
}

/* The id and the date stand in the first lines, and the parts' edges may run to megabytes. Only
 * true is an answer. */
static bool starts_like(const char *folder, const Manifest *manifest) {
    char head[256] = "";
    char *path = path_join(folder, MANIFEST_NAME);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    free(path);
    if (descriptor < 0) {
        return false;
    }
    bool was_read = file_read_at(descriptor, head, sizeof head - 1, 0);
    (void)close(descriptor); /* only read */
    return was_read && strstr(head, manifest->job_id) && strstr(head, manifest->date);
}

bool manifest_check_current(const char *folder, const Manifest *manifest, Error *error) {
    Manifest *found = NULL;
    bool ok =
        starts_like(folder, manifest) ||
        (manifest_read(folder, &found, error) &&
         ((found && strcmp(found->job_id, manifest->job_id) == 0 &&
           strcmp(found->date, manifest->date) == 0) ||
          FAIL(error, "%s is not this job's folder: its manifest is gone, or is another job's",
               folder)));
    manifest_free(found);
    return ok;
}

Manifest *manifest_require(const char *folder, Error *error) {
    Manifest *manifest = NULL;
    PathKind kind = PATH_ABSENT;
    if (!path_examine(folder, &kind, error)) {
        return NULL;
    }
    if (kind != PATH_DIRECTORY) {
        error_set(error, "%s is not an output folder: %s", folder,
                  kind == PATH_FILE ? "it is a file" : "it does not exist");
    } else if (manifest_read(folder, &manifest, error) && !manifest) {
        error_set(error, "%s is not an output folder: it has no " MANIFEST_NAME, folder);
    }
    return manifest;
}

bool manifest_publish(const char *folder, const Manifest *manifest, Error *error) {
    char *path = path_join(folder, MANIFEST_NAME);
    Buffer text = {0};
    manifest_format(manifest, &text);
    bool ok = make_directories(folder, error) &&
              draft_publish_text(folder, path, buffer_text(&text), error);
    buffer_free(&text);
    free(path);
    return ok;
}

int64_t manifest_record_count(const Manifest *manifest) {
    return manifest->part_count > 0 ? manifest->parts[manifest->part_count - 1].record_end : 0;
}

int64_t manifest_input_of(const Manifest *manifest, int64_t record) {
    int64_t low = 0;
    int64_t high = (int64_t)json_array_size(manifest->inputs) - 1;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (manifest->input_ends[middle] > record) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

void manifest_free(Manifest *manifest) {
    if (!manifest) {
        return;
    }
    json_decref(manifest->inputs);
    json_decref(manifest->model);
    json_decref(manifest->tokenizer);
    json_decref(manifest->settings);
    json_decref(manifest->forerunners);
    free(manifest->workload.items);
    free(manifest->parts);
    free(manifest->input_ends);
    free(manifest);
}
