#include "input_check.h"

#include "input_scan.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/store/later_stamps.h"

/* What a pre-empted job loses, besides the files that it has open. */
static const double saving_gap_seconds = 10;

typedef struct {
    int64_t file;
    int64_t most_records;
    json_t *found; /* its description, once it is hashed */
    bool is_saved;
} TouchedFile;

typedef struct {
    const Options *options;
    const InputStamp *stamps;
    const Manifest *manifest;
    ARRAY(TouchedFile) touched;
    pthread_mutex_t lock; /* of each `found` */
    double next_saving;
    bool has_warned;
} Check;

static bool is_unchanged(const Check *check, const TouchedFile *touched) {
    const json_t *known = json_array_get(check->manifest->inputs, (size_t)touched->file);
    return json_equal(json_member(touched->found, "hash"), json_member(known, "hash")) &&
           json_equal(json_member(touched->found, "records"), json_member(known, "records"));
}

/* Also a file that differs fails, so that the later ones are not read in vain. */
static bool hash_file(void *context, int64_t task, PassReader *reader, Error *error) {
    Check *check = context;
    TouchedFile *touched = &check->touched.items[task];
    pass_reader_open(reader, touched->file, touched->most_records);
    int64_t records = 0;
    uint64_t hash = 0;
    Record record;
    ReadStatus status = READ_RECORD;
    for (; (status = pass_reader_next(reader, &record, error)) == READ_RECORD; records++) {
        hash = input_scan_hash_record(hash, &record);
    }
    if (status == READ_FAILED) {
        return false;
    }
    const char *path = check->options->operands.items[touched->file];
    mutex_lock(&check->lock);
    touched->found = input_scan_describe_file(path, records, hash, &check->stamps[touched->file]);
    bool ok = is_unchanged(check, touched) || FAIL(error, "%s differs", path);
    mutex_unlock(&check->lock);
    return ok;
}

/* The stamps only save time, so a folder that cannot be written is no failure. */
static void warn_once(Check *check, const Error *error) {
    if (!check->has_warned) {
        log_warning("inputs that were touched must be hashed at each start: %s", error->message);
    }
    check->has_warned = true;
}

static void save_stamps(Check *check) {
    ARRAY(LaterStamp) stamps = {0};
    mutex_lock(&check->lock);
    for (size_t i = 0; i < check->touched.count; i++) {
        TouchedFile *touched = &check->touched.items[i];
        const InputStamp *stamp = &check->stamps[touched->file];
        if (!touched->is_saved && stamp->size >= 0 && is_unchanged(check, touched)) {
            ARRAY_PUSH(&stamps, (LaterStamp){touched->file, stamp->text});
            touched->is_saved = true;
        }
    }
    mutex_unlock(&check->lock);
    Error error;
    if (stamps.count > 0 && !later_stamps_add(check->options->output, check->manifest, stamps.items,
                                              stamps.count, &error)) {
        warn_once(check, &error);
    }
    free(stamps.items);
    check->next_saving = clock_seconds() + saving_gap_seconds;
}

static bool save_now_and_then(void *context) {
    Check *check = context;
    if (clock_seconds() > check->next_saving) {
        save_stamps(check);
    }
    return true;
}

static bool is_among(const InputStamp *stamp, const json_t *recorded) {
    for (size_t i = 0; i < json_array_size(recorded); i++) {
        if (input_stamp_is(stamp, json_array_get(recorded, i))) {
            return true;
        }
    }
    return false;
}

static void find_touched_files(Check *check) {
    json_t *later = NULL;
    int64_t records_before = 0;
    for (size_t file = 0; file < check->options->operands.count; file++) {
        const json_t *known = json_array_get(check->manifest->inputs, file);
        const InputStamp *stamp = &check->stamps[file];
        bool is_as_scanned = input_stamp_is(stamp, json_member(known, "stamp"));
        Error error;
        if (!is_as_scanned && !later &&
            !later_stamps_read(check->options->output, check->manifest, &later, &error)) {
            warn_once(check, &error);
        }
        if (!is_as_scanned && !is_among(stamp, json_array_get(later, file))) {
            TouchedFile touched = {.file = (int64_t)file,
                                   .most_records = records_allowed(check->options, records_before)};
            ARRAY_PUSH(&check->touched, touched);
        }
        records_before += json_integer_value(json_member(known, "records"));
    }
    json_decref(later);
}

/* NULL if the first file that is not known to be unchanged could not be read. */
static json_t *describe(const Check *check) {
    json_t *inputs = json_deep_copy(check->manifest->inputs);
    for (size_t i = 0; i < check->touched.count; i++) {
        const TouchedFile *touched = &check->touched.items[i];
        if (!touched->found) {
            json_decref(inputs);
            return NULL;
        }
        REQUIRE(json_array_set(inputs, (size_t)touched->file, touched->found) == 0);
        if (!is_unchanged(check, touched)) {
            break;
        }
    }
    return inputs;
}

/* Another number of files is another job, whatever they hold. */
static json_t *describe_unread(const Options *options, const InputStamp *stamps, Error *error) {
    RecordReader *reader =
        record_reader_open(options->operands.items, options->operands.count, error);
    json_t *inputs = reader ? json_array() : NULL;
    for (size_t i = 0; reader && i < options->operands.count; i++) {
        json_push(inputs, input_scan_describe_file(options->operands.items[i], 0, 0, &stamps[i]));
    }
    record_reader_close(reader);
    return inputs;
}

json_t *input_check(const Options *options, const InputStamp *stamps, const Manifest *manifest,
                    Error *error) {
    if (json_array_size(manifest->inputs) != options->operands.count) {
        return describe_unread(options, stamps, error);
    }
    Check check = {.options = options,
                   .stamps = stamps,
                   .manifest = manifest,
                   .lock = PTHREAD_MUTEX_INITIALIZER};
    find_touched_files(&check);
    InputPass pass = {.options = options,
                      .activity = "hashing the inputs that were moved or touched",
                      .task_count = (int64_t)check.touched.count,
                      .depth = READ_SKIMMED,
                      .context = &check,
                      .run = hash_file,
                      .watch = save_now_and_then};
    PassResult result = input_pass_run(&pass, error);
    json_t *inputs = describe(&check);
    REQUIRE(inputs || result == PASS_FAILED);
    save_stamps(&check);
    for (size_t i = 0; i < check.touched.count; i++) {
        json_decref(check.touched.items[i].found);
    }
    free(check.touched.items);
    return inputs;
}
